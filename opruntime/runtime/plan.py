"""A plan: a fixed list of steps over numbered slots, each value dropped after its last use."""

from collections.abc import Sequence
from typing import Any, Protocol

from opruntime.runtime.context import Watch
from opruntime.runtime.sizes import Checkpoint, Sizes


class Step(Protocol):
    reads: list[int]
    writes: list[int]

    def __call__(self, values: list[Any], sizes: Sizes, watch: Watch | None) -> None: ...


class Plan:
    """It holds no state between runs, so any number of threads may run it at once."""

    def __init__(
        self,
        steps: Sequence[Step],
        constants: list[Any],
        input_count: int,
        outputs: Sequence[int],
        entry: Checkpoint | None,
    ) -> None:
        """`constants` has an entry for every slot. Slot 0 holds None, and the inputs follow it."""
        self._constants, self._inputs, self._outputs, self.entry = constants, slice(1, 1 + input_count), outputs, entry
        last_step = {slot: step for step in steps for slot in (*step.reads, *step.writes)}
        dropped: dict[Step, list[int]] = {step: [] for step in steps}
        for slot in last_step.keys() - set(outputs):
            dropped[last_step[slot]].append(slot)
        self.steps = list(dropped.items())

    def enter(self, inputs: Sequence[Any]) -> tuple[list[Any], Sizes]:
        """Check the plan's bets on the inputs' sizes."""
        values, sizes = self._constants.copy(), Sizes()
        values[self._inputs] = inputs
        if self.entry is not None:
            self.entry(values, sizes)
        return values, sizes

    def run(self, values: list[Any], sizes: Sizes, watch: Watch | None) -> list[Any]:
        for step, dropped in self.steps:
            step(values, sizes, watch)
            for slot in dropped:
                values[slot] = None
        return [values[slot] for slot in self._outputs]
