"""One training step as a graph: forward, backward and update, from the old state to the new."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from opruntime.autodiff.sweep import backpropagate
from opruntime.errors import Error
from opruntime.ir import Builder, Graph, Node, Value
from opruntime.ir.registry import as_tuple
from opruntime.ir.rewriting import copy_nodes, copy_of, start_copy
from opruntime.kernels.precision import accumulator
from opruntime.ops.common import cast, scalar, widen, zeros_like
from opruntime.training.optimizers import Optimizer

WEIGHT = "weight"


@dataclass(frozen=True)
class Slot:
    """One array of the state: a weight, or one of the optimiser's moments for it."""

    weight: str
    role: str
    input: str


@dataclass(frozen=True)
class StepGraph:
    """The outputs are the loss, a number that is finite if every gradient is, then what the update needs.

    The update's nodes come after them, and run only once the step is known to be sound.
    """

    graph: Graph
    slots: list[Slot]
    updated: list[str]
    """The value that replaces each slot."""
    rate: str
    step: str
    key: str
    count: str
    """The inputs for the learning rate, the step's number, Dropout's key, and the terms in this rank's loss."""
    exchange: Node | None
    """The Allreduce of a data-parallel step."""

    @property
    def replacements(self) -> dict[str, str]:
        return {name: slot.input for name, slot in zip(self.updated, self.slots)}

    @property
    def update_inputs(self) -> list[str]:
        return [self.rate, self.step, *self.replacements.values(), *(value.name for value in self.graph.outputs[2:])]


def build_step(objective: Graph, tuned: Sequence[str], optimizer: Optimizer, distributed: bool) -> StepGraph:
    b, copies = start_copy(objective)
    rate, step, count = (b.input(b.unique_name(name), np.float64, []) for name in ("learning_rate", "step", "count"))
    key = b.input(b.unique_name("random_key"), np.int64, [3])
    slots, arrays = list[Slot](), objective.weights

    def declare(name: str, role: str) -> Value:
        """Narrow floats are kept in float32, or small updates would round away."""
        value = b.input(b.unique_name(f"{name} ({role})"), accumulator(arrays[name].dtype), arrays[name].shape)
        slots.append(Slot(name, role, value.name))
        if role == WEIGHT:
            copies[objective.value(name)] = cast(b, value, arrays[name].dtype)
        return value

    states = [[declare(name, role) for role in (WEIGHT, *optimizer._moments)] for name in tuned]
    running = {name: place for name, place in _running_statistics(objective).items() if name not in tuned}
    for name in running:
        declare(name, WEIGHT)
    copy_nodes(b, objective.nodes, copies, functools.partial(_keyed_dropout, key, itertools.count()))
    statistics = [widen(b, b.all_outputs(copies[y].producer)[i]) for y, i in running.values()]  # type: ignore[arg-type]

    loss = widen(b, copy_of(b, objective.outputs[0], copies))
    loss = loss if loss.shape == () else b.Reshape(loss, np.empty(0, np.int64))
    found = backpropagate(b, list(b.nodes), [(loss, scalar(b, 1, loss))], [state[0] for state in states])
    if not any(found):
        raise Error("the loss does not change with any of the weights to tune")
    gradients = [gradient or zeros_like(b, state[0]) for gradient, state in zip(found, states)]

    exchange = None
    if distributed:
        exchange, (loss, *means) = _average_over_ranks(b, [loss, *gradients, *statistics], count)
        gradients, statistics = means[: len(gradients)], means[len(gradients) :]
    totals = [cast(b, b.ReduceSum(array, keepdims=0), loss.dtype) for array in (*gradients, *statistics)]
    # Copies give each result a name of its own, even where two weights have the same gradient.
    gradients, statistics = [b.Identity(x) for x in gradients], [b.Identity(x) for x in statistics]
    updated = []
    for (weight, *moments), gradient in zip(states, gradients):
        updated += optimizer._update(b, weight, gradient, moments, rate, step)
    graph = b.finish([loss, functools.reduce(b.Add, totals), *gradients, *statistics], prune=False)
    names = [value.name for value in updated + statistics]
    return StepGraph(graph, slots, names, rate.name, step.name, key.name, count.name, exchange)


def _average_over_ranks(b: Builder, means: Sequence[Value], count: Value) -> tuple[Node, list[Value]]:
    """Each rank's means, weighted by its batch, in one Allreduce."""
    count = cast(b, count, means[0].dtype)
    total, *sums = as_tuple(b.Allreduce(count, *(mean * cast(b, count, mean.dtype) for mean in means)))
    return total.producer, [each / cast(b, total, each.dtype) for each in sums]


def _is_training_batch_norm(node: Node) -> bool:
    return node.op.name == "BatchNormalization" and bool(node.attrs["training_mode"])


def _running_statistics(graph: Graph) -> dict[str, tuple[Value, int]]:
    """For each weight that a BatchNormalization updates: that node's result, and which output has the new value."""
    weights = graph.weights
    return {
        value.name: (node.output, position)
        for node in filter(_is_training_batch_norm, graph.nodes)
        for position, value in enumerate(node.operands[3:], 1)
        if value.name in weights
    }


def _is_active_dropout(node: Node) -> bool:
    return node.op.name == "Dropout" and node.is_random


def _keyed_dropout(key: Value, streams: Iterator[int], b: Builder, node: Node, inputs: Sequence[Any]) -> Any:
    """Dropout whose mask follows from the key: new at each step, and the same when a run is repeated."""
    if not _is_active_dropout(node):
        return None
    x, ratio, training_mode = inputs
    share = b.Where(b.Squeeze(training_mode), b.constant(0.5) if ratio is None else b.Squeeze(ratio), 0)
    kept = b.KeyedUniformLike(x, key, stream=next(streams)) >= cast(b, share, np.float32)
    return b.Where(kept, x / (1 - cast(b, share, x.dtype)), 0), kept


def inference_mode(b: Builder, node: Node, inputs: Sequence[Any]) -> Any:
    """A rewriting rule that switches off Dropout and batch statistics, unless an input of the graph controls them."""
    if _is_active_dropout(node) and inputs[2].const is not None:
        return b.add_node(node.op, inputs[:1], node.attrs, len(node.outputs))
    if _is_training_batch_norm(node):
        y = b.add_node(node.op, inputs, {**node.attrs, "training_mode": 0}, 1)
        return *y, *inputs[3:]
    return None
