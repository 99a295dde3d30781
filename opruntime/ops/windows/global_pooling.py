"""The global pools, which are reductions over the spatial axes."""

from collections.abc import Callable
from typing import Any

import numpy as np

from opruntime.errors import Error
from opruntime.ir import Builder, Node, Value, register
from opruntime.kernels import geometry
from opruntime.ops.batching import folded
from opruntime.ops.common import ORDER, int_vector, size_of
from opruntime.ops.windows.average_pooling import lp_norm
from opruntime.ops.windows.graph_geometry import counting, from_standard_layout, to_standard_layout
from opruntime.ops.windows.max_pooling import TIES


def _spatial_axes(x: Value, order: str) -> list[int]:
    if x.rank < 3:
        raise Error(f"X needs a batch axis, a channel axis and a spatial one, but has rank {x.rank}")
    return list(geometry.spatial_axes(x.rank, x.rank - 2, order))


def _average(b: Builder, x: Value, *, order: str) -> Value:
    return b.ReduceMean(x, _spatial_axes(x, order))


def _maximum(b: Builder, x: Value, *, order: str, ties: str) -> Value:
    return b.ReduceMax(x, _spatial_axes(x, order))


def _norm(b: Builder, x: Value, *, order: str, p: float) -> Value:
    return lp_norm(b, x, p, lambda powers: b.ReduceSum(powers, _spatial_axes(x, order)))


def _maximum_gradient(b: Builder, node: Node, dy: Value) -> Value:
    """Unlike ReduceMax, which shares the gradient among ties."""
    x = node.operands[0]
    axes = _spatial_axes(x, node.attrs["order"])
    wins = b.Equal(x, node.output) | b.IsNaN(x)
    if node.attrs["ties"] == "first":
        lengths = int_vector(b, [size_of(b, x, axis) if axis in axes else 1 for axis in range(x.rank)])
        area = b.ReduceProd(lengths)
        numbers = b.Reshape(counting(b, area), lengths, allowzero=1)
        wins = b.Equal(numbers, b.ReduceMin(b.Where(wins, numbers, area), axes))
    return b.Where(wins, dy, 0)


def _exporter(name: str, expand: Callable[..., Value]) -> Callable[..., Value | None]:
    def export(b: Builder, x: Value, **attributes: Any) -> Value | None:
        if x.dtype == np.float64 and x.has_rank:  # ONNX Runtime has only the reductions in float64
            return expand(b, x, **attributes)
        order = attributes.pop("order")
        if attributes.pop("ties", "first") == "first" and order == "NCHW":
            return None
        y = getattr(b, name)(to_standard_layout(b, x, x.rank - 2, order), **attributes)
        return from_standard_layout(b, y, x, x.rank - 2, order)

    return export


register(
    "GlobalAveragePool",
    attributes={"order": ORDER},
    expand=_average,
    export=_exporter("GlobalAveragePool", _average),
    batch=folded(),
)
register(
    "GlobalLpPool", attributes={"order": ORDER}, expand=_norm, export=_exporter("GlobalLpPool", _norm), batch=folded()
)
register(
    "GlobalMaxPool",
    attributes={"order": ORDER, "ties": TIES},
    expand=_maximum,
    gradient=_maximum_gradient,
    export=_exporter("GlobalMaxPool", _maximum),
    batch=folded(),
)
