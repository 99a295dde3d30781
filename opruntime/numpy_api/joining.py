"""Functions that join, split, repeat and pad tensors."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from opruntime.errors import Error
from opruntime.ir import Builder, Dim, Value, dims, shapes
from opruntime.numpy_api.dispatch import implements, unsupported
from opruntime.numpy_api.operands import along, as_value, flat, listed, promoted, shape_vector
from opruntime.ops.common import shape_of


def _parts(b: Builder, arrays: Any, dtype: Any = None) -> list[Value]:
    if isinstance(arrays, Value):
        raise Error("give the Values to join as a list")
    return promoted(b, arrays, dtype)


def _at_least(b: Builder, x: Value, rank: int) -> Value:
    return b.Unsqueeze(x, list(range(rank - x.rank))) if x.rank < rank else x


@implements(np.concatenate)
def _concatenate(b: Builder, arrays: Any, axis: int | None = 0, out: None = None, *, dtype: Any = None) -> Value:
    return b.Concat(*(flat(b, x) if axis is None else x for x in _parts(b, arrays, dtype)), axis=axis or 0)


@implements(np.stack)
def _stack(b: Builder, arrays: Any, axis: int = 0, out: None = None, *, dtype: Any = None) -> Value:
    return b.Concat(*(b.Unsqueeze(x, [axis]) for x in _parts(b, arrays, dtype)), axis=axis)


@implements(np.vstack)
def _vstack(b: Builder, tup: Any) -> Value:
    return b.Concat(*(_at_least(b, x, 2) for x in _parts(b, tup)), axis=0)


@implements(np.hstack)
def _hstack(b: Builder, tup: Any) -> Value:
    parts = [_at_least(b, x, 1) for x in _parts(b, tup)]
    return b.Concat(*parts, axis=int(parts[0].rank > 1))


@implements(np.column_stack)
def _column_stack(b: Builder, tup: Any) -> Value:
    return b.Concat(*(x if x.rank > 1 else b.Unsqueeze(flat(b, x), [1]) for x in _parts(b, tup)), axis=1)


@implements(np.array_split)
def _array_split(b: Builder, ary: Value, indices_or_sections: Any, axis: int = 0) -> list[Value]:
    x, index = along(b, ary, axis)
    cuts = indices_or_sections
    if isinstance(cuts, int | np.integer):
        if (count := int(cuts)) < 1:
            raise Error(f"a tensor cannot be split into {count} parts")
        each, extra = x.dims[index] // count, x.dims[index] % count
        cuts = [each * part + dims.minimum(part, extra) for part in range(1, count)]
    return [x[(*[slice(None)] * index, slice(*ends))] for ends in itertools.pairwise([None, *cuts, None])]


@implements(np.split)
def _split(b: Builder, ary: Value, indices_or_sections: Any, axis: int = 0) -> list[Value]:
    if not isinstance(indices_or_sections, int | np.integer) or indices_or_sections < 2:
        return _array_split(b, ary, indices_or_sections, axis)
    x, index = along(b, ary, axis)
    count = int(indices_or_sections)
    return list(b.Split(x, shape_vector(b, [x.dims[index] // count] * count, x), axis=index, outputs=count))


@implements(np.tile)
def _tile(b: Builder, A: Any, reps: Any) -> Value:
    x = _at_least(b, as_value(b, A), len(listed(reps)))
    return b.Tile(x, shape_vector(b, [1] * (x.rank - len(listed(reps))) + listed(reps), x))


@implements(np.repeat)
def _repeat(b: Builder, a: Value, repeats: Any, axis: int | None = None) -> Value:
    x, index = along(b, a, axis)
    if len(counts := listed(repeats)) != 1:
        shapes.same_size(len(counts), x.dims[index], "the number of repeats and the size of their axis")
        return b.Gather(x, np.repeat(np.arange(len(counts)), counts), axis=index)
    before, after = x.dims[:index], x.dims[index + 1 :]
    copies = b.Expand(b.Unsqueeze(x, [index + 1]), shape_vector(b, [*counts, *[1] * len(after)], x))
    return b.Reshape(copies, shape_vector(b, [*before, x.dims[index] * counts[0], *after], x), allowzero=1)


@implements(np.roll)
def _roll(b: Builder, a: Value, shift: Any, axis: Any = None) -> Value:
    if axis is None:
        return b.Reshape(_roll(b, flat(b, a), shift, 0), shape_of(b, a), allowzero=1)
    for steps, index in np.broadcast(np.array(listed(shift), object), listed(axis)):
        cut = -as_value(b, steps, np.int64) % as_value(b, dims.maximum(a.dims[index], 1), np.int64)
        a = b.Concat(*reversed(_array_split(b, a, [cut], index)), axis=index)
    return a


def _for_each_side(given: Any, rank: int, what: str) -> list[list[Any]]:
    """A before and an after for each axis, from any of NumPy's short forms."""
    try:
        return np.broadcast_to(np.array(given, object), (rank, 2)).tolist()
    except ValueError:
        raise Error(f"{what} must be a number, a pair, or a pair for each of {rank} axes, not {given!r:.80}") from None


@implements(np.pad)
def _pad(b: Builder, array: Value, pad_width: Any, mode: str = "constant", *, constant_values: Any = None) -> Value:
    widths = _for_each_side(pad_width, array.rank, "pad_width")
    if any(isinstance(width, int) and width < 0 for pair in widths for width in pair):
        raise Error(f"pad_width cannot be negative, but is {pad_width!r:.80}")
    if mode != "constant" and constant_values is not None:
        raise Error(f"the mode {mode!r} takes no constant_values")
    if mode == "constant" and isinstance(constant_values, list | tuple | np.ndarray):
        fills = _for_each_side(constant_values, array.rank, "constant_values")
        for axis, ((before, after), (first, last)) in enumerate(zip(widths, fills)):
            for amounts, fill in (([before, 0], first), ([0, after], last)):
                array = b.Pad(array, shape_vector(b, amounts, array), as_value(b, fill, array.dtype), [axis])
        return array
    if mode in ("reflect", "symmetric", "wrap"):
        if mode == "symmetric" or not all(map(_fits, widths, array.dims)):
            return _pad_by_index(b, array, widths, mode)
    elif mode not in ("constant", "edge"):
        raise unsupported(f"the pad mode {mode!r}")
    fill = None if constant_values is None else as_value(b, constant_values, array.dtype)
    return b.Pad(array, shape_vector(b, [pair[side] for side in (0, 1) for pair in widths], array), fill, mode=mode)


def _fits(widths: Sequence[Any], size: Dim) -> bool:
    return all(isinstance(width, int) and (width == 0 or dims.below(width, size)) for width in widths)


def _pad_by_index(b: Builder, x: Value, widths: Sequence[Sequence[Any]], mode: str) -> Value:
    """NumPy goes on reflecting or wrapping past the length of an axis, which ONNX's Pad leaves undefined."""
    for axis, (before, after) in enumerate(widths):
        if (before, after) != (0, 0):
            size, before, after = (as_value(b, amount, np.int64) for amount in (x.dims[axis], before, after))
            period = {"wrap": size, "symmetric": 2 * size, "reflect": b.Max(2 * size - 2, 1)}[mode]
            places = (b.Range(0, before + size + after, 1) - before) % period
            if mode != "wrap":
                places = b.Min(places, period - int(mode == "symmetric") - places)
            x = b.Gather(x, places, axis=axis)
    return x
