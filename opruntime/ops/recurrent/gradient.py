"""The backward pass of a recurrent layer as one operator, so that a plan can run it as a reverse recurrence.

What it means is the gradient of the layer's expansion, which also gives its own gradient, its export and its `vmap`.
"""

from collections.abc import Sequence
from typing import Any

from opruntime.ir import Attribute, Builder, Dim, Node, Parameter, Schema, TensorType, Value, own_operator, register
from opruntime.ir.registry import as_tuple
from opruntime.ir.schema import tensors
from opruntime.ops.common import cells
from opruntime.ops.control.pullback import by_position
from opruntime.ops.recurrent.expansion import expand, is_unrolled
from opruntime.ops.recurrent.layer import LAYERS, Inputs, Layer
from opruntime.ops.sweep import Sweep

_SEEDS = ("dY", "dY_h", "dY_c")


def layer_gradient(
    layer: Layer, b: Builder, node: Node, dys: Sequence[Value | None], wanted: Sequence[bool], sweep: Sweep
) -> list[Value | None]:
    if not all(x.has_rank for x in node.operands) or is_unrolled(steps_of(node)):
        return sweep.through_stand_in(b, lambda *xs: expand(layer, b, *xs, **node.attrs), node.inputs, dys, wanted)
    positions = [position for position, want in enumerate(wanted) if want]
    adjoint = own_operator(b, "RecurrentGradient")
    gradients = adjoint(*Inputs(*node.inputs), *dys, layer=layer.name, wanted=positions, **node.attrs)
    return by_position(len(node.inputs), positions, as_tuple(gradients))


def split_inputs(values: Sequence[Any]) -> tuple[Inputs, Sequence[Any]]:
    """The layer's inputs, and the gradients of its three possible outputs."""
    count = len(Inputs._fields)
    return Inputs(*values[:count]), [*values[count:], *[None] * len(_SEEDS)][: len(_SEEDS)]


def _infer(*values: Value | None, wanted: Sequence[int], **_: Any) -> list[TensorType]:
    return [split_inputs(values)[0][position].tensor_type for position in wanted]


def _expand(b: Builder, *values: Value | None, layer: str, wanted: Sequence[int], **attributes: Any) -> tuple:
    given, seeds = split_inputs(values)
    # One copy for each position, so that a value given twice does not get both shares twice.
    inputs = [b.Identity(x) if position in wanted else x for position, x in enumerate(given)]
    seeded = [(y, dy) for y, dy in zip(expand(LAYERS[layer], b, *inputs, **attributes), seeds) if dy is not None]
    return tuple(Builder.grad(b, [y for y, _ in seeded], [inputs[at] for at in wanted], [dy for _, dy in seeded]))


def steps_of(node: Node) -> Dim:
    return node.operands[0].dims[node.attrs["layout"]]


def layer_flops(node: Node) -> Dim:
    inputs = split_inputs(node.inputs)[0]
    return 2 * cells(inputs.X, 0, 2) * (cells(inputs.W) + cells(inputs.R))


register(
    "RecurrentGradient",
    Schema(
        "The gradients of the inputs at the `wanted` positions of the RNN, GRU or LSTM that `layer` names.",
        inputs=tuple(
            Parameter(name, tensors("int32"), arity="optional")
            if name == "sequence_lens"
            else Parameter(name, group="T", arity="one" if name in ("X", "W", "R") else "optional")
            for name in (*Inputs._fields, *_SEEDS)
        ),
        outputs=(Parameter("gradients", arity="variadic"),),
        attributes={
            "layer": Attribute("string", required=True, choices=tuple(LAYERS)),
            "wanted": Attribute("ints", required=True),
            "direction": Attribute("string", "forward"),
            "layout": Attribute("int", 0),
            "hidden_size": Attribute("int"),
            "activations": Attribute("strings"),
            "activation_alpha": Attribute("floats"),
            "activation_beta": Attribute("floats"),
            "clip": Attribute("float"),
            "input_forget": Attribute("int", 0),
            "linear_before_reset": Attribute("int", 0),
        },
    ),
    infer=_infer,
    expand=_expand,
    flops=lambda node: 2 * layer_flops(node),
    turns=steps_of,
)
