"""Taking the examples one by one, for nodes that no rule can batch."""

from collections.abc import Callable, Mapping, Sequence

from opruntime.ir import Builder, Node, SequenceType, TensorType, Value, dims
from opruntime.ir.dims import Atom
from opruntime.ir.registry import as_tuple
from opruntime.ir.rewriting import copy_nodes, rewrite
from opruntime.ir.types import INT64
from opruntime.ops.batching import Operand
from opruntime.ops.control.bodies import close, declare
from opruntime.ops.control.merging import symbolic_entries
from opruntime.ops.control.scan_layout import row_type


def region_end(nodes: Sequence[Node], first: int) -> int:
    """The end of the nodes from `first` on that must take each example together.

    A value whose shape may differ between examples cannot be stacked, so its readers join in. That is how the gradient
    of a Loop, which reads the states of all iterations, can have another trip count for each example.
    """
    varying: set[Atom] = set()
    ragged: set[Value] = set()
    stop = first + 1
    for index in range(first, len(nodes)):
        node = nodes[index]
        if index == first or not ragged.isdisjoint(node.inputs):
            stop = index + 1
            varying |= _symbols(node.outputs) - _symbols(node.operands)
            ragged.update(y for y in node.outputs if not y.has_rank or not varying.isdisjoint(_symbols([y])))
        if not ragged:
            break
    return stop


def _symbols(values: Sequence[Value]) -> set[Atom]:
    sizes = (size for value in values if value.has_rank for size in (*value.dims, *symbolic_entries(value)))
    return {symbol for size in sizes for symbol in dims.symbols(size)}


def one_by_one(
    b: Builder, nodes: Sequence[Node], read: Mapping[Value, Operand], wanted: Sequence[Value], size: Value
) -> Sequence[Value]:
    """The `wanted` values for all examples, from a loop around the nodes, whose name says why it is there."""
    for y in wanted:
        if not isinstance(y.type.element if isinstance(y.type, SequenceType) else y.type, TensorType):
            assert y.producer is not None
            raise y.producer.error(f"vmap cannot give an axis to its output, which is {y.type}")
    b.node_name = f"vmap fallback for {nodes[0].op.name} {nodes[0].name or nodes[0].output.name}"
    scanned = {old: x.value for old, x in read.items() if x.is_mapped}
    if not scanned or not all(isinstance(x.type, TensorType) for x in (*scanned, *wanted)):
        return _with_sequences(b, nodes, read, wanted, size)
    body = b.subgraph()
    copies = {old: declare(body, row_type(x, 0), "example") for old, x in scanned.items()}
    copies.update((old, body.adopt(x.value)) for old, x in read.items() if not x.is_mapped)
    copy_nodes(body, nodes, copies, _unseeded, keep_names=False)
    graph = close(body, [copies[y] for y in wanted])
    outputs = b.Scan(*scanned.values(), body=graph, num_scan_inputs=len(scanned))
    return as_tuple(outputs)


def _unseeded(b: Builder, node: Node, inputs: Sequence[Value | None]) -> Sequence[Value] | None:
    """With its seed, a random node in a loop would give every example the same draws."""
    if not node.is_random:
        return None
    attrs = {name: None if name == "seed" else value for name, value in node.attrs.items()}
    attrs.update((name, rewrite(body, _unseeded)) for name, body in node.subgraphs.items())
    return b.add_node(node.op, inputs, attrs, len(node.outputs))


def _with_sequences(
    b: Builder, nodes: Sequence[Node], read: Mapping[Value, Operand], wanted: Sequence[Value], size: Value
) -> Sequence[Value]:
    """A mapped sequence has the examples' axis on each item. Scan takes no sequence, so a Loop carries it."""
    body, sequences = b.subgraph(), [y for y in wanted if isinstance(y.type, SequenceType)]
    number, condition = declare(body, TensorType(INT64, []), "example"), declare(body, TensorType(bool, []), "go_on")
    starts = [b.SequenceEmpty(dtype=y.type.element.dtype) for y in sequences]  # type: ignore[union-attr]
    earlier = [declare(body, SequenceType(TensorType(y.type.element.dtype, None))) for y in sequences]  # type: ignore[union-attr]

    def example(x: Value) -> Value:
        if isinstance(x.type, TensorType):
            return body.Gather(x, number)
        return _map_items(body, lambda inner, item: inner.Gather(item, number), x)

    def appended(stack: Value, items: Value) -> Value:
        rows = _map_items(body, lambda inner, item: inner.Unsqueeze(item, [0]), items)
        first, later = body.subgraph("first"), body.subgraph("later")
        joined = _map_items(later, lambda inner, *pair: inner.Concat(*pair, axis=0), stack, rows)
        return body.If(
            body.Equal(number, 0), then_branch=first.build(first.Identity(rows)), else_branch=later.build(joined)
        )

    copies = {old: example(x.value) if x.is_mapped else body.adopt(x.value) for old, x in read.items()}
    copy_nodes(body, nodes, copies, _unseeded, keep_names=False)
    tensors = [y for y in wanted if y not in sequences]
    stacks = [appended(stack, copies[y]) for stack, y in zip(earlier, sequences)]
    graph = close(body, [body.Identity(condition), *stacks, *(copies[y] for y in tensors)])
    outputs = b.Loop(b.Squeeze(size, [0]), True, *starts, body=graph)
    found = dict(zip([*sequences, *tensors], as_tuple(outputs)))
    return [found[y] for y in wanted]


def _map_items(b: Builder, function: Callable[..., Value], *sequences: Value) -> Value:
    inner = b.subgraph("item")
    items = [declare(inner, x.type.element, "item") for x in sequences]  # type: ignore[union-attr]
    return b.SequenceMap(*sequences, body=inner.build(function(inner, *items)))
