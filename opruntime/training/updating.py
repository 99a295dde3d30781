"""What happens to gradients: they are summed over steps, measured, and applied. Each is one run for all weights."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from opruntime.ir import Builder, Graph, TensorType
from opruntime.ops.common import cast
from opruntime.runtime import Session
from opruntime.training.optimizers import Optimizer, checked_setting

Arrays = Sequence[np.ndarray]


class Slot(NamedTuple):
    """One array of the state: a weight, or one of the optimizer's moments for it."""

    weight: str
    role: str = "weight"


class Updater:
    """`session_for(key, build)` gives the Session of a graph that the key decides."""

    def __init__(
        self,
        optimizers: Mapping[str, Optimizer],
        types: Sequence[TensorType],
        scales: bool,
        session_for: Callable[[Any, Callable[[], Graph]], Session],
    ) -> None:
        self.slots = [Slot(name, role) for name, own in optimizers.items() for role in ("weight", *own._moments)]
        self._groups = list({id(optimizer): optimizer for optimizer in optimizers.values()}.values())
        numbers = {id(optimizer): number for number, optimizer in enumerate(self._groups)}
        self._members = [(numbers[id(optimizer)], type_) for optimizer, type_ in zip(optimizers.values(), types)]
        self._scales = scales
        self._gradients, self._sums, self._new_sums = (_names(x, len(types)) for x in ("gradient", "sum", "new sum"))
        self._old, self._new = (_names(stem, len(self.slots)) for stem in ("old", "new"))
        self._factors = _names("factor", 1 + sum(len(optimizer._factors(0, 1)) for optimizer in self._groups))
        settings = [(type(each).__name__, {**vars(each), "learning_rate": None}) for each in self._groups]
        self._session = session_for(("update", settings, self._members, scales), self._graph)

    def plan_ahead(self, accumulates: bool) -> None:
        self._session._plan_ahead(["square"], self._gradients)
        self._session._plan_ahead(self._new, [*self._factors, *self._old, *self._gradients], self._old)
        if accumulates:
            self._session._plan_ahead(self._new_sums, [*self._gradients, *self._sums], self._gradients)

    def added(self, gradients: Arrays, sums: Arrays) -> list[np.ndarray]:
        """It overwrites the gradients, so that a step which then fails has lost nothing."""
        feeds = dict(zip((*self._gradients, *self._sums), (*gradients, *sums)))
        return self._session._update(dict(zip(self._new_sums, self._gradients)), feeds)

    def norm(self, gradients: Arrays) -> float:
        """Of all the gradients as one vector. It is finite only if they are."""
        return math.sqrt(self._session.run(["square"], dict(zip(self._gradients, gradients)))[0])

    def factors(self, rate: float | None, updates: int) -> list[float]:
        """The optimizers' numbers for the update that follows so many."""
        factors: list[float] = []
        for optimizer in self._groups:
            own = optimizer.learning_rate if rate is None else rate
            own = checked_setting("the learning rate", own(updates) if callable(own) and rate is None else own)
            factors += optimizer._factors(own, updates + 1)
        return factors

    def updated(self, state: Arrays, gradients: Arrays, scale: float, factors: Sequence[float]) -> list[np.ndarray]:
        """It overwrites the state, which spares a second copy of it."""
        arrays = (*(np.array(number, np.float64) for number in (scale, *factors)), *state, *gradients)
        feeds = dict(zip((*self._factors, *self._old, *self._gradients), arrays))
        return self._session._update(dict(zip(self._new, self._old)), feeds)

    def _graph(self) -> Graph:
        b = Builder("update")
        scale, *flat = (b.input(name, np.float64, []) for name in self._factors)
        factors = [[flat.pop(0) for _ in optimizer._factors(0, 1)] for optimizer in self._groups]
        narrowed = functools.cache(lambda factor, dtype: cast(b, factor, dtype))
        old, new, sums, squares = iter(self._old), [], [], []
        for (group, type_), gradient_name, sum_name in zip(self._members, self._gradients, self._sums):
            optimizer, gradient = self._groups[group], b.input(gradient_name, type_)
            sums.append(gradient + b.input(sum_name, type_))
            wide = cast(b, gradient, np.float64)  # a float32 square overflows where clipping is most needed
            squares.append(b.ReduceSum(wide * wide, keepdims=0))
            weight, *moments = (b.input(next(old), type_) for _ in range(1 + len(optimizer._moments)))
            gradient = gradient * narrowed(scale, type_.dtype) if self._scales else gradient
            new += optimizer._update(b, weight, gradient, moments, [narrowed(x, type_.dtype) for x in factors[group]])
        results = dict(zip((*self._new, *self._new_sums), (*new, *sums)))
        return b.build(square=functools.reduce(b.Add, squares), **results)


def _names(stem: str, count: int) -> list[str]:
    return [f"{stem} {number}" for number in range(count)]
