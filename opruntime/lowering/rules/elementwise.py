"""Elementwise operators, as expressions."""

import functools
import math
from collections.abc import Callable

import numpy as np

from opruntime.codegen import functions
from opruntime.ir import Node, dims
from opruntime.ir.types import BFLOAT16, BOOL, FLOAT32, FLOAT64, HALVES
from opruntime.lowering.context import Lowering
from opruntime.lowering.expressions import Expression, Pending, apply, load, scalar
from opruntime.lowering.registry import ELEMENTS, FLOATS, NUMBERS, lowers, unless

_COMPARABLE = ELEMENTS - {BFLOAT16}  # which generated code only moves and casts
_INTEGERS = NUMBERS - FLOATS


def _elementwise(name: str, dtypes: frozenset[np.dtype], build: Callable[..., Expression] | str) -> None:
    """`build` makes the expression from the inputs' expressions, or names the instruction that does."""
    make = functools.partial(apply, build) if isinstance(build, str) else build

    @lowers(name, dtypes=dtypes, kind="elementwise")
    def rule(r: Lowering, node: Node) -> Pending:
        sizes = node.output.dims
        return Pending(make(*[r.expression(value, sizes) for value in node.operands]), sizes)


def _across(op: str) -> Callable[..., Expression]:
    return lambda *expressions: functools.reduce(functools.partial(apply, op), expressions)


for _name, _op in {
    "Add": "add",
    "Sub": "subtract",
    "Mul": "multiply",
    "Div": "divide",
    "Neg": "negate",
    "Abs": "abs",
}.items():
    _elementwise(_name, NUMBERS, _op)
for _name, _op in {"Sqrt": "sqrt", "Floor": "floor", "Ceil": "ceil", "Round": "round"}.items():
    _elementwise(_name, FLOATS, _op)
for _op in functions.UNARY:
    _elementwise(_op.capitalize(), FLOATS, _op)
for _name in ("And", "Or", "Xor", "Not"):
    _elementwise(_name, frozenset({BOOL}), _name.lower())
    _elementwise(f"Bitwise{_name}", _INTEGERS, _name.lower())
for _name, _op in {"Equal": "equal", "Less": "less", "LessOrEqual": "less_or_equal", "Where": "where"}.items():
    _elementwise(_name, _COMPARABLE, _op)
_elementwise("Greater", _COMPARABLE, lambda a, b: apply("less", b, a))
_elementwise("GreaterOrEqual", _COMPARABLE, lambda a, b: apply("less_or_equal", b, a))
_elementwise("IsNaN", FLOATS | {BOOL}, lambda x: apply("differ", x, x))
_elementwise("Sign", NUMBERS, "sign")
_elementwise("Max", NUMBERS, _across("maximum"))
_elementwise("Min", NUMBERS, _across("minimum"))
_elementwise("Reciprocal", FLOATS, lambda x: apply("divide", scalar(1, x.dtype), x))
_elementwise("Relu", NUMBERS, lambda x: apply("at_least", x, scalar(0, x.dtype)))


@lowers("Mod", dtypes=NUMBERS, kind="elementwise")
def _mod(r: Lowering, node: Node) -> Pending:
    a, b = (r.expression(value, node.output.dims) for value in node.operands)
    return Pending(apply("remainder" if node.attrs["fmod"] else "modulo", a, b), node.output.dims)


@lowers("IsInf", dtypes=FLOATS | {BOOL}, kind="elementwise")
def _is_infinite(r: Lowering, node: Node) -> Pending:
    x, sizes = node.operands[0], node.output.dims
    expression = r.expression(x, sizes)
    ends = (
        math.inf if node.attrs["detect_positive"] else math.nan,
        -math.inf if node.attrs["detect_negative"] else math.nan,
    )
    return Pending(apply("or", *(apply("equal", expression, r.number(end, x.dtype, sizes)) for end in ends)), sizes)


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


def _has_exponent_of_its_dtype(node: Node) -> bool:
    """Or one that the base's dtype holds exactly."""
    x, exponent = node.operands
    is_exact = exponent.const is not None and np.array_equal(exponent.const.astype(x.dtype), exponent.const)
    return x.dtype in FLOATS and (is_exact or exponent.dtype in (x.dtype, FLOAT32))


@lowers(
    "Pow",
    dtypes=ELEMENTS,
    refuses=unless(_has_exponent_of_its_dtype, "the base is no float that holds the exponent exactly"),
    kind="elementwise",
)
def _power(r: Lowering, node: Node) -> Pending:
    sizes = node.output.dims
    exponent, x = _small_exponent(node), r.expression(node.operands[0], sizes)
    if exponent is None:
        return Pending(apply("power", x, r.expression(node.operands[1], sizes).cast(x.dtype)), sizes)
    if abs(exponent) == 0.5:  # unlike a square root, these powers take -0 and -inf for their magnitudes
        is_own_double = apply("equal", apply("add", x, x), x)
        x = apply("where", is_own_double, apply("abs", x), x)
        x = apply("sqrt", x)
    if exponent < 0:  # before a square, which might overflow where its reciprocal does not vanish
        x = apply("divide", scalar(1, x.dtype), x)
    return Pending(_across("multiply")(*[x] * math.ceil(abs(exponent))), node.output.dims)
