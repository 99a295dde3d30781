"""Seeing inside a model: the work behind the command line, with no terminal in it."""
