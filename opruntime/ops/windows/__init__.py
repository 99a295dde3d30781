"""Operators that slide a window along axes, and padding. docs/semantics.md gives their rules."""
