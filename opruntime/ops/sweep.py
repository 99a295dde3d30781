"""The reverse sweep, as gradient makers see it. It lives in `autodiff`, which hands it to those that name `sweep`."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

from opruntime.ir import Builder, Node, Value


class Sweep(Protocol):
    def active(self, nodes: Sequence[Node], sources: Iterable[Value]) -> set[Value]:
        """The values that change smoothly with the sources."""

    def backpropagate(
        self, b: Builder, nodes: Sequence[Node], seeds: Iterable[tuple[Value, Value]], wrt: Sequence[Value]
    ) -> list[Value | None]:
        """Add to `b` the gradient of each of `wrt`, given (value, its gradient) seeds. None stands for zero."""

    def through_stand_in(
        self,
        b: Builder,
        build: Callable[..., Any],
        inputs: Sequence[Value | None],
        incoming: Sequence[Value | None],
        wanted: Sequence[bool],
    ) -> list[Value | None]:
        """The gradients of the wanted inputs, had `build(*inputs)` made the outputs whose gradients are `incoming`."""
