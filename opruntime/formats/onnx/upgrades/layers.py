"""Old normalisations, Dropout, recurrent layers and encoders."""

import numpy as np

from opruntime.formats.onnx.opsets import ML
from opruntime.formats.onnx.upgrades.table import Call, upgrade
from opruntime.ir import Builder, Value, types
from opruntime.ops.common import cast, int_vector


@upgrade("BatchNormalization", before=9)
def _statistics_for_each_cell(b: Builder, call: Call) -> tuple[Value, ...] | None:
    """Without `spatial`, every cell of an image is a channel of its own."""
    x, *parameters = call.inputs
    if call.attrs.pop("spatial", 1) or parameters[0].rank == 1:
        return None
    call.inputs = [b.Flatten(x, axis=1), *(b.Reshape(parameter, [-1]) for parameter in parameters)]
    outputs = zip(call.build(b), (x, *parameters))
    return tuple(b.Reshape(output, b.Shape(like), allowzero=1) for output, like in outputs)


@upgrade("BatchNormalization", before=14)
def _training_by_output_count(b: Builder, call: Call) -> tuple[Value, ...] | None:
    count, is_test = call.output_count, call.attrs.pop("is_test", None)
    if count == 1 and is_test != 0:
        return None
    if is_test:
        call.output_count = 1
        return (*call.build(b), *call.inputs[3:], *call.inputs[3:])
    call.attrs["training_mode"], call.output_count = 1, 3
    outputs = call.build(b)
    if count <= 3:
        return outputs
    # With no momentum, the running statistics are the batch's own.
    return (*outputs, *b.BatchNormalization(*call.inputs, momentum=0.0, training_mode=1, outputs=3)[1:])


@upgrade("GroupNormalization", before=21)
def _scale_for_each_group(b: Builder, call: Call) -> None:
    group_size = b.Shape(call.inputs[0], start=1, end=2) / max(call.attrs["num_groups"], 1)
    repeats = int_vector(b, [1, group_size])
    call.inputs[1:] = [b.Reshape(b.Expand(b.Unsqueeze(x, [1]), repeats), [-1]) for x in call.inputs[1:]]


@upgrade("Dropout", before=10)
def _mask_of_numbers(b: Builder, call: Call) -> tuple[Value, ...]:
    y, *mask = call.build(b)
    return (y, *(cast(b, value, y.dtype) for value in mask))


@upgrade("Dropout", before=12)
def _dropout_inputs(b: Builder, call: Call) -> None:
    call.move_to_input("ratio", 1, np.float32)
    if call.attrs.pop("is_test", None) == 0:
        call.set_input(2, np.array(True))


@upgrade("RNN", "GRU", "LSTM", before=7)
def _always_give_the_sequence(b: Builder, call: Call) -> None:
    call.attrs.pop("output_sequence", None)
    if call.attrs.get("direction") == "foward":  # the first GRU's default is spelt so
        call.attrs["direction"] = "forward"


@upgrade("LabelEncoder", before=2, domain=ML)
def _classes_by_position(b: Builder, call: Call) -> None:
    classes = call.take("classes_strings")
    if call.inputs[0].dtype == types.STRING:
        positions = {name: position for position, name in reversed(list(enumerate(classes)))}
        call.attrs.update(keys_strings=tuple(positions), values_int64s=tuple(positions.values()))
    else:
        call.attrs.update(keys_int64s=range(len(classes)), values_strings=classes)
