"""The steps that run in Python: a NumPy kernel, or a shape vector worked out from the run's sizes."""

import functools
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from opruntime.errors import Error
from opruntime.ir import Builder, Node, TensorType, Value, dims
from opruntime.ir.builder import KERNEL_FAULTS
from opruntime.ir.dims import symbols_in
from opruntime.ir.inference import SMALL
from opruntime.ir.registry import keywords
from opruntime.runtime.executor.context import Timing, Watch
from opruntime.runtime.executor.sizes import PerSizes, Sizes, link_check
from opruntime.runtime.feeds import describe
from opruntime.runtime.plan.steps import NumpyStep, SizesStep

LinkedStep: TypeAlias = Callable[[list[Any], Sizes, Watch | None], None]
"""(registers, sizes, watch)"""

_MOST_REMEMBERED_BYTES = 1 << 20


def link_numpy_step(step: NumpyStep, kernel: Callable[..., Any]) -> LinkedStep:
    linked = _Kernel(step, kernel)
    return linked if step.decided_by is None else _Remembered(step, linked)


class _Kernel:
    def __init__(self, step: NumpyStep, kernel: Callable[..., Any]) -> None:
        self._node, self._nodes, self._kernel, self._reads = step.node, [step.info], kernel, step.reads
        self._writes = [
            (register, value.dtype if isinstance(value.type, TensorType) else None)
            for register, value in zip(step.writes, step.node.outputs)
        ]
        self._check = step.check and link_check(step.check)

    def __call__(self, values: list[Any], sizes: Sizes, watch: Watch | None) -> None:
        inputs = [values[register] for register in self._reads]
        start = 0.0 if watch is None else time.perf_counter()
        try:
            results = self._kernel(*inputs)
            for (register, dtype), result in zip(self._writes, results if type(results) is tuple else (results,)):
                values[register] = result if dtype is None else np.asarray(result, dtype)
        except KERNEL_FAULTS as error:
            raise _explain(self._node, inputs, error) from error
        if self._check:
            self._check(values, sizes)
        if watch is not None:
            self._report(watch, start, inputs, [values[register] for register, _ in self._writes])

    def _report(self, watch: Watch, start: float, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        node = self._node
        if watch.timings is not None and not node.subgraphs:  # a body's steps report themselves
            moved = sum(array.nbytes for array in (*inputs, *outputs) if isinstance(array, np.ndarray))
            watch.timings.append(Timing(self._nodes, None, start, time.perf_counter() - start, 0, moved, node))
        if watch.shapes is not None:
            watch.shapes.update((value.name, y.shape) for value, y in zip(node.outputs, outputs) if value.has_rank)
        watch.check_deadline()


class _Remembered:
    """A step whose results depend only on some sizes. It keeps its last ones, if they are small."""

    def __init__(self, step: NumpyStep, linked: LinkedStep) -> None:
        self._linked, self._symbols, self._writes = linked, step.decided_by or (), step.writes
        self._last: tuple[list[int] | None, list[np.ndarray]] = (None, [])

    def __call__(self, values: list[Any], sizes: Sizes, watch: Watch | None) -> None:
        key, (last_key, results) = [sizes.get(symbol, -1) for symbol in self._symbols], self._last
        if key != last_key:
            self._linked(values, sizes, watch)
            results = [values[register].view() for register in self._writes]
            if sum(result.nbytes for result in results) > _MOST_REMEMBERED_BYTES or -1 in key:
                return
            for result in results:
                result.flags.writeable = False
            self._last = key, results
        for register, result in zip(self._writes, results):
            values[register] = result


def link_sizes_step(step: SizesStep) -> LinkedStep:
    (register,), items, (dtype, shape, _) = step.writes, step.items, step.tensor

    def compute(sizes: Sizes) -> np.ndarray:
        array = np.array(dims.evaluate_all(items, sizes)).astype(dtype).reshape(shape)  # type: ignore[arg-type]
        array.flags.writeable = False
        return array

    array = PerSizes(symbols_in(items), compute).get

    def run(values: list[Any], sizes: Sizes, watch: Watch | None) -> None:
        values[register] = array(sizes)

    return run


def bound_kernel(node: Node, bodies: Mapping[str, Callable[..., Any]]) -> Callable[..., Any]:
    """The node's kernel as a function of its input arrays alone."""
    kernel, attributes = node.op.kernel, {**node.attrs, **bodies}
    assert kernel is not None
    if node.op.prepare is None:
        return functools.partial(kernel, **keywords(kernel, attributes, len(node.outputs)))
    try:
        return node.op.prepare(**attributes)
    except KERNEL_FAULTS as error:
        raise node.error(error) from error


def concrete_inputs(b: Builder, node: Node, arrays: Sequence[Any]) -> list[Value | None]:
    """Stand-ins for the node's inputs that know these arrays' shapes and, for small integers, their values."""
    values: list[Value | None] = []
    for position, (value, array) in enumerate(zip(node.inputs, arrays)):
        if value is None:
            values.append(None)
        elif value.is_constant or is_shape_like(array):
            values.append(b.constant(array))
        else:
            type_ = TensorType(array.dtype, array.shape) if isinstance(value.type, TensorType) else value.type
            values.append(b.input(f"input{position}", type_))
    return values


def is_shape_like(array: Any) -> bool:
    return isinstance(array, np.ndarray) and array.dtype.kind in "ib" and array.size <= SMALL and array.ndim <= 1


def _explain(node: Node, arrays: Sequence[Any], error: Exception) -> Error:
    """The kernel's failure with the run's real shapes, in the shape rule's words where it objects too."""
    reason: object = "there is not enough memory" if isinstance(error, MemoryError) else error
    if not isinstance(error, Error | MemoryError) and node.op.infer is not None and not node.subgraphs:
        try:
            inputs = concrete_inputs(Builder(), node, arrays)
            node.op.infer(*inputs, **keywords(node.op.infer, node.attrs, len(node.outputs)))
        except KERNEL_FAULTS as objection:
            reason = objection if isinstance(objection, Error) else reason
    return node.error(reason, map(describe, arrays))
