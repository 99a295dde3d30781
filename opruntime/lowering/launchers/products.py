"""What every rule that uses the matrix tile needs: packing the right operand, and launching the product."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from opruntime.codegen.fusion import Fusion
from opruntime.codegen.kinds.borders import BorderArguments
from opruntime.codegen.kinds.integer_tile import IntegerTile
from opruntime.codegen.kinds.narrow_tile import narrow_tile
from opruntime.codegen.kinds.product import Product, ProductArguments
from opruntime.codegen.kinds.product_schedule import ProductSchedule
from opruntime.codegen.kinds.short_sums import (
    RUN,
    ShortSumArguments,
    ShortSumProduct,
    ShortSumSchedule,
    ShortSumTile,
    Starts,
    StartsArguments,
)
from opruntime.codegen.kinds.tile import HalfTile, Tile, choose_tile
from opruntime.codegen.kinds.transpose import Contiguous, Pack, PackArguments
from opruntime.codegen.kinds.transposed_product import TransposedProduct, TransposedProductSchedule
from opruntime.codegen.kinds.unpacked_product import UnpackedArguments, UnpackedProduct, UnpackedProductSchedule
from opruntime.codegen.schedules import Evenly, parts_of
from opruntime.ir import dims
from opruntime.ir.dims import Dim
from opruntime.kernels.geometry import Window
from opruntime.lowering import optimisations
from opruntime.lowering.context import Lowering, per_region
from opruntime.lowering.drafts import FusedDraft
from opruntime.lowering.expressions import Expression, write_fusion
from opruntime.lowering.halves import as_stored
from opruntime.lowering.launch import Launch, Rows, aligned_buffers
from opruntime.lowering.views import View, magnitude, merge_axes

_SHALLOW = 192  # products in a sum; a call of the tile costs about as much as a dozen
_FEWEST_INLINED_ROWS = 32  # fewer would not win back the time to compile
_SHORT_EPILOGUE = 20  # cycles


@dataclass(frozen=True)
class Packed:
    """A right operand in the tile's layout. The view's axes are (batch..., panels, taps..., depth, tile.width)."""

    view: View
    tile: Tile
    batch_rank: int
    starts: View | None = None
    """Those of short sums, if the product is to use them."""
    in_place: bool = False
    """Whether the view is of the operand itself, which the product packs a chunk at a time."""


def unpacked(r: Lowering, b: View, batch_rank: int) -> Packed:
    """A right operand as it lies, which must be contiguous along its columns."""
    tile = choose_tile(r.machine, b.dtype, r.estimate(b.dims[-1]))
    return Packed(b.along([*range(batch_rank), None, batch_rank, batch_rank + 1]), tile, batch_rank, in_place=True)


def pack_for_rows(r: Lowering, b: View, batch_rank: int) -> Packed:
    """Like `pack`, for a left operand that is contiguous along its depth, which opens the narrow tile to it."""
    tile = narrow_tile_for(r, b, batch_rank)
    if tile is None:
        return pack_as_stored(r, b, batch_rank)
    by_column = r.dense(b, [*range(batch_rank), b.rank - 1, *range(batch_rank, b.rank - 1)])
    return Packed(by_column.split(batch_rank, 1, b.dims[batch_rank]), tile, batch_rank)


def pack_as_stored(r: Lowering, b: View, batch_rank: int) -> Packed:
    """Like `pack`, but a 16-bit weight stays so. Only `multiply` can read the result."""
    tile, stored = choose_tile(r.machine, b.dtype, r.estimate(b.dims[-1])), as_stored(r, b)
    return pack(r, stored, batch_rank, tile if stored is b else HalfTile(**vars(tile), stored=stored.dtype))


def narrow_tile_for(r: Lowering, b: View, batch_rank: int) -> Tile | None:
    sizes: Any = (dims.product(b.dims[batch_rank:-2]), *b.dims[-2:])
    return narrow_tile(r.machine, b.dtype, *sizes) if all(isinstance(size, int) for size in sizes) else None


def pack(r: Lowering, b: View, batch_rank: int, tile: Tile | None = None) -> Packed:
    """Pack a view whose axes are (batch..., taps..., depth, columns). A batch axis may be broadcast."""
    return _packed(r, b, batch_rank, tile or choose_tile(r.machine, b.dtype, r.estimate(b.dims[-1])))


@per_region
def _packed(r: Lowering, b: View, batch_rank: int, tile: Tile) -> Packed:
    batch = [1 if stride == 0 else size for size, stride in zip(b.dims, b.strides[:batch_rank])]
    source = b.restride(
        [*batch, dims.ceil_divide(b.dims[-1], tile.width), *b.dims[batch_rank:-1], tile.width],
        [*b.strides[:batch_rank], b.strides[-1] * tile.width, *b.strides[batch_rank:]],
    )
    target = r.allocate(b.dtype, source.dims)
    if b.dims[-1] == tile.width and source.strides[batch_rank:] == target.strides[batch_rank:]:
        return Packed(source, tile, batch_rank)  # a single panel, already in the tile's layout
    launch = _pack_launch(r, source, target, batch_rank, b.dims[-1])
    r.launch(launch, [target])
    return Packed(target, tile, batch_rank)


def _pack_launch(r: Lowering, source: View, target: View, panel_axis: int, columns: Dim) -> Launch:
    width = r.estimate(target.dims[-1])
    for axis in range(panel_axis + 1, source.rank - 1):  # reading forwards lets reversed taps be read by blocks
        if dims.below(source.strides[axis], 0):
            source, target = source.flip(axis), target.flip(axis)
    sizes, axes = merge_axes(source.dims, [source, target], range(panel_axis + 1, source.rank - 1))
    if not axes:
        sizes, axes = [1], [source.rank - 2]
    contiguous: Contiguous = "columns" if source.strides[-1] == 1 or columns == 1 else "neither"
    for position, axis in enumerate(axes):  # failing the columns, a contiguous axis goes innermost
        if contiguous == "neither" and source.strides[axis] == 1:
            contiguous = "inner"
            sizes.append(sizes.pop(position))
            axes.append(axes.pop(position))
    shape, axes = [*source.dims[: panel_axis + 1], *sizes], [*range(panel_axis + 1), *axes]
    placed = list[int | None](axes)
    if contiguous == "inner":  # whose code is long
        for place in [0] * (panel_axis == 0) + [-1] * (len(sizes) == 1):
            shape.insert(place, 1)
            placed.insert(place, None)
        panel_axis = max(panel_axis, 1)
    arguments = PackArguments(
        source=source.along(placed),
        target=target.along(placed),
        shape=shape,
        columns=columns,
        column_stride=source.strides[-1],
        width=width,
    )
    kernel = Pack(target.dtype, None if contiguous == "inner" else width, len(shape) - 1, panel_axis, contiguous)
    return Launch(kernel, arguments, Evenly(units=dims.product(shape[:-1]), cycles_each=shape[-1] * (width // 4)))


@per_region
def with_short_sums(r: Lowering, b: Packed) -> Packed:
    """For one matrix of 8-bit weights of a reduced range, and a left operand that is contiguous along its depth."""
    panels, depth, width = b.view.dims
    starts = r.allocate(b.view.dtype, [panels, 1 + depth // RUN, width])
    arguments = StartsArguments(b=b.view, starts=starts, runs=depth // RUN)
    r.launch(Launch(Starts(b.tile.width), arguments, Evenly(units=panels, cycles_each=depth * width)), [starts])
    return dataclasses.replace(b, starts=starts)


def multiply(
    r: Lowering,
    a: View,
    b: Packed,
    target: View,
    windows: Sequence[Window] = (),
    expression: Expression | None = None,
    padding: View | int = 0,
    rows_outermost: bool = False,
    border: BorderArguments[Dim, View] | None = None,
) -> None:
    """target[batch..., rows..., columns] = a[batch..., rows..., taps..., depth] . b

    With `windows`, the last row axes and the tap axes slide over an image, and `a` may reach outside it, where it
    reads `padding`. `expression` is what to store, if not the sums. `rows_outermost` says that in `a` and the
    target the batch lies inside the rows, so that a block of rows is contiguous across the whole batch.
    """
    r.require_same(a.dims[target.rank - 1 :], b.view.dims[b.batch_rank + 1 : -1])
    r.require_same(a.dims[: target.rank - 1], target.dims[:-1])
    zeros = r.filled(padding, a.dtype, a.dims[-1]) if windows else None
    inputs = [a, b.view, *parts_of((zeros, border, b.starts), View)]
    product = _OpenProduct(a, b, target, windows, zeros, rows_outermost, border)
    r.produce(product.launch, inputs, target, expression or Expression("source", target.dtype))


class _Walk(NamedTuple):
    """Some axes as the kernel loops over them. It always has at least one loop, so None stands for one of size 1."""

    shape: list[Dim]
    axes: Sequence[int | None]

    def strides(self, view: View) -> list[Dim]:
        return [0 if axis is None else view.strides[axis] for axis in self.axes]


@dataclass(frozen=True)
class _OpenProduct:
    """A product that later nodes may still join. Which axes can merge is known only once its epilogue is."""

    a: View
    b: Packed
    target: View
    windows: Sequence[Window]
    zeros: View | None
    rows_outermost: bool
    border: BorderArguments[Dim, View] | None

    def launch(self, draft: FusedDraft) -> Launch:
        a, b, tile, operands = self.a, self.b.view, self.b.tile, draft.operands
        column_axis, is_padded = self.target.rank - 1, bool(self.windows)
        row_axes, tap_axes = range(self.b.batch_rank, column_axis), range(column_axis, a.rank - 1)
        batch = self._walk(range(self.b.batch_rank), [a, b, *operands])
        # To test a tap against the padding, the kernel needs each axis's own coordinate.
        rows = self._walk(row_axes, [a], merge=not is_padded)
        taps = self._walk(tap_axes, [a], merge=not is_padded)
        results = self._walk(row_axes, operands)
        epilogue, bound = write_fusion(draft.stores, [*batch.axes, *results.axes, column_axis])
        ranks = len(batch.axes), len(rows.axes), len(taps.axes), len(results.axes)
        depth, columns = a.dims[-1], self.target.dims[-1]
        border_rank = len(self.border.windows) if self.border else 0
        kind, scheduled, make_arguments = self._variant(rows)
        inlines = kind is Product and self._is_shallow(taps, results, epilogue)
        last_columns = (columns - 1) % tile.width + 1 if isinstance(columns, int) else 0
        if last_columns != tile.width and not inlines:
            last_columns = 0  # so that more layers share the kernel
        kernel = kind(tile, epilogue, *ranks, is_padded, border_rank, last_columns, inlines).shared()

        batch_count, row_count, tap_count = (dims.product(walk.shape) for walk in (batch, rows, taps))
        arguments = make_arguments(
            fusion=bound,
            tile=tile,
            wide_tile=tile.wide if isinstance(tile, HalfTile) else None,
            a=a,
            a_step=a.strides[-1],
            b=b,
            windows=self.windows,
            zeros=self.zeros,
            border=self.border,
            batch_shape=batch.shape,
            row_shape=rows.shape,
            tap_shape=taps.shape,
            result_shape=results.shape,
            a_batch=batch.strides(a),
            b_batch=batch.strides(b),
            a_rows=rows.strides(a),
            a_taps=taps.strides(a),
            depth=depth,
            columns=columns,
        )
        if self.rows_outermost:
            aligned = frozenset({a.buffer, self.target.buffer})
            by_rows = Rows(1, row_count, aligned, tile.rows, b.buffer.nbytes)
        else:
            # A window reads beyond its own rows of `a`.
            whole = [b, *parts_of((self.border, self.b.starts), View)]
            aligned = aligned_buffers(operands, [a, *whole]) if is_padded else aligned_buffers([a, *operands], whole)
            matrix_bytes = tap_count * depth * columns * b.dtype.itemsize
            by_rows = Rows(batch_count, row_count, aligned, tile.rows, matrix_bytes)
        batch_stride, row_stride = batch.strides(self.target)[0], results.strides(self.target)[-1]
        schedule = scheduled(
            tile=tile,
            epilogue_cycles=epilogue.cycles,
            batch=batch_count,
            rows=row_count,
            taps=tap_count,
            depth=depth,
            columns=columns,
            a_step=a.strides[-1],
            has_batch_inside_rows=magnitude(batch_stride) < magnitude(row_stride),
            has_dense_rows=tap_count == 1 and a.strides[-1] == 1 and rows.strides(a) == [depth],
        )
        flops = 2 * self.target.size * tap_count * depth * tile.products_per_element
        return Launch(kernel, arguments, schedule, flops=flops, rows=by_rows)

    def _variant(self, rows: _Walk) -> tuple[type[Product], type[ProductSchedule], Callable[..., Any]]:
        if self.b.starts is not None and isinstance(self.b.tile, IntegerTile):
            own: dict[str, Any] = {"starts": self.b.starts, "short_tile": ShortSumTile(self.b.tile)}
            return ShortSumProduct, ShortSumSchedule, functools.partial(ShortSumArguments, **own)
        if self.b.in_place:
            return (
                UnpackedProduct,
                UnpackedProductSchedule,
                functools.partial(UnpackedArguments, b_step=self.b.view.strides[-2]),
            )
        if optimisations.PACKED_ROWS and self.a.strides[-1] not in (0, 1) and rows.strides(self.a)[-1] == 1:
            return TransposedProduct, TransposedProductSchedule, ProductArguments
        return Product, ProductSchedule, ProductArguments

    def _is_shallow(self, taps: _Walk, results: _Walk, epilogue: Fusion) -> bool:
        """Whether the tile is worth inlining. That makes much code, so not for a setup launch or a long epilogue."""
        return (
            optimisations.INLINED_TILES
            and type(self.b.tile) is Tile
            and not (self.border or self.target.buffer.is_constant)
            and isinstance(self.target.dims[-1], int)
            and dims.at_least(_SHALLOW, dims.product(taps.shape) * self.a.dims[-1])
            and len(results.axes) == 1
            and not dims.below(results.shape[0], _FEWEST_INLINED_ROWS)
            and epilogue.cycles <= _SHORT_EPILOGUE
        )

    def _walk(self, axes: range, views: Sequence[View], merge: bool = True) -> _Walk:
        """Neighbouring axes merge into one loop where all the views allow it."""
        sizes = self.a.dims
        shape, kept = merge_axes(sizes, views, axes) if merge else ([sizes[axis] for axis in axes], list(axes))
        return _Walk(shape, kept) if kept else _Walk([1], [None])
