"""Choosing and building Winograd's form of a convolution, or of its weight gradient, in one or two dimensions.

Costs are in units of one vector multiply-add.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from opruntime.codegen.kernel import Kernel
from opruntime.codegen.kinds.borders import DirectArguments
from opruntime.codegen.kinds.winograd import (
    POINTS,
    FromImage,
    FromImageArguments,
    Matrix,
    PatchArguments,
    ToImage,
    ToImageArguments,
    Transforms,
    transforms,
)
from opruntime.codegen.schedules import TASK_CYCLES, Evenly, ceil_divide
from opruntime.ir import dims
from opruntime.ir.dims import Dim
from opruntime.ir.types import FLOAT32
from opruntime.kernels.geometry import Window
from opruntime.lowering import optimisations
from opruntime.lowering.context import Lowering
from opruntime.lowering.drafts import FusedDraft
from opruntime.lowering.expressions import Expression, write_fusion
from opruntime.lowering.halves import before_widening
from opruntime.lowering.launch import Launch, Rows
from opruntime.lowering.launchers.products import Packed, multiply, pack
from opruntime.lowering.views import View

Form: TypeAlias = tuple[Transforms, ...]
"""The transforms down and across."""

_STREAMED_BYTES = 3.75  # that come from memory in the time of one multiply-add; the products overlap the wait
_TRANSFORMED_CELL = 14  # writing or reading one vector of a transformed patch
_TRANSFORMED_WEIGHT = 30  # transforming one vector of weights that change from run to run
_WORTH_IT = 0.85
_MOST_WEIGHT_BYTES = 20 << 20  # for one layer; transformed weights are several times as large, and are kept
_MOST_ERROR_GROWTH = 8.2  # that of 4 x 4 outputs of a 3 x 3 kernel
_ONE_ROW = Window(1, 1, 1, 1, 0, 0, 1)


def choose_form(r: Lowering, w: View, windows: Sequence[Window], target: View) -> Form | None:
    """The form that is fastest, or None if the direct sum is."""
    inputs, outputs = map(r.estimate, w.dims[-2:])
    lanes, streamed = r.machine.lanes(FLOAT32), r.machine.vector_bytes / _STREAMED_BYTES
    vectors, moved = inputs * ceil_divide(outputs, lanes), ceil_divide(inputs, lanes) + ceil_divide(outputs, lanes)

    def cost(cells: int, patches: int) -> float:
        if w.buffer.is_constant and cells * inputs * outputs * FLOAT32.itemsize > _MOST_WEIGHT_BYTES:
            return math.inf
        products = max(patches, streamed) + (0 if w.buffer.is_constant else _TRANSFORMED_WEIGHT)
        return cells * (vectors * products + patches * moved * _TRANSFORMED_CELL)

    return _fastest(r, windows, target, lambda taps, pixels: taps * vectors * max(pixels, streamed), cost)


def choose_gradient_form(r: Lowering, x: View, windows: Sequence[Window], dy: View) -> Form | None:
    """Here both operands are transformed patches, of which one is packed too, and so is the result."""
    inputs, outputs, lanes = r.estimate(x.dims[-1]), r.estimate(dy.dims[-1]), r.machine.lanes(FLOAT32)
    vectors, moved = inputs * ceil_divide(outputs, lanes), ceil_divide(inputs, lanes) + 2 * ceil_divide(outputs, lanes)

    def cost(cells: int, patches: int) -> float:
        return cells * (vectors * (patches + _TRANSFORMED_WEIGHT) + patches * moved * _TRANSFORMED_CELL)

    return _fastest(r, windows, dy, lambda taps, pixels: taps * vectors * pixels, cost)


def _fastest(
    r: Lowering,
    windows: Sequence[Window],
    y: View,
    direct: Callable[[int, int], float],
    cost: Callable[[int, int], float],
) -> Form | None:
    """`direct` takes the numbers of taps and pixels, and `cost` those of a patch's cells and of the patches."""
    if not optimisations.WINOGRAD or y.dtype != FLOAT32 or len(windows) > 2:
        return None
    if any(window.stride != 1 or not isinstance(window.size, int) for window in windows):
        return None
    windows, pixels = _two_windows(windows), [r.estimate(size) for size in _as_image(y).dims[:3]]
    sizes = tuple(window.size for window in windows)
    costs: dict[Form | None, float] = {None: _WORTH_IT * direct(math.prod(sizes), math.prod(pixels))}
    for form in _forms(sizes):
        patches = dims.evaluate(dims.product(_patch_shape(form, windows, pixels)), {})
        costs[form] = cost(form[0].cells * form[1].cells, patches) + 2 * TASK_CYCLES
    return min(costs, key=costs.__getitem__)


@functools.cache
def _forms(sizes: tuple[int, ...]) -> list[Form]:
    """Those that are accurate enough. Like axes get like transforms, so that a model needs few kernels."""
    choices = [[transforms(n + 1 - size, size) for n in POINTS if n > size > 1] or [transforms(1, 1)] for size in sizes]
    if max(sizes) == 1 or max(sizes) >= max(POINTS):
        return []
    forms = [(each, each) for each in choices[0]] if sizes[0] == sizes[1] else itertools.product(*choices)
    return [form for form in forms if form[0].error_growth * form[1].error_growth <= _MOST_ERROR_GROWTH]


def convolve(
    r: Lowering,
    form: Form,
    x: View,
    w: View,
    windows: Sequence[Window],
    target: View,
    expression: Callable[[View], Expression],
    multiplies_padding: bool,
) -> None:
    """x and the target are (batch, spatial..., channels), and w is (taps..., inputs, outputs).

    `expression` gives what to store in a view of the target.
    """
    x, target, windows = _as_image(x), _as_image(target), _two_windows(windows)
    w = w if w.rank == 4 else w.along([None, 0, 1, 2])
    patch_shape = _patch_shape(form, windows, target.dims[:3])
    cells = _from_image(r, form, [each.image for each in form], x, [window.begin for window in windows], patch_shape)
    sums = _cells(r, cells.dims[0], cells.dims[1], target.dims[-1])
    multiply(r, cells, _transform_weights(r, form, w), sums, rows_outermost=True)
    direct = DirectArguments(
        x=x, w=before_widening(r, w), windows=windows, inputs=x.dims[-1], multiplies_padding=int(multiplies_padding)
    )
    _to_image(r, [each.result for each in form], sums, patch_shape, direct, target, expression(target))


def weight_gradient(r: Lowering, form: Form, x: View, dy: View, windows: Sequence[Window], target: View) -> None:
    """G^T [the sum over patches of (BT x B) * (A dy AT)] G. The target is (inputs, taps..., outputs)."""
    x, dy, target, windows = _as_image(x), _as_image(dy), _as_image(target), _two_windows(windows)
    patch_shape = _patch_shape(form, windows, dy.dims[:3])
    of_x = _from_image(r, form, [each.image for each in form], x, [window.begin for window in windows], patch_shape)
    of_dy = _from_image(r, form, [_transposed(each.result) for each in form], dy, [0, 0], patch_shape)
    sums = _cells(r, of_x.dims[0], x.dims[-1], dy.dims[-1])
    multiply(r, of_x.move_axis(2, 1), pack(r, of_dy, 1), sums)
    # The direct sum is a convolution too: of each input channel with dy, summed over the batch.
    swapped = [
        dataclasses.replace(window, size=count, count=window.size, stride=window.dilation, dilation=1)
        for window, count in zip(windows, dy.dims[1:3])
    ]
    direct = DirectArguments(
        x=x.permute([3, 1, 2, 0]), w=dy.move_axis(0, 2), windows=swapped, inputs=x.dims[0], multiplies_padding=1
    )
    matrices = [_transposed(each.weights) for each in form]
    _to_image(r, matrices, sums, [x.dims[-1], 1, 1, 1, 1], direct, target, Expression("source", FLOAT32))


def _as_image(view: View) -> View:
    return view if view.rank == 4 else view.along([0, None, 1, 2])


def _two_windows(windows: Sequence[Window]) -> list[Window]:
    return [_ONE_ROW, *windows][-2:]


def _transposed(matrix: Matrix) -> Matrix:
    return tuple(zip(*matrix))


def _patch_shape(form: Form, windows: Sequence[Window], covered: Sequence[Dim]) -> list[Dim]:
    """For an output of these sizes."""
    shape = [covered[0]]
    for each, window, length in zip(form, windows, covered[1:]):
        shape += [dims.ceil_divide(length, each.outputs * window.dilation), window.dilation]
    return shape


def _from_image(
    r: Lowering, form: Form, matrices: Sequence[Matrix], x: View, begins: Sequence[Dim], patch_shape: Sequence[Dim]
) -> View:
    cells = _cells(r, math.prod(map(len, matrices)), dims.product(patch_shape), x.dims[-1])
    zeros = r.filled(0, FLOAT32, x.dims[-1])
    arguments = FromImageArguments(
        patch_shape=patch_shape, lengths=x.dims[1:3], channels=x.dims[-1], cells=cells, x=x, begins=begins, zeros=zeros
    )
    r.launch(_transform(FromImage(tuple(matrices), tuple(each.outputs for each in form)), arguments), [cells])
    return cells


def _to_image(
    r: Lowering,
    matrices: Sequence[Matrix],
    sums: View,
    patch_shape: Sequence[Dim],
    direct: DirectArguments[Dim, View],
    target: View,
    expression: Expression,
) -> None:
    def build(draft: FusedDraft) -> Launch:
        fusion, bound = write_fusion(draft.stores, range(4))
        arguments = ToImageArguments(
            fusion=bound,
            patch_shape=patch_shape,
            lengths=target.dims[1:3],
            channels=target.dims[-1],
            cells=sums,
            direct=direct,
        )
        return _transform(ToImage(tuple(matrices), fusion, direct.w.dtype), arguments)

    r.produce(build, [sums, direct.x, direct.w], target, expression)


def _cells(r: Lowering, count: Dim, patches: Dim, channels: Dim) -> View:
    """(cell, patch, channel). A patch's cells lie together, each a whole number of vectors long."""
    lanes = r.machine.lanes(FLOAT32)
    pitch = dims.ceil_divide(channels, lanes) * lanes
    return r.allocate(FLOAT32, [count, patches, pitch], [1, 0, 2]).slice(2, 0, channels)


def _transform(kernel: Kernel, arguments: PatchArguments[Any, View]) -> Launch:
    count, patches, channels = arguments.cells.dims
    rows = Rows(1, patches, frozenset({arguments.cells.buffer}))
    return Launch(kernel.shared(), arguments, Evenly(units=patches, cycles_each=count * channels), rows=rows)


def _transform_weights(r: Lowering, form: Form, w: View) -> Packed:
    """G g G^T for every pair of channels, as one product with the Kronecker product, straight into packed form."""
    plain = pack(r, w.move_axis(2, 0), 0)
    panels, inputs, *taps, width = plain.view.dims
    both = r.constant(np.kron(form[0].weights, form[1].weights).astype(FLOAT32).reshape(-1, *taps))  # type: ignore[arg-type]
    packed = r.allocate(FLOAT32, [both.dims[0], panels, inputs, width])
    by_input = Packed(plain.view.split(1, inputs, 1), plain.tile, 2)
    multiply(r, r.broadcast(both, [panels, inputs, *both.dims]), by_input, packed.move_axis(0, 2))
    return Packed(packed, plain.tile, 1)
