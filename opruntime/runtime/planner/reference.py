"""The reference plan, which runs each node's NumPy kernel and assumes nothing."""

from opruntime.ir import TensorType, Type, dims
from opruntime.ir.dims import Dim
from opruntime.ir.graph import needed_nodes
from opruntime.passes.simplify import Simplifier
from opruntime.runtime.model import Model
from opruntime.runtime.plan.constants import Constants
from opruntime.runtime.plan.steps import Plan
from opruntime.runtime.planner.registers import Registers
from opruntime.runtime.planner.simplifying import check_static_sizes, simplified
from opruntime.runtime.problem import Problem


def reference_plan(model: Model, problem: Problem, constants: Constants) -> Plan:
    input_dims = list(map(_open_dims, problem.types))
    with simplified(model, problem, input_dims, Simplifier(lambda node, inputs: False)) as graph:
        nodes, registers = needed_nodes(graph.nodes, graph.outputs), Registers(graph.inputs, constants)
        check_static_sizes(nodes)
        return registers.plan([registers.numpy_step(node) for node in nodes], graph.outputs)


def _open_dims(type_: Type) -> list[Dim] | None:
    if not isinstance(type_, TensorType) or type_.dims is None:
        return None
    return [size if isinstance(size, int) else dims.unknown() for size in type_.dims]
