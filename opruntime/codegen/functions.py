"""Transcendental functions on float vectors, good to a few units in the last place, with IEEE's special values.

Coefficients come lowest power first. They are minimax or Chebyshev fits, or else Taylor's where a formula gives them.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from opruntime.codegen.kernel import Task
from opruntime.codegen.language import F32, F64, I32, I64, Expr

_EXPM1_OVER_X = {  # |x| <= ln(2) / 2
    F32: (1.0, 0.499999981, 0.166665062, 0.0416671364, 0.00836907399, 0.0013888868),
    F64: tuple(1 / math.factorial(n) for n in range(1, 14)),
}
_EXP_RANGE = {F32: (-110.0, 89.0), F64: (-760.0, 710.0)}  # these still underflow to 0 and overflow to infinity
_ERF_LIMIT = 3.92  # erf rounds to 1 from here on
_ERF_ABOVE = (1.12837915, 0.190407024, 0.0527488024, 0.00376564265, 0.000284883616, 2.05008691e-06)
_ERF_BELOW = (1.0, 0.502076572, 0.114109347, 0.0149692674, 0.00116254235, 3.80917582e-05)
_TANH_LIMIT = 9.0
_TANH_ABOVE = (1.0, 0.133810228, 0.00349558485, 2.0609031e-05, 1.33545953e-08)
_TANH_BELOW = (1.0, 0.467143384, 0.0258769696, 0.000328562958, 7.77653018e-07)
_TWICE_ATANH_OVER_X = {  # in x*x, |x| <= 0.1716
    F32: (2.0, 0.666668161, 0.399747786, 0.299260932),
    F64: tuple(2 / n for n in range(1, 23, 2)),
}
_SIN_OVER_X = {  # in x*x, |x| <= pi / 2
    F32: (1.0, -0.166666567, 0.00833302514, -0.000198074187, 2.60190303e-06),
    F64: tuple((-1) ** n / math.factorial(2 * n + 1) for n in range(11)),
}
# fmt: off
_ATAN_REST = {  # (atan(x) - x) / x**3 in x*x, |x| <= tan(pi / 8)
    F32: (-0.333332865, 0.199912339, -0.140240697, 0.0852015339),
    F64: (
        -0.3333333333333333, 0.19999999999995513, -0.1428571428466518, 0.11111111015146714, -0.0909090457366906,
        0.07692183087342026, -0.06664509989818045, 0.058581362519061465, -0.05085383488842831, 0.03922974453661223,
        -0.019174543572021332,
    ),
}
_ERF_OVER_X = (  # in x*x, |x| <= 1
    1.1283791670955126, -0.3761263890318354, 0.11283791670945006, -0.02686617064323777, 0.0052239776071164225,
    -0.0008548325975389692, 0.00012055294904839707, -1.492473690741966e-05, 1.6447424703317362e-06,
    -1.6208483801871705e-07, 1.3720064546777686e-08, -7.795898827002142e-10,
)
_SCALED_ERFC = (  # erfc(x) * exp(x*x) in (x - 3) / (x + 3), 1 <= x <= 6
    0.17900115118138996, -0.3262335600430372, 0.2456038017123309, -0.15011593650077582, 0.07166583719797331,
    -0.024392499318790735, 0.004269136333077869, 0.0007077464435611972, -0.0005970619531815352, 4.525520140579536e-05,
    6.405657794051666e-05, -1.2859347351455289e-05, -7.977696579644072e-06, 2.1124428949403864e-06,
    1.2459620847174093e-06, -2.6915157592850126e-07, -2.0355575642200858e-07,
)
# fmt: on
_LN2_HIGH = 0.693359375  # few enough bits that its product with any exponent is exact
_LN2_LOW = -0.00021219444005469057
_PI_PARTS = (math.pi, 1.2246467991473532e-16, -2.9947698097183397e-33)  # each is what those before it lack
_LARGEST_ANGLE = 1e8  # beyond it, the NumPy tier reduces the angle


def polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    total = x.k.fma(x, coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        total = x.k.fma(total, x, coefficient)
    return total


def _abs(x: Expr) -> Expr:
    return x.k.math("fabs", x)


def _with_sign_of(x: Expr, magnitude: Expr) -> Expr:
    return x.k.math("copysign", magnitude, x)


def _power_of_two(exponent: Expr, dtype: np.dtype) -> Expr:
    """From an int32 within the range of normal numbers."""
    limits = np.finfo(dtype)
    return ((exponent + (limits.maxexp - 1)).to(I32 if dtype == F32 else I64) << limits.nmant).reinterpret(dtype)


def _halvings(x: Expr) -> tuple[Expr, Expr]:
    """The nearest multiple of ln(2), and what is left."""
    exponent = x.k.math("roundeven", x * math.log2(math.e))
    return exponent, x.k.fma(exponent, -_LN2_LOW, x.k.fma(exponent, -_LN2_HIGH, x))


def exp(x: Expr, terms: int | None = None) -> Expr:
    """Fewer `terms` give fewer digits."""
    k, (low, high) = x.k, _EXP_RANGE[x.dtype]
    exponent, rest = _halvings(k.at_most(k.at_least(x, low), high))
    mantissa = k.fma(polynomial(rest, _EXPM1_OVER_X[x.dtype][:terms]), rest, 1.0)
    if k.machine.has_avx512 and x.dtype == F32 and x.lanes == 16:
        return k.intrinsic("x86.avx512.mask.scalef.ps.512", x, mantissa, exponent, x, "i16 -1", "i32 4")
    whole = exponent.to(I32)
    half = whole >> 1  # two factors, since one power of two cannot reach both ends of the range
    return mantissa * _power_of_two(half, x.dtype) * _power_of_two(whole - half, x.dtype)


def sigmoid(x: Expr) -> Expr:
    return 1.0 / (1.0 + exp(-x))


def _odd_ratio(x: Expr, limit: float, above: Sequence[float], below: Sequence[float]) -> Expr:
    """An odd function that levels off at exactly 1."""
    k, square = x.k, x * x
    ratio = x * polynomial(square, above) / polynomial(square, below)
    ratio = k.select(square > limit * limit, x, ratio)
    return k.at_most(k.at_least(ratio, -1.0), 1.0)


def erf(x: Expr) -> Expr:
    if x.dtype == F32:
        return _odd_ratio(x, _ERF_LIMIT, _ERF_ABOVE, _ERF_BELOW)
    size = x.k.at_most(_abs(x), 6.0)
    far = 1.0 - exp(-size * size) * polynomial((size - 3.0) / (size + 3.0), _SCALED_ERFC)
    return x.k.select(size < 1.0, x * polynomial(x * x, _ERF_OVER_X), _with_sign_of(x, far))


def tanh(x: Expr) -> Expr:
    if x.dtype == F32:
        return _odd_ratio(x, _TANH_LIMIT, _TANH_ABOVE, _TANH_BELOW)
    exponent, rest = _halvings(x.k.at_most(_abs(x), 20.0) * 2.0)
    scale = _power_of_two(exponent.to(I32), F64)
    less_one = x.k.fma(polynomial(rest, _EXPM1_OVER_X[F64]), rest * scale, scale - 1.0)
    return _with_sign_of(x, less_one / (less_one + 2.0))


def _exponent_and_mantissa(x: Expr) -> tuple[Expr, Expr]:
    """Of a positive number, with the mantissa between sqrt(1/2) and sqrt(2)."""
    k, limits, integer = x.k, np.finfo(x.dtype), I32 if x.dtype == F32 else I64
    tiny = x < float(limits.tiny)
    bits = k.select(tiny, x * 2.0**limits.nmant, x).reinterpret(integer)
    exponent = (bits - int(np.array(math.sqrt(0.5), x.dtype).view(integer))) >> limits.nmant
    mantissa = (bits - (exponent << limits.nmant)).reinterpret(x.dtype)
    return k.select(tiny, exponent - limits.nmant, exponent).to(I32).to(x.dtype), mantissa


def _with_special_logarithms(x: Expr, result: Expr) -> Expr:
    special = x.k.select(x < 0.0, math.nan, x.k.select(x.equals(0.0), -math.inf, x))
    return x.k.select((x > 0.0) & (x < math.inf), result, special)


def log(x: Expr, terms: int | None = None) -> Expr:
    k, (scale, mantissa) = x.k, _exponent_and_mantissa(x)
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    series = polynomial(ratio * ratio, _TWICE_ATANH_OVER_X[x.dtype][:terms])
    return _with_special_logarithms(x, k.fma(scale, _LN2_HIGH, k.fma(ratio, series, scale * _LN2_LOW)))


def _long_log(x: Expr) -> tuple[Expr, Expr]:
    """A float64 logarithm, and what rounding took from it."""
    k, (scale, mantissa) = x.k, _exponent_and_mantissa(x)
    above = mantissa - 1.0
    ratio = above / (mantissa + 1.0)
    lost = k.fma(-ratio, above, above - ratio * 2.0) * (1.0 - ratio)  # twice the division's error
    square = ratio * ratio
    small = k.fma(ratio * square, polynomial(square, _TWICE_ATANH_OVER_X[F64][1:]), k.fma(scale, _LN2_LOW, lost))
    large = k.fma(scale, _LN2_HIGH, ratio * 2.0)
    small += k.fma(scale, _LN2_HIGH, -large) + ratio * 2.0
    total = large + small
    return _with_special_logarithms(x, total), large - total + small


def power(x: Expr, y: Expr) -> Expr:
    """The exponential magnifies the logarithm's error, so that has more digits than the result."""
    k, size = x.k, _abs(x)
    if x.dtype == F32:
        result = exp(log(size.to(F64), terms=6) * y.to(F64), terms=8).to(F32)
    else:
        high, low = _long_log(size)
        product = high * y
        result, lost = exp(product), k.fma(low, y, k.fma(high, y, -product))
        result = k.select((result > 0.0) & (result < math.inf), k.fma(result, lost, result), result)
    result = k.select(y.equals(0.0) | x.equals(1.0) | (size.equals(1.0) & y.equals(y)), 1.0, result)
    is_whole, half = k.math("floor", y).equals(y), y * 0.5
    result = k.select(is_whole & k.math("floor", half).differs(half), _with_sign_of(x, result), result)
    return k.select((x < 0.0) & (x > -math.inf) & ~is_whole, math.nan, result)


def log1p(x: Expr) -> Expr:
    # Scaling by the part of x that survived the addition cancels the addition's rounding.
    total = x + 1.0
    return x.k.select(total.equals(1.0) | x.equals(math.inf), x, log(total) * (x / (total - 1.0)))


def expm1(x: Expr) -> Expr:
    return x.k.select(_abs(x) < math.log(2) / 2, polynomial(x, _EXPM1_OVER_X[x.dtype]) * x, exp(x) - 1.0)


def sin(x: Expr, quarter_turns: int = 0) -> Expr:
    k = x.k
    assert isinstance(k, Task)
    k.fault(k.math("fabs", x) > _LARGEST_ANGLE)
    wide = x.to(F64)
    half_turns = k.math("roundeven", k.fma(wide, 1 / math.pi, quarter_turns / 2))
    multiple = half_turns - quarter_turns / 2
    for part in _PI_PARTS[: 2 if x.dtype == F32 else 3]:
        wide = k.fma(multiple, -part, wide)
    rest, integer = wide.to(x.dtype), I32 if x.dtype == F32 else I64
    sign = half_turns.to(I32).to(integer) << (8 * integer.itemsize - 1)
    sine = rest * polynomial(rest * rest, _SIN_OVER_X[x.dtype])
    sine = k.at_most(k.at_least(sine, -1.0), 1.0)  # Acos would mind a last bit
    return (sine.reinterpret(integer) ^ sign).reinterpret(x.dtype)


def cos(x: Expr) -> Expr:
    return sin(x, quarter_turns=1)


def tan(x: Expr) -> Expr:
    return sin(x) / cos(x)


def _angle(rise: Expr, run: Expr) -> Expr:
    """atan(rise / run) for two numbers that are not negative."""
    k = rise.k
    is_steep, is_flat = rise > run * math.tan(3 * math.pi / 8), rise <= run * math.tan(math.pi / 8)

    def by_slope(flat: Expr | float, middle: Expr | float, steep: Expr | float) -> Expr:
        return k.select(is_flat, flat, k.select(is_steep, steep, k.alike(rise, middle)[1]))

    slope = by_slope(rise, rise - run, -run) / by_slope(run, rise + run, rise)
    rest = k.fma(slope * slope * slope, polynomial(slope * slope, _ATAN_REST[rise.dtype]), slope)
    return by_slope(0.0, math.pi / 4, math.pi / 2) + rest


def atan(x: Expr) -> Expr:
    return _with_sign_of(x, _angle(_abs(x), x.k.constant(1, x.dtype, x.lanes)))


def asin(x: Expr) -> Expr:
    return _with_sign_of(x, _angle(_abs(x), x.k.math("sqrt", x.k.fma(-x, x, 1.0))))


def acos(x: Expr) -> Expr:
    return _angle(x.k.math("sqrt", 1.0 - x), x.k.math("sqrt", 1.0 + x)) * 2.0


def cosh(x: Expr) -> Expr:
    root = exp(_abs(x) * 0.5)  # the whole exponential overflows before the result does
    return x.k.fma(root * 0.5, root, 0.5 / (root * root))


def sinh(x: Expr) -> Expr:
    less_one = expm1(_abs(x) * 0.5)
    root = less_one + 1.0
    half = x.k.select(root < math.inf, (less_one + less_one / root) * 0.5, root)  # the sinh of half of x
    return _with_sign_of(x, half * (root + 1.0 / root))


def _area(size: Expr, argument: Expr) -> Expr:
    """log1p of an argument that tends to twice the size, but whose formula would overflow."""
    is_huge = size > 2.0**60
    result = log1p(size.k.select(is_huge, size, argument))
    return size.k.select(is_huge, result + math.log(2), result)


def asinh(x: Expr) -> Expr:
    return _with_sign_of(x, _area(_abs(x), _abs(x) + x * x / (1.0 + x.k.math("sqrt", x.k.fma(x, x, 1.0)))))


def acosh(x: Expr) -> Expr:
    excess = x - 1.0
    return x.k.select(x < 1.0, math.nan, _area(x, excess + x.k.math("sqrt", excess * (x + 1.0))))


def atanh(x: Expr) -> Expr:
    return _with_sign_of(x, log1p(_abs(x) / (1.0 - _abs(x)) * 2.0) * 0.5)


UNARY: dict[str, Callable[[Expr], Expr]] = {
    function.__name__: function
    for family in (
        (exp, expm1, log, log1p, sigmoid, erf),
        (sin, cos, tan, asin, acos, atan),
        (sinh, cosh, tanh, asinh, acosh, atanh),
    )
    for function in family
}
