"""Derivatives, from graph to graph."""

from opruntime.autodiff.batching import vmap
from opruntime.autodiff.directional import grad, jvp
from opruntime.autodiff.jacobians import hessian, jacobian

__all__ = ["grad", "hessian", "jacobian", "jvp", "vmap"]
