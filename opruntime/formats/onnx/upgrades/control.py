"""The first Scan, which had a batch axis and a length for each of its sequences."""

import numpy as np

from opruntime.formats.onnx.upgrades.table import Call, upgrade
from opruntime.ir import Builder, TensorType, Value, registry


@upgrade("Scan", before=9)
def _scan_over_batch(b: Builder, call: Call) -> tuple[Value, ...]:
    """An outer Scan walks the batch, and its body scans one entry."""
    scan = registry.lookup("Scan", "")
    lengths, *batched = call.inputs
    state_count = len(batched) - call.attrs["num_scan_inputs"]
    call.attrs["scan_input_directions"] = call.attrs.pop("directions", None)

    entry = b.subgraph("batch_entry")
    inputs = [entry.input(f"entry_{i}", TensorType(x.dtype, None)) for i, x in enumerate(batched)]
    if lengths is None:
        outputs = list(entry.apply(scan, inputs, call.attrs, call.output_count))
    else:
        batched.append(lengths)
        length = entry.Reshape(entry.input("length", np.int64), [1])
        spare = entry.Shape(inputs[-1], end=1) - length
        inputs[state_count:] = [entry.Slice(x, [0], length, [0]) for x in inputs[state_count:]]
        outputs = list(entry.apply(scan, inputs, call.attrs, call.output_count))
        pads = entry.Concat(np.zeros(1, np.int64), spare, axis=0)
        outputs[state_count:] = [entry.Pad(y, pads, None, [0]) for y in outputs[state_count:]]
    return b.apply(scan, batched, {"body": entry.finish(outputs), "num_scan_inputs": len(batched)}, call.output_count)
