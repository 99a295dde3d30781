"""What a model says about itself: the types of its inputs and outputs, and its descriptive fields."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from opruntime.errors import Error
from opruntime.formats.onnx.structure import text
from opruntime.ir import Dim, Graph, Metadata, SequenceType, TensorType, Type, Value, dims, onnx_defs, shapes, types
from opruntime.ops.control.merging import shapeless

MODEL_FIELDS = ("producer_name", "producer_version", "domain", "doc_string")
GRADIENT_MARK = "opruntime.gradient"
"""The key, in a node's metadata, that says that it is part of a backward pass. Other runtimes ignore it."""


def declared_type(info: onnx.ValueInfoProto) -> Type | None:
    """None where the type is left out, in whole or in part."""
    with contextlib.suppress(Error):
        return onnx_defs.type_from_proto(info.type, lambda name: dims.named(text(name)))
    return None


def input_type(info: onnx.ValueInfoProto, default: np.ndarray | None) -> Type:
    declared = declared_type(info)
    if default is None:
        if declared is None:
            raise Error(f"input {info.name!r} has no type, or one that is not supported")
        return declared
    actual = TensorType(default.dtype, default.shape)
    if declared is None:
        return actual
    if not isinstance(declared, TensorType) or declared.dtype != actual.dtype:
        raise Error(f"input {info.name!r} is {declared}, but its initializer is {actual}")
    if declared.dims is not None:
        shapes.same_shape(declared.dims, default.shape, f"input {info.name!r} and its initializer")
    return declared


def body_input_type(info: onnx.ValueInfoProto, given: Type | None) -> Type:
    """A first type for a subgraph's input. The operator that holds the subgraph then infers the sizes."""
    declared = declared_type(info)
    if isinstance(declared, TensorType) and declared.dims is not None:
        return TensorType(declared.dtype, shapes.unknown(len(declared.dims)))
    if (type_ := declared or given) is None:
        raise Error(f"its subgraph's input {info.name!r} has no type")
    return shapeless(type_)


def given_to_body(operator: str, opset: int, inputs: Sequence[Value | None]) -> list[Type | None]:
    """The types that a control operator's inputs imply for its body's, sizes aside."""
    given = [None if value is None else value.type for value in inputs]
    if operator == "Loop":
        return [TensorType(types.INT64, ()), TensorType(types.BOOL, ()), *given[2:]]
    if operator == "SequenceMap":
        return [type_.element if isinstance(type_, SequenceType) else type_ for type_ in given]
    return given[1:] if operator == "Scan" and opset < 9 else given


def output_types(graph: Graph) -> list[Type]:
    """The outputs' types for a file: the inferred ones, with what the original file declared where they are open."""
    input_sizes = {size for value in graph.inputs for size in types.innermost(value.type).dims or ()}

    def choose(inferred: Dim, declared: Dim) -> Dim:
        if isinstance(inferred, int) or dims.public(declared) is None:
            return inferred
        is_own_name = not isinstance(declared, int) and declared not in input_sizes
        return declared if is_own_name or dims.as_symbol(inferred) is None or inferred not in input_sizes else inferred

    def complete(inferred: Type, declared: Type | None) -> Type:
        if not isinstance(inferred, TensorType) or not isinstance(declared, TensorType) or declared.dims is None:
            return inferred
        if inferred.dims is None:
            return TensorType(inferred.dtype, declared.dims)
        if len(inferred.dims) != len(declared.dims):
            return inferred
        return TensorType(inferred.dtype, map(choose, inferred.dims, declared.dims))

    return [complete(value.type, graph.metadata.declared.get(value.name)) for value in graph.outputs]


def read_metadata(model: onnx.ModelProto) -> Metadata:
    graph = model.graph
    fields: dict[str, Any] = {name: text(getattr(model, name)) for name in MODEL_FIELDS}
    fields.update(
        model_version=model.model_version,
        ir_version=model.ir_version,
        opsets={text(entry.domain): entry.version for entry in model.opset_import},
        metadata_props={text(entry.key): text(entry.value) for entry in model.metadata_props},
        graph_doc_string=text(graph.doc_string),
        graph_metadata_props={text(entry.key): text(entry.value) for entry in graph.metadata_props},
        value_doc_strings={v.name: text(v.doc_string) for v in (*graph.input, *graph.output) if v.doc_string},
        placeholder_sizes={v.name: found for v in (*graph.input, *graph.output) if (found := _placeholders(v))},
    )
    declared = {info.name: type_ for info in graph.output if (type_ := declared_type(info)) is not None}
    return Metadata(text(graph.name) or "graph", {name: value for name, value in fields.items() if value}, declared)


def _placeholders(info: onnx.ValueInfoProto) -> dict[int, str]:
    """By axis, the names that only mark a size as open. Some programs tell an open size by its being a string."""
    sizes = enumerate(info.type.tensor_type.shape.dim)
    return {axis: size.dim_param for axis, size in sizes if size.dim_param in ("?", "-1")}


def write_metadata(metadata: Metadata, model: onnx.ModelProto) -> None:
    fields, graph = metadata.fields, model.graph
    model.producer_name = "opruntime"
    for name in (*MODEL_FIELDS, "model_version"):
        if name in fields:
            setattr(model, name, fields[name])
    if "graph_doc_string" in fields:
        graph.doc_string = fields["graph_doc_string"]
    onnx.helper.set_metadata_props(model, fields.get("metadata_props", {}))
    onnx.helper.set_metadata_props(graph, fields.get("graph_metadata_props", {}))
    for info in (*graph.input, *graph.output):
        if doc_string := fields.get("value_doc_strings", {}).get(info.name):
            info.doc_string = doc_string
