"""Building a Graph from a parsed ONNX model."""

from __future__ import annotations

import contextlib
import dataclasses
from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto

from opruntime.errors import Error
from opruntime.formats.onnx import interface, opsets, structure
from opruntime.formats.onnx.gradient import build_gradient
from opruntime.formats.onnx.missing_opsets import implied_opset
from opruntime.formats.onnx.structure import label, text
from opruntime.formats.onnx.tensors import TensorReader
from opruntime.formats.onnx.upgrades import Call
from opruntime.ir import Builder, Graph, TensorType, Type, Value, onnx_defs, types
from opruntime.ir.builder import KERNEL_FAULTS
from opruntime.ir.graph import needed_nodes
from opruntime.ops.control.merging import shapeless

# The earliest files leave an attribute's type out, so that only the field in use tells it.
_TYPE_BY_FIELD = {
    "f": AttributeProto.FLOAT,
    "i": AttributeProto.INT,
    "s": AttributeProto.STRING,
    "t": AttributeProto.TENSOR,
    "g": AttributeProto.GRAPH,
    "floats": AttributeProto.FLOATS,
    "ints": AttributeProto.INTS,
    "strings": AttributeProto.STRINGS,
}


@dataclass(frozen=True)
class _Scope:
    """Where a node stands: in a graph, or in one call of a function."""

    b: Builder
    opsets: Mapping[str, int]
    values: ChainMap[str, Value | None] = field(default_factory=ChainMap)
    depth: int = 0
    call_name: str | None = None
    """Inside a function, the name of the node that called it."""
    arguments: Mapping[str, tuple[AttributeProto, _Scope]] = field(default_factory=dict)
    """That call's attributes, each with the scope in which it was written."""
    hides_shapes: bool = False
    """Whether subgraphs are built without the shapes of the outer values that they read."""

    def find(self, name: str) -> Value | None:
        """None for an input that is left out."""
        try:
            return self.values[name] if name else None
        except KeyError:
            raise Error(f"it reads {name!r}, which nothing defines") from None

    def require(self, name: str) -> Value:
        if (value := self.values.get(name)) is None:
            raise Error(f"{name!r} is needed, and nothing defines it")
        return value

    def repeats(self, name: str, value: Value) -> bool:
        """Whether the name stands for an equal constant already. Tools that merge graphs leave such copies."""
        earlier = self.values.maps[0].get(name)
        if earlier is None or not (earlier.is_constant and value.is_constant):
            return False
        return _same_data(earlier.contents, value.contents)

    def define(self, name: str, value: Value | None) -> None:
        if name in self.values.maps[0]:
            raise Error(f"the name {name!r} is given to two values")
        self.values[name] = value


def import_model(model: onnx.ModelProto, tensors: TensorReader) -> Graph:
    return _Importer(model, tensors).main_graph()


class _Importer:
    def __init__(self, model: onnx.ModelProto, tensors: TensorReader) -> None:
        self._model, self._tensors = model, tensors
        self._functions = structure.Survey(model).functions
        self._expanded_nodes = 0

    def main_graph(self) -> Graph:
        model, proto, b = self._model, self._model.graph, Builder()
        b.metadata = interface.read_metadata(model)
        b.reserve(structure.defined_names(proto))
        implied = {"": 1} if model.ir_version < 3 else {}  # opsets came with IR version 3
        scope = _Scope(b, implied | opsets.imported(model.opset_import))
        initializers = self._initializers(proto)
        listed: dict[str, onnx.TypeProto] = {}
        for info in proto.input:
            if listed.get(info.name) == info.type:
                continue
            listed[info.name] = info.type
            default = initializers.get(info.name)
            # Before IR version 4 every initializer had to be an input, even the shape of a Reshape.
            if default is None or model.ir_version >= 4 or not types.is_integer(default.dtype):
                type_ = interface.input_type(info, initializers.pop(info.name, None))
                scope.define(info.name, b.input(info.name, type_, default=default))
        if not proto.output:
            raise Error("the model's graph has no outputs")
        return self._finish_graph(scope, proto, initializers)

    def _subgraph(self, scope: _Scope, proto: onnx.GraphProto, operator: str, given: Sequence[Type | None]) -> Graph:
        if operator == "If" and not scope.hides_shapes:
            # A branch may suit only other shapes than these. If then makes it an error only once it is chosen.
            with contextlib.suppress(Error):
                return self._build_subgraph(scope, proto, operator, given)
            scope = dataclasses.replace(scope, hides_shapes=True)
        return self._build_subgraph(scope, proto, operator, given)

    def _build_subgraph(
        self, scope: _Scope, proto: onnx.GraphProto, operator: str, given: Sequence[Type | None]
    ) -> Graph:
        b = scope.b.subgraph(text(proto.name) or "body")
        b.reserve(structure.defined_names(proto))
        if scope.hides_shapes:
            for outer in filter(None, map(scope.values.get, structure.outer_names(proto))):
                stand_in = b.adopt(outer)
                stand_in.type, stand_in.contents = shapeless(outer.type), None
        scope = dataclasses.replace(scope, b=b, values=scope.values.new_child(), depth=scope.depth + 1)
        initializers = self._initializers(proto)
        inputs = [info for i, info in enumerate(proto.input) if i < len(given) or info.name not in initializers]
        vectors = []
        for position, info in enumerate(inputs):
            initializers.pop(info.name, None)
            type_ = interface.body_input_type(info, given[position] if position < len(given) else None)
            if operator == "Loop" and position < 2 and isinstance(type_, TensorType) and len(type_.dims or ()) == 1:
                vectors.append((info.name, b.input(b.unique_name("scalar"), type_.dtype, [])))
            else:
                scope.define(info.name, b.input(info.name, type_))
        for name, scalar in vectors:  # some bodies want the iteration number and the condition with shape [1]
            scope.define(name, b.Reshape(scalar, [1], name=name))
        if not proto.output:
            raise Error(f"its subgraph {proto.name!r} has no outputs")
        return self._finish_graph(scope, proto, initializers)

    def _initializers(self, proto: onnx.GraphProto) -> dict[str, Any]:
        named = [(tensor.name, self._tensors.initializer(tensor)) for tensor in proto.initializer]
        named += [(tensor.values.name, self._tensors.sparse(tensor)) for tensor in proto.sparse_initializer]
        arrays: dict[str, Any] = {}
        for name, array in named:
            if not _same_data(arrays.setdefault(name, array), array):
                raise Error(f"the name {name!r} is given to two initializers that differ")
        return arrays

    def _finish_graph(self, scope: _Scope, proto: onnx.GraphProto, initializers: Mapping[str, Any]) -> Graph:
        fills = structure.names_used_only_as_fills(proto)
        for name, array in initializers.items():
            weight = scope.b.constant(array, name)
            weight.is_weight = name not in fills
            scope.define(name, weight)
        for node in structure.sorted_nodes(proto.node):
            for name, value in self._node(scope, node):
                if not scope.repeats(name, value):
                    scope.define(name, scope.b.rename(scope.b.adopt(value), name))
        return scope.b.finish([scope.require(info.name) for info in proto.output], prune=False)

    def _node(self, scope: _Scope, node: onnx.NodeProto) -> list[tuple[str, Value]]:
        """Build the node, and give its outputs with their names."""
        structure.check_depth(scope.depth)
        b, names, outer_name = scope.b, list(node.output), scope.b.node_name
        b.node_name = "/".join(filter(None, (scope.call_name, text(node.name))))
        outer_gradient = b.makes_gradient
        is_marked = any(entry.key == interface.GRADIENT_MARK for entry in node.metadata_props)
        b.makes_gradient = is_marked or (outer_gradient and scope.call_name is not None)
        if scope.call_name is not None:
            self._count_expanded(1)
        first = len(b.nodes)
        try:
            inputs = [scope.find(name) for name in node.input]
            if (function := self._functions.get(structure.function_key(node))) is not None:
                outputs = self._call_function(scope, node, function, inputs)
            else:
                outputs = self._apply_operator(scope, node, inputs)
            if any(names[len(outputs) :]):
                raise Error(f"it has {len(outputs)} outputs, not {len(names)}")
        except KERNEL_FAULTS as error:
            raise _located(error, node, b.node_name) from (None if isinstance(error, Error) else error)
        b.node_name, b.makes_gradient = outer_name, outer_gradient
        named = [(name, value) for name, value in zip(names, outputs) if name]
        if function is None and len(named) < len(outputs) and len(b.nodes) > first + 1:
            # A translation builds every output, and those that the file leaves out should leave no nodes.
            b.nodes[first:] = needed_nodes(b.nodes[first:], [value for _, value in named])
        return named

    def _count_expanded(self, count: int) -> None:
        """The survey cannot foresee what graphs passed to functions, or Gradient nodes, come to."""
        self._expanded_nodes += count
        structure.check_expansion(self._expanded_nodes)

    def _call_function(
        self, scope: _Scope, node: onnx.NodeProto, function: onnx.FunctionProto, inputs: Sequence[Value | None]
    ) -> Sequence[Value]:
        if len(inputs) > len(function.input):
            raise Error(f"the function takes {len(function.input)} inputs, not {len(inputs)}")
        versions = {**scope.opsets, **opsets.imported(function.opset_import)}
        inner = _Scope(
            scope.b, versions, depth=scope.depth + 1, call_name=scope.b.node_name, hides_shapes=scope.hides_shapes
        )
        defaults = {attribute.name: (attribute, inner) for attribute in function.attribute_proto}
        inner = dataclasses.replace(inner, arguments=defaults | _bound_attributes(scope, node))
        for position, name in enumerate(function.input):
            inner.define(name, inputs[position] if position < len(inputs) else None)
        for child in structure.sorted_nodes(function.node):
            for name, value in self._node(inner, child):
                if not inner.repeats(name, value):
                    inner.define(name, value)
        return [inner.require(name) for name in function.output[: len(node.output)]]

    def _apply_operator(self, scope: _Scope, node: onnx.NodeProto, inputs: list[Value | None]) -> Sequence[Value]:
        domain, name = opsets.domain_name(node.domain), node.op_type
        while inputs and inputs[-1] is None:
            inputs.pop()
        is_left_out = domain in opsets.NEWEST and domain not in scope.opsets
        opset = implied_opset(node, inputs) if is_left_out else _opset_of(domain, scope.opsets)
        version = opsets.version(domain, name, opset)
        attrs = {} if version is None else {key: value for key, value in version.defaults.items() if key != "is_test"}
        for key, (attribute, home) in _bound_attributes(scope, node).items():
            kind = attribute.type or _implied_type(attribute)
            if domain in opsets.NEWEST:
                if opsets.is_hint(key):
                    continue
                opsets.check_attribute(domain, name, opset, key, kind)
            if kind == AttributeProto.GRAPH:
                home = dataclasses.replace(home, b=scope.b, depth=scope.depth, hides_shapes=scope.hides_shapes)
                attrs[key] = self._subgraph(home, attribute.g, name, interface.given_to_body(name, opset, inputs))
            else:
                attrs[key] = self._attribute_value(attribute, kind)
        if version is not None:
            version.check_presence(inputs, attrs)
        if (domain, name) == structure.GRADIENT:
            return self._gradient(scope, inputs, attrs)
        count = len(node.output)
        while count > 1 and not node.output[count - 1] and not (version and version.has_variadic_outputs):
            count -= 1
        return Call(domain, name, opset, inputs, attrs, count).build(scope.b)

    def _gradient(self, scope: _Scope, inputs: Sequence[Any], attrs: Mapping[str, Any]) -> Sequence[Value]:
        xs, zs = ([scope.require(name) for name in attrs.get(key, ())] for key in ("xs", "zs"))
        before = len(scope.b.nodes)
        outputs = build_gradient(scope.b, scope.require(attrs["y"]), xs, zs, inputs)
        self._count_expanded(len(scope.b.nodes) - before)
        return outputs

    def _attribute_value(self, attribute: AttributeProto, kind: int) -> Any:
        match kind:
            case AttributeProto.INT:
                return attribute.i
            case AttributeProto.INTS:
                return tuple(attribute.ints)
            case AttributeProto.FLOAT:
                return attribute.f
            case AttributeProto.FLOATS:
                return tuple(attribute.floats)
            case AttributeProto.STRING:
                return attribute.s.decode()
            case AttributeProto.STRINGS:
                return tuple(item.decode() for item in attribute.strings)
            case AttributeProto.TENSOR:
                return self._tensors.dense(attribute.t)
            case AttributeProto.TENSORS:
                return tuple(map(self._tensors.dense, attribute.tensors))
            case AttributeProto.SPARSE_TENSOR:
                return self._tensors.sparse(attribute.sparse_tensor)
            case AttributeProto.TYPE_PROTO:
                return onnx_defs.type_from_proto(attribute.tp)
        raise Error(f"attribute {attribute.name!r} has no value, or one of a kind that is not supported")


def _same_data(a: Any, b: Any) -> bool:
    """Bit for bit, so that a NaN equals itself."""
    if a is b or (a.dtype, a.shape) != (b.dtype, b.shape):
        return a is b
    a, b = np.asarray(a), np.asarray(b)
    return a.tolist() == b.tolist() if a.dtype == types.STRING else a.tobytes() == b.tobytes()


def _implied_type(attribute: AttributeProto) -> int:
    present = (_TYPE_BY_FIELD.get(descriptor.name) for descriptor, _ in attribute.ListFields())
    return next(filter(None, present), AttributeProto.UNDEFINED)


def _bound_attributes(scope: _Scope, node: onnx.NodeProto) -> dict[str, tuple[AttributeProto, _Scope]]:
    """The node's attributes, with references to a function's own followed. One that the caller left out is absent."""
    bound = {}
    for attribute in node.attribute:
        if attribute.name in bound:
            raise Error(f"attribute {attribute.name!r} is given twice")
        if not attribute.ref_attr_name:
            bound[text(attribute.name)] = attribute, scope
        elif attribute.ref_attr_name in scope.arguments:
            bound[text(attribute.name)] = scope.arguments[attribute.ref_attr_name]
    return bound


def _opset_of(domain: str, versions: Mapping[str, int]) -> int:
    if domain not in opsets.NEWEST:
        return 1  # a custom operator has one meaning
    if not 1 <= versions[domain] <= opsets.INSTALLED[domain]:
        known = f"with onnx {onnx.__version__}, 1 to {opsets.INSTALLED[domain]}"
        raise Error(f"the model uses opset {versions[domain]} of {domain or 'ai.onnx'!r}, and {known} are supported")
    return versions[domain]


def _located(error: Exception, node: onnx.NodeProto, built_name: str) -> Error:
    """The error with the node named once: the Builder's own messages name it already, if it has a name."""
    message = str(error)
    if built_name and message.startswith(f"node {built_name!r} ({node.op_type})"):
        return Error(message)
    return Error(f"{label(node)}: {message.removeprefix(f'{node.op_type}: ')}")
