"""Products whose operands lie or are sized so that they take a kernel of their own."""

import numpy as np
import pytest

from opruntime.codegen.kinds.tile import choose_tile
from opruntime.codegen.kinds.transposed_product import TransposedProduct, TransposedProductSchedule
from opruntime.codegen.machine import Machine
from opruntime.lowering import optimisations
from tests.support import assert_tiers_agree, kernels_and_result, normal


@pytest.mark.parametrize(
    ("depth", "rows", "columns"), [(5, 3, 2), (5, 67, 2), (700, 203, 50), (33, 7, 300), (33, 65, 300)]
)
def test_a_left_operand_that_lies_by_columns(monkeypatch, depth, rows, columns):
    monkeypatch.setattr(optimisations, "UNPACKED_OPERANDS", rows > 64)  # it would take the products of few rows
    a, b = normal(depth, rows, dtype=np.float32), normal(depth, columns, dtype=np.float32)
    kernels, result = kernels_and_result(lambda builder, a, b: builder.Transpose(a) @ b, a, b)
    assert isinstance(kernels[-1], TransposedProduct)
    np.testing.assert_allclose(result, a.T.astype(np.float64) @ b, atol=1e-5 * depth**0.5)


@pytest.mark.parametrize("columns", [3, 34, 48])
def test_a_shallow_product_gives_the_same_bits_from_its_registers(monkeypatch, columns):
    x, w = normal(45, 5, dtype=np.float32), normal(5, columns, dtype=np.float32)
    (inlined,), result = kernels_and_result(lambda b, x: b.Relu(b.Reshape(x, [-1, 5]) @ w + w[0]), x)
    monkeypatch.setattr(optimisations, "INLINED_TILES", False)
    (called,), other = kernels_and_result(lambda b, x: b.Relu(b.Reshape(x, [-1, 5]) @ w + w[0]), x)
    assert inlined.inlines_tile and not called.inlines_tile
    np.testing.assert_allclose(result, np.maximum(x.astype(np.float64) @ w + w[0], 0), atol=1e-5)
    np.testing.assert_array_equal(result, other)


@pytest.mark.parametrize(("rows", "columns"), [(256, 64), (128, 512), (384, 1536)])
@pytest.mark.parametrize("threads", [2, 16])
def test_a_copied_operand_serves_several_panels_and_every_thread_has_a_task(rows, columns, threads):
    avx2 = Machine("x86_64", "x86-64-v3", frozenset({"avx2", "fma"}))
    tile = choose_tile(avx2, np.dtype(np.float32), columns)
    sizes = {"batch": 1, "rows": rows, "taps": 1, "depth": 3000, "columns": columns, "a_step": rows}
    cut = TransposedProductSchedule(tile=tile, epilogue_cycles=2, **sizes).cut(avx2, threads)
    assert cut.group >= 4 and cut.tasks >= threads


def turned(builder, x):
    return builder.Transpose(x, perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2])


@pytest.mark.parametrize(
    ("left", "right", "flips", "kinds"),
    [
        ((1, 70), (70, 53), "", ["Loops"]),
        ((5, 1, 70), (5, 53, 70), "b", ["Loops"]),
        ((70, 130), (70, 1), "a", ["Loops"]),
        ((2, 131), (131, 53), "", ["UnpackedProduct"]),
        ((2, 1, 17, 230), (3, 230, 200), "", ["UnpackedProduct"]),
        ((9, 5), (9, 7), "a", ["UnpackedProduct"]),
        ((3, 2, 70), (53, 70), "b", ["Pack", "Product", "Transpose"]),
        ((2, 3, 200), (2, 41, 200), "b", ["Product", "Transpose"]),
    ],
)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_few_rows_do_not_pack_a_large_operand(generated, left, right, flips, kinds, dtype):
    def product(builder, a, b):
        return (turned(builder, a) if "a" in flips else a) @ (turned(builder, b) if "b" in flips else b)

    a, b = normal(*left, dtype=dtype), normal(*right, dtype=dtype, seed=1)
    assert_tiers_agree(lambda *operands: operands[0].Relu(product(*operands)), a, b)
    found = [type(kernel).__name__ for kernel in kernels_and_result(product, a, b)[0]]
    assert found in (kinds, ["Pack", *kinds]) if "Product" in kinds else found == kinds


@pytest.mark.parametrize(("depth", "columns"), [(203, 3), (200, 4), (259, 7)])
def test_a_long_sum_into_a_few_columns(generated, depth, columns):
    w = normal(depth, columns, dtype=np.float32)
    assert_tiers_agree(lambda b, x: b.Tanh(x @ w * 0.1), normal(23, depth, dtype=np.float32))
