"""Functions of one tensor, element by element. Each gradient rule reads (builder, x, y, dy)."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from opruntime.ir import dims, register
from opruntime.kernels import elementwise
from opruntime.kernels.elementwise import formula, threaded
from opruntime.ops import axes as mappings
from opruntime.ops.common import same_type
from opruntime.ops.elementwise.common import STEPWISE, on_sizes, unary_gradient


def _smooth(name: str, function: Callable[..., Any], gradient: Callable[..., Any], **fields: Any) -> None:
    register(
        name, infer=same_type, kernel=function, gradient=unary_gradient(gradient), axes=mappings.elementwise, **fields
    )


def _ufunc(name: str, ufunc: np.ufunc, gradient: Callable[..., Any], **fields: Any) -> None:
    _smooth(name, threaded(ufunc), gradient, numpy=ufunc.__name__, **fields)


_ufunc("Neg", np.negative, lambda b, x, y, dy: b.Neg(dy), contents=on_sizes(operator.neg))
_ufunc(
    "Abs",
    np.absolute,
    lambda b, x, y, dy: dy * b.Sign(x),
    contents=on_sizes(lambda size: dims.maximum(size, -size)),
)
_ufunc("Reciprocal", np.reciprocal, lambda b, x, y, dy: -(b.Mul(dy, y) * y))
_ufunc("Sqrt", np.sqrt, lambda b, x, y, dy: dy / b.Mul(y, 2))
_ufunc("Exp", np.exp, lambda b, x, y, dy: b.Mul(dy, y))
_ufunc("Expm1", np.expm1, lambda b, x, y, dy: dy * b.Exp(x))
_ufunc("Log", np.log, lambda b, x, y, dy: b.Div(dy, x))
_ufunc("Log1p", np.log1p, lambda b, x, y, dy: dy / b.Add(x, 1))
_smooth(
    "Erf",
    formula(elementwise.erf),
    lambda b, x, y, dy: dy * (b.Exp(-b.Mul(x, x)) * (2 / math.sqrt(math.pi))),
    numpy="erf",
)

_ufunc("Sin", np.sin, lambda b, x, y, dy: dy * b.Cos(x))
_ufunc("Cos", np.cos, lambda b, x, y, dy: -(dy * b.Sin(x)))
_ufunc("Tan", np.tan, lambda b, x, y, dy: dy * (1 + b.Mul(y, y)))
_ufunc("Asin", np.arcsin, lambda b, x, y, dy: dy / b.Sqrt(b.Sub(1, x) * b.Add(1, x)))
_ufunc("Acos", np.arccos, lambda b, x, y, dy: -(dy / b.Sqrt(b.Sub(1, x) * b.Add(1, x))))
_ufunc("Atan", np.arctan, lambda b, x, y, dy: dy / (1 + b.Mul(x, x)))

_ufunc("Sinh", np.sinh, lambda b, x, y, dy: dy * b.Cosh(x))
_ufunc("Cosh", np.cosh, lambda b, x, y, dy: dy * b.Sinh(x))
_ufunc("Asinh", np.arcsinh, lambda b, x, y, dy: dy / b.Sqrt(b.Mul(x, x) + 1))
_ufunc("Acosh", np.arccosh, lambda b, x, y, dy: dy / b.Sqrt(b.Sub(x, 1) * b.Add(x, 1)))
_ufunc("Atanh", np.arctanh, lambda b, x, y, dy: dy / (b.Sub(1, x) * b.Add(1, x)))

# These gradients read only the output, so a backward pass need not keep the input.
_smooth("Relu", threaded(elementwise.relu), lambda b, x, y, dy: b.Where(b.LessOrEqual(y, 0), 0, dy))
_smooth("Sigmoid", formula(elementwise.sigmoid), lambda b, x, y, dy: dy * (y * b.Sub(1, y)), numpy="expit")
_ufunc("Tanh", np.tanh, lambda b, x, y, dy: dy * (1 - b.Mul(y, y)))

for _name, _steps in {"Sign": np.sign, "Floor": np.floor, "Ceil": np.ceil, "Round": np.rint}.items():
    register(
        _name,
        infer=same_type,
        kernel=threaded(_steps),
        gradient=STEPWISE,
        numpy=_steps.__name__,
        axes=mappings.elementwise,
    )
