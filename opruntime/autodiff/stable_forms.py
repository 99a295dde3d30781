"""Functions that exporters write as several nodes, and the stable forms that are differentiated in their place.

Node by node, the gradient of log(sigmoid(x)) is 0 / 0 once the sigmoid saturates, and that of a norm is 0 * inf at
zero. Every sweep asks `Forms` about each node. `stabilised` gives a graph the stable values too.
"""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

from opruntime.ir import Builder, Graph, Node, TensorType, Value, own_operator, registry, types
from opruntime.ir.rewriting import rewrite
from opruntime.lazy import cached_property
from opruntime.ops.common import cast
from opruntime.ops.elementwise.common import finite_or_zero

_DEEPEST = 12  # nodes between a logarithm and the exponentials under it
_MOVES = (
    "Identity", "Cast", "CastLike", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile",
    "Slice", "Split", "Gather", "GatherElements", "GatherND",
)  # fmt: skip
"""Each element of the output is one of the first input's, so an elementwise function can change places with them."""


class Expression:
    """`function(builder, *arguments)`, not yet built. An argument is a value, None, or another expression."""

    def __init__(self, function: Callable[..., Value], *arguments: Expression | Value | None) -> None:
        self._function, self._arguments = function, arguments

    def leaves(self) -> Iterator[Value]:
        for argument in filter(None, self._arguments):
            yield from argument.leaves() if isinstance(argument, Expression) else [argument]

    def build(self, b: Builder, values: Mapping[Value, Value]) -> Value:
        built = (x.build(b, values) if isinstance(x, Expression) else x and values[x] for x in self._arguments)
        return self._function(b, *built)


@dataclass(frozen=True)
class Form:
    stable: Expression
    """The node's output, from values further back."""
    skipped: Set[Value]
    """The values whose own gradient the stable form leaves out."""
    is_root: bool = False
    """A root has the value that it had, and leaves out only what would flow back from its zeros."""

    @property
    def inputs(self) -> list[Value]:
        return list(dict.fromkeys(self.stable.leaves()))

    def build(self, b: Builder, *inputs: Value) -> Value:
        return self.stable.build(b, dict(zip(self.inputs, inputs)))


class Forms:
    """Finds the forms among some nodes, given in order. `active` holds the values that the sweep follows."""

    def __init__(self, nodes: Sequence[Node], active: Set[Value] = frozenset()) -> None:
        self._nodes, self._active = nodes, active

    def ending_at(self, node: Node) -> Form | None:
        return self.root(node) or self.restated(node)

    def restated(self, node: Node) -> Form | None:
        """The form of a logarithm or an angle, whose value is as unstable as its gradient."""
        stable = None
        if node.op.name == "Log":
            stable = self._log(node.operands[0], _DEEPEST)
        elif node.op.name == "Log1p":
            stable = self._log_of_one_plus(None, node.operands[0])
        elif node.op.name == "ReduceLogSum":
            stable = self._log_of_sum(node, _DEEPEST)
        elif node.op.name == "Atan":
            stable = self._behind_moves(node.operands[0], self._angle)
        if stable is None:
            return None
        leaves = set(stable.leaves())
        return Form(stable, self._ancestors(node.operands[0], lambda x: x not in leaves))

    def root(self, node: Node) -> Form | None:
        """The form of a root of a sum of powers, if it grows no faster than a norm does from zero."""
        if node.op.name not in ("Sqrt", "Pow") or not 0 < (exponent := _exponent(node) or 0) < 1:
            return None
        if self._degrees.get(node.operands[0], 0) * exponent < 1 - 1e-3:  # a file rounds 1 / 3, even to float16
            return None
        stable = Expression(functools.partial(_root, node), *node.operands)
        return Form(stable, self._ancestors(node.operands[0], self._degrees.__contains__), is_root=True)

    @cached_property
    def _producers(self) -> dict[Value, Node]:
        return {value: node for node in self._nodes for value in node.outputs}

    def _made_by(self, value: Value, *names: str) -> Node | None:
        node = self._producers.get(value)
        return node if node is not None and node.op.name in names else None

    def _ancestors(self, value: Value, is_inside: Callable[[Value], bool]) -> set[Value]:
        found, pending = set(), [value]
        while pending:
            if (value := pending.pop()) not in found and value in self._producers and is_inside(value):
                found.add(value)
                pending += self._producers[value].operands
        return found

    def _behind_moves(self, value: Value, match: Callable[[Value], Any]) -> Any:
        """What `match` makes of the value from before it was moved about, moved in the same way."""
        moves = list[tuple[Node, int]]()
        while (node := self._made_by(value, *_MOVES)) and _is_float(node.operands[0]) and len(moves) < _DEEPEST:
            moves.append((node, node.outputs.index(value)))
            value = node.operands[0]
        found = match(value)
        for node, position in reversed(moves) if found else ():
            found = Expression(functools.partial(_repeat, node, position), found, *node.inputs[1:])
        return found

    def _argument_of(self, name: str, value: Value) -> Expression | Value | None:
        return self._behind_moves(value, lambda x: (node := self._made_by(x, name)) and node.operands[0])

    # Logarithms

    def _log(self, value: Value, depth: int) -> Expression | None:
        """The logarithm of a value that is made of exponentials."""
        return self._behind_moves(value, functools.partial(self._log_of_node, depth=depth - 1)) if depth else None

    def _log_of_node(self, value: Value, depth: int) -> Expression | None:
        if (node := self._producers.get(value)) is None or not node.operands:
            return None
        name, (x, *others) = node.op.name, node.operands
        if name == "Exp":
            return Expression(lambda b, x: x, x)
        if name == "Sigmoid":
            return Expression(lambda b, x: -_softplus(b, -x), x)
        if name == "Softmax":
            return Expression(lambda b, x: b.LogSoftmax(x, **node.attrs), x)
        if name in ("ReduceSum", "ReduceMean"):
            return self._log_of_sum(node, depth)
        if name == "CumSum":
            return self._log_of_running_sum(node, depth)
        if name == "Reciprocal":
            return (log := self._log(x, depth)) and Expression(lambda b, log: -log, log)
        if name not in ("Add", "Sub", "Mul", "Div"):
            return None
        (y,) = others
        if name == "Sub":
            logit = self._argument_of("Sigmoid", y) if _is_one(x) else None
            return Expression(_log_of_complement, logit, _unless_literal(x, y)) if logit else None
        if name == "Add" and (_is_one(x) or _is_one(y)):
            return self._log_of_one_plus(*((x, y) if _is_one(x) else (y, x)))
        left = Expression(lambda b, x: b.Log(x), x) if name == "Div" and _is_one(x) else self._log(x, depth)
        right = left and self._log(y, depth)
        combine = _log_add_exp if name == "Add" else lambda b, p, q: p + q if name == "Mul" else p - q
        return right and Expression(combine, left, right)

    def _log_of_one_plus(self, one: Value | None, value: Value) -> Expression | None:
        one = one and _unless_literal(one, value)
        if exponent := self._argument_of("Exp", value):
            return Expression(_log_of_one_plus_exp, exponent, one)
        logit = (negation := self._made_by(value, "Neg")) and self._argument_of("Sigmoid", negation.operands[0])
        return Expression(_log_of_complement, logit, one) if logit else None

    def _log_of_sum(self, node: Node, depth: int) -> Expression | None:
        def build(b: Builder, logs: Value, axes: Value | None) -> Value:
            total = b.ReduceLogSumExp(logs, axes, **node.attrs)
            if node.op.name != "ReduceMean":
                return total
            return total - cast(b, b.Log(cast(b, b.Size(logs) / b.Max(b.Size(total), 1), types.FLOAT64)), total.dtype)

        return (logs := self._log(node.operands[0], depth)) and Expression(build, logs, node.input(1))

    def _log_of_running_sum(self, node: Node, depth: int) -> Expression | None:
        def build(b: Builder, logs: Value) -> Value:
            def in_scan_order(x: Value) -> Value:
                return b.Slice(x, [-1], [-(2**63)], [index], [-1]) if node.attrs["reverse"] else x

            logs = in_scan_order(logs)
            logs = b.Pad(logs, [1, -1], -math.inf, [index]) if node.attrs["exclusive"] else logs
            return in_scan_order(b.LogCumSumExp(logs, axis=index))

        x, axis = node.operands
        if axis.const is None or registry.built_in("LogCumSumExp") is None:  # which an older onnx package lacks
            return None
        index = axis.const.item()
        return (logs := self._log(x, depth)) and Expression(build, logs)

    # Angles

    def _angle(self, ratio: Value) -> Expression | None:
        node = self._made_by(ratio, "Div")
        return Expression(_atan_of_ratio, *node.operands) if node and node.operands[1].const is None else None

    # Sums of powers

    @cached_property
    def _degrees(self) -> dict[Value, float]:
        """For each value that is a sum of powers and never negative, the lowest power with which it reaches zero."""
        degrees: dict[Value, float] = {}
        for node in self._nodes:
            if node.operands and _is_float(node.outputs[0]) and (degree := self._degree(node, degrees)):
                degrees.update(dict.fromkeys(node.outputs if node.op.name == "Split" else node.outputs[:1], degree))
        return degrees

    def _degree(self, node: Node, degrees: Mapping[Value, float]) -> float | None:
        name, (x, *others) = node.op.name, node.operands
        if name == "ReduceSumSquare" or (name == "MatMul" and self._is_squared_distance(node, degrees)):
            return 2
        if name in ("MatMul", "Einsum") and len(others) == 1 and others[0] is x:  # a dot product with itself
            left, _, right = node.attrs.get("equation", "").replace(" ", "").partition("->")[0].partition(",")
            return 2 if left == right and (left or (x.has_rank and x.rank == 1)) else None
        if name in ("Pow", "Sqrt") and (exponent := _exponent(node) or 0) > 0:
            is_magnitude = exponent % 2 == 0 or self._made_by(x, "Abs", "Relu", "ReduceL2")
            return exponent * degrees.get(x, 1 if is_magnitude else 0)
        if name == "Mul":
            return self._degree_of_product(node, degrees)
        if not any(operand in degrees for operand in node.operands):
            return None
        if name in ("Add", "Sum", "Mean", "Max", "Concat", "Where", "Clip"):
            terms = others if name == "Where" else node.inputs[:2] if name == "Clip" else node.operands
            return min((degrees.get(term, 0) for term in terms if term and not _is_all(term, 0)), default=0)
        if name in ("MatMul", "Conv") and len(others) == 1:  # a filter bank, or a window
            pairs = ((x, others[0]), (others[0], x))
            return max(degrees[p] if p in degrees and _is_weighting(w) else 0 for p, w in pairs)
        if name == "Pad" and (fill := node.input(2)) is not None and not _is_all(fill, 0):
            return None
        keeps_degree = name in _MOVES or name.endswith(("AveragePool", "MaxPool"))
        keeps_degree |= name in ("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceL1", "CumSum")
        return degrees.get(x) if keeps_degree or name in ("Div", "Abs", "Relu", "Pad") else None

    def _degree_of_product(self, node: Node, degrees: Mapping[Value, float]) -> float | None:
        """Squares, times factors that the sweep holds fixed, such as Bessel's correction or a mask."""
        factors = list(node.operands)
        if factors[0] is not factors[1]:  # w * x * x
            inner = [None if x in degrees else self._made_by(x, "Mul") for x in factors]
            factors = [part for x, mul in zip(factors, inner) for part in (mul.operands if mul else [x])]
        twins = collections.defaultdict(list)
        for factor in factors:
            twins[self._identity(factor, 3)].append(factor)
        found = []
        if not any(len(same) > 1 or same[0] in degrees for same in twins.values()):
            return None
        for factor, *repeats in twins.values():
            if factor in degrees or len(repeats) % 2:
                found.append(degrees.get(factor, 1) * (1 + len(repeats)))
            elif factor in self._active if factor.const is None else not _is_weighting(factor):
                return None
        return min(found, default=None)

    def _identity(self, value: Value, depth: int) -> Hashable:
        """Equal for values that are computed alike, as the two factors of (a - b) * (a - b) are."""
        if value.const is not None and value.const.size <= 8 and not value.is_weight:
            return value.type, value.const.tobytes()
        node = self._producers.get(value)
        if node is None or not depth or node.is_random or not all(map(_is_plain, node.attrs.values())):
            return value
        operands = tuple(x and self._identity(x, depth - 1) for x in node.inputs)
        return node.op, operands, tuple(node.attrs.values()), node.outputs.index(value)

    def _is_squared_distance(self, node: Node, degrees: Mapping[Value, float]) -> bool:
        """PyTorch's cdist multiplies [-2 x, |x|², 1] by [y, 1, |y|²]."""
        left, right = node.operands
        transpose = self._made_by(right, "Transpose")
        rows, columns = self._made_by(left, "Concat"), transpose and self._made_by(transpose.operands[0], "Concat")
        if not rows or not columns or not len(rows.operands) == len(columns.operands) == 3:
            return False
        return rows.operands[1] in degrees and columns.operands[2] in degrees


def stabilised(graph: Graph, kept: Collection[str] = ()) -> Graph:
    """The graph with its logarithms and angles computed stably, unless that would pass by a value named in `kept`.

    Their own nodes stay, for the sweep to find and so that their values keep their names.
    """
    forms = Forms(graph.nodes)
    found = {node: form for node in graph.nodes if (form := forms.restated(node))}
    found = {node: form for node, form in found.items() if not any(value.name in kept for value in form.skipped)}
    bodies = {body: stabilised(body) for node in graph.nodes for body in node.subgraphs.values()}
    if not found and all(new is old for old, new in bodies.items()):
        return graph
    copies: dict[Value, Value] = {}

    def restate(b: Builder, node: Node, inputs: Sequence[Value | None]) -> Any:
        copies.update((old, new) for old, new in zip(node.inputs, inputs) if old and new)
        attrs = {**node.attrs, **{name: bodies[body] for name, body in node.subgraphs.items()}}
        outputs = b.add_node(node.op, inputs, attrs, len(node.outputs))
        if (form := found.get(node)) is None:
            return outputs
        return own_operator(b, "StraightThrough")(outputs[0], form.build(b, *(copies[x] for x in form.inputs)))

    return rewrite(graph, restate, prune=False)


# The stable forms. Each can be differentiated to any order, and uses only what other runtimes have in float64 too.


def _repeat(node: Node, position: int, b: Builder, *inputs: Value | None) -> Value:
    return b.add_node(node.op, inputs, node.attrs, len(node.outputs))[position]


def _root(node: Node, b: Builder, total: Value, *exponent: Value) -> Value:
    """Flat at zero. A product masks it, so that a gradient which arrives infinite does not turn into a zero."""
    is_zero = cast(b, b.Equal(total, 0), total.dtype)
    return _repeat(node, 0, b, total + is_zero, *exponent) * (1 - is_zero)


def _softplus(b: Builder, x: Value) -> Value:
    positive = x > 0
    return b.Where(positive, x, 0) + b.Log1p(b.Exp(b.Where(positive, -x, x)))


def _log_of_one_plus_exp(b: Builder, x: Value, one: Value | None) -> Value:
    """A `one` that is a weight may be fed another number, so a second term keeps this true for any."""
    return _softplus(b, x) if one is None else _softplus(b, x) + b.Log1p((one - 1) * b.Sigmoid(-x))


def _log_of_complement(b: Builder, x: Value, one: Value | None) -> Value:
    """log(one - sigmoid(x)), for any `one` as above."""
    if one is None:
        return -_softplus(b, x)
    bound = 10 if x.dtype.itemsize == 2 else 40  # past this the sigmoid is 1, and its exponential still fits
    bounded = b.Where(x > bound, bound, x)
    return b.Log1p((one - 1) * (1 + b.Exp(bounded))) - _softplus(b, b.Where(b.Equal(one, 1), x, bounded))


def _log_add_exp(b: Builder, x: Value, y: Value) -> Value:
    shift = b.StopGradient(finite_or_zero(b, b.Max(x, y)))
    return b.Log(b.Exp(x - shift) + b.Exp(y - shift)) + shift


def _atan_of_ratio(b: Builder, y: Value, x: Value) -> Value:
    """The smaller over the larger, turned by a right angle if that swapped them. At the origin it is 0, and flat."""
    steep, origin = abs(y) > abs(x), b.Equal(x, 0) & b.Equal(y, 0)
    ratio = b.Where(origin, 0, b.Where(steep, -x, y)) / b.Where(origin, 1, b.Where(steep, y, x))
    return b.Atan(ratio) + b.Where(steep, b.Sign(y / x) * (math.pi / 2), 0)


# What is known of constants


def _is_float(value: Value) -> bool:
    return isinstance(value.type, TensorType) and types.is_float(value.dtype) and value.dtype.itemsize > 1


def _is_plain(attribute: Any) -> bool:
    return all(
        isinstance(x, int | float | str | None) for x in (attribute if type(attribute) is tuple else [attribute])
    )


def _is_all(value: Value, number: float) -> bool:
    data, node = value.const, value.producer
    if data is None and node is not None and node.op.name == "Expand":
        data = node.operands[0].const
    elif data is None and node is not None and node.op.name == "ConstantOfShape":
        data = node.attrs["value"]
    return data is not None and bool((data == number).all())


def _is_one(value: Value) -> bool:
    return _is_all(value, 1)


def _is_weighting(value: Value) -> bool:
    return value.const is not None and bool((value.const >= 0).all())


def _unless_literal(one: Value, other: Value) -> Value | None:
    """None for a 1 that can neither be fed nor broadcast the other operand."""
    is_single = one.shape == () or (other.has_rank and one.shape == (1,) * min(other.rank, len(one.shape or ())))
    return None if one.is_constant and not one.is_weight and is_single else one


def _exponent(node: Node) -> float | None:
    if node.op.name == "Sqrt":
        return 0.5
    data = node.operands[1].const
    return float(data.item()) if data is not None and data.size == 1 else None
