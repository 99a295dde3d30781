"""CheckBounds, which turns a position past a table or a cache into an Error that says so."""

import numpy as np

from opruntime.errors import Error
from opruntime.ir import Attribute, NoGradient, Parameter, Schema, register
from opruntime.ir.schema import INDICES
from opruntime.ops.batching import leading
from opruntime.ops.common import same_type


def _check_bounds(x: np.ndarray, limit: np.ndarray, *, counted: str, bound: str) -> np.ndarray:
    outside = x.view(np.uint64) > limit.item()
    if outside.any():
        raise Error(f"{counted} is {x[outside].flat[0]}, and {bound} allows 0 to {limit.item()}")
    return x


register(
    "CheckBounds",
    Schema(
        "Passes X on if it lies from 0 to `limit`, inclusive. The attributes name the two in the error otherwise.",
        inputs=(Parameter("X", INDICES), Parameter("limit", INDICES)),
        outputs=(Parameter("Y"),),
        attributes={"counted": Attribute("string", "an entry"), "bound": Attribute("string", "the limit")},
    ),
    infer=same_type,
    kernel=_check_bounds,
    export=lambda b, x, limit, **_: b.Identity(x),
    gradient=NoGradient("it takes only integers", zero=True),
    batch=leading(),
)
