"""Converting between the names of types."""

import sys
from typing import Any

import numpy as np
import onnx


class TypeHelper:
    @staticmethod
    def ort_type_to_onnx_type(ort_type: str) -> int:
        return onnx.TensorProto.DataType.Value(ort_type.removeprefix("tensor(").removesuffix(")").upper())

    @staticmethod
    def ort_type_to_numpy_type(ort_type: str) -> type[np.generic]:
        return onnx.helper.tensor_dtype_to_np_dtype(TypeHelper.ort_type_to_onnx_type(ort_type)).type

    @staticmethod
    def ort_type_to_torch_type(ort_type: str) -> Any:
        """Whoever asks for PyTorch's type has imported PyTorch. This package never does."""
        return getattr(sys.modules["torch"], np.dtype(TypeHelper.ort_type_to_numpy_type(ort_type)).name)
