"""Running a sweep on every unit vector: all at once, or in chunks where that would not fit."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

from opruntime import limits
from opruntime.autodiff.batching import Batcher
from opruntime.ir import Builder, Dim, Node, TensorType, Value, dims
from opruntime.ir.graph import needed_nodes
from opruntime.ir.registry import as_tuple
from opruntime.ops.batching import Operand, for_each_example
from opruntime.ops.common import cast, reshape, shape_of, zeros_like
from opruntime.ops.control.bodies import close
from opruntime.ops.elementwise.common import scaled

CHUNK_BYTES = 2**26
"""How large a mapped intermediate may grow before the unit vectors are taken in chunks."""

_FEW = 16  # so many vectors are never split for a size that only a run can tell


def on_unit_vectors(
    b: Builder,
    like: Value,
    sweep: Callable[[Value], Sequence[Value | None]],
    ends: Sequence[Value],
    passed: Sequence[Value],
) -> list[Value | None]:
    """What `sweep` makes of each unit vector shaped like `like`, stacked along a new first axis. None is zero.

    Its results are shaped like `ends`, and what it computes on the way like some of `passed`.
    """
    seed = zeros_like(b, like)
    seed.contents = None  # it stands for any vector
    first = len(b.nodes)
    results = sweep(seed)
    if not any(results):
        return list(results)
    linear = _Linear.of(b.nodes[first:], seed, list(dict.fromkeys(filter(None, results))))
    count = _count(b, like)
    if (chunk := chunk_size(b, like, ends, passed)) is None:
        known = {seed: _unit_vectors(b, like, b.Range(0, count, 1)), **_first_products(b, linear)}
        stacked = linear.apply(b, b.Unsqueeze(count, [0]), known)
    else:
        stacked = _in_chunks(b, linear, like, count, chunk)
    found = dict(zip(linear.results, stacked))
    return [y and found[y] for y in results]


@dataclasses.dataclass(frozen=True)
class _Linear:
    """The part of a sweep that depends on its seed. The rest is computed once, for all the vectors."""

    nodes: Sequence[Node]
    seed: Value
    results: Sequence[Value]

    @staticmethod
    def of(nodes: Sequence[Node], seed: Value, results: Sequence[Value]) -> "_Linear":
        dependent, kept = {seed}, []
        for node in needed_nodes(nodes, results):
            if not dependent.isdisjoint(node.inputs):
                dependent.update(node.outputs)
                kept.append(node)
        return _Linear(kept, seed, results)

    def apply(self, b: Builder, count: Value, stacked: dict[Value, Value]) -> list[Value]:
        """The stacked results, given the seed's stack and any others that are known. `count` is a vector of one."""
        nodes = needed_nodes(self.nodes, self.results, stacked)
        known = {x: Operand(x, False) for node in nodes for x in node.operands}
        known |= {y: Operand(y, False) for y in self.results} | {x: Operand(xs, True) for x, xs in stacked.items()}
        return [for_each_example(b, y, count) for y in Batcher(count).add_nodes(b, nodes, known, self.results)]


def _count(b: Builder, x: Value) -> Value:
    size = dims.product(x.dims) if x.has_rank else None
    return b.constant(size, dtype="int64") if isinstance(size, int) else b.Size(x)


def _unit_vectors(b: Builder, like: Value, places: Value) -> Value:
    """A place past the end gives zeros."""
    ones = b.Equal(b.Unsqueeze(places, [1]), b.Range(0, _count(b, like), 1))
    return reshape(b, cast(b, ones, like.dtype), shape_of(b, places), shape_of(b, like))


def _first_products(b: Builder, linear: _Linear) -> dict[Value, Value]:
    """The stacks of the matrix products that the unit vectors meet first, which are the matrices' own rows.

    Until then a vector has at most been scaled, so the stack is a diagonal matrix, and needs no product.
    """
    if not linear.seed.has_rank:
        return {}
    count, dependent = dims.product(linear.seed.dims), {y for node in linear.nodes for y in node.outputs}
    dependent.add(linear.seed)
    diagonals: dict[Value, Value] = {
        linear.seed: b.Expand(b.constant(1, dtype=linear.seed.dtype), shape_of(b, linear.seed))
    }
    stacks = {}
    for node in linear.nodes:
        places = [position for position, x in enumerate(node.inputs) if x in dependent]
        x, y = node.inputs[places[0]], node.output
        if len(places) > 1 or x not in diagonals or not all(value.has_rank for value in (*node.operands, y)):
            continue
        if _scales(node) and dims.product(y.dims) == count:
            inputs = [diagonals[x] if value is x else value for value in node.inputs]
            (diagonals[y],) = b.add_node(node.op, inputs, node.attrs, 1)
        elif count in x.dims and (matrix := _matrix(b, node, places[0])) and matrix.dims[0] == count:
            rows = matrix * b.Reshape(diagonals[x], [-1, 1])
            stacks[y] = reshape(b, rows, b.Shape(matrix, end=1), *(_size(b, size, matrix) for size in y.dims))
    return stacks


def _scales(node: Node) -> bool:
    """Whether a node of a sweep leaves each element in its place. It does if it keeps the size, too."""
    return node.op.name in (
        "Identity", "Mul", "Div", "Neg", "Where", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Expand",
        "SumToShape", "CheckShape",
    )  # fmt: skip


def _matrix(b: Builder, node: Node, position: int) -> Value | None:
    """The other factor of a product, with the axis that is summed over first."""
    if (
        node.op.name not in ("MatMul", "Gemm")
        or len(node.inputs) != 2
        or (other := node.operands[1 - position]).rank != 2
    ):
        return None
    is_flipped = node.attrs.get("transA" if position else "transB", 0) != position
    return scaled(b.Transpose(other, perm=[1, 0]) if is_flipped else b.adopt(other), node.attrs.get("alpha", 1))


def _size(b: Builder, size: Dim, matrix: Value) -> int | Value:
    return size if isinstance(size, int) else b.Shape(matrix, start=1)


def chunk_size(
    b: Builder, like: Value, ends: Sequence[Value], passed: Sequence[Value], copies: int = 1
) -> Value | None:
    """How many vectors fit at once, or None if all do. What is no larger than a result has to fit anyway."""
    tensors = {x.type: x for x in (like, *passed) if isinstance(x.type, TensorType)}
    sizes = {dims.product(x.dims) if x.has_rank else dims.unknown(): x for x in tensors.values()}
    count = dims.product(like.dims) if like.has_rank else dims.unknown()
    room = min(CHUNK_BYTES, limits.tensor_bytes) // (max(like.dtype.itemsize, 4) * copies)
    results = [dims.product(y.dims) for y in ends if y.has_rank]
    large = {
        size: x
        for size, x in sizes.items()
        if not dims.at_least(room, count * size) and not any(dims.at_least(result, size) for result in results)
    }
    if (
        not large
        or dims.at_least(1, count)
        or (dims.at_least(_FEW, count) and not any(isinstance(s, int) for s in large))
    ):
        return None
    return b.Max(room / functools.reduce(b.Max, [_count(b, x) for x in large.values()], 1), 1)


def _in_chunks(b: Builder, linear: _Linear, like: Value, count: Value, most: Value) -> list[Value]:
    """A Scan over chunks of one size, of which the last is filled up with zeros."""
    turns = b.Max((count + most - 1) / most, 1)
    chunk = b.Max((count + turns - 1) / turns, 1)
    places = b.Unsqueeze(b.Range(0, turns, 1) * chunk, [1]) + b.Range(0, chunk, 1)
    body = b.subgraph("chunk")
    own = body.input("places", TensorType(places.dtype, places.dims[1:]))
    results = linear.apply(body, shape_of(body, own), {linear.seed: _unit_vectors(body, like, own)})
    stacks = as_tuple(b.Scan(places, body=close(body, results), num_scan_inputs=1))
    kept = b.Unsqueeze(count, [0])
    return [b.Slice(b.Flatten(stack, axis=2), [0], kept, [0]) for stack in stacks]
