"""Reverse-mode differentiation, from graph to graph."""

from opruntime.autodiff.gradient_graph import grad

__all__ = ["grad"]
