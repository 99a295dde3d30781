"""MatMulInteger and ConvInteger. The tile multiplies the quantised values, and the epilogue allows for zero points:

sum of (a - za)(b - zb) = sum of ab - za * (sum of b) - zb * (sum of a - depth * za)

The sums of a and of b are products too, with ones for the other side. All of it is exact, modulo 2**32.
"""

from collections.abc import Callable, Sequence

import numpy as np

from opruntime.codegen.kinds.integer_tile import I8, IntegerTile, choose_integer_tile
from opruntime.codegen.kinds.short_sums import RUN
from opruntime.codegen.language import F32, I32, U8
from opruntime.ir import Node, Value, dims
from opruntime.ir.dims import Dim
from opruntime.kernels.geometry import Window
from opruntime.lowering import optimisations
from opruntime.lowering.context import Lowering, per_region
from opruntime.lowering.expressions import Expression, Pending, apply, load, scalar
from opruntime.lowering.launchers import words
from opruntime.lowering.launchers.products import Packed, multiply, pack, with_short_sums
from opruntime.lowering.launchers.stencils import in_order
from opruntime.lowering.registry import lowers
from opruntime.lowering.requirements import MISFIT
from opruntime.lowering.rules.convolution import convolve, convolve_on_tile, grouped_weights, image, new_image
from opruntime.lowering.rules.matmul import as_matrices
from opruntime.lowering.rules.movement import reshape
from opruntime.lowering.views import View
from opruntime.ops.windows.convolution import layer

_DTYPES = (U8, I8, I32)
_EXACT_TAPS = 2**24 // 255**2  # up to here, float32 holds every partial sum of a depthwise window


def _tile_and_zero_points(r: Lowering, node: Node, columns: Dim) -> tuple[IntegerTile, int, View, View]:
    """The tile, what is added to the right operand's values for it, and the zero points to match."""
    left, right = node.operands[:2]
    tile = choose_integer_tile(r.machine, r.estimate(columns), reduced_range=True)
    if tile.needs_reduced_range and words.reducing_shift(r, right) is None:
        tile = choose_integer_tile(r.machine, r.estimate(columns))
    shifts = words.shift(left.dtype, tile.operand_dtypes[0]), words.right_shift(r, right, tile)
    return tile, shifts[1], _zero_point(r, node.input(2), shifts[0]), _zero_point(r, node.input(3), shifts[1])


def _zero_point(r: Lowering, zero: Value | None, shift: int = 0) -> View:
    """An operand's zero point in int32, once its values are moved by `shift`."""
    if zero is None:
        return r.constant(np.array(shift, I32))
    if zero.const is not None:
        return r.constant(np.asarray(zero.const.astype(I32) + shift))
    return _shifted(r, r.view(zero), shift)


@per_region
def _shifted(r: Lowering, zero: View, shift: int) -> View:
    return r.compute(Pending(apply("add", load(zero).cast(I32), scalar(shift, I32)), zero.dims))


def _is_zero(zero: View) -> bool:
    return zero.buffer.data is not None and not zero.buffer.data.any()


def _one_number(r: Lowering, zero: View) -> View:
    r.require(r.assumptions.equal(zero.size, 1), "a zero point is not one number")
    return zero.permute([])


@per_region
def _column_sums(r: Lowering, b: Packed, columns: Dim, rank: int) -> View:
    """The sum of each column's values, as (batch..., 1 for each row axis, columns)."""
    assert isinstance(b.tile, IntegerTile)
    batch, depth = b.view.dims[: b.batch_rank], b.view.dims[b.batch_rank + 1 : -1]
    sums = r.allocate(I32, [*batch, *[1] * (rank - b.batch_rank - 1), columns])
    ones = r.filled(words.repeated(1, b.tile.operand_dtypes[0]), I32, depth[-1])
    multiply(r, r.broadcast(ones, [*sums.dims[:-1], *depth]), b, sums)
    return sums


def _centred_product(
    r: Lowering,
    product: Callable[[View, IntegerTile, View, Expression], None],
    b: View,
    tile: IntegerTile,
    batch_rank: int,
    depth: Sequence[Dim],
    zeros: tuple[View, View],
    target: View,
) -> None:
    """`product(b, tile, target, expression)` multiplies the left side by words (batch..., taps..., depth, columns).

    `depth` is the sizes of the taps and the number of values in each. The zero points broadcast against the target.
    """
    a_zero, b_zero = (r.broadcast(zero, target.dims) for zero in zeros)

    def corrected(expression: Expression, zero: View, factor: Expression) -> Expression:
        return apply("subtract", expression, apply("multiply", load(zero), factor))

    expression = source = Expression("source", I32)
    if not _is_zero(a_zero):
        sums = _column_sums(r, pack(r, b, batch_rank, tile), target.dims[-1], target.rank)
        expression = corrected(expression, a_zero, load(r.broadcast(sums, target.dims)))
    if not _is_zero(b_zero):
        sums, ones = r.allocate(I32, [*target.dims[:-1], 1]), words.ones(r, depth[-1], tile.operand_dtypes[1])
        ones = r.broadcast(ones.split(0, ones.size, 1), [*b.dims[:-1], 1])
        count = scalar(dims.product(depth), I32)
        centred = corrected(source, a_zero.slice(target.rank - 1, 0, 1), count)
        product(ones, choose_integer_tile(r.machine, 1, tile.needs_reduced_range), sums, centred)
        expression = corrected(expression, b_zero, load(r.broadcast(sums, target.dims)))
    product(b, tile, target, expression)


@lowers("MatMulInteger", dtypes=_DTYPES)
def _matmul_integer(r: Lowering, node: Node) -> View:
    left, right = node.operands[:2]
    depth_axis = max(right.rank - 2, 0)
    r.require(r.assumptions.equal(left.dims[-1], right.dims[depth_axis]), MISFIT)
    tile, shift, a_zero, b_zero = _tile_and_zero_points(r, node, right.dims[-1] if right.rank > 1 else 1)
    if left.rank == 1:
        a_zero = _one_number(r, a_zero)
    else:
        a_zero = a_zero.split(0, a_zero.size, 1) if a_zero.rank == 1 else a_zero
        a_zero = r.broadcast(a_zero, [*left.dims[:-1], 1])
    b_zero = _one_number(r, b_zero) if right.rank == 1 else r.broadcast(b_zero, [*right.dims[:-2], 1, right.dims[-1]])
    a = words.left_words(r, r.view(left), tile.operand_dtypes[0])
    a, b, batch_rank = as_matrices(r, a, words.right_words(r, right, depth_axis, tile.operand_dtypes[1], shift))

    def product(b: View, tile: IntegerTile, target: View, expression: Expression) -> None:
        packed = pack(r, b, batch_rank, tile)
        is_long = tile.vectors > 1 and dims.at_least(a.dims[-1], 2 * RUN)
        if optimisations.SHORT_SUMS and tile.needs_reduced_range and is_long and not batch_rank and a.is_unit(-1):
            packed = with_short_sums(r, packed)
        multiply(r, a, packed, target, expression=expression)

    target = r.allocate(I32, (*a.dims[:-1], b.dims[-1]))
    _centred_product(r, product, b, tile, batch_rank, left.dims[-1:], (a_zero, b_zero), target)
    return reshape(r, target, node.output.dims)


@lowers("ConvInteger", dtypes=_DTYPES)
def _conv_integer(r: Lowering, node: Node) -> View | Pending:
    (x, w), groups = node.operands[:2], node.attrs["group"]
    windows, shape = layer(x.dims, w.dims, None, node.attrs)
    filters, inputs, *taps = w.dims
    r.require_same([*shape, groups * inputs], [*node.output.dims, x.dims[1]])
    if inputs == 1 and filters == groups != 1 and dims.at_least(_EXACT_TAPS, dims.product(taps)):
        return _depthwise(r, node, windows)
    tile, shift, x_zero, w_zero = _tile_and_zero_points(r, node, filters // groups)
    weights = grouped_weights(r, words.right_words(r, w, 1, tile.operand_dtypes[1], shift), groups)
    x_zero = _one_number(r, x_zero)
    w_zero = reshape(r, r.broadcast(w_zero, [filters]), (groups, *[1] * (x.rank - 1), filters // groups))
    pixels = words.left_words(r, image(r, node, x).split(x.rank - 1, groups, inputs), tile.operand_dtypes[0])
    pixels = reshape(r, pixels, (*pixels.dims[:-2], groups * pixels.dims[-1]))
    padding = 0 if _is_zero(x_zero) else words.spread(r, x_zero, tile.operand_dtypes[0])

    def product(w: View, tile: IntegerTile, target: View, expression: Expression) -> None:
        convolve_on_tile(r, pixels, w, windows, target, expression, tile, padding)

    target = new_image(r, node)
    grouped = target.split(target.rank - 1, groups, filters // groups).move_axis(-2, 0)
    _centred_product(r, product, weights, tile, 1, [*taps, inputs], (x_zero, w_zero), grouped)
    return in_order(target, "NCHW", x.rank)


def _depthwise(r: Lowering, node: Node, windows: Sequence[Window]) -> Pending:
    """One channel to a lane leaves no neighbours to form a word, so this runs as a convolution of floats."""

    def centred(quantised: View, zero: View) -> View:
        expression = load(quantised).cast(F32)
        if not _is_zero(zero):
            expression = apply("subtract", expression, load(r.broadcast(zero, quantised.dims)).cast(F32))
        return r.compute(Pending(expression, quantised.dims))

    x, w = node.operands[:2]
    x_zero, w_zero = (_zero_point(r, node.input(position)) for position in (2, 3))
    weights = centred(r.view(w).move_axis(0, -1), w_zero).move_axis(-1, 0)
    pixels = centred(image(r, node, x), _one_number(r, x_zero))
    sums = r.allocate(F32, [x.dims[0], *node.output.dims[2:], w.dims[0]])
    convolve(r, pixels, grouped_weights(r, weights, node.attrs["group"]), None, windows, sums)
    return Pending(load(in_order(sums, "NCHW", x.rank)).cast(I32), node.output.dims)
