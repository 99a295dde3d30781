"""If, Loop and Scan for all examples at once. They decline where the examples would go different ways."""

from collections.abc import Sequence
from typing import Any

from opruntime.ir import Builder, Graph, TensorType, Value
from opruntime.ops.batching import Batch, Operand, for_each_example, moved_axis, shifted, with_examples
from opruntime.ops.control.bodies import close, declare, split_at, split_captures
from opruntime.ops.control.scan_layout import Walk, read_walks, row_type, split_inputs, walk_attributes


def _operands(batch: Batch) -> list[Any]:
    return [x and Operand(x, is_mapped) for x, is_mapped in zip(batch.inputs, batch.mapped)]


def _as(body: Builder, operand: Operand, is_mapped: bool, size: Value) -> Value:
    return for_each_example(body, operand, size) if is_mapped else operand.value


def batch_if(batch: Batch) -> list[Operand] | None:
    condition, *captured = _operands(batch)
    if condition.is_mapped or batch.node.attrs["faults"]:
        return None
    builders = {name: batch.b.subgraph(name) for name in batch.node.subgraphs}
    results = {name: batch.call(body, batch.node.attrs[name], captured) for name, body in builders.items()}
    mapped = [first.is_mapped or second.is_mapped for first, second in zip(*results.values())]
    branches = {
        name: close(body, [_as(body, y, is_mapped, batch.size) for y, is_mapped in zip(results[name], mapped)])
        for name, body in builders.items()
    }
    return list(map(Operand, batch.b.apply(batch.node.op, [condition.value], branches), mapped))


def _iterated(
    batch: Batch,
    before: Sequence[Value],
    initial: Sequence[Operand],
    rows: Sequence[tuple[TensorType, bool]],
    first: int,
) -> tuple[Graph, list[Value], list[bool]]:
    """The batched body, the initial values for it, and which of its outputs are mapped.

    The body takes inputs like those `before`, the carried values, and `rows`. Its outputs from `first` on are the next
    carried values, each of which is mapped if any iteration makes it so.
    """
    old: Graph = batch.node.attrs["body"]
    _, captured = split_captures(_operands(batch), batch.node.attrs["captures"])
    mapped = [x.is_mapped for x in initial]
    while True:
        body = batch.b.subgraph()
        inputs = [Operand(declare(body, x.type), False) for x in before]
        for x, is_mapped in zip(old.inputs[len(before) :], mapped):
            inputs.append(Operand(declare(body, with_examples(x.type, batch.size) if is_mapped else x.type), is_mapped))
        inputs += [Operand(declare(body, type_, "row"), is_mapped) for type_, is_mapped in rows]
        results = batch.call(body, old, [*inputs, *captured])
        widened = [is_mapped or y.is_mapped for is_mapped, y in zip(mapped, results[first:])]
        if widened == mapped:
            break
        mapped = widened
    flags = [y.is_mapped for y in results]
    flags[first : first + len(mapped)] = mapped
    graph = close(body, [_as(body, y, is_mapped, batch.size) for y, is_mapped in zip(results, flags)])
    return graph, [_as(batch.b, x, is_mapped, batch.size) for x, is_mapped in zip(initial, mapped)], flags


def batch_loop(batch: Batch) -> list[Operand] | None:
    b, node = batch.b, batch.node
    limit, condition = (x and x.value for x in [*_operands(batch), None, None][:2])
    if any(batch.mapped[:2]):
        return None
    initial, _ = split_captures(_operands(batch)[2:], node.attrs["captures"])
    body, starts, (stops_apart, *mapped) = _iterated(batch, node.attrs["body"].inputs[:2], initial, [], first=1)
    stacked = list(zip(body.outputs[1:], mapped))[len(initial) :]
    if stops_apart or not all(row.has_rank for row, _ in stacked):
        return None
    carried, rows = split_at(b.apply(node.op, [limit, condition, *starts], {"body": body}), len(initial))
    rows = [moved_axis(b, y, 1, 0) if is_mapped else y for y, (_, is_mapped) in zip(rows, stacked)]
    return list(map(Operand, [*carried, *rows], mapped))


def _walks(walks: Sequence[Walk], mapped: Sequence[bool]) -> list[Walk]:
    return [Walk(shifted(walk.axis), walk.backwards) if is_mapped else walk for walk, is_mapped in zip(walks, mapped)]


def batch_scan(batch: Batch) -> list[Operand]:
    attrs = batch.node.attrs
    initial, scanned, _ = split_inputs(_operands(batch), attrs)
    reads = _walks(read_walks(attrs, "input", len(scanned)), [x.is_mapped for x in scanned])
    rows = [(row_type(x.value, walk.axis), x.is_mapped) for x, walk in zip(scanned, reads)]
    body, starts, mapped = _iterated(batch, [], initial, rows, first=0)
    writes = _walks(read_walks(attrs, "output", len(mapped) - len(initial)), mapped[len(initial) :])
    walks = {**walk_attributes("input", reads), **walk_attributes("output", writes)}
    inputs = [*starts, *(x.value for x in scanned)]
    outputs = batch.b.apply(batch.node.op, inputs, {"body": body, "num_scan_inputs": len(scanned), **walks})
    return list(map(Operand, outputs, mapped))
