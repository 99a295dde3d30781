"""A linked plan."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from opruntime.codegen.machine import Machine
from opruntime.ir import Node
from opruntime.ir.assumptions import Guard
from opruntime.kernels import mapped_files
from opruntime.runtime.executor import cache_steps
from opruntime.runtime.executor.context import PlanDoesNotApplyError, Resources, Watch
from opruntime.runtime.executor.ownership import owned
from opruntime.runtime.executor.python_steps import LinkedStep, link_numpy_step, link_sizes_step
from opruntime.runtime.executor.sizes import Sizes, link_check, link_guards
from opruntime.runtime.plan.constants import Constants
from opruntime.runtime.plan.steps import (
    EvictStep,
    NativeStep,
    NumpyStep,
    Plan,
    PreserveStep,
    ReserveStep,
    SizesStep,
    Step,
    ViewStep,
)

KernelMaker: TypeAlias = Callable[[Node, Sequence[Any]], Callable[..., Any]]
"""(node, those of its inputs that are constant, with None for the others) -> a function of all its inputs."""

_LINKERS: dict[type, Callable[[Any], LinkedStep]] = {
    SizesStep: link_sizes_step,
    ReserveStep: cache_steps.link_reserve_step,
    PreserveStep: cache_steps.link_preserve_step,
    ViewStep: cache_steps.link_view_step,
    EvictStep: cache_steps.link_evict_step,
}


class Executable:
    """Making it compiles the kernels and packs the weights. Any number of threads may then run it at once."""

    def __init__(
        self, plan: Plan, constants: Constants, resources: Resources, machine: Machine | None, kernel_for: KernelMaker
    ) -> None:
        self.plan, self._inputs = plan, slice(1, 1 + len(plan.input_names))
        native = None
        if any(plan.launches):
            from opruntime.runtime.executor import native_steps

            assert machine is not None
            native = native_steps.Native(plan, machine, resources.threads)
        self._for_kernels, preset = resources.weights.link(plan, constants, native.set_up if native else None)
        self._files = mapped_files.mapped_under([*self._for_kernels.values(), *preset.values()])
        self._registers: list[Any] = [None] * plan.register_count
        for register, number in plan.preset:
            self._registers[register] = preset[number]
        addresses = {number: array.ctypes.data for number, array in self._for_kernels.items()}
        self.kernels: list[Callable[..., Any]] = []
        """Those of the NumPy steps."""

        def link(step: Step) -> LinkedStep:
            if isinstance(step, NativeStep):
                assert native is not None
                return native_steps.LinkedNativeStep(step, native, addresses, resources.workspaces)
            if isinstance(step, NumpyStep):
                self.kernels.append(kernel_for(step.node, [self._registers[at] for at in step.reads]))
                return link_numpy_step(step, self.kernels[-1])
            return _LINKERS[type(step)](step)

        linked = [
            _provided(step.provisos, link(step), list(map(link, step.otherwise)))
            if isinstance(step, NativeStep) and step.provisos
            else link(step)
            for step in plan.steps
        ]
        self._entry = plan.entry and link_check(plan.entry)
        self._steps = list(zip(linked, _last_uses(plan)))
        fresh = {
            register
            for step in plan.steps
            if isinstance(step, NativeStep) and not step.provisos
            for register in step.writes
        }
        given = [register for position, register in enumerate(plan.outputs) if position not in plan.in_place]
        self._has_fresh_outputs = len(fresh.intersection(given)) == len(given)
        self._has_caches = any(isinstance(step, ReserveStep) for step in plan.steps)

    def run(self, inputs: Sequence[Any], sizes: Sizes, watch: Watch | None, for_caller: bool) -> list[Any]:
        """`sizes` receives the run's. Outputs `for_caller` share memory with nothing; others may be views."""
        try:
            outputs = (_run_quietly if self.kernels else Executable._run)(self, inputs, sizes, watch)
        except PlanDoesNotApplyError:
            if self._has_caches:  # the next plan starts from the same state
                cache_steps.journal.get().roll_back()
            raise
        return owned(outputs, inputs, self.plan.in_place) if for_caller and not self._has_fresh_outputs else outputs

    def _run(self, inputs: Sequence[Any], sizes: Sizes, watch: Watch | None) -> list[Any]:
        for file in self._files:
            file.check()
        values = self._registers.copy()
        values[self._inputs] = inputs
        if self._entry:
            self._entry(values, sizes)
        for step, dropped in self._steps:
            step(values, sizes, watch)
            for register in dropped:
                values[register] = None
        return [values[register] for register in self.plan.outputs]


_run_quietly = np.errstate(all="ignore")(Executable._run)  # quicker than a `with` block


def _provided(provisos: Sequence[Guard], step: LinkedStep, otherwise: Sequence[LinkedStep]) -> LinkedStep:
    hold = link_guards(provisos)

    def run(values: list[Any], sizes: Sizes, watch: Watch | None) -> None:
        for each in (step,) if hold(sizes) else otherwise:
            each(values, sizes, watch)

    return run


def _last_uses(plan: Plan) -> list[list[int]]:
    """For each step, the registers that no later one needs."""
    last = {
        register: index
        for index, step in enumerate(plan.steps)
        for part in (step, *(step.otherwise if isinstance(step, NativeStep) else ()))
        for register in (*part.reads, *part.writes)
    }
    dropped: list[list[int]] = [[] for _ in plan.steps]
    given = {*range(1 + len(plan.input_names)), *(register for register, _ in plan.preset)}  # these live on anyway
    for register in last.keys() - given - set(plan.outputs):
        dropped[last[register]].append(register)
    return dropped
