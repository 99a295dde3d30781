"""Writing a Graph as an ONNX model."""

import collections
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import onnx

from opruntime.errors import Error
from opruntime.formats.onnx import interface, opsets, writing
from opruntime.formats.onnx.standardising import standardise
from opruntime.formats.onnx.tensors import DataFile, write_tensor
from opruntime.ir import Graph, Node, Type, Value, onnx_defs

_FIRST_IR_VERSION = 4  # the first in which an initializer need not be an input


def export_model(graph: Graph, opset: int | None, data_file: DataFile | None = None) -> onnx.ModelProto:
    """The graph as a standard model. Large tensors go to `data_file`, if there is one."""
    graph, versions = standardise(graph, opset)
    model = onnx.ModelProto(opset_import=[onnx.helper.make_opsetid(*entry) for entry in versions.items()])
    model.ir_version = max(_FIRST_IR_VERSION, onnx.helper.find_min_ir_version_for(model.opset_import, True))
    names = {value: value.name for value in graph.values.values()}
    file = _File(versions, data_file, _Names(names.values()))
    _GraphWriter(file, model.graph, names).write_main(graph)
    interface.write_metadata(graph.metadata, model)
    return model


class _Names:
    """Hands out names that are unique in the whole file."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = set(taken)
        self._repeats: collections.Counter[str] = collections.Counter()

    def claim(self, stem: str) -> str:
        name = stem
        while name in self._taken:
            self._repeats[stem] += 1
            name = f"{stem}__{self._repeats[stem]}"
        self._taken.add(name)
        return name


class _File:
    """What the graphs of one model share."""

    def __init__(self, versions: Mapping[str, int], data_file: DataFile | None, value_names: _Names) -> None:
        self.versions, self.data_file = versions, data_file
        self.value_names, self.node_names = value_names, _Names()


class _GraphWriter:
    def __init__(self, file: _File, proto: onnx.GraphProto, names: dict[Value, str]) -> None:
        self._file, self._proto, self._names = file, proto, names
        self._written_constants: set[Value] = set()

    def write_main(self, graph: Graph) -> None:
        for value in graph.inputs:
            type_ = value.type if value.has_rank else graph.metadata.declared.get(value.name, value.type)
            self._proto.input.add(name=value.name, type=onnx_defs.type_to_proto(type_))
        for name, array in graph.defaults.items():
            write_tensor(self._proto.initializer.add(name=name), array, self._file.data_file)
        self._write_nodes(graph)
        for value, type_ in zip(graph.outputs, interface.output_types(graph)):
            self._proto.output.add(name=self._name(value), type=onnx_defs.type_to_proto(type_))

    def _write_body(self, body: Graph, outer_names: Sequence[str]) -> None:
        """The body's last inputs become references to the outer values that they stand for."""
        own_count = len(body.inputs) - len(outer_names)
        self._names.update(zip(body.inputs[own_count:], outer_names))
        for value in body.inputs[:own_count]:
            self._proto.input.add(name=self._name(value), type=_body_type(value.type))
        self._write_nodes(body)
        returned = set(body.inputs[own_count:])
        for value in body.outputs:
            name = self._name(value)
            if value in returned or value.is_weight:  # each output must be a value of its own, made in the body
                source, name = name, self._file.value_names.claim(name)
                self._proto.node.add(op_type="Identity", input=[source], output=[name])
            returned.add(value)
            self._proto.output.add(name=name, type=_body_type(value.type))

    def _write_nodes(self, graph: Graph) -> None:
        self._proto.name = graph.metadata.name or "graph"
        for node in graph.nodes:
            self._write_node(node)

    def _write_node(self, node: Node) -> None:
        op, written = node.op, self._written(node)
        # Naming a constant writes it, which must come before this node.
        inputs = ["" if value is None else self._name(value) for value in written.inputs]
        captures = node.attrs.get("captures", 0) if node.subgraphs else 0
        captured = [self._name(value) for value in node.operands[len(node.operands) - captures :]]
        proto = self._proto.node.add(op_type=op.op_type, input=inputs, output=map(self._name, node.outputs))
        if op.domain:
            proto.domain = op.domain
        if node.is_gradient:
            proto.metadata_props.add(key=interface.GRADIENT_MARK, value="1")
        if node.name:
            proto.name = self._file.node_names.claim(node.name)
        version = opsets.version(op.domain, op.name, self._file.versions[op.domain]) if op.standard else None
        for name, value in written.attrs.items():
            if isinstance(value, Graph):
                body = proto.attribute.add(name=name, type=onnx.AttributeProto.GRAPH).g
                _GraphWriter(self._file, body, {})._write_body(value, captured)
            else:
                kind = (version.schema if version else op.schema).attributes[name].kind
                self._write_attribute(proto, name, value, kind)

    def _written(self, node: Node) -> writing.WrittenNode:
        if not node.op.standard:
            return writing.as_it_is(node)
        opset = self._file.versions[node.op.domain]
        try:
            return writing.write(node, opset)
        except Error as error:
            later = (n for n in range(opset + 1, opsets.NEWEST[node.op.domain] + 1) if writing.fits(node, n))
            advice = f"; opset {needed} would do" if (needed := next(later, None)) else ""
            raise node.error(f"it cannot be exported: opset {opset} {error}{advice}") from None

    def _write_attribute(self, node: onnx.NodeProto, name: str, value: Any, kind: str) -> None:
        if kind == "tensor":
            write_tensor(node.attribute.add(name=name, type=onnx.AttributeProto.TENSOR).t, value, None)
            return
        if kind == "tensors":
            value = [onnx.numpy_helper.from_array(array) for array in value]
        elif kind == "type":
            value = _body_type(value)
        attribute_type = getattr(onnx.AttributeProto, kind.upper(), None)
        node.attribute.append(onnx.helper.make_attribute(name, value, attr_type=attribute_type))

    def _name(self, value: Value) -> str:
        """The value's name in the file. A constant is written when first named, so that unused ones stay out."""
        if value not in self._names:
            self._names[value] = self._file.value_names.claim(value.name)
        if value.is_constant and value not in self._written_constants:
            self._written_constants.add(value)
            self._write_constant(self._names[value], value)
        return self._names[value]

    def _write_constant(self, name: str, value: Value) -> None:
        assert value.contents is not None
        constant = opsets.version("", "Constant", self._file.versions[""])
        assert constant is not None
        if value.is_weight or value.type.onnx_name not in (constant.schema.outputs[0].allowed or ()):
            tensor = self._proto.initializer.add(name=name)
        else:
            node = self._proto.node.add(op_type="Constant", output=[name])
            tensor = node.attribute.add(name="value", type=onnx.AttributeProto.TENSOR).t
        write_tensor(tensor, value.contents, self._file.data_file)


def _body_type(type_: Type) -> onnx.TypeProto:
    """Without the names of sizes, which other runtimes would take to hold across iterations."""
    return onnx_defs.type_to_proto(type_, lambda size: size if isinstance(size, int) else None)
