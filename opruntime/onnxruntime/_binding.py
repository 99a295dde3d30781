"""IOBinding: inputs that are read, and outputs that are written, in memory that the caller names ahead of a run."""

from __future__ import annotations

import collections
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from opruntime.errors import Error, did_you_mean
from opruntime.onnxruntime._errors import UsageError
from opruntime.onnxruntime._values import OrtValue, array_at, check_device

if TYPE_CHECKING:
    from opruntime.onnxruntime._options import RunOptions
    from opruntime.onnxruntime._session import InferenceSession, NodeArg


class IOBinding:
    """An input and an output may share memory. A decoder's cache that is bound so is updated in place."""

    def __init__(self, session: InferenceSession) -> None:
        self._input_names = _names([*session.get_inputs(), *session.get_overridable_initializers()])
        self._output_names = _names(session.get_outputs())
        self._inputs: dict[str, OrtValue] = {}
        self._targets: dict[str, OrtValue | None] = {}
        """The outputs in the order of their binding. None is one that each run allocates."""
        self._results: dict[str, OrtValue] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: np.ndarray) -> None:
        self.bind_ortvalue_input(name, OrtValue(arr_on_cpu))

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        check_device(device_type)
        self.bind_cpu_input(name, array_at(buffer_ptr, element_type, shape))

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        _check_name(name, "input", self._input_names)
        self._inputs[name] = ortvalue

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        check_device(device_type)
        if buffer_ptr is None:
            self._bind_target(name, None)
        elif element_type is None or shape is None:
            raise UsageError(f"the buffer for output {name!r} needs an element_type and a shape")
        else:
            self._bind_target(name, OrtValue(array_at(buffer_ptr, element_type, shape)))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._bind_target(name, ortvalue)

    def get_outputs(self) -> list[OrtValue]:
        return [target or self._results.get(name) or OrtValue(None) for name, target in self._targets.items()]

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [value.numpy().copy() if value.is_tensor() else value._data for value in self.get_outputs()]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._targets.clear()
        self._results.clear()

    def synchronize_inputs(self) -> None:
        """There is no device to wait for."""

    synchronize_outputs = synchronize_inputs

    def _bind_target(self, name: str, target: OrtValue | None) -> None:
        _check_name(name, "output", self._output_names)
        self._targets[name] = target

    def _run(self, session: InferenceSession, run_options: RunOptions | None) -> None:
        if not self._targets:
            raise UsageError("no output is bound")
        feeds = {name: value._data for name, value in self._inputs.items()}
        buffers = {name: target.numpy() for name, target in self._targets.items() if target is not None}
        states = _shared(feeds, buffers)
        names = [name for name in self._targets if name not in states.values()] or list(self._targets)
        try:
            stream = session._sess._stream(states) if states else None
            results = dict(zip(names, session._compute(names, feeds, run_options, stream)))
        except Error as error:
            raise UsageError(str(error)) from None
        if stream is not None:
            results |= zip(states.values(), stream._held[0].values())
        for name, buffer in buffers.items():
            _check_fits(name, results[name], buffer)
        for name, buffer in buffers.items():
            if _place(result := results.pop(name)) != _place(buffer):
                np.copyto(buffer, result)
        self._results = {name: OrtValue(result) for name, result in results.items()}


def _place(array: np.ndarray) -> tuple[Any, ...]:
    return array.ctypes.data, array.shape, array.strides, array.dtype


def _shared(feeds: Mapping[str, Any], buffers: Mapping[str, np.ndarray]) -> dict[str, str]:
    """The inputs that have a buffer in common with one output and no other input, each with that output."""
    places = {name: _place(feed) for name, feed in feeds.items() if isinstance(feed, np.ndarray) and feed.size}
    counts, outputs = collections.Counter(places.values()), {_place(buffer): name for name, buffer in buffers.items()}
    return {name: outputs[place] for name, place in places.items() if place in outputs and counts[place] == 1}


def _names(arguments: Sequence[NodeArg]) -> dict[str, None]:
    return dict.fromkeys(argument.name for argument in arguments)


def _check_name(name: str, role: str, known: dict[str, None]) -> None:
    if name not in known:
        raise UsageError(f"the model has no {role} named {name!r}.{did_you_mean(name, known)}")


def _check_fits(name: str, result: Any, buffer: np.ndarray) -> None:
    def describe(x: Any) -> str:
        return f"{x.dtype}{list(x.shape)}" if isinstance(x, np.ndarray) else f"a {type(x).__name__}"

    if not isinstance(result, np.ndarray) or (result.dtype, result.shape) != (buffer.dtype, buffer.shape):
        raise UsageError(f"output {name!r} is {describe(result)}, but it is bound to {describe(buffer)}")
    if not buffer.flags.writeable:
        raise UsageError(f"output {name!r} is bound to an array that is read-only")
