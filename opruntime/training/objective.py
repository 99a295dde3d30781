"""What to minimise, and over which weights."""

import fnmatch
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from opruntime.autodiff.stable_forms import stabilised
from opruntime.errors import Error, did_you_mean
from opruntime.ir import Builder, Graph, TensorType, Value, dims, types
from opruntime.ops.common import widen
from opruntime.passes.weights import parameters

Loss: TypeAlias = str | Callable[[Builder, Value], Value]

TARGET = "target"


@dataclass(frozen=True)
class Objective:
    graph: Graph
    """The model's graph, with the loss as its one output."""
    built_in: str | None = None

    def checked_feeds(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        if not isinstance(feeds, Mapping) or not feeds:
            raise Error("a batch is a dict from input name to array")
        known = [value.name for value in self.graph.inputs]
        for name in feeds:
            if name not in known:
                wanted = [name for name in known if name not in self.graph.defaults]
                raise Error(f"there is no input named {name!r}; a batch holds {wanted}")
        if self.built_in != "cross_entropy" or TARGET not in feeds:
            return dict(feeds)
        labels = np.asarray(feeds[TARGET])
        # A gather would quietly count a negative label from the end.
        if labels.size and (labels.dtype.kind not in "biu" or labels.min() < 0):
            raise Error(f"{TARGET!r} must hold class numbers, which are integers from 0 up")
        return {**feeds, TARGET: labels.astype(np.int64, copy=False)}

    def term_count(self, feeds: Mapping[str, Any]) -> int:
        """How many terms the loss averages over this batch. A user's own loss is taken for a mean over examples."""
        if self.built_in and TARGET in feeds:
            return int(np.size(feeds[TARGET]))
        batched = (feeds[value.name] for value in self.graph.inputs if value.name in feeds)
        return next((len(data) for data in batched if np.ndim(data)), 1)


def build_objective(graph: Graph, loss: Loss, output: str | None) -> Objective:
    b, built_in = Builder.from_graph(graph), None
    if isinstance(loss, str) and loss in graph.values:
        result = b.value(loss)
    elif isinstance(loss, str) and loss in _LOSSES:
        result, built_in = _LOSSES[loss](b, _prediction(b, graph, output)), loss
    elif callable(loss):
        result = loss(b, _prediction(b, graph, output))
    else:
        raise Error(
            f'loss must be "cross_entropy", "squared_error", the name of a value or a function, not {loss!r}.'
            + did_you_mean(loss, [*_LOSSES, *graph.values])
        )
    if not isinstance(result, Value) or not types.is_float(result.dtype):
        raise Error(f"the loss must be a float value, not {result!r}")
    if result.has_rank and any(size != 1 for size in result.dims):
        raise Error(f"the loss must be one number, but is {result.type}; reduce it, as with ReduceMean")
    return Objective(stabilised(b.build(result)), built_in)


def _prediction(b: Builder, graph: Graph, output: str | None) -> Value:
    if output is None and len(graph.outputs) > 1:
        raise Error(f"name the output that the loss is of with output=; there are {[y.name for y in graph.outputs]}")
    return b.value(graph.outputs[0].name if output is None else output)


def _cross_entropy(b: Builder, scores: Value) -> Value:
    if scores.rank < 2 or scores.dims[-1] == 1:
        raise Error(f"cross-entropy needs scores of shape [batch, ..., classes], but {scores.name!r} is {scores.type}")
    last = scores.producer
    if last is not None and last.op.name == "Softmax" and last.attrs["axis"] in (-1, scores.rank - 1):
        scores = last.operands[0]  # a classifier that gives probabilities is trained on its logits
    labels = _target(b, types.INT64, scores, scores.rank - 1)
    if scores.rank > 2:
        scores, labels = b.Flatten(scores, axis=-1), b.Reshape(labels, [-1])
    return b.SoftmaxCrossEntropyLoss(widen(b, scores), labels)


def _squared_error(b: Builder, prediction: Value) -> Value:
    error = widen(b, prediction) - widen(b, _target(b, prediction.dtype, prediction, prediction.rank))
    return b.ReduceMean(error * error, keepdims=0)


def _target(b: Builder, dtype: np.dtype, prediction: Value, rank: int) -> Value:
    """A new input with the prediction's first sizes. It must not broadcast, which would train towards nonsense."""
    fed_sizes = {size for value in b.inputs if value.has_rank for size in value.dims}
    sizes = prediction.dims[:rank]
    declared = tuple(size if isinstance(size, int) or size in fed_sizes else dims.unknown() for size in sizes)
    target = b.input(TARGET, TensorType(dtype, declared))
    return target if declared == sizes else b.CheckShape(target, b.Shape(prediction, end=rank))


_LOSSES = {"cross_entropy": _cross_entropy, "squared_error": _squared_error}


def choose_weights(graph: Graph, patterns: str | Iterable[str] | None) -> list[str]:
    """The weights to tune, in the graph's order. A pattern matches only parameters, and a name any float weight."""
    weights, candidates = graph.weights, parameters(graph)
    chosen = set(candidates) if patterns is None else set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns or ():
        if not isinstance(pattern, str):
            raise Error(f"`weights` holds names and patterns, not {pattern!r}")
        is_name = pattern in weights and types.is_float(weights[pattern].dtype)
        matches = [pattern] if is_name else [name for name in candidates if fnmatch.fnmatchcase(name, pattern)]
        if not matches:
            hint = did_you_mean(pattern, candidates) or f" Some that it does depend on: {candidates[:5]}."
            raise Error(f"{pattern!r} matches no float weight that the loss depends on.{hint}")
        chosen.update(matches)
    if not chosen:
        raise Error('there are no weights to tune; a constant is a weight once it has a name: b.constant(array, "w")')
    return [name for name in weights if name in chosen]
