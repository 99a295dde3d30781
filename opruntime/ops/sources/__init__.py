"""Operators that make new tensors: constants, ranges and random numbers."""
