"""Products and gathers on packed matrices, against a loop that dequantises one value at a time."""

import numpy as np
import pytest

import opruntime
from tests.support import assert_close, assert_differentiates, normal, run


def quantised(shape, bits=4, block_size=16, zeros=None, dtype=np.uint8, levels=None, by_columns=0, seed=0):
    """The operands and attributes of a random matrix, and its values. `zeros` is None, "packed" or "float"."""
    rng, (rows, length) = np.random.default_rng([seed, *shape]), shape
    blocks = -(-length // block_size)
    lines, each = shape[::-1] if by_columns else shape
    data = rng.integers(0, 256, (lines, -(-each * bits // 8)), np.uint8).view(dtype)
    scales = rng.uniform(-1, 1, (rows, blocks)).astype(np.float32) / 2**bits
    points = {
        None: None,
        "packed": rng.integers(0, 256, (rows, -(-blocks * bits // 8)), np.uint8).view(dtype),
        "float": rng.uniform(0, 2**bits, (rows, blocks)).astype(np.float32),
    }[zeros]

    def field(packed, position):
        value = packed[..., position * bits // 8].astype(int) >> position * bits % 8 & 2**bits - 1
        return value - (value >> bits - 1 << bits) if dtype == np.int8 else value

    matrix = np.empty(shape)
    for k in range(length):
        block, value = k // block_size, field(data[k], np.arange(rows)) if by_columns else field(data, k)
        if zeros is None:
            zero = 0 if levels or dtype == np.int8 else 2 ** (bits - 1)
        else:
            zero = points[:, block] if zeros == "float" else field(points, block)
        matrix[:, k] = ((np.float32(levels)[value] if levels else value) - zero) * scales[:, block]
    attributes = {"shape": shape, "bits": bits, "block_size": block_size, "levels": levels, "by_columns": by_columns}
    return (data, scales, points), attributes, matrix


LAYOUTS = {
    "4 bits": {},
    "2 bits, packed zeros": {"bits": 2, "zeros": "packed", "block_size": 32},
    "8 bits, float zeros": {"bits": 8, "zeros": "float", "block_size": 64},
    "signed, one block": {"bits": 8, "dtype": np.int8, "zeros": "packed", "block_size": 200},
    "odd blocks": {"block_size": 7, "zeros": "packed"},
    "signed, by columns": {"dtype": np.int8, "by_columns": 1, "zeros": "float"},
    "levels": {"levels": tuple(normal(16).tolist())},
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_products_and_gathers(kernels, layout):
    operands, attributes, matrix = quantised((37, 150), **layout)
    a, dy, indices = normal(2, 7, 150, dtype=np.float32), normal(9, 37, dtype=np.float32), np.array([[36, -37, 5]])

    def function(b, a, dy, indices):
        constants = [x if x is None else b.constant(x) for x in operands]
        return (
            b.BlockQuantizedMatMul(a, *constants, **attributes),
            b.BlockQuantizedMatMul(a[0, 0], *constants, **attributes),
            b.BlockQuantizedMatMul(dy, *constants, **attributes, transB=0),
            b.BlockQuantizedGather(indices, *constants, **attributes),
        )

    expected = [a @ matrix.T, a[0, 0] @ matrix.T, dy @ matrix, matrix[indices]]
    assert_close(run(function, a, dy, indices, kernels=kernels), expected)


def test_an_index_out_of_range(kernels):
    operands, attributes, matrix = quantised((5, 32))
    indices = np.array([5, 4, -6], np.int32)
    filled = run(
        lambda b, i: b.BlockQuantizedGather(i, *operands, **attributes, fills_outside=1), indices, kernels=kernels
    )
    assert_close(filled, [0 * matrix[0], matrix[4], 0 * matrix[0]])
    with pytest.raises(opruntime.Error, match="5"):
        run(lambda b, i: b.BlockQuantizedGather(i, *operands, **attributes), indices, kernels=kernels)


@pytest.mark.parametrize(("short", "message"), [(0, "do not hold"), (1, "scales"), (2, "zero points")])
def test_fed_operands_that_are_too_short(kernels, short, message):
    operands, attributes, _ = quantised((6, 64), zeros="packed")
    b = opruntime.Builder()
    inputs = [b.input(f"w{i}", x.dtype, [6, f"n{i}"]) for i, x in enumerate(operands)]
    graph = b.build(y=b.BlockQuantizedMatMul(normal(3, 64, dtype=np.float32), *inputs, **attributes))
    feeds = {f"w{i}": x[:, :-1] if i == short else x for i, x in enumerate(operands)}
    with pytest.raises(opruntime.Error, match=message):
        opruntime.Session(graph, kernels=kernels).run(None, feeds)


(_DATA, _SCALES, _ZEROS), _ATTRIBUTES, _ = quantised((3, 20), zeros="float")
_SCALES, _ZEROS = _SCALES.astype(np.float64), _ZEROS.astype(np.float64)

GRADIENT_CASES = {
    "product": (
        lambda b, a, s, z: b.BlockQuantizedMatMul(a, _DATA, s, z, **_ATTRIBUTES),
        normal(2, 20),
        _SCALES,
        _ZEROS,
    ),
    "gather": (lambda b, s: b.BlockQuantizedGather([2, 0, 2], _DATA, s, **_ATTRIBUTES), _SCALES),
}


@pytest.mark.parametrize("case", GRADIENT_CASES.values(), ids=GRADIENT_CASES)
def test_gradients(case):
    assert_differentiates(*case, dynamic=[False])
