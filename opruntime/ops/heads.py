"""What the attention operators share: tensors whose last axis packs several heads."""

import math

from opruntime.errors import Error
from opruntime.ir import Builder, Dim, Value
from opruntime.ops.common import int_vector, size_of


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


def sizes_of(b: Builder, x: Value) -> list[int | Value]:
    return [size_of(b, x, axis) for axis in range(x.rank)]


def reshape(b: Builder, x: Value, *sizes: int | Value) -> Value:
    return b.Reshape(x, int_vector(b, sizes), allowzero=1)


def split_heads(b: Builder, x: Value, heads: int) -> Value:
    """[..., heads * size] to [..., heads, size]."""
    *leading, width = sizes_of(b, x)
    return reshape(b, x, *leading, heads, width // heads)


def merge_heads(b: Builder, x: Value) -> Value:
    """[..., heads, size] to [..., heads * size]."""
    *leading, heads, size = sizes_of(b, x)
    return reshape(b, x, *leading, heads * size)


def repeat_heads(b: Builder, x: Value, heads: int | Value, axis: int) -> Value:
    """x with each head repeated in place, to make up this many."""
    wanted = (heads,) if isinstance(heads, int) else heads.items
    if wanted == (x.dims[axis],):
        return x
    sizes = sizes_of(b, x)
    copies = int_vector(b, [heads // sizes[axis], *[1] * (x.rank - axis - 1)])
    return reshape(b, b.Expand(b.Unsqueeze(x, [axis + 1]), copies), *sizes[:axis], heads, *sizes[axis + 1 :])


def scaled(b: Builder, x: Value, scale: float | None, size: int | Value) -> Value:
    """x times the scale, which by default is one over the root of the head size."""
    if scale is not None:
        return b.Mul(x, scale)
    if isinstance(size, int):
        return b.Mul(x, 1 / math.sqrt(max(size, 1)))
    return b.Mul(x, b.Reciprocal(b.Sqrt(b.Cast(b.Squeeze(size, [0]), to=x.dtype))))
