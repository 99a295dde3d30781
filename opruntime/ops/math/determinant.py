"""Det, and the matrix of cofactors that is its gradient, singular matrices included."""

from collections.abc import Sequence

import numpy as np

from opruntime.errors import Error
from opruntime.ir import Builder, Dim, Node, Parameter, Schema, TensorType, Value, register, shapes
from opruntime.ir.schema import FLOATS
from opruntime.kernels import blas
from opruntime.ops.batching import leading
from opruntime.ops.common import cast


def _batch_shape(shape: Sequence[Dim]) -> Sequence[Dim]:
    if len(shape) < 2:
        raise Error("it takes square matrices, so it needs two axes or more")
    shapes.same_size(shape[-2], shape[-1], "the last two sizes")
    return shape[:-2]


def _det(x: np.ndarray) -> np.ndarray:
    _batch_shape(x.shape)
    with blas.single_threaded():
        return np.asarray(np.linalg.det(x.astype(np.float64)), x.dtype)


register(
    "Det",
    infer=lambda x: TensorType(x.dtype, _batch_shape(x.dims)),
    kernel=_det,
    gradient=lambda b, node, dy: b.Unsqueeze(dy, [-2, -1]) * b.Cofactors(node.inputs[0]),
    batch=leading(),
)


def _cofactors(x: np.ndarray) -> np.ndarray:
    """From the singular values, each replaced by the product of the others: that needs no inverse."""
    _batch_shape(x.shape)
    finite = np.isfinite(x).all((-2, -1), keepdims=True)
    with blas.single_threaded():
        u, values, vt = np.linalg.svd(np.where(finite, x.astype(np.float64), 0))
        others = np.where(np.eye(x.shape[-1], dtype=bool), 1, values[..., None, :]).prod(-1)
        sign = np.sign(np.linalg.det(u) * np.linalg.det(vt))[..., None, None]
        return np.where(finite, sign * (u * others[..., None, :]) @ vt, np.nan).astype(x.dtype)


def _identity_mask(b: Builder, x: Value) -> Value:
    places = b.Range(0, b.Squeeze(b.Shape(x, start=-1), [0]), 1)
    return b.Equal(b.Unsqueeze(places, [1]), places)


def _cofactors_gradient(b: Builder, node: Node, dy: Value) -> Value:
    """Det is linear in each row, so sum(dy * cofactors) is the sum over i of Det(x with its row i taken from dy)."""
    x = node.operands[0]
    is_row = b.Unsqueeze(_identity_mask(b, x), [2])
    mixed = b.Where(is_row, b.Unsqueeze(dy, [-3]), b.Unsqueeze(x, [-3]))
    return b.ReduceSum(b.Where(is_row, 0, b.Cofactors(mixed)), [-3], keepdims=0)


def _export_cofactors(b: Builder, x: Value) -> Value:
    """Cofactor (i, j) is the determinant of x with the unit vector j for its row i."""
    identity = _identity_mask(b, x)
    units = b.Unsqueeze(cast(b, identity, x.dtype), [1])
    return b.Det(b.Where(b.Unsqueeze(identity, [1, 3]), units, b.Unsqueeze(x, [-4, -3])))


register(
    "Cofactors",
    Schema("The cofactors of square matrices: the gradient of Det.", (Parameter("X", FLOATS),), (Parameter("Y"),)),
    infer=lambda x: TensorType(x.dtype, (*_batch_shape(x.dims), *x.dims[-2:])),
    kernel=_cofactors,
    gradient=_cofactors_gradient,
    export=_export_cofactors,
    batch=leading(),
)
