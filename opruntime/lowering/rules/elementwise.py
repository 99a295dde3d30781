"""Elementwise operators and reductions, as expressions."""

import functools
import math
from collections.abc import Callable

import numpy as np

from opruntime.codegen.fusion import FLOAT32_FUNCTIONS
from opruntime.ir import Node, Value, dims, shapes
from opruntime.ir.types import BFLOAT16, BOOL, FLOAT32, FLOAT64, HALVES, INT64
from opruntime.lowering.context import Lowering
from opruntime.lowering.expressions import Expression, Pending, apply, load, scalar
from opruntime.lowering.registry import ELEMENTS, FLOATS, NUMBERS, lowers, unless
from opruntime.lowering.requirements import MISFIT
from opruntime.lowering.views import View

_COMPARABLE = ELEMENTS - {BFLOAT16}  # which generated code only moves and casts
_LONG_REDUCTION = 1 << 14  # elements from which a reduction to one number is shared among threads


def _elementwise(name: str, dtypes: frozenset[np.dtype], build: Callable[..., Expression] | str) -> None:
    """`build` makes the expression from the inputs' expressions, or names the instruction that does."""
    make = functools.partial(apply, build) if isinstance(build, str) else build

    @lowers(name, dtypes=dtypes, kind="elementwise")
    def rule(r: Lowering, node: Node) -> Pending:
        sizes = node.output.dims
        return Pending(make(*[r.expression(value, sizes) for value in node.operands]), sizes)


def _across(op: str) -> Callable[..., Expression]:
    return lambda *expressions: functools.reduce(functools.partial(apply, op), expressions)


for _name, _op in {"Add": "add", "Sub": "subtract", "Mul": "multiply", "Neg": "negate", "Abs": "abs"}.items():
    _elementwise(_name, NUMBERS, _op)
for _name, _op in {"Div": "divide", "Sqrt": "sqrt", "Floor": "floor", "Ceil": "ceil", "Round": "round"}.items():
    _elementwise(_name, FLOATS, _op)
for _op in FLOAT32_FUNCTIONS:
    _elementwise(_op.capitalize(), frozenset({FLOAT32}), _op)
for _name in ("And", "Or", "Xor", "Not"):
    _elementwise(_name, frozenset({BOOL}), _name.lower())
for _name, _op in {"Equal": "equal", "Less": "less", "LessOrEqual": "less_or_equal", "Where": "where"}.items():
    _elementwise(_name, _COMPARABLE, _op)
_elementwise("Greater", _COMPARABLE, lambda a, b: apply("less", b, a))
_elementwise("GreaterOrEqual", _COMPARABLE, lambda a, b: apply("less_or_equal", b, a))
_elementwise("IsNaN", FLOATS | {BOOL}, lambda x: apply("differ", x, x))
_elementwise("Sign", FLOATS, "sign")
_elementwise("Max", NUMBERS, _across("maximum"))
_elementwise("Min", NUMBERS, _across("minimum"))
_elementwise("Reciprocal", FLOATS, lambda x: apply("divide", scalar(1, x.dtype), x))
_elementwise("Relu", NUMBERS, lambda x: apply("at_least", x, scalar(0, x.dtype)))


def _rounds_once(node: Node) -> bool:
    """Generated code reaches the 16-bit floats by way of float32."""
    return node.operands[0].dtype != FLOAT64 or node.output.dtype not in HALVES


@lowers("Cast", dtypes=ELEMENTS, refuses=unless(_rounds_once, "a cast from float64 to 16 bits"), kind="elementwise")
def _cast(r: Lowering, node: Node) -> Pending:
    return Pending(r.expression(node.operands[0], node.output.dims).cast(node.output.dtype), node.output.dims)


@lowers("Clip", dtypes=NUMBERS, kind="elementwise")
def _clip(r: Lowering, node: Node) -> Pending:
    sizes = node.output.dims
    expression = r.expression(node.operands[0], sizes)
    for limit, quick, general in ((node.input(1), "at_least", "maximum"), (node.input(2), "at_most", "minimum")):
        if limit is not None:
            view = r.view(limit).permute([])
            r.require(r.assumptions.equal(dims.product(limit.dims), 1), "a limit is not one number")
            is_number = limit.const is not None and not np.isnan(limit.const).any()
            expression = apply(quick if is_number else general, expression, load(r.broadcast(view, sizes)))
    return Pending(expression, sizes)


def _small_exponent(node: Node) -> float | None:
    exponent = node.operands[1].const
    if exponent is None or exponent.size != 1 or exponent.item() not in (-2, -1, -0.5, 0.5, 1, 2, 3, 4):
        return None
    return float(exponent.item())


@lowers(
    "Pow",
    data_inputs=1,
    refuses=unless(
        lambda node: _small_exponent(node) is not None,
        "the exponent is not one constant among -2, -1, -0.5, 0.5, 1, 2, 3 and 4",
    ),
    kind="elementwise",
)
def _power(r: Lowering, node: Node) -> Pending:
    exponent, x = _small_exponent(node), r.expression(node.operands[0], node.output.dims)
    assert exponent is not None
    if abs(exponent) == 0.5:  # unlike a square root, these powers take -0 and -inf for their magnitudes
        is_own_double = apply("equal", apply("add", x, x), x)
        x = apply("where", is_own_double, apply("abs", x), x)
        x = apply("sqrt", x)
    if exponent < 0:  # before a square, which might overflow where its reciprocal does not vanish
        x = apply("divide", scalar(1, x.dtype), x)
    return Pending(_across("multiply")(*[x] * math.ceil(abs(exponent))), node.output.dims)


def _reduce(r: Lowering, op: str, x: Value, axes: tuple[int, ...]) -> View:
    pending = Pending(r.expression(x, x.dims), x.dims)
    moving = [axis for axis in range(x.rank) if x.dims[axis] != 1]
    if len(moving) > 1 and set(moving) <= set(axes) and r.estimate(dims.product(x.dims)) >= _LONG_REDUCTION:
        rows = r.reduce(op, pending, max(pending.expression.loads, key=lambda v: len(v.moving_axes)).order[-1:])
        pending = Pending(load(rows), rows.dims)
    return r.reduce(op, pending, axes)


def _without_reduced_axes(r: Lowering, view: View, output: Value) -> View:
    reshaped = view.reshape(output.dims)
    r.require(reshaped is not None and r.assumptions.equal(view.size, dims.product(output.dims)), MISFIT)
    assert reshaped is not None
    return reshaped


_unless_axes_are_known = unless(
    lambda node: all(axes.const is not None for axes in node.operands[1:]), "its axes are only known in a run"
)


@lowers("ReduceSum", dtypes=FLOATS | {INT64}, data_inputs=1, refuses=_unless_axes_are_known, kind="reduction")
@lowers("ReduceMean", "ReduceMax", "ReduceMin", data_inputs=1, refuses=_unless_axes_are_known, kind="reduction")
def _reduction(r: Lowering, node: Node) -> View:
    x, listed = node.operands[0], node.input(1)
    axes = shapes.axis_indices(listed.items if listed else (), x.rank)  # type: ignore[arg-type]
    if not axes and not node.attrs["noop_with_empty_axes"]:
        axes = tuple(range(x.rank))
    view = _reduce(r, {"ReduceMax": "largest", "ReduceMin": "smallest"}.get(node.op.name, "sum"), x, axes)
    if node.op.name == "ReduceMean":
        count = scalar(dims.product(x.dims[axis] for axis in axes), x.dtype)
        view = r.compute(Pending(apply("divide", load(view), count), view.dims))
    return _without_reduced_axes(r, view, node.output)


@lowers("SumToShape", data_inputs=1, kind="reduction")
def _sum_to_shape(r: Lowering, node: Node) -> View:
    x, target = node.operands[0], node.output.dims
    aligned = (1,) * (x.rank - len(target)) + target
    axes = tuple(axis for axis, size in enumerate(aligned) if size == 1 or not r.assumptions.equal(size, x.dims[axis]))
    r.require(len(aligned) == x.rank and all(r.assumptions.equal(aligned[axis], 1) for axis in axes), MISFIT)
    view = _reduce(r, "sum", x, axes) if axes else r.view(x)
    return view.restride(target, view.strides[x.rank - len(target) :])
