"""A plan: a fixed list of steps over numbered slots, each value dropped after its last use."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from opruntime.runtime.context import Watch
from opruntime.runtime.ownership import owned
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
        entry: Checkpoint | None = None,
        is_native: bool = False,
    ) -> None:
        """`constants` has an entry for every slot. Slot 0 holds None, and the inputs follow it.

        `is_native` says that every step is generated code, and every output a different one of its results.
        """
        self._constants, self._inputs, self._outputs = constants, slice(1, 1 + input_count), outputs
        self._entry, self._is_native = entry, is_native
        last_step = {slot: step for step in steps for slot in (*step.reads, *step.writes)}
        dropped: dict[Step, list[int]] = {step: [] for step in steps}
        for slot in last_step.keys() - set(outputs):
            dropped[last_step[slot]].append(slot)
        self._steps = list(dropped.items())

    def run(self, inputs: Sequence[Any], watch: Watch | None, for_caller: bool) -> list[Any]:
        """Outputs `for_caller` share memory with nothing; those for another step may be views."""
        if self._is_native:
            return self._run(inputs, watch)
        with np.errstate(all="ignore"):
            outputs = self._run(inputs, watch)
        return owned(outputs, inputs) if for_caller else outputs

    def _run(self, inputs: Sequence[Any], watch: Watch | None) -> list[Any]:
        sizes: Sizes = {}
        values = self._constants.copy()
        values[self._inputs] = inputs
        if self._entry is not None:
            self._entry(values, sizes)
        for step, dropped in self._steps:
            step(values, sizes, watch)
            for slot in dropped:
                values[slot] = None
        return [values[slot] for slot in self._outputs]
