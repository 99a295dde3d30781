"""Activations that expand into elementwise primitives. Relu, Sigmoid and Tanh are primitives themselves.

A kernel is given where the expansion would lose digits or make many passes over memory, and a gradient where the
expansion's would overflow, or take the other side of a kink than PyTorch does.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from opruntime.errors import Error
from opruntime.ir import Attribute, Builder, Node, TensorType, Type, Value, register, shapes
from opruntime.ir.types import FLOAT64, is_float
from opruntime.kernels.elementwise import formula, sigmoid
from opruntime.ops.axes import elementwise
from opruntime.ops.batching import leading
from opruntime.ops.common import cast, check_broadcasts, same_type, widen
from opruntime.ops.elementwise.common import in_float32, scaled, unary_gradient


def _activation(
    name: str,
    expand: Callable[..., Value],
    kernel: Callable[..., Any] | None = None,
    slope: Callable[..., Value] | None = None,
    **fields: Any,
) -> None:
    """`slope(builder, x, **attributes)` is the derivative."""

    def gradient(b: Builder, x: Value, y: Value, dy: Value, **attributes: Any) -> Value:
        assert slope is not None
        return dy * in_float32(slope)(b, b.adopt(x), **attributes)

    fields.setdefault("gradient", slope and unary_gradient(gradient))
    register(
        name, infer=same_type, expand=in_float32(expand), kernel=kernel and formula(kernel), axes=elementwise, **fields
    )


# Straight pieces


def _leaky(x: np.ndarray, alpha: Any) -> np.ndarray:
    if not np.isfinite(alpha).all():
        return np.where(x > 0, x, alpha * x)
    return np.maximum(x, 0) + alpha * np.minimum(x, 0)  # several times faster than np.where on mixed signs


def _leaky_gradient(b: Builder, x: Value, y: Value, dy: Value, alpha: Any) -> Value:
    return b.Where(b.Greater(x, 0), dy, b.Mul(dy, alpha))


def _infer_prelu(x: Value, slope: Value) -> Type:
    if x.has_rank and slope.has_rank:
        check_broadcasts(slope.dims, x.dims, "slope")
    return x.type


def _prelu(x: np.ndarray, slope: np.ndarray) -> np.ndarray:
    check_broadcasts(slope.shape, x.shape, "slope")
    return formula(_leaky)(x, slope)


def _prelu_gradient(b: Builder, node: Node, dy: Value) -> tuple[Value, Value]:
    x, slope = node.operands
    return _leaky_gradient(b, x, node.output, dy, slope), b.Where(b.Greater(x, 0), 0, b.Mul(dy, x))


def _expand_shrink(b: Builder, x: Value, *, bias: float, lambd: float) -> Value:
    real = x if is_float(x.dtype) else cast(b, x, FLOAT64)
    return cast(b, b.Where(real < -lambd, real + bias, b.Where(real > lambd, real - bias, 0)), x.dtype)


def _hard_sigmoid_gradient(b: Builder, x: Value, y: Value, dy: Value, *, alpha: float, beta: float) -> Value:
    return b.Where(b.Greater(y, 0) & b.Less(y, 1), dy * alpha, 0)


_activation(
    "LeakyRelu",
    lambda b, x, alpha: b.Where(x > 0, x, x * alpha),
    _leaky,
    gradient=unary_gradient(_leaky_gradient),
)
register(
    "PRelu",
    infer=_infer_prelu,
    kernel=_prelu,
    expand=lambda b, x, slope: b.Where(x > 0, x, x * slope),
    gradient=_prelu_gradient,
    broadcasts=True,
    axes=lambda node: dataclasses.replace(elementwise(node), broadcasts=False),
    weights=(1,),
)
_activation("ThresholdedRelu", lambda b, x, alpha: b.Where(x > alpha, x, 0))
_activation("Shrink", _expand_shrink)
_activation(
    "HardSigmoid",
    lambda b, x, alpha, beta: b.Clip(x * alpha + beta, 0, 1),
    lambda x, alpha, beta: np.clip(x * alpha + beta, 0, 1),
    gradient=unary_gradient(_hard_sigmoid_gradient),
)
_activation(
    "HardSwish",
    lambda b, x: x * b.Clip(x * (1 / 6) + 0.5, 0, 1),
    lambda x: x * np.clip(x * (1 / 6) + 0.5, 0, 1),
    lambda b, x: b.Where(x <= -3, 0, b.Where(x >= 3, 1, x * (1 / 3) + 0.5)),
)


# Exponential linear units


def _exponential_unit(name: str, coefficients: Callable[..., tuple[float, float, float]]) -> None:
    """With (gain, depth, rate) from the attributes: gain * x above zero, and depth * (exp(rate * x) - 1) below."""

    def expand(b: Builder, x: Value, **attributes: float) -> Value:
        gain, depth, rate = coefficients(**attributes)
        return b.Where(x > 0, scaled(x, gain), scaled(b.Expm1(scaled(x, rate)), depth))

    def kernel(x: np.ndarray, **attributes: float) -> np.ndarray:
        gain, depth, rate = coefficients(**attributes)
        return scaled(np.maximum(x, 0), gain) + scaled(np.expm1(scaled(np.minimum(x, 0), rate)), depth)

    def slope(b: Builder, x: Value, **attributes: float) -> Value:
        gain, depth, rate = coefficients(**attributes)
        positive = x > 0
        # Exp must not overflow on the side that is not taken, or the next derivative would be 0 * inf.
        return b.Where(positive, gain, scaled(b.Exp(scaled(b.Where(positive, 0, x), rate)), depth * rate))

    _activation(name, expand, kernel, slope)


def _celu_coefficients(alpha: float) -> tuple[float, float, float]:
    if alpha == 0:
        raise Error("alpha must not be zero")
    return 1, alpha, 1 / alpha


_exponential_unit("Elu", lambda alpha: (1, alpha, 1))
_exponential_unit("Selu", lambda alpha, gamma: (gamma, gamma * alpha, 1))
_exponential_unit("Celu", _celu_coefficients)


# Smooth ones


def _softplus(x: np.ndarray) -> np.ndarray:
    return np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))


def _swish(x: np.ndarray, alpha: float) -> np.ndarray:
    return x / (1 + np.exp(x * -alpha))


def _swish_slope(b: Builder, x: Value, alpha: float) -> Value:
    logit = scaled(x, alpha)
    gate = b.Sigmoid(logit)
    return gate * (1 + logit * (1 - gate))


def _softsign_slope(b: Builder, x: Value) -> Value:
    inverse = 1 / (1 + abs(x))
    return inverse * inverse


_activation("Softplus", lambda b, x: b.Relu(x) + b.Log1p(b.Exp(-abs(x))), _softplus, lambda b, x: b.Sigmoid(x))
_activation("Softsign", lambda b, x: x / (1 + abs(x)), slope=_softsign_slope)
_activation("Mish", lambda b, x: x * b.Tanh(b.Softplus(x)), lambda x: x * np.tanh(_softplus(x)))
_activation("Swish", lambda b, x, alpha: x * b.Sigmoid(scaled(x, alpha)), _swish, _swish_slope)


# Gelu. Its approximation (1 + tanh(u)) / 2 is written sigmoid(2u), which keeps its digits for negative x.

_APPROXIMATE = {"approximate": Attribute("string", "none", choices=("none", "tanh"))}
_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = 0.044715 * _LINEAR


def _gelu(x: np.ndarray, approximate: str) -> np.ndarray:
    if approximate == "tanh":
        return x * sigmoid(x * (x * x * _CUBIC + _LINEAR))
    import scipy.special

    return x * scipy.special.ndtr(x)


def _gelu_gate(b: Builder, x: Value, approximate: str) -> Value:
    if approximate == "tanh":
        return b.Sigmoid(x * (x * x * _CUBIC + _LINEAR))
    return b.Erf(x * math.sqrt(0.5)) * 0.5 + 0.5


def _gelu_slope(b: Builder, x: Value, approximate: str) -> Value:
    gate = _gelu_gate(b, x, approximate)
    if approximate == "tanh":
        return gate + gate * (1 - gate) * x * (x * x * (3 * _CUBIC) + _LINEAR)
    return gate + x * b.Exp(x * x * -0.5) * (1 / math.sqrt(2 * math.pi))


_activation(
    "Gelu", lambda b, x, approximate: x * _gelu_gate(b, x, approximate), _gelu, _gelu_slope, attributes=_APPROXIMATE
)


# Gated linear units


def _infer_gated(gate: Value, linear: Value, **_: Any) -> Type:
    if not (gate.has_rank and linear.has_rank):
        return gate.type if gate.has_rank else linear.type
    return TensorType(gate.dtype, shapes.same_shape(gate.dims, linear.dims, "the shapes of A and B"))


def _gated(name: str, activation: str, function: Callable[..., np.ndarray], **fields: Any) -> None:
    compute = formula(lambda gate, linear, **attributes: function(gate, **attributes) * linear)

    def kernel(gate: np.ndarray, linear: np.ndarray, **attributes: Any) -> np.ndarray:
        shapes.same_shape(gate.shape, linear.shape, "the shapes of A and B")
        return compute(gate, linear, **attributes)

    def expand(b: Builder, gate: Value, linear: Value, **attributes: Any) -> Value:
        return cast(b, getattr(b, activation)(widen(b, gate), **attributes) * widen(b, linear), gate.dtype)

    register(name, infer=_infer_gated, kernel=kernel, expand=expand, batch=leading((0, 1)), **fields)


_gated("SwiGLU", "Swish", _swish)
_gated("GeGLU", "Gelu", _gelu, attributes=_APPROXIMATE)
