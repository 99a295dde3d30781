"""What a profile says about a launch besides its time: whose work it does, and how much."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from opruntime.ir import Node, dims
from opruntime.ir.dims import Dim
from opruntime.lowering.launch import Launch
from opruntime.lowering.views import View
from opruntime.runtime.context import Timing
from opruntime.runtime.sizes import Sizes


@dataclass(frozen=True, slots=True)
class LaunchCost:
    """A plan keeps this instead of the launch, which would keep its buffers alive."""

    nodes: Sequence[Node]
    kernel: str
    flops: Dim
    bytes: Dim

    @classmethod
    def of(cls, launch: Launch) -> Self:
        # A kernel that picks cells from its inputs reads about as much as it writes.
        reads = launch.reads if launch.kernel.reads_all else launch.writes
        moved = sum(map(_bytes_touched, (*reads, *launch.writes)))
        return cls(launch.nodes, type(launch.kernel).__name__, launch.flops, moved)

    def timing(self, start: float, end: float, sizes: Sizes) -> Timing:
        flops, moved = dims.evaluate(self.flops, sizes), dims.evaluate(self.bytes, sizes)
        return Timing(self.nodes, self.kernel, start, end - start, flops, moved)


def _bytes_touched(view: View) -> Dim:
    """Overlapping windows count each cell once."""
    cells = dims.product(size for size, stride in zip(view.dims, view.strides) if stride != 0)
    return view.dtype.itemsize * dims.minimum(cells, view.buffer.size)
