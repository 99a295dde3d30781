"""The Reduce operators, ArgMax and ArgMin."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opruntime.errors import Error
from opruntime.ir import Builder, Dim, Node, TensorType, Value, dims, register, shapes
from opruntime.ir.inference import symbolic_array
from opruntime.ir.types import FLOAT64, INT64, is_float
from opruntime.kernels import reductions
from opruntime.kernels.precision import accumulator
from opruntime.kernels.reductions import Axes, reduced_shape
from opruntime.ops.axes import along_an_axis, reduction
from opruntime.ops.batching import Batch, leading
from opruntime.ops.common import cast, shape_of, size_of, widen
from opruntime.ops.elementwise.common import DISCRETE, finite_or_zero, in_float32


def _chosen_axes(rank: int, listed: Sequence[Any], noop_with_empty_axes: int) -> Axes:
    return shapes.axis_indices(listed, rank) if listed or noop_with_empty_axes else tuple(range(rank))


def known_axes(x: Value, axes: Value | None, noop_with_empty_axes: int) -> Axes | None:
    """The axes that a Reduce node removes, counted from the front, or None where only a run can tell."""
    if axes is None or axes.shape == (0,):
        return _chosen_axes(x.rank, (), noop_with_empty_axes)
    return None if axes.const is None else _chosen_axes(x.rank, axes.const.ravel().tolist(), noop_with_empty_axes)


def _infer_reduce(x: Value, axes: Value | None = None, *, keepdims: int, noop_with_empty_axes: int) -> TensorType:
    if (known := known_axes(x, axes, noop_with_empty_axes)) is not None:
        return TensorType(x.dtype, reduced_shape(x.dims, known, keepdims))
    if keepdims:
        return TensorType(x.dtype, [1 if size == 1 else None for size in x.dims])
    count = dims.product(axes.dims) if axes is not None and axes.has_rank else None
    if not isinstance(count, int):
        return TensorType(x.dtype, None)
    if count > x.rank:
        raise Error(f"it cannot reduce {count} axes of a tensor of rank {x.rank}")
    return TensorType(x.dtype, shapes.unknown(x.rank - count))


def _kernel(reduce: Callable[[np.ndarray, Axes], np.ndarray]) -> Callable[..., np.ndarray]:
    def kernel(x: np.ndarray, axes: Any = None, *, keepdims: int, noop_with_empty_axes: int) -> np.ndarray:
        chosen = _chosen_axes(x.ndim, () if axes is None else axes.ravel().tolist(), noop_with_empty_axes)
        if not chosen:
            return x
        return reduce(x, chosen) if keepdims else reduce(x, chosen).squeeze(chosen)

    return kernel


def _contents(combine: Callable[[Dim, Dim], Dim]) -> Callable[..., Any]:
    def contents(x: Value, axes: Value | None = None, *, keepdims: int, noop_with_empty_axes: int) -> Any:
        sizes, known = symbolic_array(x), known_axes(x, axes, noop_with_empty_axes)
        if sizes is None or known is None or sizes.size == 0:
            return None
        for axis in known:
            sizes = np.frompyfunc(combine, 2, 1).reduce(sizes, axis, keepdims=True)
        return sizes

    return contents


def _batch(batch: Batch) -> Any:
    """Where the node lists no axes, the batched one must."""
    x, axes = batch.node.operands[0], batch.node.input(1)
    if axes is not None and not (dims.at_least(dims.product(axes.dims), 1) or axes.shape == (0,)):
        return None
    if batch.node.attrs["noop_with_empty_axes"] or (axes is not None and axes.shape != (0,)):
        return leading(axis=1)(batch)
    if not batch.only(0):
        return None
    if x.rank == 0:
        return batch.apply({0: batch.aligned(0, 1), 1: [1]}, keepdims=0)
    return batch.apply({1: list(range(1, x.rank + 1))})


def _reduction(name: str, **fields: Any) -> None:
    register(name, infer=_infer_reduce, axes=reduction, batch=_batch, **fields)


# Pieces of gradients


def _kept(b: Builder, node: Node, reduced: Value) -> Value:
    """A value shaped like the node's output, made to broadcast against its input."""
    axes = node.input(1)
    if node.attrs["keepdims"] or axes is None or axes.shape == (0,):
        return b.adopt(reduced)
    return b.Unsqueeze(reduced, b.Reshape(axes, [-1]) if axes.shape == () else axes)


def _over_same_axes(node: Node, reduce: Callable[..., Value], x: Value) -> Value:
    return reduce(x, node.input(1), noop_with_empty_axes=node.attrs["noop_with_empty_axes"])


def _node_axes(node: Node) -> Axes | None:
    return known_axes(node.operands[0], node.input(1), node.attrs["noop_with_empty_axes"])


# The primitives


def _sum_gradient(b: Builder, node: Node, dy: Value) -> Value:
    return b.Expand(_kept(b, node, dy), shape_of(b, node.operands[0]))


def _mean_gradient(b: Builder, node: Node, dy: Value) -> Value:
    x, wide = node.operands[0], accumulator(dy.dtype)
    axes = _node_axes(node) if x.has_rank else None
    count: Any
    if axes is None:
        count = b.Size(x) / b.Max(b.Size(node.output), 1)
    else:
        count = functools.reduce(operator.mul, [size_of(b, x, axis) for axis in axes] or [1])
    share = b.Div(widen(b, _kept(b, node, dy)), cast(b, count, wide) if isinstance(count, Value) else count)
    return b.Expand(cast(b, share, dy.dtype), shape_of(b, x))


def _extreme_gradient(b: Builder, node: Node, dy: Value) -> Value:
    """Elements that tie share the gradient equally."""
    winners = cast(b, b.Equal(node.inputs[0], _kept(b, node, node.output)), accumulator(dy.dtype))
    share = widen(b, _kept(b, node, dy)) / _over_same_axes(node, b.ReduceSum, winners)
    return cast(b, winners * share, dy.dtype)


def _product_gradient(b: Builder, node: Node, dy: Value) -> Value:
    """Each element gets the product of the others, one axis at a time. Nothing is divided, so zeros are no trouble."""
    x, axes = node.operands[0], _node_axes(node)
    dx, partial = _kept(b, node, dy), b.adopt(x)
    for axis in range(x.rank) if axes is None else axes:
        others = b.CumProd(partial, axis, exclusive=1) * b.CumProd(partial, axis, exclusive=1, reverse=1)
        reduced = b.ReduceProd(partial, [axis])
        if axes is None:
            # An axis is among those given if reducing over them changes its size; for a size of 1 it is all the same.
            probe = _over_same_axes(node, b.ReduceSum, x)
            is_reduced = b.Equal(b.Shape(probe)[axis], 1)
            others, reduced = b.Where(is_reduced, others, 1), b.Where(is_reduced, reduced, partial)
        dx, partial = dx * others, reduced
    return dx if axes is not None else b.Expand(dx, shape_of(b, x))


_reduction(
    "ReduceSum", numpy="sum", kernel=_kernel(reductions.total), contents=_contents(operator.add), gradient=_sum_gradient
)
_reduction("ReduceMean", numpy="mean", kernel=_kernel(reductions.mean), gradient=_mean_gradient)
_reduction(
    "ReduceMax",
    numpy="max",
    kernel=_kernel(reductions.maximum),
    contents=_contents(dims.maximum),
    gradient=_extreme_gradient,
)
_reduction(
    "ReduceMin",
    numpy="min",
    kernel=_kernel(reductions.minimum),
    contents=_contents(dims.minimum),
    gradient=_extreme_gradient,
)
_reduction(
    "ReduceProd",
    numpy="prod",
    kernel=_kernel(reductions.product),
    contents=_contents(operator.mul),
    gradient=_product_gradient,
)


# The composites


def _expand_l2(b: Builder, x: Value, axes: Value | None = None, **attributes: int) -> Value:
    wide = widen(b, x) if is_float(x.dtype) else cast(b, x, FLOAT64)
    return cast(b, b.Sqrt(b.ReduceSum(wide * wide, axes, **attributes)), x.dtype)


def _l2_gradient(b: Builder, node: Node, dy: Value) -> Value:
    """A vector of zeros gets a zero gradient."""
    norm = _kept(b, node, node.output)
    return _kept(b, node, dy) * b.Div(node.inputs[0], b.Where(b.Equal(norm, 0), np.inf, norm))


def _expand_log_sum_exp(b: Builder, x: Value, axes: Value | None = None, *, keepdims: int, **rest: int) -> Value:
    shift = finite_or_zero(b, b.ReduceMax(x, axes, **rest))
    y = b.Log(b.ReduceSum(b.Exp(x - shift), axes, **rest)) + shift
    return y if keepdims else b.ReduceSum(y, axes, keepdims=0, **rest)  # drops the axes, whenever they become known


def _log_sum_exp_gradient(b: Builder, node: Node, dy: Value) -> Value:
    """The softmax. It is normalised afresh, since a large output has lost the digits that exp(x - y) would need."""
    shift = b.StopGradient(finite_or_zero(b, _kept(b, node, node.output)))
    weights = b.Exp(widen(b, node.operands[0]) - widen(b, shift))
    total = _over_same_axes(node, b.ReduceSum, weights)
    return _kept(b, node, dy) * cast(b, weights / b.Where(b.Equal(total, 0), 1, total), dy.dtype)


_reduction("ReduceL1", expand=lambda b, x, axes=None, **attributes: b.ReduceSum(b.Abs(x), axes, **attributes))
_reduction("ReduceL2", expand=_expand_l2, gradient=_l2_gradient)
_reduction("ReduceSumSquare", expand=in_float32(lambda b, x, axes=None, **rest: b.ReduceSum(x * x, axes, **rest)))
_reduction("ReduceLogSum", expand=in_float32(lambda b, x, axes=None, **rest: b.Log(b.ReduceSum(x, axes, **rest))))
_reduction("ReduceLogSumExp", expand=in_float32(_expand_log_sum_exp), gradient=_log_sum_exp_gradient)


# ArgMax and ArgMin


def _arg_shape(shape: Sequence[Dim], axis: int, keepdims: int) -> tuple[Dim, ...]:
    axis = shapes.axis_index(axis, len(shape))
    if shape[axis] == 0:
        raise Error(f"axis {axis} is empty, so it has no element to point at")
    return reduced_shape(shape, (axis,), keepdims)


def _infer_arg(x: Value, *, axis: int, keepdims: int, select_last_index: int) -> TensorType:
    return TensorType(INT64, _arg_shape(x.dims, axis, keepdims) if x.has_rank else None)


def _arg(largest: bool, x: np.ndarray, *, axis: int, keepdims: int, select_last_index: int) -> np.ndarray:
    def locate(block: np.ndarray) -> np.ndarray:
        if select_last_index:
            return x.shape[axis] - 1 - reductions.first_extreme(np.flip(block, axis), axis, largest)
        return reductions.first_extreme(block, axis, largest)

    shape, axes = _arg_shape(x.shape, axis, keepdims), (axis % x.ndim,)
    return reductions.along(locate, x, axes, reduced_shape(x.shape, axes), INT64).reshape(shape)  # type: ignore[arg-type]


register(
    "ArgMax",
    numpy="argmax",
    infer=_infer_arg,
    kernel=functools.partial(_arg, True),
    gradient=DISCRETE,
    axes=along_an_axis,
)
register(
    "ArgMin",
    numpy="argmin",
    infer=_infer_arg,
    kernel=functools.partial(_arg, False),
    gradient=DISCRETE,
    axes=along_an_axis,
)
