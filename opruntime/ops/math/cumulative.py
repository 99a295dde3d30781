"""Running sums and products along an axis, and the linear recurrence that their gradients need."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from opruntime.errors import Error
from opruntime.ir import Attribute, Builder, Node, Parameter, Schema, Type, Value, dims, register, shapes
from opruntime.ir.schema import FLOATS, INTEGERS
from opruntime.ir.types import BOOL, FLOAT64, INT64
from opruntime.kernels import memory, reductions
from opruntime.kernels.precision import accumulator, widened
from opruntime.ops.batching import leading
from opruntime.ops.common import cast
from opruntime.ops.elementwise.common import finite_or_zero, in_float32, same_type_with_axis, unary_gradient

_SHORTEST_RUN, _SMALLEST_SLICE = 16, 200  # adjacent elements, and elements in all, that repay a call for each slice


def _infer_along_axis(x: Value, axis: Value, **_: Any) -> Type:
    if axis.has_rank and dims.differ(dims.product(axis.dims), 1):
        raise Error("axis must be one number")
    if x.has_rank and axis.const is not None:
        shapes.axis_index(axis.const.item(), x.rank)
    return x.type


def _in_scan_order(x: np.ndarray, axis: int, reverse: int) -> np.ndarray:
    """A view of x whose first axis runs the way that the scan does."""
    return x.swapaxes(0, axis)[:: -1 if reverse else 1]


def _running(ufunc: np.ufunc) -> Callable[..., np.ndarray]:
    def kernel(x: np.ndarray, axis: np.ndarray, *, exclusive: int, reverse: int) -> np.ndarray:
        index = shapes.axis_index(axis.item(), x.ndim)
        # `accumulate` takes one element at a time, so across an outer axis it is quicker to combine whole slices.
        is_wide = math.prod(x.shape[index + 1 :]) >= _SHORTEST_RUN and x.size > _SMALLEST_SLICE * x.shape[index]

        def scan(block: np.ndarray) -> np.ndarray:
            y = memory.empty(block.shape, accumulator(x.dtype))
            source, target = _in_scan_order(block, index, reverse), _in_scan_order(y, index, reverse)
            if exclusive:
                target[:1] = ufunc.identity
                source, target = source[:-1], target[1:]
            if is_wide:
                target[:1] = source[:1]
                for before, term, total in zip(target, source[1:], target[1:]):
                    ufunc(before, term, out=total, dtype=y.dtype)
            else:
                ufunc.accumulate(source, 0, y.dtype, target)
            return y

        if is_wide:
            return scan(x).astype(x.dtype, copy=False)
        return reductions.along(scan, x, (index,), x.shape, x.dtype)

    return kernel


def _previous(b: Builder, x: Value, axis: Any, reverse: int, fill: float = 0) -> Value:
    """Each element's predecessor in the order of the scan, and `fill` for the first."""
    return b.Pad(x, [-1, 1] if reverse else [1, -1], fill, b.Reshape(axis, [1]))


def _sum_onward(b: Builder, factors: Value, terms: Value, axis: Any, reverse: int) -> Value:
    """The adjoint of a recurrence with these factors: one that runs the other way."""
    backward = int(not reverse)
    return b.LinearRecurrence(_previous(b, factors, axis, backward), terms, axis, reverse=backward)


def _scan_by_doubling(b: Builder, states: list[Value], axis: Any, reverse: int, join: Callable[..., Any]) -> Value:
    """A scan as a standard Loop of log n rounds, each of which doubles the span that an element covers.

    `join(body, earlier, *states)` gives the next states, where `earlier(x, fill)` is x as it stands one span back.
    The result is the first state.
    """
    axes, shape = cast(b, b.Reshape(axis, [1]), INT64), b.Shape(states[0])
    length = b.Gather(shape, axes)
    body = b.subgraph()
    body.input("round", INT64, [])
    body.input("unfinished", BOOL, [])
    span = body.input("span", INT64, [1])
    carried = [body.input(f"state_{i}", x.type) for i, x in enumerate(states)]

    def earlier(x: Value, fill: float) -> Value:
        padded = body.Pad(x, span * ([0, 1] if reverse else [1, 0]), fill, axes)
        start = span if reverse else span * 0
        return body.Reshape(body.Slice(padded, start, start + length, axes), body.Shape(x), allowzero=1)

    step = body.finish([body.Squeeze(span * 2 < length, [0]), span * 2, *join(body, earlier, *carried)])
    y = b.Loop(None, b.Squeeze(length > 1, [0]), np.ones(1, INT64), *states, body=step)[1]
    return b.Reshape(y, shape, allowzero=1)


# CumSum and CumProd


def _sum_gradient(b: Builder, node: Node, dy: Value) -> Value:
    return b.CumSum(dy, node.inputs[1], exclusive=node.attrs["exclusive"], reverse=int(not node.attrs["reverse"]))


def _product_gradient(b: Builder, node: Node, dy: Value) -> Value:
    """Nothing is divided by x, so this holds at zeros too, and to any order."""
    (x, axis), reverse = node.operands, node.attrs["reverse"]
    if node.attrs["exclusive"]:
        dy = _previous(b, dy, axis, not reverse)
    return b.CumProd(x, axis, exclusive=1, reverse=reverse) * _sum_onward(b, x, dy, axis, reverse)


def product_by_doubling(b: Builder, x: Value, axis: Value, *, exclusive: int, reverse: int) -> Value:
    """CumProd for opsets that lack it."""
    factors = _previous(b, x, axis, reverse, 1) if exclusive else x
    return _scan_by_doubling(b, [factors], axis, reverse, lambda body, earlier, y: [y * earlier(y, 1)])


register(
    "CumSum",
    numpy="cumsum",
    infer=_infer_along_axis,
    kernel=_running(np.add),
    gradient=_sum_gradient,
    batch=leading(axis=1),
)
register(
    "CumProd",
    numpy="cumprod",
    infer=_infer_along_axis,
    kernel=_running(np.multiply),
    gradient=_product_gradient,
    batch=leading(axis=1),
)


# LogCumSumExp


def _log_sum(x: np.ndarray, *, axis: int) -> np.ndarray:
    axes = (shapes.axis_index(axis, x.ndim),)
    return reductions.along(
        lambda block: np.logaddexp.accumulate(block.astype(FLOAT64), axis), x, axes, x.shape, x.dtype
    )


def _log_sum_gradient(b: Builder, x: Value, y: Value, dy: Value, *, axis: int) -> Value:
    """Both exponentials are at most one, so nothing overflows. A prefix of only -inf gets a zero gradient."""
    finite = b.Where(b.Equal(y, -np.inf), 0, y)
    decay = b.Exp(_previous(b, y, axis, False, -np.inf) - finite)
    return b.Exp(x - finite) * _sum_onward(b, decay, dy, axis, False)


def _export_log_sum(b: Builder, x: Value, *, axis: int) -> Value:
    """For runtimes without opset 29."""

    def join(body: Builder, earlier: Callable[..., Value], y: Value) -> list[Value]:
        other = earlier(y, -np.inf)
        shift = finite_or_zero(body, body.Max(y, other))
        return [body.Log(body.Exp(y - shift) + body.Exp(other - shift)) + shift]

    return _scan_by_doubling(b, [x], axis, False, join)


register(
    "LogCumSumExp",
    infer=same_type_with_axis,
    kernel=_log_sum,
    gradient=unary_gradient(in_float32(_log_sum_gradient)),
    export=in_float32(_export_log_sum),
    batch=leading(axis="axis"),
)


# LinearRecurrence


@widened
def _recurrence(factors: np.ndarray, terms: np.ndarray, axis: np.ndarray, *, reverse: int) -> np.ndarray:
    shapes.same_shape(factors.shape, terms.shape, "the shapes of A and B")
    index, result = shapes.axis_index(axis.item(), terms.ndim), terms.astype(FLOAT64)
    a, y = _in_scan_order(factors.astype(FLOAT64), index, reverse), _in_scan_order(result, index, reverse)
    span = 1  # of the terms that each element has taken in; doubling it makes log n steps of n
    while span < len(y):
        y[span:] += a[span:] * y[:-span]
        a[span:] *= a[:-span]
        span *= 2
    return result.astype(terms.dtype, copy=False)


def _recurrence_gradient(b: Builder, node: Node, dy: Value) -> tuple[Value, Value]:
    (factors, _, axis), reverse = node.operands, node.attrs["reverse"]
    d_terms = _sum_onward(b, factors, dy, axis, reverse)
    return d_terms * _previous(b, node.output, axis, reverse), d_terms


def _export_recurrence(b: Builder, factors: Value, terms: Value, axis: Value, *, reverse: int) -> Value:
    def join(body: Builder, earlier: Callable[..., Value], y: Value, a: Value) -> list[Value]:
        return [y + a * earlier(y, 0), a * earlier(a, 0)]

    return _scan_by_doubling(b, [terms, factors], axis, reverse, join)


register(
    "LinearRecurrence",
    Schema(
        "Y[t] = A[t] * Y[t - 1] + B[t] along an axis, from Y[0] = B[0]. With `reverse` it starts from the end.",
        inputs=(Parameter("A", FLOATS, "T"), Parameter("B", FLOATS, "T"), Parameter("axis", INTEGERS)),
        outputs=(Parameter("Y"),),
        attributes={"reverse": Attribute("int", 0)},
    ),
    infer=lambda factors, terms, axis, **_: _infer_along_axis(terms, axis),
    kernel=_recurrence,
    gradient=_recurrence_gradient,
    export=_export_recurrence,
    batch=leading((0, 1), axis=2),
)
