"""MatMul, Gemm and GroupedMatMul."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opruntime.errors import Error
from opruntime.ir import Builder, Dim, Node, TensorType, Value, register, shapes
from opruntime.ir.types import FLOAT64, is_float
from opruntime.kernels import products
from opruntime.kernels.precision import widened
from opruntime.ops.batching import Batch, folded
from opruntime.ops.common import cast, cells, check_broadcasts, widen
from opruntime.ops.elementwise.common import scaled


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


def _batch_matmul(batch: Batch) -> Value:
    """Against a shared matrix, the examples become more rows of one product."""
    b, (left, right), ranks = batch.b, batch.inputs, [x.rank for x in batch.node.operands]
    if batch.only(0) and ranks[1] <= 2:
        return b.MatMul(left, right)
    if batch.only(1) and ranks[0] <= 2:
        y = b.MatMul(transposed(b, right) if ranks[1] > 1 else right, transposed(b, left) if ranks[0] > 1 else left)
        return transposed(b, y) if min(ranks) > 1 else y
    rank = max(*ranks, 2)
    left, right = (batch.aligned(i, rank) if batch.mapped[i] else x for i, x in enumerate(batch.inputs))
    if ranks[1] == 1:
        right = transposed(b, right)
    vector_axes = [axis for axis, own in zip((-2, -1), ranks) if own == 1]
    return b.Squeeze(b.MatMul(left, right), vector_axes) if vector_axes else b.MatMul(left, right)


def _outer_product(b: Builder, node: Node, left: Value, right: Value) -> Value | None:
    """A column times a row, as in one example's weight gradient, needs no packing and fuses with what follows."""
    is_outer = all(x.has_rank and x.rank > 1 for x in (left, right)) and left.dims[-1] == right.dims[-2] == 1
    return b.Mul(left, right) if is_outer and is_float(left.dtype) else None


def product_flops(node: Node) -> Dim:
    """For a node whose first input is the left matrix."""
    left = node.operands[0]
    return 2 * cells(node.output) * (cells(left, 0, 1) if node.attrs.get("transA") else cells(left, -1))


register(
    "MatMul",
    numpy="matmul",
    infer=lambda left, right: TensorType(left.dtype, product_shape(left.dims, right.dims)),
    kernel=_matmul,
    gradient=_matmul_gradient,
    broadcasts=True,
    batch=_batch_matmul,
    simplify=_outer_product,
    weights=(0, 1),
    flops=product_flops,
)


# Gemm


def _gemm_shape(left: Sequence[Dim], right: Sequence[Dim], bias: Sequence[Dim], attrs: Any) -> tuple[Dim, ...]:
    if len(right) != 2:
        raise Error("B must be a matrix")
    left = (*left[:-2], *left[-2:][::-1]) if attrs["transA"] else left
    shape = product_shape(left, right[::-1] if attrs["transB"] else right)
    check_broadcasts(bias if attrs["beta"] else (), shape, "C")
    return shape


def _infer_gemm(left: Value, right: Value, bias: Value | None = None, **attrs: Any) -> TensorType:
    if not left.has_rank:
        return TensorType(left.dtype, None)
    matrix = right.dims if right.has_rank else shapes.unknown(2)
    return TensorType(left.dtype, _gemm_shape(left.dims, matrix, bias.dims if bias and bias.has_rank else (), attrs))


def _scales_integers(dtype: np.dtype, attrs: Any) -> bool:
    """Whether the factors are whole numbers that an integer Gemm can apply exactly."""
    limits = np.iinfo(dtype)
    return all(attrs[name].is_integer() and limits.min <= attrs[name] <= limits.max for name in ("alpha", "beta"))


@widened
def _gemm(left: np.ndarray, right: np.ndarray, bias: np.ndarray | None = None, **attrs: Any) -> np.ndarray:
    _gemm_shape(left.shape, right.shape, () if bias is None else bias.shape, attrs)
    number = int if not is_float(left.dtype) and _scales_integers(left.dtype, attrs) else float
    flipped = left.swapaxes(-1, -2) if attrs["transA"] and left.ndim > 1 else left
    y = scaled(products.matmul(flipped, right.T if attrs["transB"] else right), number(attrs["alpha"]))
    if bias is not None and attrs["beta"] != 0:
        y = np.add(y, scaled(bias, number(attrs["beta"])), out=y if is_float(y.dtype) else None)
    return y.astype(left.dtype, copy=False)


def _flipped(b: Builder, x: Value, flip: int) -> Value:
    return transposed(b, x) if flip and x.rank > 1 else x


def _expand_gemm(b: Builder, left: Value, right: Value, bias: Value | None = None, **attrs: Any) -> Value:
    right = b.Transpose(right, perm=[1, 0]) if attrs["transB"] else right
    terms = [widen(b, _flipped(b, left, attrs["transA"])) @ widen(b, right)]
    if bias is not None and attrs["beta"] != 0:
        terms.append(widen(b, bias))
    if not is_float(left.dtype) and not _scales_integers(left.dtype, attrs):
        terms = [cast(b, term, FLOAT64) for term in terms]
    y = scaled(terms[0], attrs["alpha"])
    return cast(b, y + scaled(terms[1], attrs["beta"]) if len(terms) > 1 else y, left.dtype)


def _export_gemm(b: Builder, left: Value, right: Value, bias: Value | None = None, **attrs: Any) -> Value | None:
    """Before opset 29, A has to be a matrix."""
    may_stay = left.rank == 2 if left.has_rank else attrs["transA"]  # a Transpose cannot be written without the rank
    return None if may_stay else _expand_gemm(b, left, right, bias, **attrs)


def _gemm_gradient(b: Builder, node: Node, dy: Value, wanted: Sequence[bool]) -> list[Value | None]:
    left, right = node.operands[:2]
    alpha, flip_left, flip_right = node.attrs["alpha"], node.attrs["transA"], node.attrs["transB"]
    d_left = d_right = None
    if wanted[0]:
        d_left = _flipped(b, b.Gemm(dy, right, alpha=alpha, transB=int(not flip_right)), flip_left)
    if wanted[1]:
        factors = _as_rows(b, _flipped(b, left, flip_left)), _as_rows(b, dy)
        d_right = b.Gemm(*(factors[::-1] if flip_right else factors), alpha=alpha, transA=1)
    return [d_left, d_right, scaled(dy, node.attrs["beta"])]


register(
    "Gemm",
    infer=_infer_gemm,
    kernel=_gemm,
    expand=_expand_gemm,
    export=_export_gemm,
    gradient=_gemm_gradient,
    broadcasts=True,
    weights=(0, 1, 2),
    flops=product_flops,
)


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


def _export_grouped(b: Builder, x: Value, weights: Value, groups: Value, bias: Any = None, *, transB: int) -> Value:
    """For runtimes without opset 29: every row meets every group, and the chosen results are picked out."""
    every = b.Transpose(x @ (b.Transpose(weights, perm=[0, 2, 1]) if transB else weights), perm=[1, 0, 2])
    y = b.GatherND(every, b.Unsqueeze(cast(b, groups, np.int64), [2]), batch_dims=1)
    return y if bias is None else y + b.Gather(bias, groups)


register(
    "GroupedMatMul",
    infer=_infer_grouped,
    kernel=_grouped,
    gradient=_grouped_gradient,
    export=_export_grouped,
    batch=folded((0, 2)),
)
