"""opruntime as an `onnx.backend`: pass this module wherever ONNX asks for one."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from opruntime.errors import Error
from opruntime.formats import load
from opruntime.formats.onnx import opsets
from opruntime.ir import Graph, SequenceType, TensorType, Type, onnx_defs
from opruntime.runtime import Session

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]


class _Prepared(base.BackendRep):
    def __init__(self, graph: Graph, threads: int | None, kernels: str) -> None:
        self._session = Session(graph, threads=threads, kernels=kernels)
        self._inputs = [value.name for value in graph.inputs]
        self._required = [name for name in self._inputs if name not in graph.defaults]
        self._results = base.namedtupledict("Outputs", [value.name for value in graph.outputs])

    def run(self, inputs: Any, **_: Any) -> tuple[Any, ...]:
        """The outputs, by position or by name. A list holds either every input, or those that have no default."""
        is_full = isinstance(inputs, list | tuple) and len(inputs) == len(self._inputs)
        feeds = _by_name(self._inputs if is_full else self._required, inputs)
        return self._results(*self._session.run(None, feeds))


def supports_device(device: str) -> bool:
    return device.partition(":")[0] == "CPU"


def is_compatible(model: onnx.ModelProto, device: str = "CPU", **_: Any) -> bool:
    """Whether it is worth calling `prepare`, which says what is wrong with a model that it cannot run."""
    return supports_device(device)


def prepare(
    model: Any, device: str = "CPU", threads: int | None = None, kernels: str = "auto", **_: Any
) -> base.BackendRep:
    """A model that is ready to run, from anything that `load` takes."""
    if not supports_device(device):
        raise Error(f"opruntime runs on the CPU, not on {device!r}")
    return _Prepared(load(model), threads, kernels)


def run_model(model: Any, inputs: Any, device: str = "CPU", **options: Any) -> tuple[Any, ...]:
    return prepare(model, device, **options).run(inputs)


def run_node(
    node: onnx.NodeProto,
    inputs: Any,
    device: str = "CPU",
    outputs_info: Any = None,
    opset_version: int | None = None,
    **options: Any,
) -> tuple[Any, ...]:
    """Run one node, in the newest opset unless given another. Outputs are inferred, so `outputs_info` is not read."""
    is_full = isinstance(inputs, list | tuple) and len(inputs) == len(node.input)
    feeds = dict(_by_name([name for name in node.input if name or is_full], inputs))
    feeds.pop("", None)
    declared = [onnx.ValueInfoProto(name=name, type=onnx_defs.type_to_proto(_type_of(x))) for name, x in feeds.items()]
    outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
    versions = dict(opsets.NEWEST)
    if opset_version is not None:
        versions[opsets.domain_name(node.domain)] = opset_version
    model = onnx.helper.make_model(
        onnx.helper.make_graph([node], "node", declared, outputs),
        opset_imports=[onnx.helper.make_opsetid(*entry) for entry in versions.items()],
    )
    return run_model(model, feeds, device, **options)


def _by_name(names: Sequence[str], inputs: Any) -> Mapping[str, Any]:
    """Inputs come as a dict, as a list in the model's order, or as one array."""
    if isinstance(inputs, Mapping):
        return inputs
    listed = inputs if isinstance(inputs, list | tuple) else [inputs]
    if len(listed) > len(names):
        raise Error(f"{len(listed)} inputs were given, and there are only {list(names)}")
    return dict(zip(names, listed))


def _type_of(data: Any) -> Type:
    if isinstance(data, list) and data and isinstance(data[0], np.ndarray):
        return SequenceType(TensorType(data[0].dtype, None))
    array = np.asarray(data)
    return TensorType(array.dtype, array.shape)
