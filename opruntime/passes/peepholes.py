"""Local rewrites that make a plan cheaper. Each gives what replaces a node's outputs, or None."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opruntime.ir import Builder, Node, Value
from opruntime.kernels import geometry
from opruntime.ops.elementwise.casting import widens_weight
from opruntime.ops.windows.padding import image_pads, known_pads


def _pass_on(b: Builder, node: Node, inputs: Sequence[Any]) -> Value:
    return inputs[0]


def _idle_cast(b: Builder, node: Node, inputs: Sequence[Any]) -> Value | None:
    x = inputs[0]
    return x if x.dtype == node.output.dtype and x.dtype.kind in "fiub" and x.dtype.itemsize != 1 else None


def _gather_before_widening(b: Builder, node: Node, inputs: Sequence[Any]) -> Value | None:
    cast = inputs[0].producer
    if cast is None or cast.op.name != "Cast" or not widens_weight(cast.inputs[0], cast.attrs["to"]):
        return None
    return b.Cast(b.Gather(cast.inputs[0], inputs[1], **node.attrs), **cast.attrs)


def _idle_dropout(b: Builder, node: Node, inputs: Sequence[Any]) -> tuple[Value, ...] | None:
    training = inputs[2] if len(inputs) > 2 else None
    is_off = training is None or (training.const is not None and not training.const.any())
    return (inputs[0], b.Expand(np.array(True), b.Shape(inputs[0])))[: len(node.outputs)] if is_off else None


def _times_one(b: Builder, node: Node, inputs: Sequence[Any]) -> Value | None:
    x, factor = inputs
    if x.has_rank and factor.is_constant and factor.rank <= x.rank and set(factor.dims) <= {1} and factor.const == 1:
        return x
    return None


def _zero_pads(pad: Node | None) -> list[Any] | None:
    """The amounts for every axis, if this node only adds a border of zeros."""
    if pad is None or pad.op.name not in ("Pad", "PadImage") or pad.attrs["mode"] != "constant":
        return None
    x, fill = pad.operands[0], pad.input(2)
    if not x.has_rank or pad.attrs.get("value") or (fill is not None and (fill.const is None or fill.const.any())):
        return None
    if pad.op.name == "Pad":
        pads = known_pads(x, pad.operands[1], pad.input(3))
    else:
        pads = image_pads(x.rank, pad.attrs["pads"], pad.attrs["order"])
    return pads if pads and all(isinstance(amount, int) and amount >= 0 for amount in pads) else None


def _padded_conv(b: Builder, node: Node, inputs: Sequence[Any]) -> Value | None:
    """Only a convolution treats its own padding as zeros; a pool would count other cells."""
    pad, attrs = inputs[0].producer, node.attrs
    pads = _zero_pads(pad)
    if pads is None or attrs["auto_pad"] not in ("NOTSET", "VALID") or len(pads) < 6:
        return None
    rank = len(pads) // 2
    axes = geometry.spatial_axes(rank, rank - 2, attrs["order"])
    spatial = [pads[side + axis] for side in (0, rank) for axis in axes]
    own = attrs["pads"] if attrs["pads"] and attrs["auto_pad"] == "NOTSET" else [0] * len(spatial)
    if sum(spatial) != sum(pads) or len(own) != len(spatial):
        return None
    merged = {**attrs, "auto_pad": "NOTSET", "pads": tuple(a + b for a, b in zip(own, spatial))}
    return b.add_node(node.op, [pad.inputs[0], *inputs[1:]], merged, 1)[0]


PEEPHOLES: dict[str, Callable[[Builder, Node, Sequence[Any]], Any]] = {
    "Identity": _pass_on,
    "StopGradient": _pass_on,
    "Cast": _idle_cast,
    "Gather": _gather_before_widening,
    "Dropout": _idle_dropout,
    "Mul": _times_one,
    "Div": _times_one,
    "Conv": _padded_conv,
}
