"""Simplifying the subgraphs of If, Loop and Scan with the plan around them, and deciding which are generated."""

import dataclasses
from collections.abc import Callable, Sequence

from opruntime import limits
from opruntime.errors import Error
from opruntime.ir import Builder, Graph, Node, TensorType, Type, Value, assumptions, dims, proofs, shapes
from opruntime.ir.assumptions import Assumptions
from opruntime.ir.dims import Dim, symbols_in
from opruntime.ir.rewriting import copy_nodes, copy_of
from opruntime.ir.types import INT64
from opruntime.lowering import optimisations
from opruntime.lowering.bodies import ControlNode, computing_nodes, values_read
from opruntime.lowering.registry import rule_for, rule_of, why_not_generated
from opruntime.lowering.requirements import RefusalError, require
from opruntime.ops.control.branch import BRANCHES
from opruntime.ops.control.scan_layout import row_type
from opruntime.ops.control.turns import counted_first, holds, turns_of
from opruntime.passes.narrow_types import NarrowTypeSimplifier
from opruntime.passes.simplify import Inputs
from opruntime.runtime.problem import fixed_elements

MOST_WORK = 3 * 10**6
"""Flops in one run of a subgraph. With more, a plan of its own on all threads wins back the cost of calling it."""

_FLOPS_IN_CELL = 4
_DEEPEST = 4  # a body may be simplified several times, so that nesting multiplies the work


class ControlSimplifier(NarrowTypeSimplifier):
    def __init__(self, expands: Callable[[Node, Inputs], bool], depth: int = 0) -> None:
        super().__init__(expands)
        self._depth = depth

    def _simplify(self, b: Builder, node: Node, inputs: Inputs) -> list[Value]:
        outer = assumptions.current.get()
        if node.op.kind not in ("branch", "loop") or rule_for(node) is None or outer is None:
            return super()._simplify(b, node, inputs)
        outputs = b.add_node(node.op, inputs, node.attrs, len(node.outputs))
        added = b.nodes[-1]
        b.nodes[-1] = own = ControlNode(
            **{field.name: getattr(added, field.name) for field in dataclasses.fields(added)}
        )
        for value in outputs:
            value.producer = own
        trial = dataclasses.replace(outer, guards={}, _granted=set())  # a subgraph that stays apart leaves no guards
        try:
            with trial.active():
                bodies, types = self._plan(own, trial)
        except (RefusalError, Error) as refusal:
            own.refusal = str(refusal)
            return list(outputs)
        if types is None:
            return self._counted_first(b, own, bodies[0])
        outer.guards |= trial.guards
        own.bodies = bodies
        for value, type_ in zip(outputs, types):
            value.type = type_
        return list(outputs)

    def _needs_parts(self, node: Node) -> bool:
        rule = rule_for(node)
        return node.op.kernel is None and (rule is None or (rule.expands is not None and rule.expands(node)))

    def _plan(self, node: Node, assumed: Assumptions) -> tuple[list[Graph], list[TensorType] | None]:
        """The simplified subgraphs, and the node's types, unless only the data tells how long its scan outputs are."""
        require(optimisations.CONTROL_FLOW, "generated control flow is switched off")
        require(self._depth < _DEEPEST, f"subgraphs nest more than {_DEEPEST} deep")
        require(all(x.has_rank for x in node.operands), "a value that is not a tensor of known rank")
        return self._branches(node, assumed) if node.op.kind == "branch" else self._loop(node, assumed)

    def _branches(self, node: Node, assumed: Assumptions) -> tuple[list[Graph], list[TensorType]]:
        require(not node.attrs["faults"], "a branch does not suit these shapes")
        then, otherwise = (self._body(node, node.attrs[name], node.operands[1:], assumed) for name in BRANCHES)
        require(all(map(_same_shape, then.outputs, otherwise.outputs)), "its branches give different shapes")
        return [then, otherwise], [y.tensor_type for y in then.outputs]

    def _loop(self, node: Node, assumed: Assumptions) -> tuple[list[Graph], list[TensorType] | None]:
        turns = turns_of(node)
        most, carried = turns.most, len(turns.initial)
        lengths = [x.dims[walk.axis] for x, walk in turns.scanned]
        require(all(proofs.equal(length, lengths[0]) for length in lengths), "its scan inputs differ in length")
        slices = [row_type(x, walk.axis) for x, walk in turns.scanned]
        inputs = [*(x.type for x in turns.initial), *slices, *turns.captured]
        turn, true = TensorType(INT64, []), Builder().constant(True)
        if turns.scanned:
            body = self._body(node, node.attrs["body"], inputs, assumed)
            body = Graph((Builder().input("turn", turn), *body.inputs), (true, *body.outputs), body.nodes)
        else:
            body = self._body(node, node.attrs["body"], [turn, true, *inputs], assumed)
            body = Graph((body.inputs[0], *body.inputs[2:]), body.outputs, body.nodes)
        condition, *outputs = body.outputs
        require(proofs.equal(dims.product(condition.dims), 1), "its condition is not one number")
        require(all(map(_same_shape, turns.initial, outputs)), "a carried value changes its shape")
        types = [x.tensor_type for x in turns.initial]
        for row, walk in zip(outputs[carried:], turns.stacked):
            if most is None or not (holds(turns.condition) and holds(condition)):
                return [body], None
            axis = shapes.axis_index(walk.axis, row.rank + 1)
            types.append(TensorType(row.dtype, [*row.dims[:axis], most, *row.dims[axis:]]))
        return [body], types

    def _body(self, node: Node, graph: Graph, inputs: Sequence[Type | Value], assumed: Assumptions) -> Graph:
        """It is refused unless all its nodes can be generated, in sizes that the node's inputs tell."""
        b = Builder()
        b.reserve(graph.values)
        copies = {value: _stand_in(b, value.name, like) for value, like in zip(graph.inputs, inputs)}
        copy_nodes(b, graph.nodes, copies, ControlSimplifier(self._expands, self._depth + 1))
        ends = [tuple(copy_of(b, value, copies) for value in side) for side in (graph.inputs, graph.outputs)]
        body = Graph(ends[0], ends[1], tuple(b.nodes))
        known, nodes = _symbols(node.operands), computing_nodes(body, body.outputs)
        for part in nodes:
            reason = why_not_generated(part, assumed)
            if reason is None and not _symbols([*values_read(part), *part.outputs]) <= known:
                reason = "a shape depends on the data"
            require(reason is None, f"{part.label}: {reason}")
        require(all(y.has_rank for y in body.outputs), "a value that is not a tensor of known rank")
        require(_symbols(body.outputs) <= known, "a shape depends on the data")
        is_small = assumed.at_least(MOST_WORK, sum(map(_work, nodes)))
        require(is_small, "one run of a subgraph has work enough for all threads")
        return body

    def _counted_first(self, b: Builder, node: Node, body: Graph) -> list[Value]:
        rows = body.outputs[1 + len(turns_of(node).initial) :]
        most_rows = limits.tensor_bytes // max(1, *(fixed_elements(y.dims) * y.dtype.itemsize for y in rows))

        def build(b: Builder, *inputs: Value | None) -> tuple[Value, ...]:
            return counted_first(b, node.attrs["body"], turns_of(dataclasses.replace(node, inputs=inputs)), most_rows)

        return self._build(b, node, node.inputs, build)


def _stand_in(b: Builder, name: str, like: Type | Value) -> Value:
    if isinstance(like, Value) and like.const is not None:
        return b.constant(like.const, name)
    value = b.input(name, like.type if isinstance(like, Value) else like)
    value.contents = like.contents if isinstance(like, Value) else None
    return value


def _same_shape(a: Value, b: Value) -> bool:
    return a.rank == b.rank and all(map(proofs.equal, a.dims, b.dims))


def _symbols(values: Sequence[Value]) -> set[dims.Atom]:
    entries = (size for value in values if value.const is None for size in value.items or ())
    return symbols_in([*entries, *(size for value in values for size in value.dims)])


def _work(node: Node) -> Dim:
    """A loop inside has been judged by its own turns."""
    if rule_of(node).kind == "view":
        return 0
    touched = node.outputs if node.op.kind in ("move", "loop") else (*values_read(node), *node.outputs)
    flops = node.op.flops(node) if callable(node.op.flops) else 0
    return flops + _FLOPS_IN_CELL * sum(dims.product(value.dims) for value in touched)
