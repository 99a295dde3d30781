"""A model's facts, as plain data that JSON can hold."""

import collections
import contextlib
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import onnx

from opruntime.errors import Error
from opruntime.formats.onnx import interface, opsets, structure
from opruntime.formats.onnx.importer import import_model
from opruntime.formats.onnx.reading import read_model
from opruntime.formats.onnx.structure import text
from opruntime.formats.onnx.tensors import TensorReader
from opruntime.ir import Graph, Node, TensorType, Type, dims, registry, types
from opruntime.tools import flops, sizes
from opruntime.tools.catalogue import gradient_of
from opruntime.tools.tensor_files import required_inputs

Report: TypeAlias = dict[str, Any]
Counts: TypeAlias = collections.Counter[tuple[str, str]]


def inspect_graph(graph: Graph, named_sizes: Mapping[str, int], counts: Counts | None = None) -> Report:
    """`counts` are the file's own operators, which import may have turned into others."""
    guessed = sizes.guessed_shapes(graph, named_sizes)
    shown = sized = sizes.with_shapes(graph, sizes.given_shapes(graph, named_sizes))
    with contextlib.suppress(Error):  # a guess that does not fit only leaves FLOPs uncounted
        sized = sizes.with_shapes(shown, guessed)
    costs = {node.output.name: flops.count(node) for node in sized.nodes}
    weights = [array for inner in _graphs(graph) for array in inner.stored_weights.values()]
    fields = graph.metadata.fields
    return {
        "name": graph.metadata.name,
        "producer": f"{fields.get('producer_name', '')} {fields.get('producer_version', '')}".strip(),
        "opsets": {domain or "ai.onnx": version for domain, version in fields.get("opsets", {}).items()},
        "inputs": [_value(value.name, value.type) for value in required_inputs(shown)],
        "outputs": [_value(value.name, type_) for value, type_ in zip(shown.outputs, interface.output_types(shown))],
        "runnable": True,
        "operators": _operators(counts or _graph_counts(graph), from_file=bool(counts)),
        "parameters": sum(array.size for array in weights),
        "parameter_bytes": sum(array.nbytes for array in weights),
        "flops": sum(filter(None, costs.values())),
        "flops_shapes": {v.name: v.shape for v in required_inputs(sized) if isinstance(v.type, TensorType)},
        "flops_uncounted_nodes": sum(cost is None for cost in costs.values()),
        "nodes": [_node(node, costs.get(node.output.name)) for node in shown.nodes],
    }


def file_counts(path: Path) -> Counts | None:
    """The operators that an ONNX file names. None for another kind of file."""
    try:
        model, _ = read_model(path)
    except Error:
        return None
    return _FileCounter(model).count(model.graph.node)


def inspect_unsupported(path: Path, named_sizes: Mapping[str, int]) -> Report | None:
    """What can be said of an ONNX file with operators that are not supported. None if it is no such file."""
    try:
        model, tensors = read_model(path)
    except Error:
        return None
    counter = _FileCounter(model)
    counts, proto = counter.count(model.graph.node), model.graph
    if all(structure.is_supported(*key) for key in counts):
        return None
    weights = {tensor.name: tensor for tensor in proto.initializer}
    inputs = [_value(text(i.name), interface.declared_type(i)) for i in proto.input if i.name not in weights]
    outputs = [_value(text(info.name), interface.declared_type(info)) for info in proto.output]
    node_count = len(proto.node)
    report = inspect_graph(_supported_part(model, tensors, counter), named_sizes, counts)
    sized_inputs = {entry["name"]: entry for entry in report["inputs"]}
    return report | {
        "inputs": [sized_inputs.get(entry["name"], entry) for entry in inputs],
        "outputs": outputs,
        "runnable": False,
        "parameters": sum(math.prod(tensor.dims) for tensor in weights.values()),
        "parameter_bytes": sum(math.prod(t.dims) * types.as_dtype(t.data_type).itemsize for t in weights.values()),
        "flops_uncounted_nodes": report["flops_uncounted_nodes"] + node_count - len(proto.node),
    }


def _supported_part(model: onnx.ModelProto, tensors: TensorReader, counter: "_FileCounter") -> Graph:
    """Cut the model down to the nodes that can be typed. Past an unsupported one, that takes a declared type."""
    proto = model.graph
    declared = {info.name: info for info in (*proto.value_info, *proto.output) if interface.declared_type(info)}
    lost, kept = set[str](), []
    for node in structure.sorted_nodes(proto.node):
        if lost.isdisjoint(structure.names_read(node)) and all(
            structure.is_supported(*k) for k in counter.count([node])
        ):
            kept.append(node)
        else:
            proto.input.extend(declared[name] for name in node.output if name in declared)
            lost.update(name for name in node.output if name and name not in declared)
    del proto.node[:], proto.output[:]
    proto.node.extend(kept)
    # Import wants an output, and keeps the nodes that do not lead to it.
    anchor = "_" * (1 + max(map(len, structure.defined_names(proto)), default=0))
    proto.initializer.append(onnx.helper.make_tensor(anchor, onnx.TensorProto.FLOAT, [0], []))
    proto.output.add(name=anchor)
    return import_model(model, tensors)


class _FileCounter:
    """Counts a file's operators, those in subgraphs and in each call of a function included."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._functions = {(opsets.domain_name(f.domain), f.name, f.overload): f for f in model.functions}
        self._by_function: dict[structure.FunctionKey, Counts] = {}

    def count(self, nodes: Iterable[onnx.NodeProto], depth: int = 0) -> Counts:
        structure.check_depth(depth)
        counts: Counts = collections.Counter()
        for node in nodes:
            if (key := structure.function_key(node)) not in self._functions:
                counts[text(key[0]), text(key[1])] += 1
            else:
                if key not in self._by_function:
                    self._by_function[key] = self.count(self._functions[key].node, depth + 1)
                counts.update(self._by_function[key])
            for body in structure.subgraphs(node):
                counts.update(self.count(body.node, depth + 1))
        return counts


def _graphs(graph: Graph) -> Sequence[Graph]:
    return [graph, *(inner for node in graph.nodes for body in node.subgraphs.values() for inner in _graphs(body))]


def _graph_counts(graph: Graph) -> Counts:
    return collections.Counter((node.op.domain, node.op.op_type) for inner in _graphs(graph) for node in inner.nodes)


def _operators(counts: Counts, from_file: bool) -> list[Report]:
    rows = []
    for (domain, name), count in counts.most_common():
        runnable = not from_file or structure.is_supported(domain, name)
        if not runnable:
            gradient = {"kind": "none", "reason": "the operator is not supported"}
        elif (op := registry.find(name, domain)) is None:
            gradient = {"kind": "expansion"}  # a retired operator, which import rewrites in current ones
        else:
            gradient = gradient_of(op)
        rows.append(
            {
                "name": name,
                "domain": domain or "ai.onnx",
                "count": count,
                "runnable": runnable,
                "differentiable": gradient["kind"] in ("maker", "expansion"),
                "gradient": gradient,
            }
        )
    return rows


def _node(node: Node, cost: int | None) -> Report:
    return {
        "name": node.name,
        "operator": node.op.name,
        "inputs": [value and value.name for value in node.inputs],
        "outputs": [_value(value.name, value.type) for value in node.outputs],
        "flops": cost,
        "is_gradient": node.is_gradient,
    }


def _value(name: str, type_: Type | None) -> Report:
    entry: Report = {"name": name, "type": type_ and str(type_), "dtype": None, "shape": None}
    if isinstance(type_, TensorType):
        entry["dtype"] = "string" if type_.dtype == types.STRING else type_.dtype.name
        entry["shape"] = None if type_.dims is None else [dims.public(size) for size in type_.dims]
    return entry
