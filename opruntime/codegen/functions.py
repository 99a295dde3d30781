"""Transcendental functions on float32 vectors, good to a few units in the last place, with IEEE's special values.

The coefficients are minimax fits of the relative error, lowest power first.
"""

import math
from collections.abc import Sequence

from opruntime.codegen.kernel import Task
from opruntime.codegen.language import F32, F64, I32, Expr

_EXPM1_OVER_X = (1.0, 0.499999981, 0.166665062, 0.0416671364, 0.00836907399, 0.0013888868)  # |x| <= ln(2) / 2
_ERF_LIMIT = 3.92  # erf rounds to 1 from here on
_ERF_ABOVE = (1.12837915, 0.190407024, 0.0527488024, 0.00376564265, 0.000284883616, 2.05008691e-06)
_ERF_BELOW = (1.0, 0.502076572, 0.114109347, 0.0149692674, 0.00116254235, 3.80917582e-05)
_TANH_LIMIT = 9.0
_TANH_ABOVE = (1.0, 0.133810228, 0.00349558485, 2.0609031e-05, 1.33545953e-08)
_TANH_BELOW = (1.0, 0.467143384, 0.0258769696, 0.000328562958, 7.77653018e-07)
_TWICE_ATANH_OVER_X = (2.0, 0.666668161, 0.399747786, 0.299260932)  # in x*x, |x| <= 0.1716
_SIN_OVER_X = (1.0, -0.166666567, 0.00833302514, -0.000198074187, 2.60190303e-06)  # in x*x, |x| <= pi / 2
_LN2_HIGH = 0.693359375  # few enough bits that its product with any exponent is exact
_LN2_LOW = math.log(2) - _LN2_HIGH
_PI_LOW = math.sin(math.pi)  # what a float64 pi lacks
_LARGEST_ANGLE = 1e8  # beyond it, the NumPy tier reduces the angle


def polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    total = x.k.fma(x, coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        total = x.k.fma(total, x, coefficient)
    return total


def exp(x: Expr) -> Expr:
    k = x.k
    x = k.at_most(k.at_least(x, -110.0), 89.0)  # these still underflow to 0 and overflow to infinity
    exponent = k.math("roundeven", x * math.log2(math.e))
    rest = k.fma(exponent, -_LN2_LOW, k.fma(exponent, -_LN2_HIGH, x))
    mantissa = k.fma(polynomial(rest, _EXPM1_OVER_X), rest, 1.0)
    if k.machine.has_avx512 and x.lanes == 16:
        return k.intrinsic("x86.avx512.mask.scalef.ps.512", x, mantissa, exponent, x, "i16 -1", "i32 4")
    whole = exponent.to(I32)
    half = whole >> 1  # two factors, since one power of two cannot reach both ends of the range
    return mantissa * ((half + 127) << 23).reinterpret(F32) * ((whole - half + 127) << 23).reinterpret(F32)


def sigmoid(x: Expr) -> Expr:
    return 1.0 / (1.0 + exp(-x))


def _odd_ratio(x: Expr, limit: float, above: Sequence[float], below: Sequence[float]) -> Expr:
    """An odd function that levels off at exactly 1."""
    k, square = x.k, x * x
    ratio = x * polynomial(square, above) / polynomial(square, below)
    ratio = k.select(square > limit * limit, x, ratio)
    return k.at_most(k.at_least(ratio, -1.0), 1.0)


def erf(x: Expr) -> Expr:
    return _odd_ratio(x, _ERF_LIMIT, _ERF_ABOVE, _ERF_BELOW)


def tanh(x: Expr) -> Expr:
    return _odd_ratio(x, _TANH_LIMIT, _TANH_ABOVE, _TANH_BELOW)


def log(x: Expr) -> Expr:
    k = x.k
    tiny = x < 2.0**-126
    bits = k.select(tiny, x * 2.0**23, x).reinterpret(I32)
    exponent = (bits - 0x3F3504F3) >> 23  # so that the mantissa lies between sqrt(1/2) and sqrt(2)
    mantissa = (bits - (exponent << 23)).reinterpret(F32)
    scale = k.select(tiny, exponent - 23, exponent).to(F32)
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    result = k.fma(scale, _LN2_HIGH, k.fma(ratio, polynomial(ratio * ratio, _TWICE_ATANH_OVER_X), scale * _LN2_LOW))
    special = k.select(x < 0.0, math.nan, k.select(x.equals(0.0), -math.inf, x))
    return k.select((x > 0.0) & (x < math.inf), result, special)


def log1p(x: Expr) -> Expr:
    # Scaling by the part of x that survived the addition cancels the addition's rounding.
    total = x + 1.0
    return x.k.select(total.equals(1.0) | x.equals(math.inf), x, log(total) * (x / (total - 1.0)))


def expm1(x: Expr) -> Expr:
    return x.k.select(x.k.math("fabs", x) < math.log(2) / 2, polynomial(x, _EXPM1_OVER_X) * x, exp(x) - 1.0)


def sin(x: Expr, quarter_turns: int = 0) -> Expr:
    k = x.k
    assert isinstance(k, Task)
    k.fault(k.math("fabs", x) > _LARGEST_ANGLE)
    wide = x.to(F64)
    half_turns = k.math("roundeven", k.fma(wide, 1 / math.pi, quarter_turns / 2))
    multiple = half_turns - quarter_turns / 2
    rest = k.fma(multiple, -_PI_LOW, k.fma(multiple, -math.pi, wide)).to(F32)
    sign = half_turns.to(I32) << 31
    sine = k.at_most(k.at_least(rest * polynomial(rest * rest, _SIN_OVER_X), -1.0), 1.0)  # Acos would mind a last bit
    return (sine.reinterpret(I32) ^ sign).reinterpret(F32)


def cos(x: Expr) -> Expr:
    return sin(x, quarter_turns=1)
