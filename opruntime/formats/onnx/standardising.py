"""Rewriting a graph into standard operators, and choosing the opsets that it is written in."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

from onnx import TensorProto

from opruntime.errors import Error
from opruntime.formats.onnx import opsets, writing
from opruntime.formats.onnx.block_weights import write_block_weights
from opruntime.formats.onnx.substitutes import SUBSTITUTES
from opruntime.ir import Builder, Graph, Node, TensorType, Value, registry, types
from opruntime.ir.rewriting import expand_node, rewrite

OLDEST_OPSET, USUAL_OPSET = 11, 21
_USUAL_ML_OPSET = 3

# Element types came in the order of their codes. Each entry is an opset, and the last type that it brought.
_LAST_TYPE_OF_OPSET = {
    OLDEST_OPSET: TensorProto.COMPLEX128,
    13: TensorProto.BFLOAT16,
    19: TensorProto.FLOAT8E5M2FNUZ,
    21: TensorProto.INT4,
    23: TensorProto.FLOAT4E2M1,
    24: TensorProto.FLOAT8E8M0,
    25: TensorProto.INT2,
    28: max(TensorProto.DataType.values()),  # FLOAT6E3M2, if the onnx package has it
}


def standardise(graph: Graph, opset: int | None) -> tuple[Graph, dict[str, int]]:
    """The graph in operators that a file can hold, and the opset of each domain that it uses."""
    newest = opsets.NEWEST[""]
    if opset is not None and opset not in range(OLDEST_OPSET, newest + 1):
        raise Error(f"opset must be from {OLDEST_OPSET} to {newest}, not {opset!r}")
    graph = write_block_weights(graph, opset or newest)
    target = max(USUAL_OPSET, _opset_for_types(graph)[0]) if opset is None else int(opset)
    standard = _Standardiser(target).graph(graph)

    needed, value = _opset_for_types(standard)
    if opset is not None and opset < needed:
        raise Error(f"{value.name!r} is {value.type}, which opset {opset} lacks; opset {needed} would do")
    versions = {"": max(target, needed)}
    for node in (node for inner in _graphs(standard) for node in inner.nodes):
        domain = node.op.domain
        if not node.op.standard:
            versions[domain] = graph.metadata.fields.get("opsets", {}).get(domain, 1)
        elif domain or opset is None:
            versions[domain] = _first_fit(node, versions.get(domain, _USUAL_ML_OPSET if domain == opsets.ML else 1))
    return standard, versions


def _first_fit(node: Node, lowest: int) -> int:
    """The first opset from `lowest` on that holds the node. If none does, the newest, which the writer reports."""
    newest = opsets.NEWEST[node.op.domain]
    return next((opset for opset in range(lowest, newest) if writing.fits(node, opset)), newest)


def _graphs(graph: Graph) -> Iterator[Graph]:
    yield graph
    for node in graph.nodes:
        for body in node.subgraphs.values():
            yield from _graphs(body)


def _opset_for_types(graph: Graph) -> tuple[int, Value]:
    """The first opset that has every element type in the graph, and a value that needs it."""
    values = itertools.chain.from_iterable(inner.values.values() for inner in _graphs(graph))
    by_dtype = {types.innermost(value.type).dtype: value for value in values}
    latest = max(by_dtype, key=types.onnx_code)
    code = types.onnx_code(latest)
    return next(opset for opset, last in _LAST_TYPE_OF_OPSET.items() if code <= last), by_dtype[latest]


def _is_int8_lookup(node: Node) -> bool:
    """From opset 21, ONNX Runtime's optimiser breaks a model that reshapes dequantised rows of an int8 table."""
    source = node.operands[0].producer if node.op.name == "DequantizeLinear" else None
    return source is not None and source.op.name == "Gather" and source.output.dtype == "int8"


@dataclasses.dataclass(frozen=True)
class _Standardiser:
    opset: int

    def graph(self, graph: Graph) -> Graph:
        return rewrite(graph, self._replace)

    def _replace(self, b: Builder, node: Node, inputs: Sequence[Value | None]) -> list[Value] | None:
        op = node.op
        if op.export is not None and (outputs := expand_node(b, node, inputs, op.export, self._replace)) is not None:
            return outputs
        if _is_int8_lookup(node) and (outputs := expand_node(b, node, inputs, rule=self._replace)) is not None:
            return outputs
        if not op.standard:
            if op.expand is not None:
                return expand_node(b, node, inputs, rule=self._replace)
            if op.domain == registry.OWN_DOMAIN or op.domain in opsets.NEWEST:
                raise node.error(
                    "it cannot be exported, because ONNX has no such operator. "
                    "Register it with an expansion into other operators, or under a domain of its own"
                )
        elif (outputs := self._in_older_operators(b, node, inputs)) is not None:
            return outputs
        if bodies := {name: self.graph(body) for name, body in node.subgraphs.items()}:
            return list(b.add_node(op, inputs, {**node.attrs, **bodies}, len(node.outputs)))
        return None

    def _in_older_operators(self, b: Builder, node: Node, inputs: Sequence[Value | None]) -> list[Value] | None:
        """The node's replacement, if the opset cannot express it and there is one."""
        if node.op.domain or writing.fits(node, self.opset, inputs):
            return None
        for how in filter(None, (SUBSTITUTES.get(node.op.name), node.op.expand)):
            try:
                if (outputs := expand_node(b, node, inputs, how, self._replace)) is not None:
                    return outputs
            except Error:
                # Most expansions need ranks. Without them the node stays, and asks for a later opset.
                if all(value.has_rank for value in node.operands if isinstance(value.type, TensorType)):
                    raise
        return None
