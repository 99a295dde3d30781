"""Bringing quantised values into the form that the integer tile multiplies: int32 words along the depth, the last axis.

The tile fixes the dtype of each side's values. Bytes of the other signedness are moved by 128, and so is their zero
point, which leaves their differences as they were. Weights of a reduced range are moved to lie around zero.
"""

import functools

import numpy as np

from opruntime.codegen.kinds.integer_tile import I8, REDUCED_RANGE, IntegerTile, WordsOfOnes
from opruntime.codegen.language import I32, U8
from opruntime.ir import Value, dims
from opruntime.ir.dims import Dim
from opruntime.lowering.context import Lowering, per_region
from opruntime.lowering.expressions import Expression, Pending, apply, load, scalar
from opruntime.lowering.rules.movement import pad_with
from opruntime.lowering.views import View


def shift(source: np.dtype, target: np.dtype) -> int:
    """What is added to a quantised value to make it one of the target dtype."""
    return int(np.iinfo(target).min) - int(np.iinfo(source).min) if target.itemsize == 1 else 0


@per_region
def reducing_shift(r: Lowering, weights: Value) -> int | None:
    """What is added to these values to bring them all within the reduced range, if anything does."""
    if weights.const is None or not weights.const.size:
        return None
    low, high = int(weights.const.min()), int(weights.const.max())
    least, most = -REDUCED_RANGE - low, REDUCED_RANGE - high
    # The usual ones come first, so that all the layers of a model share their kernels.
    usual = shift(weights.dtype, I8), -REDUCED_RANGE
    return next((by for by in (*usual, least) if least <= by <= most), None)


def right_shift(r: Lowering, value: Value, tile: IntegerTile) -> int:
    """`shift`, for this tile's right operand."""
    reducing = reducing_shift(r, value) if tile.needs_reduced_range else None
    return shift(value.dtype, tile.operand_dtypes[1]) if reducing is None else reducing


def _per_word(dtype: np.dtype) -> int:
    return I32.itemsize // dtype.itemsize


def _unsigned(dtype: np.dtype) -> np.dtype:
    return np.dtype(f"u{dtype.itemsize}")


def _converted(quantised: View, dtype: np.dtype, by: int) -> Expression:
    expression = load(quantised)
    if by:
        expression = apply("add", expression.cast(U8), scalar(by % 256, U8))
    return expression.cast(dtype)


def _is_ragged(depth: Dim, dtype: np.dtype) -> bool:
    """Whether whole words may be followed by a partial one."""
    group = _per_word(dtype)
    return not isinstance(depth, int) or (depth > group and depth % group != 0)


def _assembled(r: Lowering, quantised: View, count: Dim, dtype: np.dtype, by: int) -> View:
    """Words built by arithmetic, which runs along whichever axis is contiguous. The depth is not ragged."""
    group, depth = _per_word(dtype), quantised.dims[-1]
    parts = []
    for place in range(min(depth, group) if isinstance(depth, int) else group):
        values = quantised.slice(quantised.rank - 1, place, count, group)
        part = _converted(values, dtype, by).cast(_unsigned(dtype)).cast(I32)
        parts.append(apply("multiply", part, scalar(256 ** (place * dtype.itemsize), I32)))
    word = functools.reduce(functools.partial(apply, "add"), parts)
    return r.compute(Pending(word, (*quantised.dims[:-1], count)))


@per_region
def left_words(r: Lowering, quantised: View, dtype: np.dtype) -> View:
    """The left operand, in place if possible. Past the depth it holds anything, since the right one has zeros."""
    if quantised.dtype == dtype and (words := quantised.reinterpret(I32)) is not None:
        return words
    group, depth = _per_word(dtype), quantised.dims[-1]
    count, by = dims.ceil_divide(depth, group), shift(quantised.dtype, dtype)
    if not _is_ragged(depth, dtype) and (quantised.strides[-1] != 1 or dims.below(depth, group)):
        return _assembled(r, quantised, count, dtype, by)
    whole = r.allocate(dtype, [*quantised.dims[:-1], count * group])
    r.compute(Pending(_converted(quantised, dtype, by), quantised.dims), whole.slice(quantised.rank - 1, 0, depth))
    words = whole.reinterpret(I32)
    r.require(words is not None, "its rows are not known to start on whole words")
    assert words is not None
    return words


@per_region
def right_words(r: Lowering, value: Value, axis: int, dtype: np.dtype, by: int) -> View:
    """The right operand, whose depth stays at `axis`, moved by `by`. The last word is filled up with zeros."""
    group, depth = _per_word(dtype), value.dims[axis]
    extra = -depth % group if isinstance(depth, int) else group - 1
    ends = [extra * (other == axis) for other in range(value.rank)]
    zero = np.array(-by).astype(value.dtype).item()
    if not _is_ragged(depth, dtype):
        quantised = r.view(value)
    elif value.const is not None:  # padding takes several launches, so it could not be part of the setup
        quantised = r.constant(np.pad(value.const, [(0, end) for end in ends], constant_values=zero))
    else:
        quantised = r.view(value)
        quantised = pad_with(r, quantised, [0] * value.rank, list(ends), zero, quantised.order)
    count = dims.ceil_divide(depth, group)
    return _assembled(r, quantised.move_axis(axis, -1), count, dtype, by).move_axis(-1, axis)


def repeated(number: int, dtype: np.dtype) -> int:
    """The word that holds this quantised value in every place."""
    return int(np.full(_per_word(dtype), number, dtype).view(I32)[0])


def spread(r: Lowering, number: View, dtype: np.dtype) -> View:
    """`repeated`, for a quantised value that is a view of one int32."""
    expression = apply("multiply", load(number).cast(_unsigned(dtype)).cast(I32), scalar(repeated(1, dtype), I32))
    return r.compute(Pending(expression, ()))


def ones(r: Lowering, depth: Dim, dtype: np.dtype) -> View:
    """The words of `depth` ones, and then zeros. A product with them adds up the other side's values."""
    return r.table(I32, [dims.ceil_divide(depth, _per_word(dtype))], WordsOfOnes(depth, dtype))
