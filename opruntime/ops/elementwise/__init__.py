"""Operators that work element by element, on inputs that broadcast."""
