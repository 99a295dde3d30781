"""Operators that combine elements along axes: reductions, running sums and linear algebra."""
