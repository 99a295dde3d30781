"""What to minimise, and the batches that it takes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from opruntime.autodiff.stable_forms import stabilised
from opruntime.errors import Error, did_you_mean
from opruntime.ir import Builder, Graph, TensorType, Value, types
from opruntime.training.caches import empty_cache_types, empty_caches
from opruntime.training.losses import BUILT_IN, TARGET, BuiltInLoss, CrossEntropy

Loss: TypeAlias = str | CrossEntropy | Callable[[Builder, Value], Value]


@dataclass(frozen=True)
class Objective:
    graph: Graph
    """The model's graph, with the loss as its one output."""
    caches: Mapping[str, TensorType]
    built_in: BuiltInLoss | None = None
    prediction: Any = None
    """The type of the value that a built-in loss is of."""

    @property
    def batch_names(self) -> list[str]:
        optional = {*self.graph.defaults, *self.caches}
        return [value.name for value in self.graph.inputs if value.name not in optional]

    def named(self, batch: Any) -> dict[str, Any]:
        """The batch as a dict. A tuple or list, as PyTorch's loaders give, follows the order of the inputs."""
        if isinstance(batch, tuple | list) and len(batch) == len(self.batch_names):
            return dict(zip(self.batch_names, batch))
        if not isinstance(batch, Mapping) or not batch:
            raise Error(f"a batch is a dict from input name to array, or a tuple of {self.batch_names}")
        known = {value.name for value in self.graph.inputs}
        if unknown := [name for name in batch if name not in known]:
            raise Error(f"there is no input named {unknown[0]!r}; a batch holds {self.batch_names}")
        return dict(batch)

    def feeds(self, batch: Any) -> dict[str, Any]:
        feeds = self.named(batch)
        if self.built_in and TARGET in feeds:
            feeds[TARGET] = self.built_in._checked(feeds[TARGET], self.prediction)
        return feeds | empty_caches(self.graph, self.caches, feeds)

    def size(self, feeds: Mapping[str, Any]) -> int:
        """The number of targets or, for a loss of the user's, of examples."""
        if self.built_in and TARGET in feeds:
            return int(np.size(feeds[TARGET]))
        batched = (feeds[value.name] for value in self.graph.inputs if value.name in feeds)
        return next((len(data) for data in batched if np.ndim(data)), 1)

    def weight(self, feeds: Mapping[str, Any]) -> float:
        """The batch's share in the loss of several. A user's own loss is taken for a mean over examples."""
        return self.built_in._weight(feeds[TARGET]) if self.built_in and TARGET in feeds else self.size(feeds)


def build_objective(graph: Graph, loss: Loss, output: str | None) -> Objective:
    b, built_in, prediction = Builder.from_graph(graph), None, None
    if isinstance(loss, str) and loss in graph.values:
        result = b.value(loss)
    elif isinstance(loss, CrossEntropy) or (isinstance(loss, str) and loss in BUILT_IN):
        built_in, prediction = BUILT_IN[loss] if isinstance(loss, str) else loss, _prediction(b, graph, output)
        result = built_in._build(b, prediction)
    elif callable(loss):
        result = loss(b, _prediction(b, graph, output))
    else:
        raise Error(
            f"loss must be one of {list(BUILT_IN)}, a CrossEntropy, the name of a value or a function, not {loss!r}."
            + did_you_mean(loss, [*BUILT_IN, *graph.values])
        )
    if not isinstance(result, Value) or not types.is_float(result.dtype):
        raise Error(f"the loss must be a float value, not {result!r}")
    if result.has_rank and any(size != 1 for size in result.dims):
        raise Error(f"the loss must be one number, but is {result.type}; reduce it, as with ReduceMean")
    return Objective(stabilised(b.build(result)), empty_cache_types(graph), built_in, prediction and prediction.type)


def _prediction(b: Builder, graph: Graph, output: str | None) -> Value:
    if output is None and len(graph.outputs) > 1:
        names = [y.name for y in graph.outputs]
        raise Error(
            f"name the output that the loss is of with output=; there are {names[:8]}" + "..." * (len(names) > 8)
        )
    return b.value(graph.outputs[0].name if output is None else output)
