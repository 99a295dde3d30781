"""A decoder's past keys and values, which are empty in training, so that a batch need not hold them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from opruntime.ir import Graph, TensorType, types
from opruntime.ir.dims import Dim


def empty_cache_types(graph: Graph) -> dict[str, TensorType]:
    """The inputs that new rows are added to, to give an output. The rows show the sizes that a file leaves open."""
    found = {}
    for joining in (output.producer for output in graph.outputs):
        if joining is None or joining.op.name not in ("Concat", "TensorScatter") or len(joining.operands) < 2:
            continue
        past, rows = joining.operands[:2]
        if past.producer is not None and past.producer.op.name == "Pad":
            past = past.producer.operands[0]
        is_fed = past in graph.inputs and past.name not in graph.defaults
        if is_fed and past.has_rank and rows.has_rank and past.rank >= 3 and types.is_float(past.dtype):
            sizes = [new if isinstance(new, int) else own for own, new in zip(past.dims, rows.dims)]
            if not isinstance(past.dims[joining.attrs["axis"]], int):
                sizes[joining.attrs["axis"]] = 0
                found[past.name] = TensorType(past.dtype, sizes)
    return found


def empty_caches(graph: Graph, caches: Mapping[str, TensorType], feeds: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Feeds for the caches, unless there are some already. Open sizes are those of the other feeds."""
    if not caches or not caches.keys().isdisjoint(feeds):
        return {}
    fed = [value for value in graph.inputs if value.name in feeds and value.has_rank]
    known: dict[Dim, int] = {
        size: length for value in fed for size, length in zip(value.dims, np.shape(feeds[value.name]))
    }
    batch = next((known[value.dims[0]] for value in fed if value.rank and value.dims[0] in known), 1)

    def lengths(sizes: Any) -> list[Any]:
        return [
            size if isinstance(size, int) else known.get(size, None if at else batch) for at, size in enumerate(sizes)
        ]

    shapes = {name: lengths(type_.dims) for name, type_ in caches.items()}
    return {name: np.empty(shape, caches[name].dtype) for name, shape in shapes.items() if None not in shape}
