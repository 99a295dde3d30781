"""The records of RNN, GRU and LSTM."""

import functools
import operator
from typing import Any

import numpy as np

from opruntime.ir import Attribute, Builder, TensorType, Value, register, shapes
from opruntime.ir.registry import lookup
from opruntime.kernels import recurrent
from opruntime.kernels.precision import widened
from opruntime.ops.batching import Batch
from opruntime.ops.common import size_of
from opruntime.ops.recurrent.expansion import batch_first, expand, steps_first
from opruntime.ops.recurrent.gradient import layer_flops, layer_gradient, steps_of
from opruntime.ops.recurrent.layer import LAYERS, RANKS, Inputs, Layer


def _infer(layer: Layer, *values: Value | None, **attributes: Any) -> list[TensorType]:
    layer.activations(attributes)
    given = Inputs(*(x and (x.dims if x.has_rank else shapes.unknown(rank)) for x, rank in zip(values, RANKS)))
    steps, directions, batch, hidden = layer.sizes(given, attributes)
    if attributes["layout"]:
        y, state = [batch, steps, directions, hidden], [batch, directions, hidden]
    else:
        y, state = [steps, directions, batch, hidden], [directions, batch, hidden]
    dtype = Inputs(*values).X.dtype
    return [TensorType(dtype, y), *[TensorType(dtype, state)] * layer.states]


def _kernel(layer: Layer, *arrays: np.ndarray | None, **attributes: Any) -> tuple[np.ndarray, ...]:
    inputs = Inputs(*arrays)
    hidden = layer.sizes(inputs.map(np.shape), attributes).hidden
    directions = layer.directions(inputs, hidden, attributes, operator.getitem)
    given = [inputs.X, *layer.initial_states(inputs)]
    x, *initial = [x.swapaxes(0, 1) if x is not None and attributes["layout"] else x for x in given]
    y, *finals = recurrent.run(layer.cell, x, directions, initial, inputs.sequence_lens)
    if attributes["layout"]:
        return y.transpose(2, 0, 1, 3), *(state.swapaxes(0, 1) for state in finals)
    return y, *finals


def _export(layer: Layer, b: Builder, *values: Value | None, **attributes: Any) -> tuple[Value, ...] | None:
    """ONNX Runtime takes only layout 0, and needs hidden_size."""
    inputs, hidden = Inputs(*values), attributes["hidden_size"]
    if hidden is None and inputs.R.has_rank and isinstance(inputs.R.dims[2], int):
        hidden = inputs.R.dims[2]
    plain = {**attributes, "layout": 0, "hidden_size": hidden}
    if plain == attributes:
        return None
    if not attributes["layout"]:
        return b.apply(lookup(layer.name), inputs, plain)
    return tuple(batch_first(b, b.apply(lookup(layer.name), steps_first(b, inputs), plain)))


def _batch(batch: Batch) -> tuple[Value, ...] | None:
    """Under shared weights the examples are just more sequences."""
    axis = 0 if batch.node.attrs["layout"] else 1
    batch_axes = Inputs(X=axis, W=None, R=None, sequence_lens=0, initial_h=axis, initial_c=axis)
    data = {i: own for i, own in enumerate(batch_axes) if own is not None and batch.node.input(i) is not None}
    if not batch.only(*data):
        return None
    full = {position: batch.full(position) for position in data}
    outputs = batch.apply({position: batch.merged(x, data[position]) for position, x in full.items()})
    length = size_of(batch.b, full[0], axis + 1)
    return tuple(batch.split(y, length, own) for y, own in zip(outputs, (2 * axis, axis, axis)))


for _layer in LAYERS.values():
    register(
        _layer.name,
        attributes={
            "direction": Attribute("string", "forward", choices=("forward", "reverse", "bidirectional")),
            "layout": Attribute("int", 0, choices=(0, 1)),
        },
        infer=functools.partial(_infer, _layer),
        kernel=widened(functools.partial(_kernel, _layer)),
        expand=functools.partial(expand, _layer),
        export=functools.partial(_export, _layer),
        batch=_batch,
        gradient=functools.partial(layer_gradient, _layer),
        flops=layer_flops,
        turns=steps_of,
    )
