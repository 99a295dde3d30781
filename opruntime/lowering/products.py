"""What every rule that uses the matrix tile needs: packing the right operand, and launching the product."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from opruntime.codegen.kernel import share_evenly
from opruntime.codegen.kinds.narrow_tile import narrow_tile
from opruntime.codegen.kinds.product import Product
from opruntime.codegen.kinds.tile import Tile, choose_tile
from opruntime.codegen.kinds.transpose import Pack
from opruntime.ir import dims
from opruntime.ir.dims import Dim
from opruntime.kernels.geometry import Window
from opruntime.lowering.state import Lowering
from opruntime.lowering.steps import FormulaStep, Launch, Rows, aligned_buffers
from opruntime.lowering.terms import Term, write_formula
from opruntime.lowering.views import View, merge_axes


@dataclass(frozen=True)
class Packed:
    """A right operand in the tile's layout. The view's axes are (batch..., panels, taps..., depth, tile.width)."""

    view: View
    tile: Tile
    batch_rank: int


def pack_for_rows(r: Lowering, b: View, batch_rank: int) -> Packed:
    """Like `pack`, for a left operand that is contiguous along its depth, which opens the narrow tile to it."""
    tile = narrow_tile_for(r, b, batch_rank)
    if tile is None:
        return pack(r, b, batch_rank)
    by_column = r.dense(b, [*range(batch_rank), b.rank - 1, *range(batch_rank, b.rank - 1)])
    return Packed(by_column.split(batch_rank, 1, b.dims[batch_rank]), tile, batch_rank)


def narrow_tile_for(r: Lowering, b: View, batch_rank: int) -> Tile | None:
    sizes: Any = (dims.product(b.dims[batch_rank:-2]), *b.dims[-2:])
    return narrow_tile(r.machine, b.dtype, *sizes) if all(isinstance(size, int) for size in sizes) else None


def pack(r: Lowering, b: View, batch_rank: int, tile: Tile | None = None) -> Packed:
    """Pack a view whose axes are (batch..., taps..., depth, columns). A batch axis may be stretched."""
    tile = tile or choose_tile(r.machine, b.dtype, r.estimate(b.dims[-1]))
    key = ("packed", b, batch_rank, tile)
    if key not in r.memo:
        batch = [1 if stride == 0 else size for size, stride in zip(b.dims, b.strides[:batch_rank])]
        source = b.restride(
            [*batch, dims.ceil_divide(b.dims[-1], tile.width), *b.dims[batch_rank:-1], tile.width],
            [*b.strides[:batch_rank], b.strides[-1] * tile.width, *b.strides[batch_rank:]],
        )
        target = r.allocate(b.dtype, source.dims)
        if b.dims[-1] == tile.width and source.strides[batch_rank:] == target.strides[batch_rank:]:
            target = source
        else:
            launch = _pack_launch(r, source, target, batch_rank, b.dims[-1])
            launch.packs = b, target, batch_rank
            r.launch(launch, [target])
        r.memo[key] = Packed(target, tile, batch_rank)
    return r.memo[key]


def _pack_launch(r: Lowering, source: View, target: View, panel_axis: int, columns: Dim) -> Launch:
    width = r.estimate(target.dims[-1])
    for axis in range(panel_axis + 1, source.rank - 1):  # reading forwards lets reversed taps be read by blocks
        if dims.below(source.strides[axis], 0):
            source, target = source.flip(axis), target.flip(axis)
    sizes, axes = merge_axes(source.dims, [source, target], range(panel_axis + 1, source.rank - 1))
    if not axes:
        sizes, axes = [1], [source.rank - 2]
    contiguous: Any = "columns" if source.strides[-1] == 1 or columns == 1 else "neither"
    for position, axis in enumerate(axes):
        if contiguous == "neither" and source.strides[axis] == 1:
            contiguous = "inner"
            sizes.append(sizes.pop(position))
            axes.append(axes.pop(position))
    shape, axes = [*source.dims[: panel_axis + 1], *sizes], [*range(panel_axis + 1), *axes]
    arguments: dict[str, Any] = {"shape": shape, "columns": columns, "column_stride": source.strides[-1]}
    for name, view in (("source", source), ("target", target)):
        arguments.update({name: view, f"{name}_strides": [view.strides[axis] for axis in axes]})
    kernel = Pack(target.dtype, width, len(shape) - 1, panel_axis, contiguous)
    return Launch(kernel, arguments, share_evenly, (dims.product(shape[:-1]), shape[-1] * (width // 4)))


def multiply(
    r: Lowering,
    a: View,
    b: Packed,
    target: View,
    windows: Sequence[Window] = (),
    term: Term | None = None,
    padding: View | int = 0,
    rows_outermost: bool = False,
) -> None:
    """target[batch..., rows..., columns] = a[batch..., rows..., taps..., depth] . b

    With `windows`, the last row axes and the tap axes slide over an image, and `a` may reach outside it, where it
    reads `padding`. `term` is what to store, if not the sums themselves. `rows_outermost` says that in `a` and the
    target the batch lies inside the rows, so that a block of rows is contiguous across the whole batch.
    """
    batch_axes, row_axes = range(b.batch_rank), range(b.batch_rank, target.rank - 1)
    tap_axes, tile = range(target.rank - 1, a.rank - 1), b.tile
    taps, depth, columns = dims.product(a.dims[axis] for axis in tap_axes), a.dims[-1], target.dims[-1]
    r.require_same(a.dims[target.rank - 1 :], b.view.dims[b.batch_rank + 1 : -1])
    r.require_same(a.dims[: target.rank - 1], target.dims[:-1])
    arguments: dict[str, Any] = {"a": a, "b": b.view, "tile": tile, "a_step": a.strides[-1]}
    inputs = [a, b.view]
    if windows:
        arguments["zeros"] = r.filled(padding, a.dtype, depth)
        inputs.append(arguments["zeros"])
        for name in ("stride", "dilation", "begin", "length"):
            arguments[f"{name}s"] = [getattr(window, name) for window in windows]

    def walk(name: str, axes: range, views: Sequence[View], merge: bool) -> list[Any]:
        sizes, kept = merge_axes(a.dims, views, axes) if merge else ([a.dims[axis] for axis in axes], list(axes))
        arguments[f"{name}_shape"] = sizes or [1]
        return kept or [None]

    def build(step: FormulaStep) -> Launch:
        operands = step.operands
        batch = walk("batch", batch_axes, [a, b.view, *operands], merge=True)
        rows = walk("row", row_axes, [a], merge=not windows)
        tapped = walk("tap", tap_axes, [a], merge=not windows)
        results = walk("result", row_axes, operands, merge=True)
        for name, view, axes in (
            ("a_batch", a, batch),
            ("b_batch", b.view, batch),
            ("a_rows", a, rows),
            ("a_taps", a, tapped),
        ):
            arguments[name] = [0 if axis is None else view.strides[axis] for axis in axes]
        formula, bound = write_formula(step.stores, [*batch, *results, target.rank - 1])
        kernel = Product(tile, formula, len(batch), len(rows), len(tapped), len(results), bool(windows)).shared()
        counts = [dims.product(arguments[f"{name}_shape"]) for name in ("batch", "row")]
        aligned = aligned_buffers(operands, [a, b.view]) if windows else aligned_buffers([a, *operands], [b.view])
        by_rows = Rows(
            counts[0], counts[1], aligned, kernel.cut_rows, tile.rows, taps * depth * columns * a.dtype.itemsize
        )
        if rows_outermost:
            buffers = frozenset({a.buffer, target.buffer})
            by_rows = Rows(1, counts[1], buffers, kernel.cut_rows, tile.rows, b.view.buffer.nbytes)
        return Launch(
            kernel,
            {**arguments, **bound, "depth": depth, "columns": columns},
            kernel.schedule,
            (*counts, taps, depth, columns, a.strides[-1]),
            flops=2 * target.size * taps * depth * tile.products_per_element,
            rows=by_rows,
        )

    r.produce(build, inputs, target, term or Term("source", target.dtype))
