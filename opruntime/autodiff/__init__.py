"""Derivatives, from graph to graph."""

from opruntime.autodiff.directional import grad, jvp

__all__ = ["grad", "jvp"]
