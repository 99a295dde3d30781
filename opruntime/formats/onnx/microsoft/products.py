"""Products with a transpose, a scale or an activation fused in, on floats and on quantised values."""

from typing import Any, Literal

import numpy as np

from opruntime.errors import Error
from opruntime.formats.onnx.microsoft.signature import translation
from opruntime.formats.onnx.upgrades import Call
from opruntime.ir import Builder, Value
from opruntime.ir.types import FLOAT32
from opruntime.ops.common import cast, widen
from opruntime.ops.math.matmul import transposed

# The activations that can be fused, each with its attributes in the order of `activation_params`.
_ACTIVATIONS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("Relu", "Sigmoid", "Tanh", "Softplus", "Softsign", "HardSwish"), ()),
    **dict.fromkeys(("LeakyRelu", "Elu", "Celu", "ThresholdedRelu"), ("alpha",)),
    **dict.fromkeys(("HardSigmoid", "ScaledTanh", "ParametricSoftplus"), ("alpha", "beta")),
    "Selu": ("alpha", "gamma"),
    "Clip": ("min", "max"),
}
_OPSET_OF_CLIP_ATTRIBUTES = 6


def _parameter_names(activation: str | None) -> tuple[str, ...]:
    if activation and activation not in _ACTIVATIONS:
        raise Error(f"attribute activation must be one of {', '.join(_ACTIVATIONS)}, not {activation!r}")
    return _ACTIVATIONS.get(activation or "", ())


def _activated(b: Builder, x: Value, activation: str | None, parameters: dict[str, float]) -> Value:
    return Call("", activation, _OPSET_OF_CLIP_ATTRIBUTES, [x], parameters, 1).build(b)[0] if activation else x


@translation("FusedConv", like="Conv")
def _fused_conv(
    b: Builder,
    X: Value,
    W: Value,
    B: Value | None,
    Z: Value | None,
    *,
    activation: str | None = None,
    activation_params: tuple[float, ...] = (),
    **attributes: Any,
) -> Value:
    names = _parameter_names(activation)
    if len(activation_params) != len(names):
        raise Error(f"activation_params must have {len(names)} entries for {activation}, not {len(activation_params)}")
    y = b.Conv(X, W, B, **attributes)
    return _activated(b, y if Z is None else y + Z, activation, dict(zip(names, activation_params)))


@translation("FusedGemm", like="Gemm")
def _fused_gemm(
    b: Builder,
    A: Value,
    B: Value,
    C: Value | None,
    *,
    activation: str | None = None,
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    **attributes: Any,
) -> Value:
    given = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    parameters = {name: value for name, value in given.items() if value is not None}
    if unused := sorted(parameters.keys() - set(_parameter_names(activation))):
        raise Error(f"attribute activation_{unused[0]} means nothing to the activation {activation}")
    return _activated(b, b.Gemm(A, B, C, **attributes), activation, parameters)


def _oriented(b: Builder, x: Value, transpose: int, transpose_batch: int) -> Value:
    """With `transpose_batch`, the matrices' rows are x's first axis."""
    if transpose_batch:
        if x.rank < 3:
            raise Error("transBatchA and transBatchB need inputs of at least three axes")
        x = b.Transpose(x, perm=[*range(1, x.rank - 1), 0, x.rank - 1])
    if transpose and not x.has_rank:
        return b.Einsum(x, equation="...ij->...ji")
    return transposed(b, x) if transpose and x.rank > 1 else x


@translation("FusedMatMul", "TransposeMatMul")
def _fused_matmul(
    b: Builder,
    A: Value,
    B: Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    product = _oriented(b, A, transA, transBatchA) @ _oriented(b, B, transB, transBatchB)
    return product if alpha == 1 else product * alpha


@translation("MatMulInteger16")
def _matmul_integer16(b: Builder, A: Value, B: Value) -> Value:
    dtype = np.uint32 if A.dtype == B.dtype == np.uint16 else np.int32
    return cast(b, A, dtype) @ cast(b, B, dtype)


@translation("MatMulIntegerToFloat")
def _matmul_integer_to_float(
    b: Builder,
    A: Value,
    B: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero_point: Value | None,
    b_zero_point: Value | None,
    bias: Value | None,
) -> Value:
    sums = cast(b, b.MatMulInteger(A, B, a_zero_point, b_zero_point), FLOAT32)
    y = sums * (widen(b, a_scale) * widen(b, b_scale))
    return cast(b, y if bias is None else y + widen(b, bias), a_scale.dtype)


@translation("DynamicQuantizeMatMul")
def _dynamic_quantize_matmul(
    b: Builder, A: Value, B: Value, b_scale: Value, b_zero_point: Value | None, bias: Value | None
) -> Value:
    quantised, scale, zero_point = b.DynamicQuantizeLinear(A)
    return _matmul_integer_to_float(b, quantised, B, scale, b_scale, zero_point, b_zero_point, bias)


@translation("QGemm")
def _qgemm(
    b: Builder,
    A: Value,
    a_scale: Value,
    a_zero_point: Value,
    B: Value,
    b_scale: Value,
    b_zero_point: Value | None,
    C: Value | None,
    y_scale: Value | None,
    y_zero_point: Value | None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    """C is in the units of the integer sums, so alpha scales it too."""
    left, right = (b.Transpose(x, perm=[1, 0]) if flip else x for x, flip in ((A, transA), (B, transB)))
    sums = b.MatMulInteger(left, right, a_zero_point, b_zero_point)
    total, scale = cast(b, sums if C is None else sums + C, FLOAT32), a_scale * alpha * b_scale
    if y_scale is None and y_zero_point is None:
        return total * scale
    if y_scale is None or y_zero_point is None:
        raise Error("y_scale and y_zero_point must be given together")
    return b.QuantizeLinear(total * (scale / y_scale), np.array(1, FLOAT32), y_zero_point)


@translation("CDist")
def _distances(b: Builder, A: Value, B: Value, *, metric: Literal["sqeuclidean", "euclidean"] = "sqeuclidean") -> Value:
    """|a|² + |b|² - 2ab needs no tensor of all the differences, but may round to just under zero."""
    lengths = b.ReduceSumSquare(A, [1]) + b.ReduceSumSquare(B, [1], keepdims=0)
    squares = b.Relu(b.Gemm(A, B, lengths, alpha=-2.0, transB=1))
    return b.Sqrt(squares) if metric == "euclidean" else squares
