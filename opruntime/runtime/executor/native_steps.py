"""Running generated kernels: a region's on each run, and a setup launch's once."""

from __future__ import annotations

import collections
import ctypes
import functools
import itertools
import operator
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from opruntime import limits
from opruntime.codegen import compiler, team
from opruntime.codegen.kernel import ARENA, FAULT, FIRST_ARRAY, PAUSED
from opruntime.codegen.machine import Machine
from opruntime.errors import Error
from opruntime.ir import dims
from opruntime.ir.dims import symbols_in
from opruntime.kernels import memory
from opruntime.runtime.executor import guard_bytes, table
from opruntime.runtime.executor.context import BeyondKernelError, Timing, Watch
from opruntime.runtime.executor.sizes import MOST_REMEMBERED, Formulas, PerSizes, Sizes
from opruntime.runtime.executor.table import Bound, Table, Target
from opruntime.runtime.plan.launches import Call, Launch, Operand
from opruntime.runtime.plan.steps import NativeStep, Plan

SLICE_FLOPS = 5 * 10**9
"""About the most work in one native call, unless a single launch has more. Ctrl-C and timeouts land between calls."""

_FLOPS_IN_BYTE = 8  # moving a byte takes about as long as these
_MOST_TABLE_BYTES = 1 << 22  # in the tables that a step keeps for the sizes that it has seen
_DATA_FIELD, _word_at = object.__basicsize__, ctypes.c_int64.from_address


class Native:
    """A plan's kernels as machine code, and the threads that run them."""

    def __init__(self, plan: Plan, machine: Machine, threads: int) -> None:
        threads = min(threads, team.MOST_THREADS)
        kernels = table.routines_of(launch.call for launch in (*plan.setup, *plan.launches))
        routines = [*kernels, *team.routines(threads)]
        self.target = Target(machine, threads, dict(zip(routines, compiler.load_all(routines, machine))))
        self._runner = team.Runner(machine, threads)
        self._setups: dict[Call, tuple[Bound, np.ndarray]] = {}

    def run(self, bound: Bound, bases: Any, start: int, stop: int) -> None:
        """The records between two of the table's bytes."""
        scratch = bases[ARENA] + bound.arena_bytes
        address, first = ctypes.addressof(bases), bound.start
        self._runner.run(first + start, first + stop, address, scratch, bound.scratch_bytes, bound.threads)

    def set_up(self, call: Call, operands: Sequence[np.ndarray]) -> None:
        if call not in self._setups:
            launch = Launch(call, tuple(Operand("array", number) for number in range(len(operands))))
            bound = Table([launch], self.target, {}).bind({})
            self._setups[call] = bound, memory.permanent(bound.workspace_bytes)
        bound, workspace = self._setups[call]
        bases = (ctypes.c_int64 * (FIRST_ARRAY + len(operands)))(0, 0, 0, 0, *_addresses([workspace, *operands]))
        self.run(bound, bases, 0, bound.words.nbytes)


class _Sized(NamedTuple):
    """All that a step needs for one set of sizes."""

    bound: Bound
    allocators: list[Callable[[], np.ndarray]]
    slices: list[tuple[int, int]]


class LinkedNativeStep:
    """Each new set of sizes fills in the table, once, so a run only allocates its outputs and passes addresses."""

    def __init__(
        self, step: NativeStep, native: Native, constants: Mapping[int, int], workspaces: collections.deque[Any]
    ) -> None:
        self._step, self._native, self._workspaces = step, native, workspaces
        self._inputs = [(register, tensor.order) for register, tensor in zip(step.reads, step.inputs)]
        self._outputs = [
            (register, tensor.order and np.argsort(tensor.order).tolist())
            for register, tensor in zip(step.writes, step.outputs)
        ]
        # After a fault, the NumPy tier needs the inputs as they were.
        may_fault = any(native.target.code[launch.call.kernel].may_fault for launch in step.launches)
        self._in_place = {} if may_fault else dict(step.in_place)
        self._bases = ctypes.c_int64 * (FIRST_ARRAY + len(step.reads) + len(step.writes))
        self._table = Table(step.launches, native.target, constants, step.arena, step.tables)
        binder = _Binder(step, self._table)
        most = min(MOST_REMEMBERED, max(8, _MOST_TABLE_BYTES // self._table.starts[-1]))
        self._sized = PerSizes(binder.symbols, binder, most).get

    def __call__(self, values: list[Any], sizes: Sizes, watch: Watch | None) -> None:
        bound, allocators, slices = self._sized(sizes)
        arrays = []
        for at, order in self._inputs:
            array = values[at] if order is None else values[at].transpose(order)
            flags = array.flags
            arrays.append(array if flags.c_contiguous and flags.aligned else _dense(array))
        if self._in_place and not table.GUARD_BYTES:
            outputs = self._outputs_in_place(arrays, allocators)
        else:
            outputs = [*map(operator.call, allocators)]
        workspace = self._take_workspace(bound.workspace_bytes)
        bases = self._bases(0, 0, 0, 0, workspace[1], *_addresses(arrays + outputs))
        if table.GUARD_BYTES:
            guard_bytes.fill(bound, workspace[0])
        if watch is not None and watch.timings is not None:
            self._trace(bound, bases, sizes, watch, watch.timings)
        else:
            for start, stop in slices:
                if watch is not None:
                    watch.check_deadline()
                self._native.run(bound, bases, start, stop)
                if bases[PAUSED]:
                    self._resume(bound, bases, stop, watch)
        if table.GUARD_BYTES:
            guard_bytes.check(bound, workspace[0], outputs)
        self._workspaces.append(workspace)
        if bases[FAULT]:
            raise BeyondKernelError("a kernel met data beyond it, such as an index out of range or a huge angle")
        for array, (register, order) in zip(outputs, self._outputs):
            values[register] = array if order is None else array.transpose(order)

    def _outputs_in_place(self, arrays: Sequence[np.ndarray], allocators: Sequence[Any]) -> list[np.ndarray]:
        reused = {y: arrays[x] for y, x in self._in_place.items() if arrays[x].flags.writeable}
        return [reused[y] if y in reused else allocate() for y, allocate in enumerate(allocators)]

    def _resume(self, bound: Bound, bases: Any, stop: int, watch: Watch | None) -> None:
        """Finish the launch that ends at this byte, if it has paused."""
        start = self._table.starts[self._table.starts.index(stop) - 1]
        while bases[PAUSED] and not bases[FAULT]:
            if watch is not None:
                watch.check_deadline()
            self._native.run(bound, bases, start, stop)

    def _take_workspace(self, size: int) -> tuple[np.ndarray, int]:
        """A block that no other run is using, and its address."""
        try:
            workspace = self._workspaces.pop()
            if workspace[0].size >= size:
                return workspace
            del workspace  # before the next is made
            size += size // 4  # sizes that creep up, as a decoder's do, then need few new blocks
        except IndexError:
            pass
        block = memory.permanent(size)
        return block, block.ctypes.data

    def _trace(self, bound: Bound, bases: Any, sizes: Sizes, watch: Watch, timings: list[Timing]) -> None:
        times = [time.perf_counter()]
        for start, stop in itertools.pairwise(self._table.starts):
            self._native.run(bound, bases, start, stop)
            self._resume(bound, bases, stop, watch)
            times.append(time.perf_counter())
        for launch, (began, ended) in zip(self._step.launches, itertools.pairwise(times)):
            flops, moved = dims.evaluate_all((launch.flops, launch.bytes), sizes)
            timings.append(Timing(launch.nodes, launch.kernel_name, began, ended - began, flops, moved))


class _Binder:
    def __init__(self, step: NativeStep, laid_out: Table) -> None:
        self._table = laid_out
        shapes = [(y.dtype, tuple(y.dims[axis] for axis in y.order or range(len(y.dims)))) for y in step.outputs]
        self._distinct = {output: Formulas(output[1]) for output in dict.fromkeys(shapes)}
        numbers = {output: number for number, output in enumerate(self._distinct)}
        self._outputs = [numbers[output] for output in shapes]
        costs = [(launch.flops, launch.bytes) for launch in step.launches]
        self._distinct_costs = {cost: cost[0] + cost[1] * _FLOPS_IN_BYTE for cost in set(costs)}
        self._costs = list(map(self._distinct_costs.__getitem__, costs))
        total = dims.total(self._distinct_costs[cost] * count for cost, count in collections.Counter(costs).items())
        ends = zip(laid_out.starts[1:], step.launches)
        self._cuts = {0, laid_out.starts[-1], *(end for end, launch in ends if launch.call.may_pause)}
        """Where a slice ends whatever the sizes."""
        self._fewest_slices = list(itertools.pairwise(sorted(self._cuts)))
        self._totals = Formulas([total, *step.tensor_bytes])
        others = (*step.tensor_bytes, *(size for _, shape in shapes for size in shape))
        self.symbols = laid_out.symbols | symbols_in({*others, *itertools.chain(*self._distinct_costs)})

    def __call__(self, sizes: Sizes) -> _Sized:
        cost, *tensor_bytes = self._totals(sizes)
        if max(tensor_bytes, default=0) > limits.tensor_bytes:
            raise BeyondKernelError("a tensor passes opruntime.limits.tensor_bytes")  # the NumPy tier names the node
        allocators = [_allocator(dtype, tuple(shape(sizes))) for (dtype, _), shape in self._distinct.items()]
        slices = self._slices(sizes) if cost > SLICE_FLOPS else self._fewest_slices
        return _Sized(self._table.bind(sizes), [allocators[number] for number in self._outputs], slices)

    def _slices(self, sizes: Sizes) -> list[tuple[int, int]]:
        costs = dict(zip(self._distinct_costs.values(), dims.evaluate_all(self._distinct_costs.values(), sizes)))
        cuts, total = set(self._cuts), 0
        for start, cost in zip(self._table.starts, map(costs.__getitem__, self._costs)):
            total += cost
            if total > SLICE_FLOPS and start:
                cuts.add(start)
                total = cost
        return list(itertools.pairwise(sorted(cuts)))


def _allocator(dtype: np.dtype, shape: tuple[int, ...]) -> Callable[[], np.ndarray]:
    try:
        allocate = memory.allocator(shape, dtype)
    except Error as error:
        raise BeyondKernelError(str(error)) from None
    return functools.partial(guard_bytes.empty, shape, dtype) if table.GUARD_BYTES else allocate


def _dense(array: np.ndarray) -> np.ndarray:
    copy = memory.empty(array.shape, array.dtype)
    copy[...] = array
    return copy


def _addresses(arrays: Sequence[np.ndarray]) -> list[int]:
    """The first field of NumPy's array struct. `array.ctypes.data` takes ten times as long, which small models show."""
    return [_word_at(id(array) + _DATA_FIELD).value for array in arrays]
