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


_smooth("Neg", threaded(np.negative), lambda b, x, y, dy: b.Neg(dy), contents=on_sizes(operator.neg))
_smooth(
    "Abs",
    threaded(np.absolute),
    lambda b, x, y, dy: dy * b.Sign(x),
    contents=on_sizes(lambda size: dims.maximum(size, -size)),
)
_smooth("Reciprocal", threaded(np.reciprocal), lambda b, x, y, dy: -(b.Mul(dy, y) * y))
_smooth("Sqrt", threaded(np.sqrt), lambda b, x, y, dy: dy / b.Mul(y, 2))
_smooth("Exp", threaded(np.exp), lambda b, x, y, dy: b.Mul(dy, y))
_smooth("Expm1", threaded(np.expm1), lambda b, x, y, dy: dy * b.Exp(x))
_smooth("Log", threaded(np.log), lambda b, x, y, dy: b.Div(dy, x))
_smooth("Log1p", threaded(np.log1p), lambda b, x, y, dy: dy / b.Add(x, 1))
_smooth("Erf", formula(elementwise.erf), lambda b, x, y, dy: dy * (b.Exp(-b.Mul(x, x)) * (2 / math.sqrt(math.pi))))

_smooth("Sin", threaded(np.sin), lambda b, x, y, dy: dy * b.Cos(x))
_smooth("Cos", threaded(np.cos), lambda b, x, y, dy: -(dy * b.Sin(x)))
_smooth("Tan", threaded(np.tan), lambda b, x, y, dy: dy * (1 + b.Mul(y, y)))
_smooth("Asin", threaded(np.arcsin), lambda b, x, y, dy: dy / b.Sqrt(b.Sub(1, x) * b.Add(1, x)))
_smooth("Acos", threaded(np.arccos), lambda b, x, y, dy: -(dy / b.Sqrt(b.Sub(1, x) * b.Add(1, x))))
_smooth("Atan", threaded(np.arctan), lambda b, x, y, dy: dy / (1 + b.Mul(x, x)))

_smooth("Sinh", threaded(np.sinh), lambda b, x, y, dy: dy * b.Cosh(x))
_smooth("Cosh", threaded(np.cosh), lambda b, x, y, dy: dy * b.Sinh(x))
_smooth("Asinh", threaded(np.arcsinh), lambda b, x, y, dy: dy / b.Sqrt(b.Mul(x, x) + 1))
_smooth("Acosh", threaded(np.arccosh), lambda b, x, y, dy: dy / b.Sqrt(b.Sub(x, 1) * b.Add(x, 1)))
_smooth("Atanh", threaded(np.arctanh), lambda b, x, y, dy: dy / (b.Sub(1, x) * b.Add(1, x)))

# These gradients read only the output, so a backward pass need not keep the input.
_smooth("Relu", threaded(elementwise.relu), lambda b, x, y, dy: b.Where(b.LessOrEqual(y, 0), 0, dy))
_smooth("Sigmoid", formula(elementwise.sigmoid), lambda b, x, y, dy: dy * (y * b.Sub(1, y)))
_smooth("Tanh", threaded(np.tanh), lambda b, x, y, dy: dy * (1 - b.Mul(y, y)))

for _name, _ufunc in {"Sign": np.sign, "Floor": np.floor, "Ceil": np.ceil, "Round": np.rint}.items():
    register(_name, infer=same_type, kernel=threaded(_ufunc), gradient=STEPWISE, axes=mappings.elementwise)
