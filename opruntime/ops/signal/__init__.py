"""Fourier transforms, and the filters that go with them."""
