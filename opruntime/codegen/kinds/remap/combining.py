"""How a target's sources become one number."""

from typing import Literal

from opruntime.codegen.fusion import ARITHMETIC
from opruntime.codegen.language import Expr

Combine = Literal["copy", "sum", "mean", "weighted", "largest"]


def join(combine: Combine, total: Expr, value: Expr, weight: Expr) -> Expr:
    match combine:
        case "copy":
            return value
        case "weighted":
            return total.k.fma(value, weight, total)
        case "largest":
            return ARITHMETIC["maximum"](total, value)
    return total + value
