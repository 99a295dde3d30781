"""Comparisons, logic, bitwise operators and Where."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opruntime.ir import Attribute, Builder, Dim, Node, Value, dims, register
from opruntime.ir.types import BOOL
from opruntime.kernels import elementwise
from opruntime.kernels.elementwise import threaded
from opruntime.ops import axes as mappings
from opruntime.ops.elementwise.common import DISCRETE, broadcast_type, on_sizes, size_sign


def _predicate(name: str, ufunc: np.ufunc, size_rule: Callable[..., Any] | None = None) -> None:
    contents = None if size_rule is None else on_sizes(size_rule)
    register(
        name,
        infer=broadcast_type(BOOL),
        kernel=threaded(ufunc, BOOL),
        contents=contents,
        numpy=ufunc.__name__,
        gradient=DISCRETE,
        axes=mappings.elementwise,
    )


def _sizes_equal(a: Dim, b: Dim) -> bool | None:
    """Whether a == b, or None where that depends on the symbols."""
    if a == b or dims.differ(a, b):
        return a == b
    # Exporters compare shapes with -1, and the formula for a size, such as a window's, need not show its sign.
    is_apart = any(dims.below(marker, 0) and size_sign(size) == 1 for marker, size in ((a, b), (b, a)))
    return False if is_apart else None


def _size_less(a: Dim, b: Dim) -> bool | None:
    return True if dims.below(a, b) else False if dims.at_least(a, b) else None


_predicate("Equal", np.equal, _sizes_equal)
_predicate("Less", np.less, _size_less)
_predicate("Greater", np.greater, lambda a, b: _size_less(b, a))
_predicate("LessOrEqual", np.less_equal, lambda a, b: _size_less(a, b + 1))
_predicate("GreaterOrEqual", np.greater_equal, lambda a, b: _size_less(b, a + 1))
_predicate("And", np.logical_and, operator.and_)
_predicate("Or", np.logical_or, operator.or_)
_predicate("Xor", np.logical_xor)
_predicate("Not", np.logical_not)
_predicate("IsNaN", np.isnan)


def _is_inf(x: np.ndarray, *, detect_negative: int, detect_positive: int) -> np.ndarray:
    infinite = np.isinf(x)
    if not detect_negative:
        infinite &= ~np.signbit(x)
    if not detect_positive:
        infinite &= np.signbit(x)
    return np.asarray(infinite)


register(
    "IsInf", infer=broadcast_type(BOOL), kernel=_is_inf, gradient=DISCRETE, numpy="isinf", axes=mappings.elementwise
)

for _name, _ufunc in {"And": np.bitwise_and, "Or": np.bitwise_or, "Xor": np.bitwise_xor, "Not": np.invert}.items():
    register(
        f"Bitwise{_name}",
        infer=broadcast_type(),
        kernel=threaded(_ufunc),
        gradient=DISCRETE,
        numpy=_ufunc.__name__,
        axes=mappings.elementwise,
    )

# For a negative or oversized shift NumPy leaves only the sign's fill, as ONNX asks.
_SHIFTS = {"LEFT": threaded(np.left_shift), "RIGHT": threaded(np.right_shift)}

register(
    "BitShift",
    attributes={"direction": Attribute("string", required=True, choices=tuple(_SHIFTS))},
    infer=broadcast_type(),
    kernel=lambda x, y, *, direction: _SHIFTS[direction](x, y),
    gradient=DISCRETE,
    axes=mappings.elementwise,
)


def _where_gradient(b: Builder, node: Node, dy: Value, wanted: Sequence[bool]) -> list[Value | None]:
    chosen = node.inputs[0]
    return [None, b.Where(chosen, dy, 0) if wanted[1] else None, b.Where(chosen, 0, dy) if wanted[2] else None]


register(
    "Where",
    infer=broadcast_type(like=1),
    kernel=threaded(elementwise.where, like=1),
    contents=on_sizes(lambda condition, x, y: x if condition else y),
    gradient=_where_gradient,
    broadcasts=True,
    axes=mappings.elementwise,
    kind="move",
)
