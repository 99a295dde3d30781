"""The product of a few rows with a right operand that changes on every run.

Packing all of it first would be two more passes over memory than the product's one. So a task packs each chunk into
scratch just before it multiplies by it.
"""

from opruntime.codegen.arguments import P, S
from opruntime.codegen.kernel import Task
from opruntime.codegen.kinds.product import Chunk, Multiplier, Product, ProductArguments, ProductCut
from opruntime.codegen.kinds.product_schedule import ProductSchedule
from opruntime.codegen.language import Expr
from opruntime.codegen.machine import CACHE_LINE, Machine
from opruntime.codegen.schedules import ceil_divide

_CHUNK = 48  # rows of b, each a stream of its own for the processor to follow
_AHEAD = 2  # panels
_FEWER_TASKS = 4  # since a wide group reads long pieces of each row


class UnpackedArguments(ProductArguments[S, P]):
    """There is one tap, and the columns of `b` are contiguous."""

    b_step: S


class UnpackedProduct(Product):
    def _multiplier(self, k: Task, chunk: Chunk) -> Multiplier:
        args, tile = k.arguments(UnpackedArguments), self.tile
        column, packed = chunk.panel * tile.width, (k.scratch + k.cut(ProductCut).floats_offset).of(tile.dtype)
        b = args.b.of(tile.dtype) + k.dot(chunk.batch_coordinates, args.b_batch[: self.batch_rank])
        b += chunk.start * args.b_step + column
        starts = range(0, tile.width, tile.lanes)

        def pack(masks: list[Expr] | None) -> None:
            with k.loop(0, chunk.length) as row:
                source = b + row * args.b_step
                for vector, at in enumerate(starts):
                    (packed + (row * tile.width + at)).store((source + at).load(tile.lanes, masks and masks[vector]))
                for at in range(0, tile.width, CACHE_LINE // tile.dtype.itemsize):
                    (source + (_AHEAD * tile.width + at)).prefetch(level=2)

        left = args.columns - column
        k.either(
            left >= tile.width,
            lambda: pack(None),
            lambda: pack([k.first_lanes(left - at, tile.lanes) for at in starts]),
        )
        rows_of = self._row_reader(k, chunk)
        return lambda count, sums, initial, table: k.call(
            args.tile, count, sums, initial, *rows_of(table), packed, packed, 0
        )


class UnpackedProductSchedule(ProductSchedule):
    def _split(self, tiles: int, panels: int, wanted: int) -> tuple[int, int]:
        tasks = max(min(wanted, 2), ceil_divide(wanted, _FEWER_TASKS))
        return min(tiles, max(1, tasks // panels)), min(panels, tasks)

    def _longest_chunk(self, machine: Machine) -> int:
        return _CHUNK * ceil_divide(self.rows, 2 * self.tile.rows)

    def _writes_floats(self, block: int) -> bool:
        return True
