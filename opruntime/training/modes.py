"""The two layers that differ between training and inference: Dropout and BatchNormalization."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from opruntime.ir import Builder, Graph, Node, Value
from opruntime.ir.rewriting import Rewrite
from opruntime.ops.common import cast
from opruntime.ops.control.bodies import declare
from opruntime.ops.control.reopening import all_nodes, reopened
from opruntime.ops.control.scan_layout import Walk, read_walks, split_inputs, walk_attributes


def _is_training_batch_norm(node: Node) -> bool:
    return node.op.name == "BatchNormalization" and bool(node.attrs["training_mode"])


def _is_active_dropout(node: Node) -> bool:
    return node.op.name == "Dropout" and node.is_random


def _holds_dropout(node: Node) -> bool:
    return any(_is_active_dropout(inner) for body in node.subgraphs.values() for inner in all_nodes(body))


def running_statistics(graph: Graph) -> dict[str, tuple[Value, int]]:
    """For each weight that a BatchNormalization updates: that node's result, and which output has the new value."""
    weights = graph.weights
    return {
        value.name: (node.output, position)
        for node in filter(_is_training_batch_norm, graph.nodes)
        for position, value in enumerate(node.operands[3:], 1)
        if value.name in weights
    }


def keyed_dropout(key: Value, streams: Iterator[int] | None = None) -> Rewrite:
    """A rewrite to masks that follow from the key. They are new at each step, and the same when a step is repeated or
    a backward pass runs a subgraph again. In a loop, the key also holds the iteration's number.
    """
    numbers = streams or itertools.count()

    def rewrite(b: Builder, node: Node, inputs: Sequence[Any]) -> Any:
        if _holds_dropout(node):
            return _with_keyed_bodies(b, node, inputs, key, numbers)
        if not _is_active_dropout(node):
            return None
        x, ratio, training_mode = inputs
        share = b.Where(b.Squeeze(training_mode), b.constant(0.5) if ratio is None else b.Squeeze(ratio), 0)
        kept = b.KeyedUniformLike(x, key, stream=next(numbers)) >= cast(b, share, np.float32)
        return b.Where(kept, x / (1 - cast(b, share, x.dtype)), 0), kept

    return rewrite


def _with_keyed_bodies(b: Builder, node: Node, inputs: Sequence[Any], key: Value, streams: Iterator[int]) -> Any:
    """Only a Loop numbers its iterations. A Scan and a SequenceMap get the numbers as one more input to walk along."""
    name = node.op.name

    def rule_in(body: Builder) -> Rewrite:
        if name not in ("Loop", "Scan", "SequenceMap"):
            return keyed_dropout(key, streams)
        number = body.inputs[0] if name == "Loop" else declare(body, body.constant(np.int64(0)).type, "iteration")
        return keyed_dropout(body.Concat(key, body.Reshape(number, [1]), axis=0), streams)

    own, attrs = reopened(b, node, inputs, rule_in)
    if name == "Scan":
        scanned = split_inputs(inputs, node.attrs)[1]
        walks = read_walks(attrs, "input", len(scanned))
        own.append(b.Range(0, b.Gather(b.Shape(scanned[0]), walks[0].axis), 1))
        attrs |= {"num_scan_inputs": len(scanned) + 1, **walk_attributes("input", [*walks, Walk()])}
    elif name == "SequenceMap":
        own.append(b.SplitToSequence(b.Range(0, b.SequenceLength(own[0]), 1), keepdims=0))
    return b.apply(node.op, own, attrs, len(node.outputs))


def inference_mode(b: Builder, node: Node, inputs: Sequence[Any]) -> Any:
    """A rewrite that switches off Dropout, unless an input of the graph controls it, and batch statistics.

    In a subgraph BatchNormalization stays as it is, since its running statistics were never updated.
    """
    if _is_training_batch_norm(node) and b.parent is None:
        y = b.add_node(node.op, inputs, {**node.attrs, "training_mode": 0}, 1)
        return *y, *inputs[3:]
    if _holds_dropout(node):
        return b.apply(node.op, *reopened(b, node, inputs, lambda _: inference_mode), len(node.outputs))
    if _is_active_dropout(node) and inputs[2].const is not None:
        return b.add_node(node.op, inputs[:1], node.attrs, len(node.outputs))
    return None
