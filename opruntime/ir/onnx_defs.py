"""What the onnx package knows about its operators: their signatures, and a default shape rule."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from opruntime.errors import Error
from opruntime.ir import dims, types
from opruntime.ir.dims import Dim
from opruntime.ir.graph import Graph, Value
from opruntime.ir.schema import Attribute, Parameter, Schema
from opruntime.ir.types import MapType, OptionalType, SequenceType, TensorType, Type

_ARITIES: dict[str, Any] = {"Single": "one", "Optional": "optional", "Variadic": "variadic"}
_KINDS = {"sparse_tensor": "tensor", "type_proto": "type"}

DIALECT = {"": 29, "ai.onnx.ml": 5, "ai.onnx.preview": 1, "ai.onnx.preview.training": 1}
"""The opsets whose meanings the records have. What a newer onnx package changes after them is not taken up."""

# An operator that an older onnx package lacks is absent, except these, which gradients and expansions are built from.
# They borrow a signature, and are exported as for any opset that lacks them.
_SAME_SIGNATURE = {"Log1p": "Log", "Expm1": "Exp", "CumProd": "CumSum"}
# Records take these attributes, which came after the oldest onnx package that is supported.
_LATE_ATTRIBUTES = {
    "Attention": {"left_window_size": Attribute("int", -1), "right_window_size": Attribute("int", -1)},
    "HammingWindow": {"alpha": Attribute("float", 0.54), "beta": Attribute("float", 0.46)},
    "MeanVarianceNormalization": {"epsilon": Attribute("float", 1e-9)},
    "Range": {"stash_type": Attribute("int", 1)},
    "SpaceToDepth": {"mode": Attribute("string", "DCR")},
}


def has(name: str, domain: str) -> bool:
    return name in _SAME_SIGNATURE or onnx.defs.has(name, DIALECT[domain], domain)


def definition_of(name: str, domain: str) -> onnx.defs.OpSchema:
    """A standard operator as the dialect has it, or as it last was before it was deprecated."""
    if not onnx.defs.has(name, domain):
        name = _SAME_SIGNATURE[name]
    definition = onnx.defs.get_schema(name, DIALECT[domain], domain)
    return onnx.defs.get_schema(name, definition.since_version - 1, domain) if definition.deprecated else definition


def schema(name: str, domain: str) -> Schema:
    found = convert_schema(definition_of(name, domain))
    attributes = {**_LATE_ATTRIBUTES.get(name, {}), **found.attributes}
    return dataclasses.replace(found, doc=f"ONNX's {name}.", attributes=attributes)


def convert_schema(definition: onnx.defs.OpSchema) -> Schema:
    constraints = {
        constraint.type_param_str: constraint.allowed_type_strs for constraint in definition.type_constraints
    }

    def parameter(formal: Any) -> Parameter:
        names = constraints.get(formal.type_str, [formal.type_str])  # onnx 1.20 cannot give `formal.types`
        # ONNX writes a map's tensor values both with and without "tensor(...)", so maps are left to the shape rule.
        allowed = None if any("map(" in name for name in names) else frozenset(names)
        group = formal.type_str if formal.is_homogeneous else None
        return Parameter(formal.name, allowed, group, _ARITIES[formal.option.name])

    def attribute(formal: Any) -> Attribute:
        kind = formal.type.name.lower()
        default = onnx.helper.get_attribute_value(formal.default_value) if formal.default_value.type else None
        if isinstance(default, list):
            default = tuple(item.decode() if isinstance(item, bytes) else item for item in default)
        default = default.decode() if isinstance(default, bytes) else default
        return Attribute(_KINDS.get(kind, kind), default, formal.required)

    return Schema(
        doc=f"ONNX's {definition.name}.",
        inputs=tuple(map(parameter, definition.inputs)),
        outputs=tuple(map(parameter, definition.outputs)),
        attributes={name: attribute(formal) for name, formal in definition.attributes.items()},
        min_inputs=definition.min_input,
    )


def type_to_proto(type_: Type, write: Callable[[Dim], int | str | None] = dims.public) -> onnx.TypeProto:
    if isinstance(type_, TensorType):
        shape = None if type_.dims is None else [write(size) for size in type_.dims]
        return onnx.helper.make_tensor_type_proto(types.onnx_code(type_.dtype), shape)
    element = type_to_proto(type_.element, write)
    if isinstance(type_, MapType):
        return onnx.helper.make_map_type_proto(types.onnx_code(type_.key), element)
    if isinstance(type_, SequenceType):
        return onnx.helper.make_sequence_type_proto(element)
    return onnx.helper.make_optional_type_proto(element)


def type_from_proto(proto: onnx.TypeProto, read: Callable[[str], Dim] = dims.named) -> Type:
    """The type, with `read` turning each size's name into a size. Exporters write -1 and "?" for an unknown one."""

    def size(dim: Any) -> Dim | None:
        if dim.HasField("dim_value"):
            return dim.dim_value if dim.dim_value >= 0 else None
        return None if dim.dim_param in ("", "?", "-1") else read(dim.dim_param)

    match kind := proto.WhichOneof("value"):
        case "tensor_type" | "sparse_tensor_type":
            tensor = getattr(proto, kind)
            return TensorType(tensor.elem_type, map(size, tensor.shape.dim) if tensor.HasField("shape") else None)
        case "sequence_type":
            return SequenceType(type_from_proto(proto.sequence_type.elem_type, read))
        case "optional_type":
            return OptionalType(type_from_proto(proto.optional_type.elem_type, read))
        case "map_type":
            return MapType(types.as_dtype(proto.map_type.key_type), type_from_proto(proto.map_type.value_type, read))
    raise Error("its type is missing, or of a kind that is not supported")


def infer(
    name: str, domain: str, inputs: Sequence[Value | None], attributes: Mapping[str, Any], output_count: int
) -> list[Type]:
    """ONNX's own shape inference. It keeps symbolic sizes that pass through unchanged, and loses arithmetic on them."""
    definition = definition_of(name, domain)
    aliases: dict[Dim, str] = {}

    def write(size: Dim) -> int | str:
        return size if isinstance(size, int) else aliases.setdefault(size, f"size{len(aliases)}")

    present = {f"input{position}": value for position, value in enumerate(inputs) if value is not None}
    input_types = {key: type_to_proto(value.type, write) for key, value in present.items()}
    known = {
        key: onnx.numpy_helper.from_array(value.const)
        for key, value in present.items()
        if value.const is not None and value.const.size <= 64
    }
    input_names = ["" if value is None else f"input{position}" for position, value in enumerate(inputs)]
    node = onnx.helper.make_node(
        definition.name, input_names, [f"output{i}" for i in range(output_count)], domain=domain
    )
    for key, formal in definition.attributes.items():
        if (value := attributes.get(key)) is not None and not isinstance(value, Graph):
            if isinstance(value, np.ndarray):
                value = onnx.numpy_helper.from_array(value)
            elif isinstance(value, Type):
                value = type_to_proto(value)
            node.attribute.append(onnx.helper.make_attribute(key, value, attr_type=int(formal.type)))  # type: ignore[arg-type,call-overload]
    try:
        inferred = onnx.shape_inference.infer_node_outputs(definition, node, input_types, known)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError, RuntimeError) as error:
        raise Error(str(error)) from error
    sizes = {alias: size for size, alias in aliases.items()}
    if missing := [key for key in node.output if key not in inferred]:
        raise Error(f"the type of {missing[0]} cannot be inferred")
    return [type_from_proto(inferred[key], lambda alias: sizes.get(alias) or dims.unknown()) for key in node.output]
