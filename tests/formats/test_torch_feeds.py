"""PyTorch's tensors as feeds, through a stand-in that refuses what they refuse."""

import sys
import types

import ml_dtypes
import numpy as np
import pytest

import opruntime


class Tensor:
    def __init__(self, array, requires_grad=False):
        self.array, self.requires_grad, self.dtype = array, requires_grad, f"torch.{array.dtype}"

    def detach(self):
        return Tensor(self.array)

    def view(self, dtype):
        return Tensor(self.array.view(dtype), self.requires_grad)

    def __array__(self, dtype=None, copy=None):
        if self.requires_grad or self.array.dtype.kind not in "fi":
            raise TypeError("NumPy cannot have this tensor")
        return self.array


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, np.float32])
def test_a_tensor_of_a_narrow_type_that_requires_a_gradient(monkeypatch, dtype):
    monkeypatch.setitem(sys.modules, "torch", types.SimpleNamespace(Tensor=Tensor, int8=np.int8, int16=np.int16))
    b = opruntime.Builder()
    session = opruntime.Session(b.build(y=b.Cast(b.input("x", dtype, [2]), to=1)))
    feed = Tensor(np.array([1.5, 0, -2], dtype)[::2], requires_grad=True)
    assert session.run(None, {"x": feed})[0].tolist() == [1.5, -2]
