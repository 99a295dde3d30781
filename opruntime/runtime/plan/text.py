"""A plan as text, which is what `explain` shows."""

import collections
from collections.abc import Iterable, Iterator, Mapping, Sequence

from opruntime.ir import dims, shapes
from opruntime.ir.assumptions import Guard, guess
from opruntime.ir.dims import Atom, Dim, Size
from opruntime.runtime.plan.constants import Constant, Packed
from opruntime.runtime.plan.launches import Call, Launch, NodeInfo, Tensor
from opruntime.runtime.plan.steps import NativeStep, NumpyStep, Plan, ShapeCheck

_MOST_NAMES = 64  # of the nodes of one launch


def plan_text(plan: Plan, sizes: Mapping[Atom, int], reason: str = "") -> str:
    """`sizes` are a run's. Those that it lacks are made up. `reason` says why this is the reference plan."""
    stages = _stages(plan)
    launches, numpy_steps = sum(1 for _ in plan.launches), sum(1 for _ in plan.numpy_steps)
    if plan.entry is None:
        lines = [f"Reference plan: {_count(numpy_steps, 'NumPy step')}" + f", because {reason}" * bool(reason)]
    else:
        counts = _count(len(stages), "stage"), _count(launches, "launch"), _count(numpy_steps, "NumPy step")
        lines = [f"Optimised plan: {', '.join(counts)}"]
    axes = {symbol: axis for check in plan.checks for _, axis, symbol in check.bindings}
    axes |= {symbol: 1 for check in plan.checks for _, symbol in check.lengths}
    values = {symbol: sizes.get(symbol, guess(axis)) for symbol, axis in axes.items()}
    if listed := [f"{symbol} = {value}" + " (made up)" * (symbol not in sizes) for symbol, value in values.items()]:
        lines.append(f"Sizes: {', '.join(listed)}")
    values |= sizes
    if assumptions := [text for check in plan.checks for text in _assumptions(plan, check)]:
        lines += ["Assumptions:", *(f"  {text}" for text in assumptions)]
    elif plan.entry is not None:
        lines.append("Assumptions: none")
    if plan.in_place:
        lines.append(f"State: {_count(len(plan.in_place), 'output')} updated in place")
    lines.append(f"Memory: {_memory(plan, values)}")
    for number, stage in enumerate(stages, 1):
        if isinstance(stage, NativeStep):
            arena = _bytes(_arena_bytes(stage, values))
            lines += ["", f"Stage {number}, generated: {_count(len(stage.launches), 'launch')}, arena {arena}"]
            lines += [_launch_line(position, launch) for position, launch in enumerate(stage.launches, 1)]
        else:
            lines += ["", f"Stage {number}, NumPy: {_count(len(stage), 'step')}"]
            lines += [f"  {_nodes([step.info])}" + f": {step.reason}" * bool(step.reason) for step in stage]
    return "\n".join(lines)


def _stages(plan: Plan) -> list[NativeStep | list[NumpyStep]]:
    stages: list[NativeStep | list[NumpyStep]] = []
    for step in plan.steps:
        if isinstance(step, NumpyStep) and stages and isinstance(stages[-1], list):
            stages[-1].append(step)
        elif isinstance(step, NumpyStep | NativeStep):
            stages.append([step] if isinstance(step, NumpyStep) else step)
    return stages


def _launch_line(position: int, launch: Launch) -> str:
    result = "" if launch.result is None else f" -> {_tensor(launch.result)}"
    return f"{position:5} {_kernel(launch.call)}: {_nodes(launch.nodes) or 'a copy'}{result}"


def _kernel(call: Call) -> str:
    return type(call.kernel).__name__ + f"({', '.join(map(_kernel, call.members))})" * bool(call.members)


def _nodes(nodes: Sequence[NodeInfo]) -> str:
    """The parts of one of the model's nodes share its name."""
    operators = collections.defaultdict(list)
    for node in nodes:
        operators[node.name].append(node.operator)
    named = [f"{'+'.join(dict.fromkeys(parts))} {name!r}" for name, parts in operators.items()]
    return ", ".join(named[:_MOST_NAMES]) + f" and {len(named) - _MOST_NAMES:,} more" * (len(named) > _MOST_NAMES)


def _tensor(tensor: Tensor) -> str:
    order, rank = tensor.order, len(tensor.dims)
    layout = "row-major" if order is None else f"axes in the order {list(order)}"
    if order == (0, *range(2, rank), 1):
        layout = "channels last"
    return f"{tensor.dtype}{shapes.describe(tensor.dims)}, {layout}"


def _assumptions(plan: Plan, check: ShapeCheck) -> Iterator[str]:
    if check is plan.entry:
        empty = [repr(plan.input_names[at - 1]) for at, shape in zip(check.registers, check.shapes) if 0 in shape]
        yield from [f"empty: {', '.join(empty)}"] * bool(empty)
    if positive := {guard.size + 1 for guard in check.guards if not guard.exact and dims.as_symbol(guard.size + 1)}:
        yield f"not zero: {', '.join(sorted(map(str, positive)))}"
    least = {symbol: 1 for size in positive for symbol in dims.symbols(size)}
    yield from dict.fromkeys(_guard(guard) for guard in check.guards if not _follows(guard, least))


def _follows(guard: Guard, least: Mapping[Atom, int]) -> bool:
    """Whether it only grows with its symbols, and holds where they are least."""
    terms = [(atoms, factor) for atoms, factor in guard.size.terms.items() if atoms]
    if guard.exact or any(factor < 0 or any(atom.function for atom in atoms) for atoms, factor in terms):
        return False
    return dims.evaluate(guard.size, collections.defaultdict(int, least)) >= 0


def _guard(guard: Guard) -> str:
    """With the negative terms on the right."""
    right = sum(
        Size({atoms: -factor}) if atoms else -factor for atoms, factor in guard.size.terms.items() if factor < 0
    )
    return f"{guard.size + right} {'==' if guard.exact else '>='} {right}"


def _memory(plan: Plan, values: Mapping[Atom, int]) -> str:
    read = {operand.number for launch in plan.launches for operand in launch.operands if operand.space == "constant"}
    used = [plan.constants[number] for number in read.union(number for _, number in plan.preset)]
    packed, in_place = (sum(each.nbytes for each in used if isinstance(each, kind)) for kind in (Packed, Constant))
    parts = [f"{_bytes(in_place)} of constants as they are"]
    if plan.entry is not None:
        arena = max((_arena_bytes(step, values) for step in plan.steps if isinstance(step, NativeStep)), default=0)
        parts += [f"{_bytes(packed)} packed once by {_count(len(plan.setup), 'launch')}", f"arena {_bytes(arena)}"]
    return ", ".join(parts)


def _arena_bytes(step: NativeStep, values: Mapping[Atom, int]) -> int:
    return sum(max(_evaluated(slot, values)) for slot in step.arena)


def _evaluated(sizes: Iterable[Dim], values: Mapping[Atom, int]) -> list[int]:
    try:
        return [0, *dims.evaluate_all(sizes, values)]
    except (ZeroDivisionError, KeyError):  # made-up sizes need not suit the model
        return [0]


def _bytes(count: int) -> str:
    unit, scale = ("MB", 10**6) if count >= 10**6 else ("kB", 10**3)
    return f"{count / scale:,.1f} {unit}" if count >= 1000 else f"{count} B"


def _count(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "es" if noun.endswith("ch") else "s")
