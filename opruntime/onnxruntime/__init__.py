"""ONNX Runtime's Python inference API, over a Session. docs/from-onnxruntime.md says what differs.

The package has that one's layout, so that `install` makes its submodules resolve as well.
"""

from opruntime.onnxruntime import capi
from opruntime.onnxruntime._binding import IOBinding
from opruntime.onnxruntime._environment import (
    VERSION,
    disable_telemetry_events,
    enable_telemetry_events,
    get_all_providers,
    get_available_providers,
    get_build_info,
    get_device,
    get_version_string,
    preload_dlls,
    set_default_logger_severity,
    set_default_logger_verbosity,
)
from opruntime.onnxruntime._install import install
from opruntime.onnxruntime._options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from opruntime.onnxruntime._session import InferenceSession, ModelMetadata, NodeArg
from opruntime.onnxruntime._values import OrtValue

__version__ = VERSION
SessionIOBinding = IOBinding

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtValue",
    "RunOptions",
    "SessionIOBinding",
    "SessionOptions",
    "capi",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_build_info",
    "get_device",
    "get_version_string",
    "install",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
]
