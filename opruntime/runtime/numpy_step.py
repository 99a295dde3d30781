"""The steps of a plan that run in Python: a NumPy kernel, or a shape vector worked out from the run's sizes."""

import functools
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from opruntime.errors import Error
from opruntime.ir import Builder, Node, TensorType, Value, dims
from opruntime.ir.builder import KERNEL_FAULTS
from opruntime.ir.dims import Atom
from opruntime.ir.inference import SMALL
from opruntime.ir.registry import keywords
from opruntime.runtime.context import Timing, Watch
from opruntime.runtime.feeds import describe
from opruntime.runtime.sizes import Checkpoint, PerSizes, Sizes, symbols_in

_MOST_REMEMBERED_BYTES = 1 << 20

NOTHING = 0
"""The slot that holds None, for inputs that are left out."""


class NumpyStep:
    def __init__(self, node: Node, kernel: Callable[..., Any], slots: Mapping[Value, int]) -> None:
        self.node, self._kernel = node, kernel
        self.reads = [NOTHING if value is None else slots[value] for value in node.inputs]
        self.writes = [slots[value] for value in node.outputs]
        self._dtypes = [value.dtype if isinstance(value.type, TensorType) else None for value in node.outputs]
        self.checkpoint: Checkpoint | None = None

    def __call__(self, values: list[Any], sizes: Sizes, watch: Watch | None) -> None:
        inputs = [values[slot] for slot in self.reads]
        start = 0.0 if watch is None else time.perf_counter()
        try:
            results = self._kernel(*inputs)
            for slot, dtype, result in zip(
                self.writes, self._dtypes, results if type(results) is tuple else (results,)
            ):
                values[slot] = result if dtype is None else np.asarray(result, dtype)
        except KERNEL_FAULTS as error:
            raise _explain(self.node, inputs, error) from error
        if self.checkpoint is not None:
            self.checkpoint(values, sizes)
        if watch is not None:
            self._report(watch, start, inputs, [values[slot] for slot in self.writes])

    def _report(self, watch: Watch, start: float, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        if watch.timings is not None and not self.node.subgraphs:  # a body's steps report themselves
            moved = sum(array.nbytes for array in (*inputs, *outputs) if isinstance(array, np.ndarray))
            watch.timings.append(Timing([self.node], None, start, time.perf_counter() - start, 0, moved))
        if watch.shapes is not None:
            watch.shapes.update((value.name, y.shape) for value, y in zip(self.node.outputs, outputs) if value.has_rank)
        watch.check_deadline()


class RememberedStep:
    """A step whose results depend only on some sizes. It keeps its last ones, if they are small."""

    def __init__(self, step: NumpyStep, symbols: Iterable[Atom]) -> None:
        self._step, self._symbols = step, tuple(symbols)
        self.reads, self.writes = step.reads, step.writes
        self._last: tuple[list[int] | None, list[np.ndarray]] = (None, [])

    def __call__(self, values: list[Any], sizes: Sizes, watch: Watch | None) -> None:
        key, (last_key, results) = [sizes.get(symbol, -1) for symbol in self._symbols], self._last
        if key != last_key:
            self._step(values, sizes, watch)
            results = [values[slot].view() for slot in self.writes]
            if sum(result.nbytes for result in results) > _MOST_REMEMBERED_BYTES or -1 in key:
                return
            for result in results:
                result.flags.writeable = False
            self._last = key, results
        for slot, result in zip(self.writes, results):
            values[slot] = result


class SizesStep:
    """A small integer tensor whose entries are formulas of the sizes, so that its own nodes need not run."""

    def __init__(self, value: Value, slot: int) -> None:
        self.reads, self.writes = list[int](), [slot]
        items, shape, dtype = value.items or (), value.dims, value.dtype

        def compute(sizes: Sizes) -> np.ndarray:
            array = np.array([dims.evaluate(item, sizes) for item in items]).astype(dtype).reshape(shape)  # type: ignore[arg-type]
            array.flags.writeable = False
            return array

        self._array = PerSizes(symbols_in(items), compute)

    def __call__(self, values: list[Any], sizes: Sizes, watch: Watch | None) -> None:
        values[self.writes[0]] = self._array(sizes)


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
        elif value.const is not None or is_shape_like(array):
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
