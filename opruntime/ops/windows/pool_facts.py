"""What the records of the pools and of their gradients share."""

import math
from collections.abc import Sequence
from typing import Any

from opruntime.ir import Dim, Node
from opruntime.ops.batching import Batch, folded
from opruntime.ops.common import cells


def pool_flops(node: Node) -> Dim:
    """An operation for each cell of each window. A gradient has as many windows as its dY has cells."""
    names = [parameter.name for parameter in node.op.schema.inputs]
    windows = node.inputs[names.index("dY")] if "dY" in names else node.output
    return cells(windows) * math.prod(node.attrs["kernel_shape"] or ())


def batch_pool(batch: Batch, images: Sequence[int] = (0,), shape: int | None = None) -> Any:
    """The examples join the batch axis of the `images`, or become it where there is none."""
    if batch.node.operands[0].rank == len(batch.node.attrs["kernel_shape"]) + 2:
        return folded(images, shape)(batch)
    if not batch.only(*images):
        return None
    inputs = {position: batch.full(position) for position in images}
    return batch.apply(inputs if shape is None else {**inputs, shape: batch.shape(batch.inputs[shape])})
