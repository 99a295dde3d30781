"""Derivatives, from graph to graph."""

from opruntime.autodiff.batching import vmap
from opruntime.autodiff.directional import grad, jvp

__all__ = ["grad", "jvp", "vmap"]
