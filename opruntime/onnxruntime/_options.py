"""SessionOptions and RunOptions. A field with no comment means nothing here, and is only kept."""

import enum
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from opruntime.onnxruntime._errors import UsageError
from opruntime.onnxruntime._values import OrtValue


class GraphOptimizationLevel(enum.IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(enum.IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass(eq=False)
class _Options:
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    _entries: dict[str, str] = field(default_factory=dict)

    def _add_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def _get_entry(self, key: str) -> str:
        if key not in self._entries:
            raise UsageError(f"{type(self).__name__} has no entry {key!r}")
        return self._entries[key]


@dataclass(eq=False)
class RunOptions(_Options):
    terminate: bool = False
    """Stops the runs that were given these options, between kernels. Any thread may set it."""
    only_execute_path_to_fetches: bool = False

    add_run_config_entry = _Options._add_entry
    get_run_config_entry = _Options._get_entry


@dataclass(eq=False)
class SessionOptions(_Options):
    intra_op_num_threads: int = 0
    """The Session's threads, or 0 for its default."""
    optimized_model_filepath: str = ""
    """Where to save the model, in standard ONNX."""
    enable_profiling: bool = False
    """Whether to time each run, for `end_profiling`."""
    profile_file_prefix: str = "onnxruntime_profile_"

    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True

    # Changes to the model, which `_loading` makes.
    _initializers: dict[str, OrtValue] = field(default_factory=dict)
    _data_files: dict[str, memoryview] = field(default_factory=dict)
    _sizes: dict[tuple[str, str], int] = field(default_factory=dict)
    """By the field of ONNX's Dimension that identifies a size, and that field's value."""

    add_session_config_entry = _Options._add_entry
    get_session_config_entry = _Options._get_entry

    def add_initializer(self, name: str, value: OrtValue) -> None:
        self._initializers[name] = value

    def add_external_initializers(self, names: Sequence[str], values: Sequence[OrtValue]) -> None:
        if len(names) != len(values):
            raise UsageError(f"{len(names)} names were given for {len(values)} initializers")
        self._initializers.update(zip(names, values))

    def add_external_initializers_from_files_in_memory(
        self, names: Sequence[str], buffers: Sequence[Any], lengths: Sequence[int]
    ) -> None:
        for name, buffer, length in zip(names, buffers, lengths):
            self._data_files[name] = memoryview(buffer).cast("B")[:length]

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self._sizes["dim_param", name] = size

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        self._sizes["denotation", denotation] = size

    def register_custom_ops_library(self, path: str) -> None:
        """Many programs load one whatever the model. A model that does need it is refused, with its operators named."""
        warnings.warn(f"{path} is not loaded; opruntime.custom_operator registers an operator", stacklevel=2)
