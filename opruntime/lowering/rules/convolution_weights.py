"""Conv's weight gradient: for each tap, input and output channel, a sum over the batch and the output's pixels."""

from opruntime.ir import Node
from opruntime.lowering.context import Lowering
from opruntime.lowering.expressions import Pending, apply, load
from opruntime.lowering.launchers import winograd
from opruntime.lowering.launchers.products import multiply, pack
from opruntime.lowering.registry import lowers
from opruntime.lowering.rules.convolution import grouped_weights, image, window_cells, with_padding
from opruntime.lowering.views import View
from opruntime.ops.windows.convolution import layer


@lowers("ConvWeightGradient", data_inputs=2)
def _weight_gradient(r: Lowering, node: Node) -> View:
    sizes, groups = node.output.dims, node.attrs["group"]
    windows, shape = layer(node.operands[0].dims, sizes, None, node.attrs)
    r.require_same(shape, node.operands[1].dims)
    x, dy = (r.contiguous_last(image(r, node, value)) for value in node.operands[:2])
    rank, inputs, outputs = len(windows), sizes[1], sizes[0] // groups
    r.require_same([x.dims[-1], dy.dims[-1]], [groups * inputs, groups * outputs])
    r.require_same(sizes[2:], [window.size for window in windows])
    if groups == 1 and (form := winograd.choose_gradient_form(r, x, windows, dy)):
        result = r.allocate(x.dtype, sizes, [*range(1, rank + 2), 0])
        winograd.weight_gradient(r, form, x, dy, windows, result.move_axis(0, -1))
        return result
    x, inside = with_padding(r, x, windows)

    # `cells` is (groups, pixels..., taps..., inputs) and `dy` is (groups, pixels..., outputs).
    # The batch counts among the pixels.
    cells = window_cells(x.split(x.rank - 1, groups, inputs), inside, dy.dims[1:-1])
    cells = cells.restride([groups, *dy.dims[:-1], *sizes[2:], inputs], cells.strides)
    dy = dy.split(dy.rank - 1, groups, outputs).move_axis(-2, 0)
    pixels, taps = range(1, rank + 2), range(rank + 2, 2 * rank + 2)

    if inputs == outputs == 1 and groups != 1:
        return _depthwise(r, cells.permute([*taps, *pixels, 0]), dy.permute([*pixels, 0]), rank)
    if all(size == 1 for size in sizes[2:]):  # with the outputs as rows, the result is in ONNX's layout as it is
        result = r.allocate(x.dtype, sizes)
        target = result.split(0, groups, outputs).permute(range(3))
        multiply(r, dy.move_axis(-1, 1), pack(r, cells.permute([0, *pixels, cells.rank - 1]), 1), target)
        return result
    result = r.allocate(x.dtype, sizes, [*range(1, rank + 2), 0])
    a = cells.permute([0, *taps, cells.rank - 1, *pixels])
    multiply(r, a, pack(r, dy, 1), grouped_weights(r, result, groups))
    return result


def _depthwise(r: Lowering, cells: View, dy: View, rank: int) -> View:
    """A sum of products, one channel to a lane. `cells` is (taps..., pixels..., channels), and `dy` lacks the taps."""
    pixels = range(rank, 2 * rank + 1)
    products = apply("multiply", load(cells), load(r.broadcast(dy, cells.dims)))
    sums = r.allocate(cells.dtype, [*cells.dims[:rank], *[1] * len(pixels), cells.dims[-1]])
    r.reduce("sum", Pending(products, cells.dims), pixels, sums)
    return sums.permute([sums.rank - 1, pixels[0], *range(rank)])  # an axis of size 1 serves as ONNX's inputs
