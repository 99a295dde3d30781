"""Changing a graph between NCHW and NHWC: `images` finds what to permute, and `conversion` rewrites the graph."""

from opruntime.passes.order.conversion import to_order

__all__ = ["to_order"]
