"""RotaryEmbedding."""

from typing import Any

from opruntime.errors import Error
from opruntime.ir import Builder, Type, Value, dims, shapes
from opruntime.ops.attention.heads import (
    check_rank,
    head_size,
    merge_heads,
    register_with_float64,
    split_heads,
)
from opruntime.ops.common import cast, check_broadcasts, int_vector, reshape, shape_of, sizes_of, widen


def _infer(
    x: Value,
    cos: Value,
    sin: Value,
    positions: Value | None = None,
    *,
    num_heads: int | None,
    rotary_embedding_dim: int,
    **_: Any,
) -> Type:
    check_rank(x, 3, 4)
    if x.rank == 3 and not num_heads:
        raise Error("an input of rank 3 needs num_heads")
    size = head_size(x, num_heads) if x.rank == 3 and num_heads else x.dims[3]
    rotated = rotary_embedding_dim or size
    if rotary_embedding_dim < 0 or dims.below(size, rotated) or (isinstance(rotated, int) and rotated % 2):
        raise Error(f"it rotates an even number of a head's {size} elements, not {rotated}")
    for cache in (cos, sin):
        check_rank(cache, 3 if positions is None else 2)
        shapes.same_size(cache.dims[-1], rotated // 2, f"the last size of {cache.name!r} and the number of pairs")
        if positions is not None:
            check_rank(positions, 2)
        check_broadcasts((positions or cache).dims[:2], (x.dims[0], x.dims[-2]))
    return x.type


def _expand(
    b: Builder,
    x: Value,
    cos: Value,
    sin: Value,
    positions: Value | None = None,
    *,
    interleaved: int,
    num_heads: int,
    rotary_embedding_dim: int,
) -> Value:
    heads, head_axis = (split_heads(b, x, num_heads), 2) if x.rank == 3 else (x, 1)
    cos, sin = (
        b.Unsqueeze(widen(b, cache if positions is None else b.Gather(cache, positions)), [head_axis])
        for cache in (cos, sin)
    )
    *leading, size = sizes_of(b, heads)
    rotated = rotary_embedding_dim or size
    part = heads[..., :rotary_embedding_dim] if rotary_embedding_dim else heads

    # The two members of each pair get an axis of their own. Reversing it is a view, so the turn is one pass.
    pair_axis, pair_shape = (4, (rotated // 2, 2)) if interleaved else (3, (2, rotated // 2))
    pairs = reshape(b, widen(b, part), *leading, *pair_shape)
    cos, sin = b.Unsqueeze(cos, [pair_axis]), b.Unsqueeze(sin, [pair_axis])
    signs = b.constant([-1, 1] if interleaved else [[-1], [1]], dtype=pairs.dtype)
    turned = pairs * cos + b.Slice(pairs, [1], [-3], [pair_axis], [-1]) * (sin * signs)
    y = merge_heads(b, cast(b, turned, x.dtype))
    if rotary_embedding_dim:
        y = b.Concat(y, b.Slice(heads, [rotary_embedding_dim], int_vector(b, [size]), [3]), axis=3)
    return b.Reshape(y, shape_of(b, x), allowzero=1)


register_with_float64("RotaryEmbedding", infer=_infer, expand=_expand, settings=(1, 2))
