"""Operators that move or pick elements."""
