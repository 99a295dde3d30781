"""Adding adapters. Products get a thin branch beside them, so that a weight stays a constant, packed or not."""

import fnmatch
import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from opruntime.errors import Error, did_you_mean
from opruntime.ir import Builder, Graph, Node, NoGradient, Value, types
from opruntime.ir.rewriting import copy_nodes, copy_of, start_copy
from opruntime.ops.common import cast
from opruntime.ops.control.reopening import at_every_depth
from opruntime.ops.quantised.blocks import gather_or_zeros
from opruntime.passes.editing import check_graph
from opruntime.passes.lora.readers import SUFFIXES, Layer, Readers, View


class Adapter(NamedTuple):
    down: np.ndarray
    """A."""
    up: np.ndarray
    """B."""
    scale: float


def lora(
    graph: Graph, weights: str | Iterable[str], rank: int = 8, *, alpha: float | None = None, seed: int = 0
) -> Graph:
    """The graph with a low-rank adapter on each weight that matches these names or glob patterns.

    A weight W gains the weights "W.lora_A" and "W.lora_B", and then acts as W + alpha / rank * B @ A. B starts as
    zeros, and `alpha` defaults to `rank`. A pattern that matches no weight's name is tried on the products' names.
    """
    check_graph("lora", graph)
    for name, number, least in (("rank", rank, 1), ("seed", seed, 0)):
        if not isinstance(number, numbers.Integral) or number < least:
            raise Error(f"{name} must be an integer of at least {least}, not {number!r}")
    if alpha is not None and not (isinstance(alpha, numbers.Real) and 0 < alpha < math.inf):
        raise Error(f"alpha must be a number above 0, not {alpha!r}")
    readers, rng, adapters = Readers(graph), np.random.default_rng(seed), {}
    for weight in _matching(readers.layers, weights):
        outputs, inputs = readers.layers[weight].sizes
        down = rng.uniform(-1, 1, (rank, inputs)) / math.sqrt(max(inputs, 1))
        adapters[weight] = Adapter(down, np.zeros((outputs, rank)), 1.0 if alpha is None else alpha / rank)
    return with_adapters(graph, readers, adapters)


def _matching(layers: Mapping[Value, Layer], patterns: str | Iterable[str]) -> list[Value]:
    chosen = set[Value]()
    for pattern in patterns if isinstance(patterns, Iterable) and not isinstance(patterns, str) else [patterns]:
        if not isinstance(pattern, str):
            raise Error(f"`weights` holds names and patterns, not {pattern!r}")
        matches = [w for w in layers if w.name == pattern or fnmatch.fnmatchcase(w.name, pattern)]
        # PyTorch's exporter leaves a transposed weight with a name such as "onnx::MatMul_812".
        matches = matches or [w for w, layer in layers.items() if fnmatch.fnmatchcase(layer.node.name, pattern)]
        if not matches:
            names = [weight.name for weight in layers]
            hint = did_you_mean(pattern, names) or f" Some that there are: {names[:5]}."
            raise Error(f"{pattern!r} matches no weight of a MatMul, Gemm, Conv or block-quantised product.{hint}")
        chosen.update(matches)
    if not chosen:
        raise Error("`weights` names no weight")
    return [weight for weight in layers if weight in chosen]


def with_adapters(graph: Graph, readers: Readers, adapters: Mapping[Value, Adapter]) -> Graph:
    b, copies = start_copy(graph)
    factors = {}
    for weight, (down, up, scale) in adapters.items():
        names, dtype = [weight.name + suffix for suffix in SUFFIXES], readers.layers[weight].node.output.dtype
        if names[0] in graph.values:
            raise Error(f"{weight.name!r} has an adapter already; opruntime.merge_lora folds it in")
        if b.has_name(names[0]):
            raise Error(f"several subgraphs have a weight of their own named {weight.name!r}")
        first, second = (b.constant(array, name, dtype) for array, name in zip((down, up), names))
        factors[weight] = first, second if scale == 1 else second * scale
    copy_nodes(b, graph.nodes, copies, at_every_depth(_Branches(readers, factors)))
    named = {value: b.rename(copy_of(b, value, copies), value.name) for value in dict.fromkeys(graph.outputs)}
    return b.finish([named[value] for value in graph.outputs], prune=False)


class _Branches:
    """The rewrite. Every branch ends as the second operand of an Add, by which merging knows it."""

    def __init__(self, readers: Readers, factors: Mapping[Value, tuple[Value, Value]]) -> None:
        self._readers, self._factors = readers, factors

    def __call__(self, b: Builder, node: Node, inputs: Sequence[Any]) -> Any:
        views = [self._readers.view(node, position) for position in range(len(inputs))]
        adapted = {position: view for position, view in enumerate(views) if view and view.weight in self._factors}
        reads_no_numbers = isinstance(node.op.gradient, NoGradient) and not types.is_float(node.output.dtype)
        if not adapted or self._readers.passed_on(node) or reads_no_numbers:
            return None
        name, inputs, branch = b.node_name, list(inputs), None
        b.node_name = name and f"{name}_lora"
        for position, view in sorted(adapted.items(), reverse=True):
            is_last = position == min(adapted)
            branch = self._branch(b, node, inputs, position, view) if is_last else None
            if branch is None:
                inputs[position] = self._whole(b, node, inputs[position], view)
        b.node_name = name
        outputs = b.add_node(node.op, inputs, node.attrs, len(node.outputs))
        b.node_name = name and f"{name}_lora"
        return outputs if branch is None else outputs[0] + branch

    def _pair(self, b: Builder, view: View, dtype: np.dtype) -> tuple[Value, Value]:
        """Two thin matrices whose product is the change to this view of a matrix."""
        down, up = (cast(b, b.adopt(factor), dtype) for factor in self._factors[view.weight])
        is_same_way = view.axes == self._readers.layers[view.weight].axes
        return (up, down) if is_same_way else (b.Transpose(down), b.Transpose(up))

    def _branch(self, b: Builder, node: Node, inputs: Sequence[Any], position: int, view: View) -> Value | None:
        """What the adapter adds to the node's output, where that needs no whole matrix."""
        name, attrs, dtype = node.op.name, node.attrs, node.output.dtype
        is_table = name == "Gather" and position == 0 and len(view.axes) == 2 and attrs["axis"] in (0, -2)
        if (is_table and types.is_float(dtype)) or (name == "BlockQuantizedGather" and position == 1):
            (left, right), indices = self._pair(b, view, dtype), inputs[1 - position]
            is_filled = attrs.get("fills_outside")
            rows = gather_or_zeros(b, left, indices, attrs["shape"][0]) if is_filled else b.Gather(left, indices)
            return b.MatMul(rows, right)
        if (product := self._readers.product(node, position)) is None:
            return None
        if name == "Conv":
            return self._convolutions(b, node, inputs[0], product)
        x = inputs[1 - position]
        if name == "Gemm" and attrs["transA" if position else "transB"]:
            x = b.Transpose(x, perm=[1, 0])
        left, right = self._pair(b, View(view.weight, product.axes[::-1] if position else product.axes), dtype)
        y = b.MatMul(b.MatMul(x, left), right) if position else b.MatMul(left, b.MatMul(right, x))
        return y * attrs["alpha"] if attrs.get("alpha", 1) != 1 else y

    def _convolutions(self, b: Builder, node: Node, x: Value, view: View) -> Value | None:
        """With groups, each would need `rank` channels of its own, which is often more than it has."""
        layer = self._readers.layers[view.weight]
        if node.attrs["group"] != 1 or view.axes != layer.axes:
            return None
        up, down = self._pair(b, view, x.dtype)
        (thin,) = b.add_node(node.op, [x, b.Reshape(down, [-1, *layer.shape[1:]])], node.attrs, 1)
        return b.Conv(thin, b.Unsqueeze(up, list(range(2, len(layer.shape)))), order=node.attrs["order"])

    def _whole(self, b: Builder, node: Node, weight: Value, view: View) -> Value:
        if not types.is_float(weight.dtype):
            raise node.error(f"it reads the quantised values of {view.weight.name!r}, which an adapter cannot change")
        layer = self._readers.layers[view.weight]
        change = b.MatMul(*self._pair(b, View(view.weight, layer.axes), weight.dtype))
        return weight + b.Transpose(b.Reshape(change, list(layer.shape)), perm=layer.as_seen(view.axes))
