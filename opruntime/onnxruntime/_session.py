"""InferenceSession. The runtime is imported only once one is made, since many programs import this and make none."""

from __future__ import annotations

import os
import threading
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import opruntime
from opruntime.errors import Error
from opruntime.onnxruntime import _errors
from opruntime.onnxruntime._binding import IOBinding
from opruntime.onnxruntime._environment import CPU, ignored
from opruntime.onnxruntime._options import RunOptions, SessionOptions
from opruntime.onnxruntime._values import OrtValue

if TYPE_CHECKING:
    from opruntime.runtime.stream import Stream

Providers = Sequence[str | tuple[str, Mapping[str, Any]]]
_NO_VERSION = 2**63 - 1


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    _shape: tuple[int | str | None, ...]

    @property
    def shape(self) -> list[int | str | None]:
        """A new list each time, since callers fill in its open sizes."""
        return list(self._shape)

    def __repr__(self) -> str:
        return f"NodeArg(name={self.name!r}, type={self.type!r}, shape={self.shape})"


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


class InferenceSession:
    """Libraries subclass this and read its private attributes, so those have ONNX Runtime's names."""

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: Providers | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **kwargs: Any,
    ) -> None:
        from opruntime.onnxruntime import _loading

        if not isinstance(path_or_bytes, str | bytes | os.PathLike):
            raise _errors.ArgumentTypeError(f"a model is a path or bytes, not {type(path_or_bytes).__name__}")
        source = os.fspath(path_or_bytes)
        self._model_path = source if isinstance(source, str) else None
        self._model_bytes = source if isinstance(source, bytes) else None
        self._sess_options = self._sess_options_initial = options = sess_options or SessionOptions()
        self._providers, self._provider_options = [CPU], {CPU: dict[str, Any]()}
        _warn_of_others(providers)

        self._graph = graph = _loading.load(source, options)
        try:
            if options.optimized_model_filepath:
                opruntime.save(graph, options.optimized_model_filepath)
            self._sess = opruntime.Session(graph, threads=max(options.intra_op_num_threads, 0) or None)
        except Error as error:
            raise _errors.GraphError(str(error)) from None
        self._inputs_meta, self._outputs_meta, self._overridable_initializers = _describe(graph, self._sess)
        self._model_meta = _model_metadata(graph)
        self._profiling_start_time_ns = time.time_ns() if options.enable_profiling else 0
        self._timed_runs: list[tuple[int, int, int]] | None = [] if options.enable_profiling else None

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> list[Any]:
        return self._compute(output_names, input_feed, run_options)

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        feeds = {name: value._data for name, value in input_dict_ort_values.items()}
        return [OrtValue(output) for output in self._compute(output_names, feeds, run_options)]

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Another thread calls `callback(outputs, user_data, message)`. The message is empty unless the run failed."""
        feeds = dict(input_feed)

        def work() -> None:
            try:
                outputs, message = self._compute(output_names, feeds, run_options), ""
            except Error as error:
                outputs, message = [], str(error)
            callback(outputs, user_data, message)

        threading.Thread(target=work).start()

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        iobinding._run(self, run_options)

    def get_inputs(self) -> list[NodeArg]:
        return self._inputs_meta

    def get_outputs(self) -> list[NodeArg]:
        return self._outputs_meta

    def get_overridable_initializers(self) -> list[NodeArg]:
        return self._overridable_initializers

    def get_modelmeta(self) -> ModelMetadata:
        return self._model_meta

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def get_providers(self) -> list[str]:
        return self._providers

    def get_provider_options(self) -> dict[str, dict[str, Any]]:
        return self._provider_options

    def set_providers(
        self, providers: Providers | None = None, provider_options: Sequence[Mapping[str, Any]] | None = None
    ) -> None:
        _warn_of_others(providers)

    enable_fallback = disable_fallback = set_ep_dynamic_options = ignored

    def get_profiling_start_time_ns(self) -> int:
        return self._profiling_start_time_ns

    def end_profiling(self) -> str:
        """Write a trace with one event for each run, and give its path. `opruntime profile` times the operators."""
        import json

        runs, self._timed_runs = self._timed_runs, None
        if runs is None:
            return ""
        common = {"cat": "Session", "name": "model_run", "ph": "X", "pid": os.getpid(), "args": {}}
        events = [{**common, "tid": thread, "ts": start // 1000, "dur": span // 1000} for thread, start, span in runs]
        path = f"{self._sess_options.profile_file_prefix}_{time.strftime('%Y-%m-%d_%H-%M-%S')}.json"
        with open(path, "w", encoding="utf-8") as stream:
            json.dump(events, stream)
        return path

    def _compute(
        self,
        names: Sequence[str] | None,
        feeds: Mapping[str, Any],
        options: RunOptions | None,
        stream: Stream | None = None,
    ) -> list[Any]:
        """A `stream` is lent the feeds of its states."""
        start = time.time_ns()
        try:
            watch = None
            if options is not None:
                from opruntime.onnxruntime._running import Terminable

                watch = Terminable(options)
            outputs = stream._run(names, feeds, watch, lent=True) if stream else self._sess._run(names, feeds, watch)
        except Error as error:
            from opruntime.onnxruntime._running import exception_for

            raise exception_for(self._graph, names, feeds, options)(str(error)) from error.__cause__
        if (runs := self._timed_runs) is not None:
            runs.append((threading.get_ident(), start - self._profiling_start_time_ns, time.time_ns() - start))
        return outputs


def _warn_of_others(providers: Providers | None) -> None:
    for provider in [providers] if isinstance(providers, str) else providers or ():
        if (name := provider if isinstance(provider, str) else provider[0]) != CPU:
            warnings.warn(f"Specified provider {name!r} is not in available provider names; using {CPU}", stacklevel=3)


def _describe(graph: opruntime.Graph, session: opruntime.Session) -> list[list[NodeArg]]:
    """The inputs, the outputs, and the inputs that have a default."""

    def argument(name: str, type_: str, shape: Sequence[int | str | None]) -> NodeArg:
        marks = graph.metadata.fields.get("placeholder_sizes", {}).get(name, {})
        return NodeArg(name, type_, tuple(marks.get(axis) if size is None else size for axis, size in enumerate(shape)))

    groups = session.get_inputs(), session.get_outputs()
    described = [[argument(info.name, info.type, info.shape) for info in infos] for infos in groups]
    # Before IR version 4 every initializer had to be an input, so that being one meant nothing.
    names = graph.defaults if graph.metadata.fields.get("ir_version", 4) >= 4 else ()
    values = map(graph.value, names)
    return [*described, [argument(value.name, value.type.onnx_name, value.shape or ()) for value in values]]


def _model_metadata(graph: opruntime.Graph) -> ModelMetadata:
    fields = graph.metadata.fields
    return ModelMetadata(
        producer_name=fields.get("producer_name", ""),
        graph_name=graph.metadata.name,
        domain=fields.get("domain", ""),
        description=fields.get("doc_string", ""),
        graph_description=fields.get("graph_doc_string", ""),
        version=fields.get("model_version", _NO_VERSION),
        custom_metadata_map=dict(fields.get("metadata_props", {})),
    )
