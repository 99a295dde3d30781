"""The graphs that run the model on a Trainer's weights. Those that change are inputs, and the rest stay constants."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from opruntime.autodiff.sweep import backpropagate
from opruntime.errors import Error
from opruntime.ir import Builder, Graph, Value
from opruntime.ir.rewriting import copy_nodes, copy_of, start_copy
from opruntime.kernels.precision import accumulator
from opruntime.ops.common import cast, scalar, widen, zeros_like
from opruntime.passes.recomputation import recomputed
from opruntime.training.modes import inference_mode, keyed_dropout, running_statistics


class Inputs(NamedTuple):
    """The names of the added inputs. They are known without building a graph, which a cached plan does not need."""

    weights: dict[str, str]
    key: str

    @classmethod
    def beside(cls, taken: Iterable[str], changing: Sequence[str]) -> "Inputs":
        mark = "*" * (1 + max(len(name) - len(name.rstrip("*")) for name in taken))
        return cls({name: f"{name} (tuned){mark}" for name in changing}, f"random key{mark}")


def _start(graph: Graph, inputs: Inputs) -> tuple[Builder, dict[Value, Value], dict[str, Value]]:
    """Narrow floats are kept in float32, or small updates would round away."""
    b, copies = start_copy(graph)
    fed = {}
    for name, array in graph.stored_weights.items():
        if name in inputs.weights:
            fed[name] = b.input(inputs.weights[name], accumulator(array.dtype), array.shape)
            copies[graph.value(name)] = cast(b, fed[name], array.dtype)
    return b, copies, fed


def gradient_graph(objective: Graph, inputs: Inputs, tuned: Sequence[str], segments: int) -> Graph:
    """Its outputs are the loss, the gradients, and the new running statistics, which are the other changing weights.

    The backward pass recomputes all of the forward pass's `segments` but the last.
    """
    b, copies, fed = _start(objective, inputs)
    copy_nodes(b, objective.nodes, copies, keyed_dropout(b.input(inputs.key, np.int64, [3])))
    places = running_statistics(objective)
    running = [places[name] for name in list(inputs.weights)[len(tuned) :]]
    statistics = [widen(b, b.all_outputs(copies[y].producer)[i]) for y, i in running]  # type: ignore[arg-type]
    loss = widen(b, copy_of(b, objective.outputs[0], copies))
    loss = loss if loss.shape == () else b.Reshape(loss, np.empty(0, np.int64))

    forward, seed, sources = list(b.nodes), scalar(b, 1, loss), [fed[name] for name in tuned]
    found = backpropagate(b, forward, [(loss, seed)], sources)
    if not any(found):
        raise Error("the loss does not change with any of the weights to tune")
    gradients = [gradient or zeros_like(b, weight) for gradient, weight in zip(found, sources)]
    # Copies give each result a name of its own, even where two weights have the same gradient.
    graph = b.finish([loss, *map(b.Identity, (*gradients, *statistics))])
    return recomputed(graph, set(forward), sources, seed, segments) if segments > 1 else graph


def inference_graph(graph: Graph, inputs: Inputs) -> Graph:
    b, copies, _ = _start(graph, inputs)
    copy_nodes(b, graph.nodes, copies, inference_mode)
    named = {value: b.rename(copy_of(b, value, copies), value.name) for value in dict.fromkeys(graph.outputs)}
    return b.finish([named[value] for value in graph.outputs], prune=False)
