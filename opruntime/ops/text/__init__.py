"""Operators on strings and tokens."""
