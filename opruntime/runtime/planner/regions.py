"""From a lowered region to a step: its buffers get places, and its launches become plain data."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from opruntime.codegen.kernel import Routine
from opruntime.codegen.schedules import parts_of
from opruntime.ir import Value, dims
from opruntime.ir.dims import Atom, Dim, Size, symbols_in
from opruntime.lowering import launch as lowered
from opruntime.lowering.region import Region
from opruntime.lowering.views import Buffer, View
from opruntime.runtime.plan.constants import Packed
from opruntime.runtime.plan.launches import Call, Launch, Operand, Pointer, Table, Tensor
from opruntime.runtime.plan.steps import NativeStep
from opruntime.runtime.planner.arena import assign_slots
from opruntime.runtime.planner.registers import Registers, node_info


class Regions:
    """The regions of one plan, which share its constants and their setup."""

    def __init__(self, registers: Registers, estimate: Callable[[Dim], int]) -> None:
        self._registers, self._estimate = registers, estimate
        self.setup: list[Launch] = []
        self._calls: dict[Call, Call] = {}
        self._bytes_touched = functools.cache(_bytes_touched)

    def step(
        self, region: Region, known: Collection[Atom], replacements: Sequence[tuple[Value, Value]]
    ) -> tuple[NativeStep, set[Atom]]:
        """The step, and the symbols that it needs. Of its tensors, those of `known` size are held to the limit."""
        arrays = [*region.inputs.values(), *region.outputs.values()]
        places = {view.buffer: Operand("array", number) for number, view in enumerate(arrays)}
        tables: dict[Table, int] = {}
        for launch in region.setup:
            for view in launch.writes:
                packed = Packed(dims.evaluate(view.buffer.nbytes, {}), len(self.setup))
                places[view.buffer] = Operand("constant", self._registers.packed(packed))
            self.setup.append(self._launch(launch, region, places, tables))
        written = (view.buffer for launch in region.launches for view in launch.writes)
        slots = assign_slots(region.launches, {buffer for buffer in written if buffer not in places}, self._estimate)
        arena: list[dict[Dim, None]] = [{} for _ in set(slots.values())]
        for buffer, slot in slots.items():
            places[buffer] = Operand("arena", slot)
            arena[slot][buffer.nbytes] = None
        step = NativeStep(
            tuple([self._launch(launch, region, places, tables) for launch in region.launches]),
            reads=tuple(self._registers[value] for value in region.inputs),
            writes=tuple(self._registers[value] for value in region.outputs),
            inputs=_tensors(region.inputs, region),
            outputs=_tensors(region.outputs, region),
            arena=tuple(map(tuple, arena)),
            tables=tuple(tables),
            tensor_bytes=tuple(size for size in _tensor_bytes(region) if all(s in known for s in dims.symbols(size))),
            in_place=_in_place(region, replacements),
        )
        for buffer in places:
            buffer.data = None  # lowering's objects form cycles, and weights should not wait for the collector
        calls = tuple({launch.call for launch in step.launches})
        return step, symbols_in(set(parts_of((calls, step.inputs, step.outputs, step.arena, step.tables), Size)))

    def _launch(
        self, launch: lowered.Launch, region: Region, places: dict[Buffer, Operand], tables: dict[Table, int]
    ) -> Launch:
        buffers: dict[Buffer, int] = {}
        call = _call(launch, buffers)
        places.update((buffer, Operand("scratch", number)) for number, buffer in enumerate(launch.private))
        for buffer in buffers:
            if buffer in places:
                continue
            if buffer.recipe is not None:
                places[buffer] = Operand("table", tables.setdefault(Table(buffer.recipe, buffer.dtype), len(tables)))
            else:
                assert buffer.data is not None
                places[buffer] = Operand("constant", self._registers.constant(buffer.data))
        # A kernel that picks cells from its inputs reads about as much as it writes.
        moved = (*(launch.reads if launch.kernel.reads_all else launch.writes), *launch.writes)
        last = launch.nodes[-1].output if launch.nodes else None
        return Launch(
            self._calls.setdefault(call, call),
            tuple(map(places.__getitem__, buffers)),
            tuple(map(node_info, launch.nodes)),
            None
            if last is None
            else _tensor(region.views[last])
            if last in region.views
            else _tensor(launch.writes[-1]),
            launch.flops,
            self._bytes_touched(tuple([(v.dtype.itemsize, v.dims, v.strides, v.buffer.size) for v in moved])),
        )


def _call(launch: lowered.Launch, buffers: dict[Buffer, int]) -> Call:
    """`buffers` numbers the operands, and grows."""
    arguments = _with_pointers(launch.arguments, buffers)
    members = tuple(_call(member, buffers) for member in launch.members)
    row_bytes = tuple(row * buffer.dtype.itemsize for buffer, row in launch.private.items())
    return Call(launch.kernel, arguments, launch.schedule, members, row_bytes)


def _with_pointers(value: Any, buffers: dict[Buffer, int]) -> Any:
    """A hashable copy of some arguments, with a Pointer for each View."""
    kind = type(value)
    if kind is int or kind is Size or value is None:
        return value
    if kind is View:
        number = buffers.setdefault(value.buffer, len(buffers))
        return Pointer(number, value.offset * value.dtype.itemsize, value.dims, value.strides)
    if kind is tuple or kind is list:
        return tuple([_with_pointers(item, buffers) for item in value])
    if isinstance(value, Mapping):  # from small numbers
        return tuple([_with_pointers(value.get(key), buffers) for key in range(max(value, default=-1) + 1)])
    if isinstance(value, Routine) or not hasattr(value, "__match_args__"):
        return value
    return kind(*[_with_pointers(getattr(value, name), buffers) for name in value.__match_args__])


def _tensors(views: Mapping[Value, View], region: Region) -> tuple[Tensor, ...]:
    return tuple(_tensor(view, region.orders.get(value, range(view.rank))) for value, view in views.items())


def _tensor(view: View, known_order: Sequence[int] | None = None) -> Tensor:
    order = view.order if known_order is None else list(known_order)
    return Tensor(view.dtype, view.dims, None if order == sorted(order) else tuple(order))


def _bytes_touched(views: Sequence[tuple[int, Sequence[Dim], Sequence[Dim], Dim]]) -> Dim:
    """Overlapping windows count each cell once."""
    total: Dim = 0
    for item_bytes, sizes, strides, buffer_size in views:
        cells = dims.product(size for size, stride in zip(sizes, strides) if stride != 0)
        total += item_bytes * dims.minimum(cells, buffer_size)
    return total


def _tensor_bytes(region: Region) -> list[Dim]:
    nodes = {node: None for launch in region.launches for node in launch.nodes}
    types = {x.tensor_type: None for node in nodes for x in (*node.operands, *node.outputs) if x.has_rank}
    return list({dims.product(type_.dims or ()) * type_.dtype.itemsize: None for type_ in types})


def _in_place(region: Region, replacements: Sequence[tuple[Value, Value]]) -> tuple[tuple[int, int], ...]:
    """An output may overwrite its input if the launch that writes it is the input's last reader."""
    if not replacements or any(launch.members for launch in region.launches):
        return ()
    last_reader = {view.buffer: launch for launch in region.launches for view in launch.reads}
    inputs, outputs = ({value: i for i, value in enumerate(side)} for side in (region.inputs, region.outputs))
    pairs = []
    for output, source in replacements:
        if output in outputs and source in inputs:
            x, y = region.inputs[source], region.outputs[output]
            shared = [(read.buffer, written.buffer) for read, written in last_reader[x.buffer].overwritable]
            if (x.buffer, y.buffer) in shared and (x.dtype, x.dims, x.strides) == (y.dtype, y.dims, y.strides):
                pairs.append((outputs[output], inputs[source]))
    return tuple(pairs)
