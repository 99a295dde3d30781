"""Cast, CastLike and BitCast."""

from typing import Any

import numpy as np

from opruntime.errors import Error
from opruntime.ir import Attribute, Builder, Dim, Node, NoGradient, TensorType, Value, dims, register, types
from opruntime.kernels import casting
from opruntime.ops.axes import elementwise, of_first_input
from opruntime.ops.common import cast
from opruntime.ops.elementwise.common import on_sizes

_LARGE_WEIGHT = 1 << 13  # elements
_ROUND_MODE = {"round_mode": Attribute("string", "up", choices=casting.ROUND_MODES)}


def _infer_cast(x: Value, *, to: int, **_: Any) -> TensorType:
    if (dtype := types.as_dtype(to)).kind == "c":
        raise Error(f"it cannot convert to {dtype}")
    return TensorType(dtype, x.tensor_type.dims)


def _cast_size(size: Dim, *, to: int, **_: Any) -> Dim | None:
    dtype = types.as_dtype(to)
    if dtype == types.BOOL:
        return size != 0 if isinstance(size, int) or dims.differ(size, 0) else None
    if isinstance(size, int):
        return int(np.int64(size).astype(dtype))
    return size if dtype.itemsize >= 4 else None  # a narrower type could well wrap


def widens_weight(x: Value, to: int) -> bool:
    """Whether a Cast would double a large 16-bit constant, which kernels can read as it is."""
    is_large_half = x.is_constant and x.dtype in types.HALVES and dims.at_least(dims.product(x.dims), _LARGE_WEIGHT)
    return is_large_half and types.as_dtype(to) == types.FLOAT32


def _simplify_cast(b: Builder, node: Node, x: Value) -> Value | None:
    if widens_weight(x, node.attrs["to"]):
        return b.Cast(x, **node.attrs)  # and so it is not folded
    return x if x.dtype == node.output.dtype and x.dtype.kind in "fiub" and x.dtype.itemsize != 1 else None


register(
    "Cast",
    attributes=_ROUND_MODE,
    infer=_infer_cast,
    kernel=lambda x, *, to, **rules: casting.convert(x, types.as_dtype(to), **rules),
    contents=on_sizes(_cast_size),
    gradient=lambda b, node, dy: cast(b, dy, node.inputs[0].dtype),
    kind="cast",
    axes=elementwise,
    simplify=_simplify_cast,
)

register(
    "CastLike",
    attributes=_ROUND_MODE,
    infer=lambda x, like, **_: TensorType(like.dtype, x.tensor_type.dims),
    kernel=lambda x, like, **rules: casting.convert(x, like.dtype, **rules),
    contents=lambda x, like, **_: on_sizes(_cast_size)(x, to=like.dtype),
    expand=lambda b, x, like, **rules: b.Cast(x, to=like.dtype, **rules),
    gradient=lambda b, node, dy, wanted: (cast(b, dy, node.inputs[0].dtype) if wanted[0] else None, None),
    kind="cast",
    axes=of_first_input,
    settings=(1,),
)


def _infer_bit_cast(x: Value, *, to: int) -> TensorType:
    dtype = types.as_dtype(to)
    if dtype == types.STRING or casting.bit_width(dtype) != casting.bit_width(x.dtype):
        raise Error(f"{x.dtype} and {dtype} must have the same number of bits")
    return TensorType(dtype, x.tensor_type.dims)


register(
    "BitCast",
    infer=_infer_bit_cast,
    kernel=lambda x, *, to: x.view(types.as_dtype(to)),
    gradient=NoGradient("a bit pattern is not a smooth function of the number that it holds"),
    kind="bitcast",
    axes=elementwise,
)
