"""The step of a plan that runs a region of generated kernels."""

import ctypes
import functools
import itertools
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from opruntime import limits
from opruntime.codegen import compiler
from opruntime.codegen.kernel import ARENA, FAULT, FIRST_ARRAY
from opruntime.codegen.machine import Machine
from opruntime.codegen.team import MOST_THREADS, Runner
from opruntime.errors import Error
from opruntime.ir import Node, Value, dims
from opruntime.ir.dims import Dim
from opruntime.kernels import memory
from opruntime.lowering.region import Region
from opruntime.lowering.views import View
from opruntime.runtime import guard_bytes, table
from opruntime.runtime.context import PlanDoesNotApplyError, Settings, Watch
from opruntime.runtime.launch_costs import LaunchCost
from opruntime.runtime.sizes import PerSizes, Sizes, symbols_in
from opruntime.runtime.table import Bound, Table
from opruntime.runtime.weights import Holders, allocate_constants, run_setup

_DATA_FIELD, _word_at = object.__basicsize__, ctypes.c_int64.from_address


class NativeStep:
    """Making it compiles the kernels and packs the weights. Each new set of sizes fills in the table, once, so a run
    only allocates its outputs and passes their addresses.
    """

    def __init__(
        self,
        region: Region,
        slots: Mapping[Value, int],
        machine: Machine,
        settings: Settings,
        estimate: Callable[[Dim], int],
        holders: Holders,
    ) -> None:
        self._settings, self._machine, self._estimate = settings, machine, estimate
        self._threads = min(settings.threads, MOST_THREADS)
        self._runner = Runner(machine, self._threads)
        self._inputs = [(slots[value], _memory_order(view)) for value, view in region.inputs.items()]
        self._outputs = [(slots[value], view.dtype, _axis_order(view)) for value, view in region.outputs.items()]
        self._output_shapes = [[view.dims[axis] for axis in view.order] for view in region.outputs.values()]
        self.reads, self.writes = [slot for slot, _ in self._inputs], [slot for slot, _, _ in self._outputs]
        self._in_place: dict[int, int] = {}
        """The position of each output that overwrites an input, and that input's."""
        self._set_up(region, holders)
        views = [*region.inputs.values(), *region.outputs.values()]
        bases = {view.buffer: index for index, view in enumerate(views, FIRST_ARRAY)}
        self._bases = ctypes.c_int64 * (FIRST_ARRAY + len(views))
        self._table = Table(region.launches, bases, machine, self._threads, estimate)
        self._costs = [LaunchCost.of(launch) for launch in region.launches]
        self.needs = self._table.symbols | symbols_in(size for view in views for size in view.dims)
        tensors = {value for launch in region.launches for node in launch.nodes for value in _tensors(node)}
        extents = {dims.product(value.dims) * value.dtype.itemsize for value in tensors}
        self._tensor_bytes = [size for size in extents if dims.symbols(size) <= self.needs]
        """Fusion gives many of these no memory, but computing terabytes of them would take hours all the same."""
        self._bound = PerSizes(self.needs, self._bind)

    def write_in_place(self, region: Region, pairs: Sequence[tuple[Value, Value]]) -> None:
        """Have each output overwrite its input, if the launch that writes it is the input's last reader."""
        if any(compiler.load(launch.kernel, self._machine).may_fault or launch.members for launch in region.launches):
            return  # after a fault, the NumPy tier needs the inputs as they were
        last_reader = {view.buffer: launch for launch in region.launches for view in launch.reads}
        inputs, outputs = ({value: i for i, value in enumerate(side)} for side in (region.inputs, region.outputs))
        for output, source in pairs:
            if output in outputs and source in inputs and region.inputs[source].dims == region.outputs[output].dims:
                x, y = region.inputs[source], region.outputs[output]
                shared = [(read.buffer, written.buffer) for read, written in last_reader[x.buffer].overwritable]
                if (x.buffer, y.buffer) in shared and (x.dtype, x.strides) == (y.dtype, y.strides):
                    self._in_place[outputs[output]] = inputs[source]

    def _set_up(self, region: Region, holders: Holders) -> None:
        """Run the launches that depend on constants alone."""
        allocate_constants(region)
        setup = Table(region.setup, {}, self._machine, self._threads, self._estimate)
        bound, records = setup.bind({}), setup.records
        del setup  # it keeps every weight alive
        workspace = memory.permanent(bound.workspace_bytes)
        bases = (ctypes.c_int64 * FIRST_ARRAY)(0, 0, workspace.ctypes.data)
        starts = [bound.start + 8 * word for word in records]
        run_setup(region, lambda index: self._launch(bound, bases, *starts[index : index + 2]), holders)

    def _bind(self, sizes: Sizes) -> tuple[Bound, list[Callable[[], np.ndarray]]]:
        """The table, and a function that allocates each output."""
        if any(dims.evaluate(size, sizes) > limits.tensor_bytes for size in self._tensor_bytes):
            raise PlanDoesNotApplyError(because_of_data=True)
        allocators: list[Callable[[], np.ndarray]] = []
        for symbolic, (_, dtype, _) in zip(self._output_shapes, self._outputs):
            shape = tuple(dims.evaluate_all(symbolic, sizes))
            try:
                allocate = memory.allocator(shape, dtype)
            except Error:
                raise PlanDoesNotApplyError(because_of_data=True) from None  # the NumPy tier names the node
            allocators.append(functools.partial(guard_bytes.empty, shape, dtype) if table.GUARD_BYTES else allocate)
        bound = self._table.bind(sizes)
        if bound.scratch_bytes > limits.tensor_bytes:
            raise PlanDoesNotApplyError(because_of_data=True)
        return bound, allocators

    def __call__(self, values: list[Any], sizes: Sizes, watch: Watch | None) -> None:
        bound, allocators = self._bound(sizes)
        arrays = [
            _dense(values[slot] if order is None else values[slot].transpose(order)) for slot, order in self._inputs
        ]
        if self._in_place and not table.GUARD_BYTES:
            reused = {y: arrays[x] for y, x in self._in_place.items() if arrays[x].flags.writeable}
            outputs = [reused[y] if y in reused else allocate() for y, allocate in enumerate(allocators)]
        else:
            outputs = [allocate() for allocate in allocators]
        workspace = self._take_workspace(bound.workspace_bytes)
        bases = self._bases(0, 0, workspace[1], *map(_address, arrays + outputs))
        if table.GUARD_BYTES:
            guard_bytes.fill(bound, workspace[0])
        if watch is None or (watch.timeout is None and watch.timings is None):
            self._launch(bound, bases, bound.start, bound.stop)
        else:
            self._launch_one_by_one(bound, bases, sizes, watch)
        if table.GUARD_BYTES:
            guard_bytes.check(bound, workspace[0], outputs)
        self._settings.workspaces.append(workspace)
        if bases[FAULT]:
            raise PlanDoesNotApplyError(because_of_data=True)
        for array, (slot, _, order) in zip(outputs, self._outputs):
            values[slot] = array if order is None else array.transpose(order)

    def _take_workspace(self, size: int) -> tuple[np.ndarray, int]:
        """A block that no other run is using, and its address."""
        try:
            workspace = self._settings.workspaces.pop()
            if workspace[0].size >= size:
                return workspace
            size += size // 4  # sizes that creep up, as a decoder's do, then need few new blocks
        except IndexError:
            pass
        block = memory.permanent(size)
        return block, block.ctypes.data

    def _launch(self, bound: Bound, bases: Any, start: int, stop: int) -> None:
        scratch = bases[ARENA] + bound.arena_bytes
        self._runner.run(start, stop, ctypes.addressof(bases), scratch, bound.scratch_bytes, bound.threads)

    def _launch_one_by_one(self, bound: Bound, bases: Any, sizes: Sizes, watch: Watch) -> None:
        times = [time.perf_counter()]
        for start, stop in itertools.pairwise(self._table.records):
            watch.check_deadline()
            self._launch(bound, bases, bound.start + 8 * start, bound.start + 8 * stop)
            times.append(time.perf_counter())
        if watch.timings is not None:
            for cost, (began, ended) in zip(self._costs, itertools.pairwise(times)):
                watch.timings.append(cost.timing(began, ended, sizes))


def _tensors(node: Node) -> list[Value]:
    return [value for value in (*node.operands, *node.outputs) if value.has_rank]


def _memory_order(view: View) -> Sequence[int] | None:
    """The permutation that makes the view row-major, or None if it is."""
    return None if view.order == sorted(view.order) else view.order


def _axis_order(view: View) -> Sequence[int] | None:
    """The permutation that undoes `_memory_order`."""
    order = _memory_order(view)
    return order and np.argsort(order).tolist()


def _dense(array: np.ndarray) -> np.ndarray:
    flags = array.flags
    if flags.c_contiguous and flags.aligned:
        return array
    copy = memory.empty(array.shape, array.dtype)
    copy[...] = array
    return copy


def _address(array: np.ndarray) -> int:
    """The first field of NumPy's array struct. `array.ctypes.data` takes ten times as long, which small models show."""
    return _word_at(id(array) + _DATA_FIELD).value
