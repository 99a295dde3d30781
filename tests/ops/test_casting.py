import ml_dtypes
import numpy as np
import onnx
import pytest

import opruntime
from opruntime.ir import types
from opruntime.kernels.casting import convert
from tests.ops.shorthand import gradients
from tests.support import normal, run

NAN, INF = np.nan, np.inf
DTYPES = [dtype for code in onnx.helper.get_all_tensor_dtypes() if (dtype := types.as_dtype(code)).kind != "c"]


@pytest.mark.parametrize("source", DTYPES, ids=str)
def test_every_dtype_converts_to_every_other(source):
    for shape in [(), (0,), (2, 1)]:
        ones = convert(np.ones(shape), source)
        for target in DTYPES:
            y = convert(ones, target)
            assert isinstance(y, np.ndarray) and y.dtype == target
            np.testing.assert_array_equal(convert(y, np.float64), np.ones(shape), strict=True)


@pytest.mark.parametrize(
    ("x", "dtype", "rules", "expected"),
    [
        ([1e6, -INF, NAN, 17], ml_dtypes.float8_e4m3fn, {}, [448, -448, NAN, 16]),
        ([1e6, -INF, 460], ml_dtypes.float8_e4m3fn, {"saturate": 0}, [NAN, NAN, 448]),
        ([1e6, -INF], ml_dtypes.float8_e5m2, {"saturate": 0}, [INF, -INF]),
        ([0, 2, 2.1, INF, NAN], ml_dtypes.float8_e8m0fnu, {}, [2.0**-127, 2, 4, 2.0**127, NAN]),
        ([2.9, 3, 0, INF], ml_dtypes.float8_e8m0fnu, {"round_mode": "nearest", "saturate": 0}, [2, 4, NAN, NAN]),
        ([3.9], ml_dtypes.float8_e8m0fnu, {"round_mode": "down"}, [2]),
        ([100, -2.5], ml_dtypes.float4_e2m1fn, {}, [6, -2]),
        ([7.5, -8, -1.5], ml_dtypes.int4, {}, [7, -8, -1]),
        ([NAN, -0.0, 0.1], np.bool_, {}, [1, 0, 1]),
    ],
)
def test_values_out_of_range(x, dtype, rules, expected):
    y = run(lambda b, x: b.Cast(x, to=dtype, **rules), np.array(x, np.float32))
    np.testing.assert_array_equal(y.astype(np.float64), expected)


@pytest.mark.parametrize("dtype", [np.int32, np.float16, ml_dtypes.bfloat16])
def test_large_arrays_convert_in_parts(dtype):
    x = 9 * normal(300, 400, dtype=np.float32).T
    assert convert(x, dtype).tobytes() == x.astype(dtype).tobytes()


def test_integers_wrap():
    assert convert(np.array([9, -9, 200]), ml_dtypes.int4).tolist() == [-7, 7, -8]


def test_strings():
    floats = np.array([0.1, 2, NAN, -INF], np.float32)
    assert convert(floats, object).tolist() == ["0.1", "2", "NaN", "-INF"]
    np.testing.assert_array_equal(convert(np.array(["1e-1", "2", "nan", "-Inf"], object), np.float32), floats)
    assert convert(np.array([str(2**60 + 1), "-100.5"], object), np.int64).tolist() == [2**60 + 1, -100]
    with pytest.raises(opruntime.Error, match="not a number"):
        run(lambda b, x: b.Cast(x, to=np.float32), np.array(["Hello"], object))


def test_the_gradient_has_the_inputs_dtype():
    (dx,) = gradients(lambda b, x: b.Cast(x, to=np.float64) * 3, np.ones(2, np.float16))
    np.testing.assert_array_equal(dx, np.full(2, 3, np.float16), strict=True)


def test_bit_cast_needs_equal_widths():
    assert run(lambda b, x: b.BitCast(x, to=np.int32), np.ones(1, np.float32)).tolist() == [0x3F800000]
    with pytest.raises(opruntime.Error, match="same number of bits"):
        run(lambda b, x: b.BitCast(x, to=ml_dtypes.int4), np.ones(1, np.int8))
