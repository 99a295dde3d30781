"""Operators that only rearrange elements. Most become views; the rest are copies that join their producers."""

import itertools

from opruntime.ir import Node, Value, dims, shapes
from opruntime.ir.dims import Dim
from opruntime.lowering import optimisations
from opruntime.lowering.context import Lowering, per_region
from opruntime.lowering.registry import ELEMENTS, lowers, unless
from opruntime.lowering.requirements import MISFIT
from opruntime.lowering.views import View, magnitude, matching_runs
from opruntime.ops.movement.slicing import slice_ranges

_FEW = 4  # cells along an axis; a copy whose innermost axis is this short is slow


def reshape(r: Lowering, view: View, sizes: tuple[Dim, ...]) -> View:
    r.require(
        r.assumptions.equal(view.size, dims.product(sizes)), "the new shape is not known to hold as many elements"
    )
    reshaped = view.reshape(sizes)
    if reshaped is None:
        # Only the axes that merge must become neighbours. The others keep their order, channels last included.
        def innermost_stride(run: range) -> int:
            moving = [axis for axis in run if view.strides[axis] != 0]
            # A few neighbours that the merge pulls apart, as in SpaceToDepth, are no reason to lie innermost.
            telling = [axis for axis in moving if axis == moving[-1] or not dims.at_least(_FEW, view.dims[axis])]
            return min((magnitude(view.strides[axis]) for axis in telling), default=2**62)

        runs = sorted((old for old, _ in matching_runs(view.dims, sizes)), key=innermost_stride, reverse=True)
        reshaped = r.dense(view, [axis for run in runs for axis in run]).reshape(sizes)
    assert reshaped is not None
    return reshaped


@lowers("Reshape", "Flatten", "Squeeze", "Unsqueeze", dtypes=ELEMENTS, data_inputs=1, kind="view")
def _reshape(r: Lowering, node: Node) -> View:
    return reshape(r, r.view(node.operands[0]), node.output.dims)


@lowers("CheckShape", dtypes=ELEMENTS, data_inputs=1, kind="view")
def _check_shape(r: Lowering, node: Node) -> View:
    view = r.view(node.operands[0])
    r.require_same(view.dims, node.output.dims)
    return view.restride(node.output.dims, view.strides)


@lowers("After", dtypes=ELEMENTS, kind="view")
def _after(r: Lowering, node: Node) -> View:
    """Stages wait for the event because it counts as data, and within one, launches keep the nodes' order."""
    view = r.view(node.operands[0])
    r.forget_copies(view)
    return view


@lowers("Transpose", dtypes=ELEMENTS, kind="view")
def _transpose(r: Lowering, node: Node) -> View:
    view = r.view(node.operands[0])
    return view.permute(shapes.axis_indices(node.attrs["perm"] or reversed(range(view.rank)), view.rank))


@lowers("Expand", dtypes=ELEMENTS, data_inputs=1, kind="view")
def _expand(r: Lowering, node: Node) -> View:
    return r.broadcast(r.view(node.operands[0]), node.output.dims)


@lowers("ConstantOfShape", dtypes=ELEMENTS, data_inputs=0, kind="view")
def _constant_of_shape(r: Lowering, node: Node) -> View:
    value = node.attrs["value"]
    return r.number(0 if value is None else value.item(), node.output.dtype, node.output.dims).payload


def _ranges(node: Node) -> list[tuple[Dim, Dim, int]] | None:
    x, starts, ends = node.operands[:3]
    ranges = slice_ranges(x, starts, ends, node.input(3), node.input(4))
    return ranges if ranges is not None and all(isinstance(step, int) for _, _, step in ranges) else None


def _within(r: Lowering, length: Dim, *cells: Dim) -> None:
    r.require(
        all(r.assumptions.at_least(cell, 0) and r.assumptions.at_least(length - 1, cell) for cell in cells),
        "the slice is not known to stay inside its axis",
    )


@lowers(
    "Slice",
    dtypes=ELEMENTS,
    data_inputs=1,
    refuses=unless(lambda node: _ranges(node) is not None, "its starts, ends, axes or steps are only known in a run"),
    kind="view",
)
def _slice(r: Lowering, node: Node) -> View:
    view = r.view(node.operands[0])
    for axis, ((start, count, step), size) in enumerate(zip(_ranges(node) or (), node.output.dims)):
        if (start, size, step) != (0, view.dims[axis], 1):
            r.require(r.assumptions.equal(count, size), MISFIT)
            _within(r, view.dims[axis], start, start + (size - 1) * step)
            view = view.slice(axis, start, size, step if size != 1 else 1)
    return view


def _pieces(r: Lowering, whole: View, parts: tuple[Value, ...], axis: int) -> list[View]:
    """The slices of `whole` that the parts fill, side by side."""
    pieces: list[View] = []
    start: Dim = 0
    for part in parts:
        piece = whole.slice(axis, start, part.dims[axis])
        r.require_same(piece.dims, part.dims)
        pieces.append(piece.restride(part.dims, piece.strides))
        start += part.dims[axis]
    r.require(r.assumptions.equal(start, whole.dims[axis]), "its parts are not known to add up to the whole")
    return pieces


@lowers("Split", dtypes=ELEMENTS, data_inputs=1, kind="view")
def _split(r: Lowering, node: Node) -> tuple[View, ...]:
    return tuple(_pieces(r, r.view(node.operands[0]), node.outputs, _axis(node)))


def _axis(node: Node) -> int:
    return shapes.axis_index(node.attrs["axis"], node.operands[0].rank)


@lowers("Concat", dtypes=ELEMENTS, takes_empty=True)
def _concat(r: Lowering, node: Node) -> View:
    """Each input's producer writes straight into its slice."""
    largest = max(
        node.operands, key=lambda value: (0 not in value.dims, value.const is None, magnitude(dims.product(value.dims)))
    )
    whole = _home(r, node, r.view(largest).order)
    axis, copies = _axis(node), list[tuple[View, View]]()
    for part, piece in zip(node.operands, _pieces(r, whole, node.operands, axis)):
        if 0 in part.dims:
            continue
        source = r.view(part)
        # Neighbouring parts of a Split are copied as one, which lets that copy join their producer too.
        sources = _side_by_side(copies[-1][0], source, axis) if copies else None
        pieces = sources and _side_by_side(copies[-1][1], piece, axis)
        if sources and pieces:
            copies[-1] = sources, pieces
        else:
            copies.append((source, piece))
    for source, piece in copies:
        r.copy(source, piece, may_join=optimisations.CONCAT_IN_PLACE)
    return whole


def _side_by_side(first: View, second: View, axis: int) -> View | None:
    """The two as one view, if the second goes on along the axis where the first ends."""
    if first.strides[axis] == 0 or first.slice(axis, first.dims[axis], second.dims[axis]) != second:
        return None
    return first.slice(axis, 0, first.dims[axis] + second.dims[axis])


@per_region
def _homes(r: Lowering) -> dict[Node, View]:
    return {}


@per_region
def _first_pieces(r: Lowering, node: Node) -> dict[Value, View]:
    """The slice of a Concat's home that each input fills, or the first of them."""
    pieces = _pieces(r, _homes(r)[node], node.operands, _axis(node))
    return dict(zip(reversed(node.operands), reversed(pieces)))


def _home(r: Lowering, node: Node, order: list[int]) -> View:
    """Where a Concat's output goes: inside that of the next one which takes it, so a growing stack is never copied."""
    chain, homes = [node], _homes(r)
    while chain[-1] not in homes:
        value = chain[-1].output
        takers = [user for user in r.users[value] if user.op is node.op and _axis(user) == _axis(node)]
        if (resident := r.values.resident(value)) is not None:
            homes[chain[-1]] = resident
        elif not takers or value in r.outputs or not optimisations.CONCAT_IN_PLACE:
            homes[chain[-1]] = r.allocate(value.dtype, value.dims, order)
        else:
            chain.append(takers[0])
    for inner, outer in reversed(list(itertools.pairwise(chain))):
        homes[inner] = _first_pieces(r, outer)[inner.output]
    return homes[node]


def pad_with(
    r: Lowering, view: View, begins: list[Dim], ends: list[Dim], fill: object, order: list[int] | None
) -> View:
    """The view in a new buffer, with borders of one number. No pad is negative."""
    whole = r.allocate(view.dtype, [n + begin + end for n, begin, end in zip(view.dims, begins, ends)], order)
    inner, borders = whole, []
    for axis in whole.order:
        length = view.dims[axis]
        spans = ((0, begins[axis]), (begins[axis] + length, ends[axis]))
        borders += [inner.slice(axis, start, count) for start, count in spans if count != 0]
        inner = inner.slice(axis, begins[axis], length)
    r.copy(view, inner)
    for border in borders:
        r.require(all(r.assumptions.at_least(size, 1) for size in border.dims), "a pad may be zero")
        r.fill(border, fill)
    return whole
