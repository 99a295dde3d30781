"""How much memory a run would work in, which a Trainer's budget needs to know beforehand."""

import collections
import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

from opruntime.ir import TensorType, dims
from opruntime.ir.dims import Atom, Dim
from opruntime.runtime.executor.executable import Executable
from opruntime.runtime.plan.constants import Constants
from opruntime.runtime.plan.steps import NativeStep, NumpyStep, Plan, Step
from opruntime.runtime.planner.reference import reference_plan
from opruntime.runtime.program import Program, _planning


def working_bytes(program: Program, inputs: Sequence[Any]) -> int:
    """What the plan that these inputs try first needs."""
    is_large = program._is_large or any(inputs[i].size >= large for i, large in program._large_feeds)
    first = program._plans(program._variant(inputs))[0] if is_large and not program._never else None
    if isinstance(first, Executable) and (entry := first.plan.entry) is not None:
        sizes = {symbol: inputs[entry.registers[at] - 1].shape[axis] for at, axis, symbol in entry.bindings}
        return _plan_bytes(first.plan, sizes)
    types = list(program.problem.types)  # a reference plan has no formulas for its sizes, so one is made for these
    for i in program._tensors:
        types[i] = TensorType(inputs[i].dtype, inputs[i].shape)
    problem, model = program.problem._replace(types=tuple(types)), program._model
    with _planning():
        return _plan_bytes(reference_plan(model, problem, Constants(model.weights)), {})


def _plan_bytes(plan: Plan, sizes: Mapping[Atom, int]) -> int:
    """The largest arena, and the most that is held between steps, apart from the plan's inputs and outputs.

    A size that only the data decides is taken to be the largest of the given ones.
    """
    values = collections.defaultdict(lambda: max(sizes.values(), default=1), sizes)

    def evaluated(size: Dim) -> int:
        with contextlib.suppress(ZeroDivisionError):
            return dims.evaluate(size, values)
        return 0

    last = {register: index for index, step in enumerate(plan.steps) for register in (*step.reads, *step.writes)}
    outputs, freed = set(plan.outputs), collections.Counter[int]()
    arena = held = most = 0
    for index, step in enumerate(plan.steps):
        if isinstance(step, NativeStep):
            arena = max(arena, sum(max(map(evaluated, slot)) for slot in step.arena))
        for register, size in zip(step.writes, map(evaluated, _written_bytes(step))):
            if register not in outputs:
                held += size
                freed[last[register]] += size
        most, held = max(most, held), held - freed[index]
    return arena + most


def _written_bytes(step: Step) -> list[Dim]:
    if isinstance(step, NativeStep):
        return [dims.product(tensor.dims) * tensor.dtype.itemsize for tensor in step.outputs]
    outputs = step.node.outputs if isinstance(step, NumpyStep) else ()
    return [dims.product(value.dims) * value.dtype.itemsize if value.has_rank else 0 for value in outputs]
