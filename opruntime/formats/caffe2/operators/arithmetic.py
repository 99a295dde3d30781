"""Elementwise operators, sums and matrix products."""

import functools
from typing import Any

import numpy as np

from opruntime.errors import Error
from opruntime.formats.caffe2.arguments import Arguments
from opruntime.formats.caffe2.derivatives import gradient_from_output, shaped_like, translates_with_gradient
from opruntime.formats.caffe2.operators.layers import as_matrix
from opruntime.formats.caffe2.table import MANY, PASSES, Call, Gradient, translates
from opruntime.ir import Value, dims, shapes
from opruntime.ops.common import cast, check_broadcasts


def _activation(name: str, **defaults: float) -> None:
    """An activation that may run in place, since its gradient reads only its output."""

    def attributes(call: Call) -> dict[str, float]:
        return {key: call.args.number(key, default) for key, default in defaults.items()}

    def gradient(call: Call, y: Value, dy: Value) -> Value:
        if attributes(call).get("alpha", 0) < 0:
            raise Error("with a negative alpha, the output does not tell which side of zero the input was on")
        return gradient_from_output(call.b, name, y, dy, **attributes(call))

    translates(name, keeps_rank=True, gradient=Gradient(f"{name}Gradient", "y0 dy0"))(
        lambda call, x: getattr(call.b, name)(x, **attributes(call))
    )
    translates(f"{name}Gradient", inputs=(2, 2), keeps_rank=True)(gradient)


_activation("Relu")
_activation("Sigmoid")
_activation("Tanh")
_activation("Exp")
_activation("LeakyRelu", alpha=0.01)


@translates_with_gradient("Abs", "Log", "Sqrt", "Sqr", reads="x0 dy0", keeps_rank=True)
def _function(call: Call, x: Value) -> Value:
    return x * x if call.type == "Sqr" else getattr(call.b, call.type)(x)


@translates_with_gradient("Pow", reads="x0 dy0", keeps_rank=True)
def _power(call: Call, x: Value) -> Value:
    return x ** call.args.number("exponent")


@translates("Negative", keeps_rank=True, gradient=Gradient("Negative", "dy0"))
def _negative(call: Call, x: Value) -> Value:
    return -x


@translates("Scale", keeps_rank=True, gradient=Gradient("Scale", "dy0"))
def _scale(call: Call, x: Value) -> Value:
    return x * call.args.number("scale", 1)


@translates("Clip", keeps_rank=True, gradient=Gradient("ClipGradient", "y0 dy0"))
def _clip(call: Call, x: Value) -> Value:
    return call.b.Clip(x, call.args.number("min", None), call.args.number("max", None))


@translates("ClipGradient", inputs=(2, 2), keeps_rank=True)
def _clip_gradient(call: Call, y: Value, dy: Value) -> Value:
    inside = (y > call.args.number("min", -np.inf)) & (y < call.args.number("max", np.inf))
    return call.b.Where(inside, shaped_like(call.b, dy, y), 0)


@translates_with_gradient("Cast", reads="x0 dy0", keeps_rank=True)
def _cast(call: Call, x: Value) -> Value:
    return cast(call.b, x, call.args.dtype("to"))


def lined_up(call: Call, left: Value, right: Value) -> Value:
    """Under `broadcast=1`, the right operand with trailing axes added so that its first meets the left's `axis`."""
    args = call.args
    if not args.integer("broadcast", 0):
        if "axis" in args or "axis_str" in args:
            raise Error("axis and axis_str need broadcast=1")
        return right
    axis = args.integer("axis", -1)
    if "axis_str" in args:
        if len(letter := args.text("axis_str")) != 1 or letter not in args.order:
            raise Error(f"axis_str must be one of the letters of {args.order}, not {letter!r}")
        axis = args.order.index(letter)
    if axis != -1 and not all(size == 1 for size in right.dims):
        trailing = left.rank - axis - right.rank
        if axis < 0 or trailing < 0:
            raise Error(f"{shapes.describe(right.dims)} does not fit {shapes.describe(left.dims)} from axis {axis}")
        right = call.b.Unsqueeze(right, list(range(-trailing, 0))) if trailing else right
    if left.has_rank and right.has_rank:
        check_broadcasts(right.dims, left.dims)
    return right


def _operand_ranks(type_: str, args: Arguments) -> list[int | None]:
    return [None, 1 if "axis" in args or "axis_str" in args else None]


_BINARY: dict[str, Any] = {
    "writes": (0, 1),
    "inputs": (2, 2),
    "keeps_rank": True,
    "ranks": _operand_ranks,
    "weighted": lambda args: bool(args.integer("broadcast", 0)),
}


@translates_with_gradient("Add", "Sub", "Mul", reads="dy0 x0 x1", **_BINARY)
@translates_with_gradient("Div", reads="dy0 x0 x1 y0", **_BINARY)
def _binary(call: Call, left: Value, right: Value) -> Value:
    return getattr(call.b, call.type)(left, lined_up(call, left, right))


@translates("Sum", inputs=(1, MANY), keeps_rank=True, gradient=PASSES)
def _sum(call: Call, first: Value, *others: Value) -> Value:
    return functools.reduce(call.b.Add, [shaped_like(call.b, x, first) for x in others], first)


@translates("Max", "Min", inputs=(1, MANY), keeps_rank=True)
def _extreme(call: Call, first: Value, *others: Value) -> Value:
    return getattr(call.b, call.type)(first, *(shaped_like(call.b, x, first) for x in others))


@translates("WeightedSum", inputs=(2, MANY))
def _weighted_sum(call: Call, *pairs: Value) -> Value:
    if len(pairs) % 2:
        raise Error("its inputs must be pairs of a tensor and its weight")
    return _sum(call, *(x * one_number(call, weight) for x, weight in zip(pairs[::2], pairs[1::2])))


def one_number(call: Call, x: Value) -> Value:
    if x.has_rank and dims.differ(dims.product(x.dims), 1):
        raise Error(f"{x.name!r} must be one number, but is {x.type}")
    return call.b.Reshape(x, np.zeros(0, np.int64))


@translates_with_gradient("SumElements", "SumSqrElements", reads="x0 dy0")
def _sum_elements(call: Call, x: Value) -> Value:
    reduce = call.b.ReduceMean if call.args.integer("average", 0) else call.b.ReduceSum
    return reduce(x if call.type == "SumElements" else x * x, keepdims=0)


@translates_with_gradient("MatMul", reads="x0 x1 dy0", writes=(0, 1), inputs=(2, 2))
def _matmul(call: Call, left: Value, right: Value) -> Value:
    b, args = call.b, call.args
    left, right = as_matrix(b, left, args.integer("axis_a", 1)), as_matrix(b, right, args.integer("axis_b", 1))
    return b.Gemm(left, right, transA=args.integer("trans_a", 0), transB=args.integer("trans_b", 0))


@translates_with_gradient("BatchMatMul", reads="x0 x1 dy0", writes=(0, 1), inputs=(2, 2))
def _batch_matmul(call: Call, *operands: Value) -> Value:
    flags = (call.args.integer(name, 0) for name in ("trans_a", "trans_b"))
    return call.b.MatMul(*(x.mT if flag and x.rank > 1 else x for x, flag in zip(operands, flags)))
