"""Optionals. At run time one is its content, or None."""

from typing import Any

import numpy as np

from opruntime.errors import Error
from opruntime.ir import NoGradient, OptionalType, TensorType, Type, Value, register, types
from opruntime.ops.control.merging import content_type


def _infer_optional(content: Value | None = None, *, type: Type | None) -> OptionalType:
    element = type if content is None else content.type
    if element is None:
        raise Error("it needs an input, or the attribute `type`")
    return OptionalType(content_type(element))


register(
    "Optional",
    infer=_infer_optional,
    kernel=lambda content=None, *, type: (content,),
    gradient=lambda b, node, dy: dy,
)


def _get_element(optional: Any) -> Any:
    if optional is None:
        raise Error("the optional is empty")
    return optional


register(
    "OptionalGetElement",
    infer=lambda optional: content_type(optional.type),
    kernel=_get_element,
    gradient=lambda b, node, dy: dy,
)

register(
    "OptionalHasElement",
    infer=lambda optional=None: TensorType(types.BOOL, []),
    kernel=lambda optional=None: np.array(optional is not None),
    gradient=NoGradient("its output is a bool", zero=True),
)
