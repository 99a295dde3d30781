"""What the records of elementwise operators share: broadcasting, and arithmetic on known sizes."""

from collections.abc import Callable
from typing import Any

import numpy as np

from opruntime.ir import Builder, Dim, Node, NoGradient, TensorType, Value, assumptions, dims, shapes
from opruntime.ir.inference import symbolic_array
from opruntime.ops.common import cast, widen

STEPWISE = NoGradient("it is constant between its steps", zero=True)
DISCRETE = NoGradient("its output is not a float", zero=True)


def broadcast_type(dtype: np.dtype | None = None, like: int = 0) -> Callable[..., TensorType]:
    """The shape rule of an operator whose inputs broadcast. The output has `dtype`, or that of input `like`."""

    def infer(*inputs: Value, **_: Any) -> TensorType:
        known = [x.dims for x in inputs if x.has_rank]
        sizes = shapes.broadcast(*known)
        return TensorType(dtype or inputs[like].dtype, sizes if len(known) == len(inputs) else None)

    return infer


def same_type_with_axis(x: Value, *, axis: int) -> TensorType:
    """The shape rule of an operator that works along one axis, and keeps its input's type."""
    if x.has_rank:
        shapes.axis_index(axis, x.rank)
    return x.tensor_type


def on_sizes(rule: Callable[..., Any]) -> Callable[..., np.ndarray | None]:
    """The `contents` rule that applies `rule(*sizes, **attributes)` to each entry. None from it means undecidable."""

    def contents(*inputs: Value, **attributes: Any) -> np.ndarray | None:
        arrays: list[Any] = [symbolic_array(x) for x in inputs]
        if any(array is None for array in arrays):
            return None
        results = [rule(*sizes, **attributes) for sizes in zip(*(a.flat for a in np.broadcast_arrays(*arrays)))]
        return None if any(result is None for result in results) else np.array(results, object)

    return contents


def size_sign(size: Dim) -> int | None:
    """1 for a size that is not negative and -1 for one that is not positive, by proof or by a plan's assumption."""
    if dims.at_least(size, 0):
        return 1
    if dims.at_least(0, size):
        return -1
    assumed = assumptions.current.get()
    return 1 if assumed is not None and assumed.at_least(size, 0) else None


def unary_gradient(rule: Callable[..., Value]) -> Callable[[Builder, Node, Value], Value]:
    """The gradient maker for `rule(builder, x, y, dy, **attributes)`."""
    return lambda b, node, dy: rule(b, node.inputs[0], node.output, dy, **node.attrs)


def scaled(x: Any, factor: float) -> Any:
    """A value or an array times a number, with no work for a factor of one."""
    return x if factor == 1 else x * factor


def finite_or_zero(b: Builder, x: Value) -> Value:
    """A maximum made safe to subtract before Exp."""
    return b.Where(b.Abs(x) < np.inf, x, 0)


def in_float32(expand: Callable[..., Value]) -> Callable[..., Value]:
    """An expansion that computes narrow floats in float32, and rounds once to its first input's dtype."""

    def widened(b: Builder, *inputs: Any, **attributes: Any) -> Value:
        return cast(b, expand(b, *(x and widen(b, x) for x in inputs), **attributes), inputs[0].dtype)

    return widened
