"""ONNX Runtime's second name for its native module."""

from opruntime.onnxruntime.capi.onnxruntime_pybind11_state import *  # noqa: F403
