"""Computing only the rows that are read, such as a language model's last row of logits or a classifier's first.

A Slice or Gather of a few rows moves up through the nodes that treat each row, along the last axis, on its own.
"""

from collections.abc import Sequence

from opruntime.ir import Builder, Node, Value, dims, proofs
from opruntime.ops.axes import elementwise, reduction
from opruntime.ops.common import int_vector, size_of, sizes_of
from opruntime.passes.patching import Readers, patched, readers_of

_FEW_ROWS = 16  # taken to be fewer than an axis of open size has
_PRODUCTS = ("MatMul", "MatMulInteger", "BlockQuantizedMatMul")


def with_rows_picked_early(nodes: Sequence[Node], outputs: Sequence[Value]) -> list[Node]:
    if not any(map(_picks_few_rows, nodes)):
        return list(nodes)
    readers, places = readers_of(nodes, outputs), {value: i for i, node in enumerate(nodes) for value in node.outputs}

    def patch(b: Builder, node: Node) -> Value | None:
        region = _region(node, readers, places) if node.output in readers and _picks_few_rows(node) else []
        return _on_picked_rows(b, node, region) if any(part.op.name in _PRODUCTS for part in region) else None

    return patched(nodes, patch)


def _picks_few_rows(node: Node) -> bool:
    if node.op.name not in ("Slice", "Gather") or not all(x.has_rank for x in (*node.operands, node.output)):
        return False
    x = node.operands[0]
    if node.op.name == "Gather":
        axes = [node.attrs["axis"] % x.rank]
        counts = [dims.product(node.operands[1].dims)]
    else:
        listed = node.input(3)
        if x.producer is None or listed is None or listed.const is None:
            return False
        axes = [int(axis) % x.rank for axis in listed.const.flat]
        counts = [node.output.dims[axis] for axis in axes]

    def is_fewer(count: dims.Dim, size: dims.Dim) -> bool:
        return isinstance(count, int) and (count < size if isinstance(size, int) else count <= _FEW_ROWS)

    return x.rank - 1 not in axes and any(is_fewer(count, x.dims[axis]) for axis, count in zip(axes, counts))


def _row_inputs(node: Node) -> list[int] | None:
    """The inputs that have a row for each of the output's, if rows are independent and share the other inputs."""
    if len(node.outputs) > 1 or node.is_random or not node.operands:
        return None
    if not all(x.has_rank for x in (*node.operands, node.output)) or node.output.rank < 2:
        return None
    x, y = node.operands[0], node.output
    if node.op.name == "Reshape":
        return [0] if x.dims[-1] == y.dims[-1] and x.rank > 1 else None
    if node.op.name in _PRODUCTS:
        zero_point = node.input(2) if node.op.name == "MatMulInteger" else None
        has_one_matrix = node.op.name == "BlockQuantizedMatMul" or node.operands[1].rank == 2
        return (
            [0]
            if has_one_matrix and x.rank > 1 and (zero_point is None or dims.product(zero_point.dims) == 1)
            else None
        )
    if node.op.axes is reduction:
        axes = node.input(1)
        return [0] if axes and axes.items in ((-1,), (x.rank - 1,)) and node.attrs["keepdims"] else None
    if node.op.axes is not elementwise:
        return None
    by_rows = [i for i, x in enumerate(node.inputs) if x and dims.product(x.dims[:-1]) != 1]
    shapes = (node.inputs[i].dims[:-1] for i in by_rows)  # type: ignore[union-attr]
    are_whole = all(len(own) == y.rank - 1 and all(map(proofs.equal, own, y.dims)) for own in shapes)
    return by_rows if by_rows and are_whole else None


def _region(picker: Node, readers: Readers, places: dict[Value, int]) -> list[Node]:
    """The row-wise nodes, in order, whose results reach nothing but the picker."""
    region: dict[Node | None, None] = {picker: None}
    waiting = {picker.operands[0]} & places.keys()
    while waiting:
        value = max(waiting, key=places.__getitem__)
        waiting.remove(value)
        node = value.producer
        if node and all(reader in region for reader in readers.get(value, [None])) and (inputs := _row_inputs(node)):
            region[node] = None
            waiting.update(x for i in inputs if (x := node.input(i)) and x in places)
    return [node for node in reversed(region) if node and node is not picker]


def _on_picked_rows(b: Builder, picker: Node, region: Sequence[Node]) -> Value:
    whole, picked = picker.operands[0], dict[Value, Value]()

    def pick(value: Value) -> Value:
        if value not in picked:
            x = value
            if x.dims[:-1] != whole.dims[:-1]:
                x = b.Reshape(x, int_vector(b, [*sizes_of(b, whole)[:-1], size_of(b, x, -1)]), allowzero=1)
            picked[value] = b.add_node(picker.op, [x, *picker.inputs[1:]], picker.attrs, 1)[0]
        return picked[value]

    for node in region:
        by_rows = _row_inputs(node) or []
        inputs = [pick(x) if x and i in by_rows else x for i, x in enumerate(node.inputs)]
        if node.op.name == "Reshape":
            picked[node.output] = pick(node.operands[0])
            continue
        if node.op.axes is reduction:
            inputs[1] = int_vector(b, [-1])
        elif node.op.axes is elementwise:  # the picked rows may have fewer axes
            inputs = [b.Reshape(x, [-1]) if x and i not in by_rows and x.rank > 1 else x for i, x in enumerate(inputs)]
        picked[node.output] = b.add_node(node.op, inputs, node.attrs, 1)[0]
    return picked[whole]
