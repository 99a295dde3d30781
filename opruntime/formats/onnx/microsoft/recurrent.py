"""DynamicQuantizeLSTM."""

from typing import Any

from opruntime.formats.onnx.microsoft.signature import translation
from opruntime.ir import Builder, Value
from opruntime.ir.types import FLOAT32
from opruntime.ops.common import cast


def _real_weights(b: Builder, weights: Value, scale: Value, zero_point: Value) -> Value:
    """From [directions, inputs, gates], with a scale for each direction or each gate, to LSTM's layout."""
    scale, zero_point = (b.Unsqueeze(x, list(range(x.rank, 3))) for x in (scale, cast(b, zero_point, FLOAT32)))
    return (cast(b, b.Transpose(weights, perm=[0, 2, 1]), FLOAT32) - zero_point) * scale


@translation("DynamicQuantizeLSTM", like="LSTM")
def _lstm(
    b: Builder,
    X: Value,
    W: Value,
    R: Value,
    B: Value | None,
    sequence_lens: Value | None,
    initial_h: Value | None,
    initial_c: Value | None,
    P: Value | None,
    W_scale: Value,
    W_zero_point: Value,
    R_scale: Value,
    R_zero_point: Value,
    *,
    output_count: int,
    **attributes: Any,
) -> Value | tuple[Value, ...]:
    """The activations stay in float32. ONNX Runtime rounds them to 8 bits, by ranges that depend on how its threads
    share the batch, so there is no one result to reproduce, and this one lies nearer the unquantised model's.
    """
    weights = _real_weights(b, W, W_scale, W_zero_point), _real_weights(b, R, R_scale, R_zero_point)
    return b.LSTM(X, *weights, B, sequence_lens, initial_h, initial_c, P, **attributes, outputs=output_count)
