"""Bringing 8-bit codes into the form that the integer tile multiplies: int32 words along the depth, the last axis.

The tile fixes the dtype of each side's codes. Bytes of the other signedness are moved by 128, and so is their zero
point, which leaves their differences as they were.
"""

import functools

import numpy as np

from opruntime.codegen.language import I32, U8
from opruntime.ir import Value, dims
from opruntime.ir.dims import Dim
from opruntime.lowering.rules.movement import pad_with
from opruntime.lowering.state import Lowering
from opruntime.lowering.terms import Pending, Term, apply, load, size_term
from opruntime.lowering.views import View


def shift(source: np.dtype, target: np.dtype) -> int:
    """What is added to a code to make it one of the target dtype."""
    return int(np.iinfo(target).min) - int(np.iinfo(source).min) if target.itemsize == 1 else 0


def _codes_per_word(dtype: np.dtype) -> int:
    return I32.itemsize // dtype.itemsize


def _unsigned(dtype: np.dtype) -> np.dtype:
    return np.dtype(f"u{dtype.itemsize}")


def _recoded(codes: View, dtype: np.dtype) -> Term:
    term = load(codes)
    if shift(codes.dtype, dtype):
        term = apply("xor", term.cast(U8), size_term(128, U8))
    return term.cast(dtype)


def _is_ragged(depth: Dim, dtype: np.dtype) -> bool:
    """Whether whole words may be followed by a partial one."""
    group = _codes_per_word(dtype)
    return not isinstance(depth, int) or (depth > group and depth % group != 0)


def _assembled(r: Lowering, codes: View, count: Dim, dtype: np.dtype) -> View:
    """Words built by arithmetic, which runs along whichever axis is contiguous. The depth is not ragged."""
    group, depth = _codes_per_word(dtype), codes.dims[-1]
    parts = []
    for place in range(min(depth, group) if isinstance(depth, int) else group):
        part = _recoded(codes.slice(codes.rank - 1, place, count, group), dtype).cast(_unsigned(dtype)).cast(I32)
        parts.append(apply("multiply", part, size_term(256 ** (place * dtype.itemsize), I32)))
    word = functools.reduce(functools.partial(apply, "add"), parts)
    return r.compute(Pending(word, (*codes.dims[:-1], count)))


def left_words(r: Lowering, codes: View, dtype: np.dtype) -> View:
    """The left operand, in place if possible. Past the depth it holds anything, since the right one has zeros."""
    if codes.dtype == dtype and (words := codes.reinterpret(I32)) is not None:
        return words
    key, group, depth = ("left words", codes, dtype), _codes_per_word(dtype), codes.dims[-1]
    if key not in r.memo:
        count = dims.ceil_divide(depth, group)
        if (codes.strides[-1] == 1 and not dims.below(depth, group)) or _is_ragged(depth, dtype):
            whole = r.allocate(dtype, [*codes.dims[:-1], count * group])
            r.compute(Pending(_recoded(codes, dtype), codes.dims), whole.slice(codes.rank - 1, 0, depth))
            r.memo[key] = whole.reinterpret(I32)
            r.require(r.memo[key] is not None)
        else:
            r.memo[key] = _assembled(r, codes, count, dtype)
    return r.memo[key]


def right_words(r: Lowering, value: Value, axis: int, dtype: np.dtype) -> View:
    """The right operand, whose depth stays at `axis`. The last word is filled up with zeros."""
    key, group, depth = ("right words", value, axis, dtype), _codes_per_word(dtype), value.dims[axis]
    if key not in r.memo:
        extra = -depth % group if isinstance(depth, int) else group - 1
        ends = [extra * (other == axis) for other in range(value.rank)]
        zero = -shift(value.dtype, dtype)
        if not _is_ragged(depth, dtype):
            codes = r.view(value)
        elif value.const is not None:  # padding takes several steps, so it could not be part of the setup
            codes = r.constant(np.pad(value.const, [(0, end) for end in ends], constant_values=zero))
        else:
            codes = r.view(value)
            codes = pad_with(r, codes, [0] * value.rank, list(ends), zero, codes.order)
        count = dims.ceil_divide(depth, group)
        r.memo[key] = _assembled(r, codes.move_axis(axis, -1), count, dtype).move_axis(-1, axis)
    return r.memo[key]


def repeated(code: int, dtype: np.dtype) -> int:
    """The word that holds this code in every place."""
    return int(np.full(_codes_per_word(dtype), code, dtype).view(I32)[0])


def spread(r: Lowering, code: View, dtype: np.dtype) -> View:
    """`repeated`, for a code that is a view of one int32."""
    term = apply("multiply", load(code).cast(_unsigned(dtype)).cast(I32), size_term(repeated(1, dtype), I32))
    return r.compute(Pending(term, ()))


def _ones(depth: int, dtype: np.dtype) -> np.ndarray:
    return np.pad(np.ones(depth, dtype), (0, -depth % _codes_per_word(dtype))).view(I32)


def ones(r: Lowering, depth: Dim, dtype: np.dtype) -> View:
    """The words of `depth` ones, and then zeros. A product with them adds up the other side's codes."""
    return r.table(I32, [dims.ceil_divide(depth, _codes_per_word(dtype))], _ones, depth, dtype)
