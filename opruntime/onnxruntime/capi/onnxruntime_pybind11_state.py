"""In ONNX Runtime, the native module."""

# ruff: noqa: F401, F403
from opruntime.onnxruntime._environment import *
from opruntime.onnxruntime._errors import *
from opruntime.onnxruntime._options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from opruntime.onnxruntime._session import InferenceSession, ModelMetadata, NodeArg
from opruntime.onnxruntime._values import OrtValue
