"""The graph, its types, the operator record and the Builder. Everything else is written in these terms."""

from opruntime.ir import pickling  # noqa: F401 - importing it tells pickle about graphs
from opruntime.ir.builder import Builder, own_operator
from opruntime.ir.dims import Dim
from opruntime.ir.graph import Graph, Metadata, Node, Value
from opruntime.ir.registry import NoGradient, Operator, register
from opruntime.ir.schema import Attribute, Parameter, Schema
from opruntime.ir.types import MapType, OptionalType, SequenceType, TensorType, Type

__all__ = [
    "Attribute",
    "Builder",
    "Dim",
    "Graph",
    "MapType",
    "Metadata",
    "NoGradient",
    "Node",
    "Operator",
    "OptionalType",
    "Parameter",
    "Schema",
    "SequenceType",
    "TensorType",
    "Type",
    "Value",
    "own_operator",
    "register",
]
