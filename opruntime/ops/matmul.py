"""MatMul, Gemm and GroupedMatMul."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opruntime.errors import Error
from opruntime.ir import Builder, Dim, Node, TensorType, Value, dims, register, shapes
from opruntime.ir.types import FLOAT64, is_float
from opruntime.kernels import products
from opruntime.ops.common import cast
from opruntime.ops.elementwise import widen


def transposed(b: Builder, x: Value) -> Value:
    """x with its last two axes swapped."""
    return b.Transpose(x, perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2])


# MatMul


def product_shape(left: Sequence[Dim], right: Sequence[Dim]) -> tuple[Dim, ...]:
    if not left or not right:
        raise Error("a matrix product takes no scalars")
    shapes.same_size(left[-1], right[-2 if len(right) > 1 else 0], "the inner sizes")
    columns = right[-1:] if len(right) > 1 else ()
    return (*shapes.broadcast(left[:-2], right[:-2]), *left[-2:-1], *columns)


def _matmul(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    if not left.ndim or right.ndim < 2 or left.shape[-1] != right.shape[-2]:
        product_shape(left.shape, right.shape)
    return products.matmul(left, right)


def _as_rows(b: Builder, x: Value) -> Value:
    return x if x.has_rank and x.rank == 2 else b.Flatten(x, axis=-1)


def _matmul_gradient(b: Builder, node: Node, dy: Value, wanted: Sequence[bool]) -> list[Value | None]:
    left, right = node.operands
    if right.rank == 2:
        # One product over all rows: a product for each batch entry would have to be stored and then summed.
        return [
            b.MatMul(dy, transposed(b, right)) if wanted[0] else None,
            b.MatMul(b.Transpose(_as_rows(b, left), perm=[1, 0]), _as_rows(b, dy)) if wanted[1] else None,
        ]
    is_column = right.rank == 1
    if is_column:
        right, dy = b.Unsqueeze(right, [-1]), b.Unsqueeze(dy, [-1])
    if left.rank == 1:
        left, dy = b.Unsqueeze(left, [0]), b.Unsqueeze(dy, [-2])
    d_left = b.MatMul(dy, transposed(b, right)) if wanted[0] else None
    d_right = b.MatMul(transposed(b, left), dy) if wanted[1] else None
    return [d_left, b.Squeeze(d_right, [-1]) if d_right and is_column else d_right]


register(
    "MatMul",
    infer=lambda left, right: TensorType(left.dtype, product_shape(left.dims, right.dims)),
    kernel=_matmul,
    gradient=_matmul_gradient,
    broadcasts=True,
)


# Gemm


def _gemm_shape(left: Sequence[Dim], right: Sequence[Dim], bias: Sequence[Dim], attrs: Any) -> tuple[Dim, ...]:
    if len(left) != 2 or len(right) != 2:
        raise Error("A and B must be matrices")
    shape = product_shape(left[::-1] if attrs["transA"] else left, right[::-1] if attrs["transB"] else right)
    if len(bias) > 2 or any(dims.differ(c, 1) and dims.differ(c, y) for c, y in zip(bias[::-1], shape[::-1])):
        raise Error(f"C must broadcast to the product's shape {shapes.describe(shape)}")
    return shape


def _infer_gemm(left: Value, right: Value, bias: Value | None = None, **attrs: Any) -> TensorType:
    matrices = [x.dims if x.has_rank else shapes.unknown(2) for x in (left, right)]
    return TensorType(left.dtype, _gemm_shape(*matrices, bias.dims if bias and bias.has_rank else (), attrs))  # type: ignore[call-arg]


def _scaled(x: Any, factor: float) -> Any:
    return x if factor == 1 else x * factor


def _expand_gemm(b: Builder, left: Value, right: Value, bias: Value | None = None, **attrs: Any) -> Value:
    alpha, beta = attrs["alpha"], attrs["beta"]
    pairs = (left, attrs["transA"]), (right, attrs["transB"])
    terms = [b.MatMul(*(widen(b, b.Transpose(x, perm=[1, 0]) if flip else x) for x, flip in pairs))]
    if bias is not None and beta != 0:
        terms.append(widen(b, bias))
    if not is_float(left.dtype) and not all(factor.is_integer() and factor >= 0 for factor in (alpha, beta)):
        terms = [cast(b, term, FLOAT64) for term in terms]
    y = _scaled(terms[0], alpha)
    return cast(b, y + _scaled(terms[1], beta) if len(terms) > 1 else y, left.dtype)


def _gemm_gradient(b: Builder, node: Node, dy: Value, wanted: Sequence[bool]) -> list[Value | None]:
    left, right = node.inputs[:2]
    alpha, flip_left, flip_right = node.attrs["alpha"], node.attrs["transA"], node.attrs["transB"]

    def product(p: Any, flip_p: int, q: Any, flip_q: int, flip_result: int) -> Value:
        if flip_result:
            p, flip_p, q, flip_q = q, not flip_q, p, not flip_p
        return b.Gemm(p, q, alpha=alpha, transA=int(flip_p), transB=int(flip_q))

    return [
        product(dy, False, right, not flip_right, flip_left) if wanted[0] else None,
        product(left, not flip_left, dy, False, flip_right) if wanted[1] else None,
        _scaled(dy, node.attrs["beta"]),
    ]


register("Gemm", infer=_infer_gemm, expand=_expand_gemm, gradient=_gemm_gradient, broadcasts=True)


# GroupedMatMul


def _grouped_shape(x: Any, weights: Any, groups: Any, bias: Any, transB: int) -> tuple[Dim, ...]:
    if (len(x), len(weights), len(groups)) != (2, 3, 2):
        raise Error("input, weights and group_indices must have ranks 2, 3 and 2")
    inner, columns = weights[:0:-1] if transB else weights[1:]
    shapes.same_size(x[1], inner, "the inner sizes")
    if bias is not None:
        shapes.same_shape(bias, (weights[0], columns), "the bias's shape and [groups, columns]")
    return shapes.same_size(x[0], groups[0], "the rows of input and of group_indices"), groups[1], columns


def _infer_grouped(x: Value, weights: Value, groups: Value, bias: Value | None = None, *, transB: int) -> TensorType:
    return TensorType(x.dtype, _grouped_shape(x.dims, weights.dims, groups.dims, bias and bias.dims, transB))


def _grouped(x: np.ndarray, weights: np.ndarray, groups: np.ndarray, bias: Any = None, *, transB: int) -> np.ndarray:
    _grouped_shape(x.shape, weights.shape, groups.shape, None if bias is None else bias.shape, transB)
    if np.any((groups < 0) | (groups >= len(weights))):
        raise Error(f"group_indices must lie in [0, {len(weights)})")
    return products.grouped_matmul(x, weights.swapaxes(1, 2) if transB else weights, groups, bias)


def _grouped_gradient(b: Builder, node: Node, dy: Value) -> list[Value | None]:
    """dy is routed to its groups, with zeros elsewhere, which leaves ordinary batched products."""
    x, weights, groups = node.operands[:3]
    every_group = b.Range(0, b.Shape(weights)[0], 1)
    chosen = b.Equal(b.Unsqueeze(cast(b, groups, np.int64), [1]), b.Unsqueeze(every_group, [1]))
    routed = b.Transpose(cast(b, chosen, dy.dtype) @ dy, perm=[1, 0, 2])
    if node.attrs["transB"]:
        dx, d_weights = routed @ weights, transposed(b, routed) @ x
    else:
        dx, d_weights = routed @ transposed(b, weights), transposed(b, x) @ routed
    return [b.ReduceSum(dx, [0], keepdims=0), d_weights, None, b.ReduceSum(routed, [1], keepdims=0)]


register("GroupedMatMul", infer=_infer_grouped, kernel=_grouped, gradient=_grouped_gradient)
