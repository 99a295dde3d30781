"""Operators on tensors that are stored as small integers or floats, with a scale."""
