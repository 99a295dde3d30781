"""The operators that can compute on permuted tensors, and how each is rewritten to do so.

A permutation is read as Transpose's: axis i of the permuted tensor is axis perm[i] of the original.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from opruntime.ir import Builder, Node, Value
from opruntime.kernels import geometry
from opruntime.ops.windows.padding import image_pads

Permutation: TypeAlias = tuple[int, ...]

_ELEMENTWISE = frozenset(
    """
    Abs Acos Acosh Add And Asin Asinh Atan Atanh BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Cast Ceil Celu
    Clip Cos Cosh Div Elu Equal Erf Exp Expm1 Floor Gelu Greater GreaterOrEqual HardSigmoid HardSwish Identity IsInf
    IsNaN LeakyRelu Less LessOrEqual Log Log1p Max Mean Min Mish Mod Mul Neg Not Or PRelu Pow Reciprocal Relu Round
    Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt StopGradient Sub Sum Swish Tan Tanh ThresholdedRelu
    Where Xor
    """.split()  # noqa: SIM905
)
_ALONG_AN_AXIS = ("Split", "Softmax", "LogSoftmax", "Hardmax", "LpNormalization", "TopK", "ArgMax", "ArgMin")
_IMAGE_PARAMETERS = ("X", "input", "dY", "Y", "output", "dX", "Indices")


@dataclass(frozen=True)
class Carrier:
    """How one node carries a layout from its inputs to its outputs."""

    rank: int
    inputs: Sequence[int]
    """The positions of the inputs that are permuted. One of a lower rank is broadcast."""
    outputs: Sequence[int]
    adapt: Callable[[Builder, list[Any], dict[str, Any], Permutation], None] = lambda *_: None
    """Changes the other inputs and the attributes, in place, to suit the permutation."""
    dropped: Sequence[int] = ()
    """The axes that the outputs lack."""


def pick(b: Builder, vector: Value, indices: Sequence[int]) -> Value:
    """These entries of a vector. Picks of picks merge, so that converting back and forth leaves nothing behind."""
    source = vector.producer
    if source and source.op.name == "Gather" and (earlier := source.operands[1].const) is not None:
        table = source.operands[0]
        if earlier.ndim == 1 and table.has_rank and table.rank == 1:
            vector, indices = table, earlier[list(indices)].tolist()
    if vector.has_rank and vector.dims == (len(indices),) and list(indices) == list(range(len(indices))):
        return vector
    if vector.const is not None:
        return b.constant(vector.const[list(indices)])
    return b.Gather(vector, np.array(indices, np.int64))


def moved(axes: Sequence[Any], perm: Permutation) -> list[int]:
    """Where these axes lie after the permutation."""
    return [perm.index(axis % len(perm)) for axis in axes]


def without(perm: Permutation, axes: Sequence[int]) -> Permutation:
    """What the permutation does to the axes that remain."""
    kept = [axis for axis in perm if axis not in axes]
    return tuple(map(sorted(kept).index, kept))


def image_inputs(node: Node) -> list[int]:
    """Which inputs of an operator with an `order` attribute are images."""
    return [i for i, x in enumerate(node.inputs) if x and node.op.schema.parameter(i).name in _IMAGE_PARAMETERS]


def carrier_of(node: Node) -> Carrier | None:
    if node.op.domain not in ("", "opruntime") or not all(value.has_rank for value in (*node.operands, *node.outputs)):
        return None
    name = node.op.name
    if name in _ELEMENTWISE:
        return Carrier(node.output.rank, [i for i, x in enumerate(node.inputs) if x], [0])
    if name.startswith("Reduce") or name == "Squeeze":
        return _reduction(node)
    if name in _RULES:
        return _RULES[name](node)
    return _ordered(node) if "order" in node.attrs else None


def _from_first_input(node: Node, adapt: Any = lambda *_: None, dropped: Sequence[int] = ()) -> Carrier:
    return Carrier(node.operands[0].rank, [0], range(len(node.outputs)), adapt, dropped)


def _ordered(node: Node) -> Carrier:
    """Its permutation must be the one between the two orders, or none."""

    def adapt(b: Builder, inputs: list[Any], attrs: dict[str, Any], perm: Permutation) -> None:
        attrs["order"] = "NHWC" if attrs["order"] == "NCHW" else "NCHW"
        for position in range(len(inputs)):
            if node.op.schema.parameter(position).name == "input_shape":
                inputs[position] = pick(b, inputs[position], perm)

    outputs = [i for i in range(len(node.outputs)) if node.op.schema.outputs[i].name in _IMAGE_PARAMETERS]
    return Carrier(node.operands[0].rank, image_inputs(node), outputs, adapt)


def _image_padding(node: Node) -> Carrier:
    """Its permutation must be one between the two orders. The node's own `order` may name either, as pads that
    leave both the second axis and the last alone fit both.
    """
    rank, count = node.output.rank, len(node.attrs["pads"]) // 2

    def adapt(b: Builder, inputs: list[Any], attrs: dict[str, Any], perm: Permutation) -> None:
        amounts = np.reshape(image_pads(rank, attrs["pads"], attrs["order"]), (2, rank))[:, perm]
        attrs["order"] = "NHWC" if perm[-1] == rank - count - 1 else "NCHW"
        attrs["pads"] = tuple(amounts[:, geometry.spatial_axes(rank, count, attrs["order"])].ravel().tolist())

    return _from_first_input(node, adapt)


def _move_axis(b: Builder, inputs: list[Any], attrs: dict[str, Any], perm: Permutation) -> None:
    attrs["axis"] = moved([attrs["axis"]], perm)[0]


def _along_an_axis(node: Node) -> Carrier:
    keeps_axis = node.attrs.get("keepdims", 1)
    return _from_first_input(node, _move_axis, () if keeps_axis else [node.attrs["axis"] % node.operands[0].rank])


def _quantisation(node: Node) -> Carrier | None:
    if node.attrs["block_size"]:
        return None
    return _from_first_input(node) if node.operands[1].dims in ((), (1,)) else _from_first_input(node, _move_axis)


def _naming_axes(node: Node, position: int, default: Any, dropped: Sequence[int] = ()) -> Carrier | None:
    """An operator whose input at `position` lists axes. `default` is what leaving it out means."""
    given = node.input(position)
    axes = default if given is None else given.items
    if axes is None or not all(isinstance(axis, int) for axis in axes):
        return None

    def adapt(b: Builder, inputs: list[Any], attrs: dict[str, Any], perm: Permutation) -> None:
        inputs += [None] * (position + 1 - len(inputs))
        dtype = node.operands[-1].dtype if "Slice" in node.op.name else np.int64  # Slice's indices share one type
        inputs[position] = b.constant(np.array(moved(axes, perm), dtype))
        if node.op.name == "SliceGradient":
            inputs[1] = pick(b, inputs[1], perm)

    return _from_first_input(node, adapt, dropped)


def _reduction(node: Node) -> Carrier | None:
    rank, axes = node.operands[0].rank, node.input(1)
    if axes is not None and axes.const is None:
        return None
    if axes is None or not axes.items:
        if node.op.name == "Squeeze":
            return None
        return _from_first_input(node, dropped=range(rank - node.output.rank))
    dropped = [] if node.attrs.get("keepdims") else [axis % rank for axis in axes.items]
    return _naming_axes(node, 1, None, dropped)  # type: ignore[arg-type]


def _slice(node: Node, starts: int) -> Carrier | None:
    count = node.operands[starts].dims[0]
    return _naming_axes(node, starts + 2, range(count) if isinstance(count, int) else None)


def _begins_and_ends(perm: Permutation) -> list[int]:
    return [*perm, *(len(perm) + axis for axis in perm)]


def _pad(node: Node, axes: int) -> Carrier | None:
    def adapt(b: Builder, inputs: list[Any], attrs: dict[str, Any], perm: Permutation) -> None:
        inputs[1] = pick(b, inputs[1], _begins_and_ends(perm))

    return _naming_axes(node, axes, None) if node.input(axes) else _from_first_input(node, adapt)


def _to_a_shape(node: Node) -> Carrier | None:
    """An operator whose second input has one entry for each axis."""

    def adapt(b: Builder, inputs: list[Any], attrs: dict[str, Any], perm: Permutation) -> None:
        inputs[1] = pick(b, inputs[1], perm)

    rank = node.output.rank
    fits = node.operands[1].dims == (rank,) and node.operands[0].rank <= rank
    return Carrier(rank, [0], [0], adapt) if fits else None


def _resize(node: Node) -> Carrier | None:
    """Other runtimes interpolate with the channels last only in two dimensions, and only linearly."""
    if node.attrs["mode"] != "nearest" and (node.attrs["mode"], node.output.rank) != ("linear", 4):
        return None
    if not all(isinstance(size, int) for vector in node.operands[1:] for size in vector.dims):
        return None

    def adapt(b: Builder, inputs: list[Any], attrs: dict[str, Any], perm: Permutation) -> None:
        for position, vector in enumerate(inputs[1:], start=1):
            role = node.op.schema.parameter(position).name
            indices = _begins_and_ends(perm) if role == "roi" else perm
            if vector and vector.dims == (len(indices),) and (role == "input_shape" or not attrs["axes"]):
                inputs[position] = pick(b, vector, indices)
        attrs["axes"] = attrs["axes"] and tuple(moved(attrs["axes"], perm))

    return _from_first_input(node, adapt)


_RULES: dict[str, Callable[[Node], Carrier | None]] = {
    **dict.fromkeys(_ALONG_AN_AXIS, _along_an_axis),
    **dict.fromkeys(("QuantizeLinear", "DequantizeLinear"), _quantisation),
    **dict.fromkeys(("Expand", "Tile", "SumToShape", "CheckShape"), _to_a_shape),
    **dict.fromkeys(("Resize", "ResizeGradient"), _resize),
    **dict.fromkeys(("PadImage", "PadImageGradient"), _image_padding),
    **dict.fromkeys(("CastLike", "Dropout"), _from_first_input),
    "Concat": lambda node: Carrier(node.output.rank, range(len(node.inputs)), [0], _move_axis),
    "Pad": lambda node: _pad(node, axes=3),
    "PadGradient": lambda node: _pad(node, axes=2),
    "Slice": lambda node: _slice(node, starts=1),
    "SliceGradient": lambda node: _slice(node, starts=2),
}
