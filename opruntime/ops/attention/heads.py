"""What the attention operators share: tensors whose last axis packs several heads."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

from opruntime.errors import Error
from opruntime.ir import Builder, Dim, Value, onnx_defs, register
from opruntime.ir.registry import keywords
from opruntime.ir.schema import FLOATS
from opruntime.ir.types import FLOAT64
from opruntime.ops.common import int_vector, reshape, sizes_of


def register_with_float64(name: str, expand: Callable[..., Any], **fields: Any) -> None:
    """For an operator that ONNX defines only up to float32. Checking a gradient numerically needs float64."""

    def export(b: Builder, x: Value, *others: Value | None, output_count: int, **attributes: Any) -> Any:
        return expand(b, x, *others, **keywords(expand, attributes, output_count)) if x.dtype == FLOAT64 else None

    inputs = tuple(
        dataclasses.replace(parameter, allowed=FLOATS) if FLOATS.issuperset(parameter.allowed or ()) else parameter
        for parameter in (onnx_defs.schema(name, "").inputs if onnx_defs.has(name, "") else ())
    )
    register(name, inputs=inputs, expand=expand, export=export, **fields)


def check_rank(x: Value, *ranks: int) -> None:
    if x.rank not in ranks:
        raise Error(f"{x.name!r} must have rank {' or '.join(map(str, ranks))}, not {x.rank}")


def head_size(x: Value, heads: int) -> Dim:
    width = x.dims[-1]
    if heads < 1 or (isinstance(width, int) and width % heads):
        raise Error(f"the last axis of {x.name!r}, of size {width}, does not split into {heads} heads")
    return width // heads


def check_groups(heads: Dim, shared_heads: Dim) -> None:
    if isinstance(heads, int) and isinstance(shared_heads, int) and (shared_heads < 1 or heads % shared_heads):
        raise Error(f"{heads} heads cannot share {shared_heads} key heads evenly")


def split_heads(b: Builder, x: Value, heads: int) -> Value:
    """[..., heads * size] to [..., heads, size]."""
    *leading, width = sizes_of(b, x)
    return reshape(b, x, *leading, heads, width // heads)


def merge_heads(b: Builder, x: Value) -> Value:
    """[..., heads, size] to [..., heads * size]."""
    *leading, heads, size = sizes_of(b, x)
    return reshape(b, x, *leading, heads * size)


def heads_first(b: Builder, x: Value, heads: int) -> Value:
    """[batch, sequence, heads * size] to [batch, heads, sequence, size]."""
    head_size(x, heads)
    return b.Transpose(split_heads(b, x, heads), perm=[0, 2, 1, 3])


def heads_last(b: Builder, x: Value) -> Value:
    """[batch, heads, sequence, size] to [batch, sequence, heads * size]."""
    return merge_heads(b, b.Transpose(x, perm=[0, 2, 1, 3]))


def repeat_heads(b: Builder, x: Value, heads: int | Value, axis: int) -> Value:
    """x with each head repeated in place, to make up this many."""
    wanted = (heads,) if isinstance(heads, int) else heads.items
    if wanted == (x.dims[axis],):
        return x
    sizes = sizes_of(b, x)
    copies = int_vector(b, [heads // sizes[axis], *[1] * (x.rank - axis - 1)])
    return reshape(b, b.Expand(b.Unsqueeze(x, [axis + 1]), copies), *sizes[:axis], heads, *sizes[axis + 1 :])


def apply_scale(b: Builder, x: Value, scale: float | None, size: int | Value) -> Value:
    """x times the scale, which by default is one over the root of the head size."""
    if scale is not None:
        return b.Mul(x, scale)
    if isinstance(size, int):
        return b.Mul(x, 1 / math.sqrt(max(size, 1)))
    return b.Mul(x, b.Reciprocal(b.Sqrt(b.Cast(b.Squeeze(size, [0]), to=x.dtype))))
