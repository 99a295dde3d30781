"""GELU and its kin."""

from opruntime.formats.onnx.microsoft.signature import translation
from opruntime.ir import Builder, Value


@translation("Gelu")
def _gelu(b: Builder, x: Value) -> Value:
    return b.Gelu(x)


@translation("BiasGelu")
def _bias_gelu(b: Builder, x: Value, bias: Value) -> Value:
    return b.Gelu(x + bias)


@translation("FastGelu")
def _fast_gelu(b: Builder, x: Value, bias: Value | None) -> Value:
    return b.Gelu(x if bias is None else x + bias, approximate="tanh")


@translation("QuickGelu")
def _quick_gelu(b: Builder, x: Value, *, alpha: float = 1.702) -> Value:
    return x * b.Sigmoid(x if alpha == 1 else x * alpha)
