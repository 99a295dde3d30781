"""Choosing and building Winograd's form of a 3 x 3 convolution."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opruntime.codegen.kernel import Kernel
from opruntime.codegen.kinds.winograd import FromImage, FromImageArguments, Matrix, PatchArguments, ToImage, transforms
from opruntime.codegen.schedules import Evenly, ceil_divide
from opruntime.ir import dims
from opruntime.ir.types import FLOAT32
from opruntime.kernels.geometry import Window
from opruntime.lowering import optimisations
from opruntime.lowering.context import Lowering
from opruntime.lowering.drafts import FusedDraft
from opruntime.lowering.expressions import Expression, write_fusion
from opruntime.lowering.launch import Launch, Rows
from opruntime.lowering.launchers.products import Packed, multiply, pack
from opruntime.lowering.views import View

# Costs, in units of one vector multiply-add.
_STREAMED_WEIGHT = 17  # bringing in a vector of weights from memory; the products overlap it
_TRANSFORMED_CELL = 14  # writing or reading one vector of a transformed patch
_TRANSFORMED_WEIGHT = 30  # transforming one vector of weights that change from run to run
_WORTH_IT = 0.8
_MOST_WEIGHT_BYTES = 20 << 20  # for one layer; transformed weights are up to four times as large, and are kept


def choose_patch(r: Lowering, x: View, w: View, windows: Sequence[Window], pixels: Sequence[int]) -> int | None:
    """The side of the output patch that is fastest, or None if the direct sum is."""
    if not optimisations.WINOGRAD:
        return None
    if x.dtype != FLOAT32 or len(windows) != 2 or any((v.size, v.stride, v.dilation) != (3, 1, 1) for v in windows):
        return None
    inputs, outputs = map(r.estimate, w.dims[-2:])
    batch, height, width = pixels
    lanes = r.machine.lanes(FLOAT32)
    vectors = inputs * ceil_divide(outputs, lanes)
    costs: dict[int | None, float] = {None: _WORTH_IT * 9 * vectors * max(batch * height * width, _STREAMED_WEIGHT)}
    for side in (2, 4):
        cells, patches = (side + 2) ** 2, batch * ceil_divide(height, side) * ceil_divide(width, side)
        products = max(patches, _STREAMED_WEIGHT) + (0 if w.buffer.is_constant else _TRANSFORMED_WEIGHT)
        if w.buffer.is_constant and cells * inputs * outputs * FLOAT32.itemsize > _MOST_WEIGHT_BYTES:
            continue
        moved = ceil_divide(inputs, lanes) + ceil_divide(outputs, lanes)
        costs[side] = cells * (vectors * products + patches * moved * _TRANSFORMED_CELL)
    return min(costs, key=costs.__getitem__)


def convolve(
    r: Lowering, x: View, w: View, windows: Sequence[Window], target: View, side: int, expression: Expression
) -> None:
    """x and the target are (batch, height, width, channels), and w is (3, 3, inputs, outputs)."""
    matrices = transforms(side)
    cells = from_image(r, x, matrices.image, side, [window.begin for window in windows], target.dims[:3])
    sums = _cells(r, cells.dims[1], side + 2, target.dims[-1])
    multiply(r, cells, _transform_weights(r, w, matrices.weights), sums, rows_outermost=True)
    patch_shape = _patch_shape(target.dims[:3], side)

    def build(draft: FusedDraft) -> Launch:
        fusion, bound = write_fusion(draft.stores, range(4))
        arguments = PatchArguments(
            fusion=bound, patch_shape=patch_shape, lengths=target.dims[1:3], channels=target.dims[-1], cells=sums
        )
        return _transform(ToImage(matrices.result, fusion), arguments)

    r.produce(build, [sums], target, expression)


def from_image(
    r: Lowering, x: View, matrix: Matrix, side: int, begins: Sequence[dims.Dim], covered: Sequence[dims.Dim]
) -> View:
    """The transformed patches of x, as (cell, patch, channel), for an output whose sizes are `covered`."""
    patch_shape = _patch_shape(covered, side)
    cells = _cells(r, dims.product(patch_shape), len(matrix), x.dims[-1])
    zeros = r.filled(0, FLOAT32, x.dims[-1])
    arguments = FromImageArguments(
        patch_shape=patch_shape, lengths=x.dims[1:3], channels=x.dims[-1], cells=cells, x=x, begins=begins, zeros=zeros
    )
    r.launch(_transform(FromImage(matrix, side), arguments), [cells])
    return cells


def _patch_shape(covered: Sequence[dims.Dim], side: int) -> list[dims.Dim]:
    return [covered[0], *(dims.ceil_divide(length, side) for length in covered[1:])]


def _cells(r: Lowering, patches: dims.Dim, side: int, channels: dims.Dim) -> View:
    """A patch's cells lie together, each a whole number of vectors long."""
    lanes = r.machine.lanes(FLOAT32)
    whole = r.allocate(FLOAT32, [side * side, patches, dims.ceil_divide(channels, lanes) * lanes], [1, 0, 2])
    return whole.slice(2, 0, channels)


def _transform(kernel: Kernel, arguments: PatchArguments[Any, View]) -> Launch:
    count, patches, channels = arguments.cells.dims
    rows = Rows(1, patches, frozenset({arguments.cells.buffer}))
    return Launch(kernel, arguments, Evenly(units=patches, cycles_each=count * channels // 4), rows=rows)


def _transform_weights(r: Lowering, w: View, matrix: Matrix) -> Packed:
    """G g G^T for every pair of channels, as one product with the Kronecker square of G, straight into packed form."""
    plain = pack(r, w.move_axis(2, 0), 0)
    panels, inputs, _, _, width = plain.view.dims
    square = r.constant(np.kron(matrix, matrix).astype(FLOAT32).reshape(-1, 3, 3))
    packed = r.allocate(FLOAT32, [square.dims[0], panels, inputs, width])
    taps = Packed(plain.view.split(1, inputs, 1), plain.tile, 2)
    multiply(r, r.broadcast(square, [panels, inputs, *square.dims]), taps, packed.move_axis(0, 2))
    return Packed(packed, plain.tile, 1)
