"""In ONNX Runtime, the home of its Python classes."""

from opruntime.onnxruntime._binding import IOBinding
from opruntime.onnxruntime._session import InferenceSession
from opruntime.onnxruntime._values import OrtValue

Session = InferenceSession

__all__ = ["IOBinding", "InferenceSession", "OrtValue", "Session"]
