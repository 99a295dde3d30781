"""The Sessions behind a Trainer. They share packed weights and working memory, and each is planned once."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from opruntime.errors import Error
from opruntime.ir import Graph
from opruntime.lazy import cached_property
from opruntime.runtime import Session
from opruntime.training.step_graph import Inputs, gradient_graph, inference_graph

_MOST_SHAPES = 1024


class Engine:
    def __init__(
        self,
        model: Graph,
        objective: Graph,
        tuned: Sequence[str],
        statistics: Sequence[str],
        budget: float | None,
        threads: int | None,
        kernels: str,
    ) -> None:
        self._model, self._objective, self._tuned, self._budget = model, objective, list(tuned), budget
        self.inputs = Inputs.beside([*model.values, *objective.values], [*tuned, *statistics])
        self._source = Session._unplanned(objective, threads, kernels)
        self._backward: dict[int, Session] = {}
        self._segments: dict[tuple[Any, ...], int] = {}

    def session_for(self, key: Any, build: Callable[[], Graph]) -> Session:
        """The Session of a graph that follows from the objective and the key. Cached plans spare building it."""
        return self._source._beside(self._source._model.derived(key, build))

    def backward(self, segments: int = 1) -> Session:
        if segments not in self._backward:
            build = functools.partial(gradient_graph, self._objective, self.inputs, self._tuned, segments)
            self._backward[segments] = self.session_for(("gradients", self.inputs, self._tuned, segments), build)
        return self._backward[segments]

    @cached_property
    def loss(self) -> Session:
        return self.session_for(("loss", self.inputs), functools.partial(inference_graph, self._objective, self.inputs))

    @cached_property
    def forward(self) -> Session:
        return self._source._beside(inference_graph(self._model, self.inputs))

    def backward_for(self, feeds: Mapping[str, Any]) -> Session:
        """The one that recomputes least and stays in the budget. That depends on shapes alone, so runs repeat."""
        if self._budget is None:
            return self.backward()
        shapes = tuple((name, getattr(data, "shape", None)) for name, data in feeds.items())
        if shapes not in self._segments or any(shape is None for _, shape in shapes):
            if len(self._segments) >= _MOST_SHAPES:
                self._segments.clear()
            self._segments[shapes] = self._fewest_segments(feeds, self._budget)
        return self.backward(self._segments[shapes])

    def _fewest_segments(self, feeds: Mapping[str, Any], budget: float) -> int:
        """More segments keep less of each but more of their ends, so the need falls and then rises."""
        segments, needs = 1, [np.inf, np.inf]
        while (need := self.backward(segments)._working_bytes(feeds)) > budget:
            if need >= max(needs[-2:]):
                raise Error(
                    f"this batch needs {min(needs):,.0f} bytes for activations even with recomputation, and "
                    f"memory_budget is {budget:,.0f}; use smaller batches, and `accumulate` to make up for them"
                )
            segments, needs = 2 * segments, [*needs, need]
        return segments
