"""Pad and PadImage, and their gradients."""

from typing import Any

import numpy as np

from opruntime.codegen.kinds.remap.axis_maps import Padding, Unpadding
from opruntime.codegen.kinds.remap.combining import Combine
from opruntime.ir import Node, dims
from opruntime.ir.dims import Dim
from opruntime.ir.types import HALVES
from opruntime.lowering.context import Lowering
from opruntime.lowering.drafts import FusedDraft
from opruntime.lowering.launchers.remaps import memory_order, remap
from opruntime.lowering.registry import ELEMENTS, lowers
from opruntime.lowering.rules.movement import pad_with
from opruntime.lowering.views import View
from opruntime.ops.windows.padding import fill_value, image_pads, known_pads


def _amounts(node: Node) -> list[Dim] | None:
    """Every axis's begin, then every axis's end, where the plan knows them."""
    x = node.operands[0]
    if "pads" in node.attrs:
        return list(image_pads(x.rank, node.attrs["pads"], node.attrs["order"]))
    return known_pads(x, node.operands[1], node.input(3 if node.op.name == "Pad" else 2))


def _why_not_planned(node: Node) -> str | None:
    fill = node.input(2) if node.op.name == "Pad" else None
    if fill is not None and not (fill.has_rank and dims.product(fill.dims) == 1):
        return "the constant is not known to be one number"
    if node.output.rank == 0:
        return "a tensor without axes"
    if (amounts := _amounts(node)) is None:
        return "its pads are only known in a run"
    if _holds_integers(node) and not _only_adds_borders(node, amounts):
        return "integers that do not just get constant borders"
    return None


def _holds_integers(node: Node) -> bool:
    """Remap takes only floats."""
    return node.output.dtype.kind in "biu"


def _only_adds_borders(node: Node, amounts: list[Dim]) -> bool:
    return node.attrs["mode"] == "constant" and all(isinstance(amount, int) and amount >= 0 for amount in amounts)


def _pairs(node: Node) -> list[tuple[Dim, Dim]]:
    amounts = _amounts(node) or []
    return list(zip(amounts, amounts[node.output.rank :]))


def zero_padded_axis(node: Node) -> int | None:
    """The axis at whose end this Pad adds zeros, if that is all that it does."""
    given = node.input(2)
    fill = np.zeros(()) if given is None else given.const
    if node.attrs["mode"] != "constant" or _why_not_planned(node) or fill is None:
        return None
    pairs = {axis: pair for axis, pair in enumerate(_pairs(node)) if pair != (0, 0)}
    grows = all(begin == 0 and dims.at_least(end, 0) for begin, end in pairs.values())
    return next(iter(pairs)) if grows and not any(fill.tobytes()) and len(pairs) == 1 else None


def _require_cells_to_copy(r: Lowering, axis: Padding) -> None:
    if axis.mode == "reflect":
        r.require(
            all(r.assumptions.at_least(axis.length - 1, pad) for pad in (axis.begin, axis.end)),
            "it may reflect more than the whole axis",
        )
    elif axis.mode == "wrap":
        r.require(
            r.assumptions.at_least(axis.length + dims.minimum(axis.begin, 0) + dims.minimum(axis.end, 0), 1),
            "it may have nothing left to wrap",
        )


def _remapped(r: Lowering, node: Node, combine: Combine, maps: list[Padding], fill: Any = 0) -> View:
    for axis in maps:
        _require_cells_to_copy(r, axis)
    r.require_same([axis.lengths[1] for axis in maps], node.output.dims)
    source = r.view(node.operands[0])
    return remap(r, combine, source, dict(enumerate(maps)), memory_order(r, node, source), fill)


def _padded(r: Lowering, node: Node, pairs: list[tuple[Dim, Dim]], fill: Any) -> View:
    x, mode = r.view(node.operands[0]), node.attrs["mode"]
    maps = [Padding(length, begin, end, mode) for length, (begin, end) in zip(x.dims, pairs)]
    amounts = [amount for pair in pairs for amount in pair]
    if r.users[node.output] and all(dims.at_least(0, amount) for amount in amounts):  # a crop is only a view
        for position, axis in enumerate(maps):
            x = x.slice(position, -axis.begin, axis.lengths[1])
        r.require_same(x.dims, node.output.dims)
        return x
    can_write_in_place = isinstance(r.drafts.writers.get(x.buffer), FusedDraft)
    if _only_adds_borders(node, amounts) and (can_write_in_place or _holds_integers(node)):
        begins, ends = map(list, zip(*pairs))
        return pad_with(r, x, begins, ends, fill, list(memory_order(r, node, x)))
    if x.dtype in HALVES:  # a cache, which Remap cannot copy
        r.require(zero_padded_axis(node) is not None, "16-bit floats that are not just lengthened")
        whole = r.allocate(x.dtype, node.output.dims)
        r.fill(whole, 0)
        r.copy(x, whole.restride(x.dims, whole.strides), may_join=False)
        return whole
    return _remapped(r, node, "copy", maps, fill)


@lowers("Pad", dtypes=ELEMENTS, data_inputs=(0, 2), refuses=_why_not_planned, takes_empty=True)
@lowers("PadImage", data_inputs=(0, 2), refuses=_why_not_planned, takes_empty=True)
def _pad(r: Lowering, node: Node) -> View:
    if (resident := r.values.resident(node.output)) is not None:  # a cache's spare rows hold zeros
        return resident
    given = node.input(2)
    fill = r.constant(fill_value(node.attrs.get("value"), node.output.dtype)) if given is None else r.view(given)
    r.require(0 not in fill.dims, "the constant is empty")
    if 0 in node.operands[0].dims:
        r.require(node.attrs["mode"] == "constant", "an empty tensor")
        return r.broadcast(fill.permute([]), node.output.dims)
    return _padded(r, node, _pairs(node), fill.permute([]) if node.attrs["mode"] == "constant" else 0)


@lowers("PadGradient", "PadImageGradient", data_inputs=1, refuses=_why_not_planned)
def _pad_gradient(r: Lowering, node: Node) -> View:
    mode = node.attrs["mode"]
    if mode == "constant":
        return _padded(r, node, [(-begin, -end) for begin, end in _pairs(node)], 0)
    maps = [Unpadding(length, begin, end, mode) for length, (begin, end) in zip(node.output.dims, _pairs(node))]
    return _remapped(r, node, "sum", list(maps))
