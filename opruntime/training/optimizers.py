"""The update rules, written as graph nodes. Their formulas are those of `torch.optim`.

`_factors` gives the numbers that change from one update to the next, which `_update` then gets as scalars.
"""

import math
import numbers
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TypeAlias

from opruntime.errors import Error
from opruntime.ir import Builder, Value

Schedule: TypeAlias = Callable[[int], float]
"""The learning rate, given the number of updates made so far."""


@dataclass(frozen=True)
class SGD:
    """Stochastic gradient descent, with optional momentum and L2 weight decay."""

    learning_rate: float | Schedule = 1e-3
    _: KW_ONLY
    momentum: float = 0.0
    weight_decay: float = 0.0
    nesterov: bool = False

    def __post_init__(self) -> None:
        _check_shared_settings(self)
        checked_setting("momentum", self.momentum)

    @property
    def _moments(self) -> tuple[str, ...]:
        return ("velocity",) if self.momentum else ()

    def _factors(self, rate: float, update: int) -> tuple[float, ...]:
        """`update` counts from 1."""
        return (rate,)

    def _update(
        self, b: Builder, weight: Value, gradient: Value, moments: Sequence[Value], factors: Sequence[Value]
    ) -> list[Value]:
        """The new weight, then its new moments."""
        if self.weight_decay:
            gradient = gradient + weight * self.weight_decay
        if self.momentum:
            moments = [moments[0] * self.momentum + gradient]
            gradient = gradient + moments[0] * self.momentum if self.nesterov else moments[0]
        return [weight - gradient * factors[0], *moments]


@dataclass(frozen=True)
class AdamW:
    """Adam with decoupled weight decay."""

    learning_rate: float | Schedule = 1e-3
    _: KW_ONLY
    betas: tuple[float, float] = (0.9, 0.999)
    epsilon: float = 1e-8
    weight_decay: float = 1e-2

    _moments = ("mean", "mean square")

    def __post_init__(self) -> None:
        _check_shared_settings(self)
        checked_setting("epsilon", self.epsilon)
        if not isinstance(self.betas, Sequence) or len(self.betas) != 2:
            raise Error(f"betas must be two numbers, not {self.betas!r}")
        for beta in self.betas:
            checked_setting("each of betas", beta, below=1)

    def _factors(self, rate: float, update: int) -> tuple[float, ...]:
        first_bias, second_bias = (1 - beta**update for beta in self.betas)
        return 1 - rate * self.weight_decay, rate / first_bias, math.sqrt(second_bias)

    def _update(
        self, b: Builder, weight: Value, gradient: Value, moments: Sequence[Value], factors: Sequence[Value]
    ) -> list[Value]:
        (first, second), (mean, mean_square) = self.betas, moments
        mean = mean + (gradient - mean) * (1 - first)
        mean_square = mean_square * second + gradient * gradient * (1 - second)
        decay, step_size, correction = factors
        change = mean * step_size / (b.Sqrt(mean_square) / correction + self.epsilon)
        return [weight * decay - change, mean, mean_square]


Optimizer: TypeAlias = SGD | AdamW


def _check_shared_settings(optimizer: Optimizer) -> None:
    checked_setting("weight_decay", optimizer.weight_decay)
    if not callable(optimizer.learning_rate):
        checked_setting("the learning rate", optimizer.learning_rate)


def checked_count(name: str, number: object, least: int = 1) -> int:
    if not isinstance(number, numbers.Integral) or not least <= int(number) < 2**63:
        raise Error(f"{name} must be an integer of at least {least}, not {number!r}")
    return int(number)


def checked_setting(name: str, number: object, below: float = math.inf) -> float:
    if not isinstance(number, numbers.Real) or not 0 <= float(number) < below:
        raise Error(f"{name} must be a number that is at least 0 and below {below}, not {number!r}")
    return float(number)
