"""`jacobian` and `hessian`: one sweep, mapped over all the unit vectors at once."""

import functools
from collections.abc import Sequence
from typing import Literal

from opruntime.autodiff.activity import dependents
from opruntime.autodiff.basis import on_unit_vectors
from opruntime.autodiff.curvature import hessian_by_nodes
from opruntime.autodiff.probing import has_custom
from opruntime.autodiff.sweep import backpropagate
from opruntime.autodiff.tangents import push_forward
from opruntime.autodiff.transform import Names, Transform
from opruntime.errors import Error
from opruntime.ir import Builder, Dim, Graph, Node, Value, dims
from opruntime.ir.graph import needed_nodes
from opruntime.ir.registry import as_tuple
from opruntime.ops.common import cast, full_like, int_vector, reshape, scalar, shape_of, zeros_like

_FEW = 64  # so many sweeps are taken to beat a number that only a run can tell


def jacobian(graph: Graph, of: Names, wrt: Names, *, mode: Literal["forward", "reverse"] | None = None) -> Graph:
    """A new graph whose outputs are the `of` values, then `<y>_<x>_jacobian` for each y of `of` and x of `wrt`.

    Each has the shape y.shape + x.shape. Forward mode costs a sweep for each element of `wrt`, and reverse mode one for
    each of `of`; without a `mode`, the sizes choose.
    """
    if mode not in (None, "forward", "reverse"):
        raise Error(f'mode is "forward", "reverse" or None, not {mode!r}')
    t = Transform("jacobian", graph, of, wrt)
    b, problem = t.b, (t.nodes, t.targets, t.sources)
    if mode is None and _would_probe(b, *problem):
        mode = "reverse"
    if mode := mode or _cheaper_mode(t.targets, t.sources):
        blocks = (_forward if mode == "forward" else _reverse)(b, *problem)
    else:
        rows, columns = (functools.reduce(b.Add, map(b.Size, values)) for values in (t.targets, t.sources))
        branches = {"then_branch": _branch(b, "forward", *problem), "else_branch": _branch(b, "reverse", *problem)}
        blocks = list(as_tuple(b.If(columns < rows, **branches)))
    for block, (y, x) in zip(blocks, ((y, x) for y in t.targets for x in t.sources)):
        t.add_result(block, f"{y.name}_{x.name}_jacobian", y, x)
    return t.finish()


def hessian(graph: Graph, of: Names, wrt: Names) -> Graph:
    """A new graph whose outputs are the `of` values, then the second derivatives of the sum of all their elements.

    For one x that is `<x>_hessian`, of the shape x.shape + x.shape. For several, each pair has its `<x>_<w>_hessian`.
    """
    t = Transform("hessian", graph, of, wrt)
    b, (first, *others) = t.b, t.sources
    if not others and (matrix := hessian_by_nodes(b, t.nodes, t.targets, first)):
        blocks = [_block(b, matrix, first, first)]
    else:
        found = backpropagate(b, t.nodes, [(y, full_like(b, y, 1)) for y in t.targets], t.sources)
        gradients = [gradient or zeros_like(b, x) for gradient, x in zip(found, t.sources)]
        blocks = _reverse(b, needed_nodes(b.nodes, gradients), gradients, t.sources)
    for block, (x, w) in zip(blocks, ((x, w) for x in t.sources for w in t.sources)):
        t.add_result(block, f"{x.name}_hessian" if x is w else f"{x.name}_{w.name}_hessian", x, w)
    return t.finish()


def _cheaper_mode(of: Sequence[Value], wrt: Sequence[Value]) -> Literal["forward", "reverse"] | None:
    rows, columns = _elements(of), _elements(wrt)
    if dims.at_least(columns, rows):
        return "reverse"
    if dims.at_least(rows, columns) or dims.at_least(max(_FEW, _smallest(rows)), columns):
        return "forward"
    return "reverse" if dims.at_least(max(_FEW, _smallest(columns)), rows) else None


def _smallest(count: Dim) -> int:
    """About what it is when every open size is 1."""
    return count if isinstance(count, int) else sum(count.terms.values())


def _would_probe(b: Builder, nodes: Sequence[Node], of: Sequence[Value], wrt: Sequence[Value]) -> bool:
    """Whether a gradient is a Python function, which forward mode would call once for each element in each sweep."""
    if not has_custom(nodes):
        return False
    first = len(b.nodes)
    backpropagate(b, nodes, [(y, zeros_like(b, y)) for y in of], wrt)
    return has_custom(b.nodes[first:], without_gradient=True)


def _elements(values: Sequence[Value]) -> Dim:
    return sum(dims.product(x.dims) if x.has_rank else dims.unknown() for x in values)


def _branch(b: Builder, mode: str, nodes: Sequence[Node], of: Sequence[Value], wrt: Sequence[Value]) -> Graph:
    branch = b.subgraph(mode)
    return branch.finish((_forward if mode == "forward" else _reverse)(branch, nodes, of, wrt))


# Each value is seeded on its own, so that no sweep carries the zeros of the others' unit vectors.


def _reverse(b: Builder, nodes: Sequence[Node], of: Sequence[Value], wrt: Sequence[Value]) -> list[Value]:
    blocks = []
    for y in of:
        between = needed_nodes(nodes, [y])
        sweep = functools.partial(_pull, b, between, y, wrt)
        for x, rows in zip(wrt, on_unit_vectors(b, y, sweep, wrt, _intermediates(between, wrt))):
            blocks.append(_block(b, rows, y, x))
    return blocks


def _pull(b: Builder, nodes: Sequence[Node], y: Value, wrt: Sequence[Value], seed: Value) -> list[Value | None]:
    return backpropagate(b, nodes, [(y, seed)], wrt)


def _forward(b: Builder, nodes: Sequence[Node], of: Sequence[Value], wrt: Sequence[Value]) -> list[Value]:
    blocks = {}
    for x in wrt:
        sweep = functools.partial(_push, b, nodes, x, of)
        for y, columns in zip(of, on_unit_vectors(b, x, sweep, of, _intermediates(nodes, [x]))):
            rows = columns and b.Transpose(b.Flatten(columns, axis=1), perm=[1, 0])
            blocks[y, x] = _block(b, rows, y, x)
    return [blocks[y, x] for y in of for x in wrt]


def _push(b: Builder, nodes: Sequence[Node], x: Value, of: Sequence[Value], seed: Value) -> list[Value | None]:
    return push_forward(b, nodes, {x: seed}, of)


def _intermediates(nodes: Sequence[Node], sources: Sequence[Value]) -> list[Value]:
    active, _ = dependents(nodes, sources)
    return [value for value in (*sources, *(y for node in nodes for y in node.outputs)) if value in active]


def _block(b: Builder, rows: Value | None, y: Value, x: Value) -> Value:
    shape = int_vector(b, [shape_of(b, y), shape_of(b, x)])
    return b.Expand(scalar(b, 0, y), shape) if rows is None else reshape(b, cast(b, rows, y.dtype), shape)
