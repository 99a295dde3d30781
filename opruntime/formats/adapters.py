"""A graph's low-rank adapters alone, as a safetensors file.

It holds "W.lora_A" and "W.lora_B" for each adapted weight W. Its metadata has "W.lora_scale" where that is not 1.
"""

import math
from pathlib import Path

import numpy as np

from opruntime.errors import Error, did_you_mean
from opruntime.formats import files
from opruntime.ir import Graph
from opruntime.kernels.precision import accumulator
from opruntime.passes.editing import check_graph
from opruntime.passes.lora.adapting import Adapter, with_adapters
from opruntime.passes.lora.merging import adapters_of, without_adapters
from opruntime.passes.lora.readers import SUFFIXES, Readers

_SCALE = ".lora_scale"


def save_lora(graph: Graph, path: files.FilePath) -> None:
    """Write the graph's adapters, and nothing else of it."""
    from safetensors.numpy import save

    check_graph("save_lora", graph)
    adapters = adapters_of(graph, Readers(graph))
    if not adapters:
        raise Error("the graph has no adapters to save; opruntime.lora adds them")
    arrays = {
        weight.name + suffix: np.array(array, accumulator(array.dtype), order="C")
        for weight, adapter in adapters.items()
        for suffix, array in zip(SUFFIXES, (adapter.down, adapter.up))
    }
    scales = {weight.name + _SCALE: repr(adapter.scale) for weight, adapter in adapters.items() if adapter.scale != 1}
    with files.replacing(Path(path)) as stream:
        stream.write(save(arrays, scales or None))


def load_lora(graph: Graph, path: files.FilePath) -> Graph:
    """The graph with the file's adapters, in place of any that it has on the same weights."""
    check_graph("load_lora", graph)
    label, stored, readers = files.describe(path), _read(path), Readers(graph)
    if replaced := [weight for weight in adapters_of(graph, readers) if weight.name in stored]:
        graph = without_adapters(graph, readers, replaced, {})
        readers = Readers(graph)
    weights = {weight.name: weight for weight in readers.layers}
    for name, (down, up, _) in stored.items():
        if name not in weights:
            hint = did_you_mean(name, weights)
            raise Error(f"{label} has an adapter for {name!r}, and no product of this graph reads such a weight.{hint}")
        outputs, inputs = readers.layers[weights[name]].sizes
        if down.shape[1:] != (inputs,) or up.shape != (outputs, len(down)) or not len(down):
            raise Error(
                f"{label} does not fit this graph: {name!r} needs an adapter of [rank, {inputs}] and "
                f"[{outputs}, rank], not {list(down.shape)} and {list(up.shape)}"
            )
    return with_adapters(graph, readers, {weights[name]: adapter for name, adapter in stored.items()})


def _read(path: files.FilePath) -> dict[str, Adapter]:
    from safetensors import SafetensorError, safe_open

    label = files.describe(path)
    try:
        with files.opened(path), safe_open(path, "np") as file:
            arrays, metadata = {name: file.get_tensor(name) for name in file.keys()}, file.metadata() or {}  # noqa: SIM118
        names = [name.removesuffix(SUFFIXES[0]) for name in arrays if name.endswith(SUFFIXES[0])]
        scales = [float(metadata.get(name + _SCALE, 1)) for name in names]
    except (SafetensorError, ValueError, TypeError) as error:
        raise Error(f"{label} is damaged, or is not a safetensors file ({error})") from error
    if not names or arrays.keys() != {name + suffix for name in names for suffix in SUFFIXES}:
        raise Error(f"{label} must hold pairs of tensors named W{SUFFIXES[0]} and W{SUFFIXES[1]}, and nothing else")
    if not all(map(math.isfinite, scales)):
        raise Error(f"{label} is damaged: a scale is not finite")
    down, up = SUFFIXES
    return {name: Adapter(arrays[name + down], arrays[name + up], scale) for name, scale in zip(names, scales)}
