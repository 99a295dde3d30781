"""MoE and QMoE: each token goes through the k feed-forward networks that its router scores highest.

The tokens are sorted by expert, and each expert is a branch that runs only if it has some. Its weights are constants
there, so they are packed like any others, and neither a gradient nor an export computes an expert that nothing chose.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np

from opruntime.errors import Error
from opruntime.formats.onnx.microsoft.signature import Unsupported, translation
from opruntime.ir import Builder, Value, own_operator, shapes
from opruntime.ir.types import INT64
from opruntime.ops.common import cast, shape_of
from opruntime.ops.control.bodies import close
from opruntime.ops.quantised.blocks import unpacked

Activation: TypeAlias = Literal["relu", "gelu", "silu", "swiglu", "identity"]
Layer: TypeAlias = Callable[[Builder, Value, int], Value]
"""(builder, rows, expert) -> the rows through one of that expert's two layers."""


@dataclass(frozen=True)
class _Activation:
    name: Activation
    fusion: int
    alpha: float
    beta: float
    limit: float | None

    def __post_init__(self) -> None:
        if self.name == "swiglu" and self.fusion != 1:
            raise Error("attribute swiglu_fusion must be 1 for swiglu, as on ONNX Runtime's CPU provider")

    @property
    def inputs_per_output(self) -> int:
        return 2 if self.name == "swiglu" else 1

    def __call__(self, b: Builder, x: Value) -> Value:
        match self.name:
            case "relu":
                return b.Relu(x)
            case "gelu":
                return b.Gelu(x, approximate="tanh")
            case "silu":
                return x * b.Sigmoid(x)
            case "swiglu":
                gate, linear = x[:, 0::2], x[:, 1::2]
                if self.limit is not None:
                    gate, linear = b.Min(gate, self.limit), b.Clip(linear, -self.limit, self.limit)
                return gate * b.Sigmoid(gate * self.alpha) * (linear + self.beta)
        return x


def _fixed_sizes(x: Value, name: str) -> list[int]:
    sizes = [size for size in x.dims if isinstance(size, int) and size]
    if x.rank != 3 or len(sizes) != 3:
        raise Error(f"{name} must have three fixed sizes")
    return sizes


def _sizes(x: Value, second: Value, values_per_element: int = 1) -> tuple[int, int, int]:
    """The numbers of experts, of a token's features, and of an expert's hidden units.

    Early files declare the weights with their last two axes swapped, and store them in the same order as later ones.
    """
    experts, rows, columns = _fixed_sizes(second, "fc2_experts_weights")
    features = x.dims[-1] if x.has_rank and x.rank and isinstance(x.dims[-1], int) else rows
    return experts, features, rows * columns * values_per_element // max(features, 1)


def _each_expert(b: Builder, x: Value | None, experts: int, *shape: int) -> Sequence[Any]:
    """Views of the parts of x, each of this shape."""
    if x is None:
        return [None] * experts
    shapes.same_size(x.dims[0] if x.rank else 1, experts, f"the first size of {x.name!r} and the number of experts")
    rows = b.Reshape(x, [experts * shape[0], *shape[1:]])
    return [rows] if experts == 1 else b.Split(rows, num_outputs=experts, axis=0, outputs=experts)


def _with_bias(b: Builder, product: Layer, bias: Value | None, experts: int, columns: int) -> Layer:
    biases = _each_expert(b, bias, experts, columns)
    return product if bias is None else lambda b, rows, expert: b.Add(product(b, rows, expert), biases[expert])


def _choose(b: Builder, scores: Value, experts: int, k: int) -> Value:
    """Each token's experts. Of two with the same score ONNX Runtime takes the later, and TopK the earlier."""
    if not 1 <= k <= experts:
        raise Error(f"attribute k must be from 1 to the number of experts, {experts}, not {k}")
    _, places = b.TopK(b.Reshape(scores, [-1, experts])[:, ::-1], [k])
    return experts - 1 - places


def _pick(b: Builder, scores: Value, chosen: Value, experts: int) -> Value:
    return b.GatherElements(b.Reshape(scores, [-1, experts]), chosen, axis=1)


def _normalised(b: Builder, shares: Value) -> Value:
    total = b.ReduceSum(shares, [1])
    return b.Where(b.Equal(total, 0), 0, shares / b.Where(b.Equal(total, 0), 1, total))


def _mixture(b: Builder, x: Value, chosen: Value, shares: Value, experts: int, features: int, network: Layer) -> Value:
    k, routes = chosen.dims[1], b.Reshape(chosen, [-1])
    tokens = b.Reshape(x, [-1, features])
    shapes.same_size(tokens.dims[0], chosen.dims[0], "the numbers of tokens and of rows in router_probs")
    _, order = b.TopK(routes, b.Shape(routes), largest=0)
    counts = b.ReduceSum(cast(b, b.Equal(b.Unsqueeze(routes, [1]), np.arange(experts)), INT64), [0], keepdims=0)
    queues = b.Split(b.Gather(tokens, order / k), counts, axis=0, outputs=experts)

    results = []
    for expert, rows in enumerate([queues] if experts == 1 else queues):
        busy, idle = b.subgraph("expert"), b.subgraph("idle")
        branches = {
            "then_branch": close(busy, [network(busy, busy.adopt(rows), expert)]),
            "else_branch": close(idle, [idle.Identity(rows)]),
        }
        results.append(b.If(b.Greater(b.Size(rows), 0), **branches))

    # A sequence, since a plan for Concat would assume that none of them is empty.
    in_order = b.ConcatFromSequence(b.SequenceConstruct(*results), axis=0)
    _, places = b.TopK(order, b.Shape(order), largest=0)
    outputs = b.Gather(in_order, b.Reshape(places, [-1, k]))
    return b.Reshape(b.ReduceSum(outputs * b.Unsqueeze(shares, [2]), [1], keepdims=0), shape_of(b, x), allowzero=1)


@translation("MoE")
def _moe(
    b: Builder,
    input: Value,
    router_probs: Value,
    fc1_experts_weights: Value,
    fc1_experts_bias: Value | None,
    fc2_experts_weights: Value,
    fc2_experts_bias: Value | None,
    fc3_experts_weights: Unsupported,
    fc3_experts_bias: Unsupported,
    *,
    k: int = 1,
    normalize_routing_weights: Literal[0, 1] = 0,
    activation_type: Activation = "relu",
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    swiglu_fusion: Literal[0, 1] = 0,
    swiglu_limit: float | None = None,
    swiglu_limit_after_activation: Literal[0] = 0,
    use_sparse_mixer: Literal[0] = 0,
) -> Value:
    activation = _Activation(activation_type, swiglu_fusion, activation_alpha, activation_beta, swiglu_limit)
    experts, features, units = _sizes(input, fc2_experts_weights)

    def layer(weights: Value, bias: Value | None, columns: int, depth: int) -> Layer:
        matrices = _each_expert(b, weights, experts, columns, depth)
        return _with_bias(b, lambda b, rows, expert: b.Gemm(rows, matrices[expert], transB=1), bias, experts, columns)

    first = layer(fc1_experts_weights, fc1_experts_bias, units * activation.inputs_per_output, features)
    second = layer(fc2_experts_weights, fc2_experts_bias, features, units)
    chosen = _choose(b, router_probs, experts, k)
    if normalize_routing_weights:
        shares = b.Softmax(_pick(b, router_probs, chosen, experts))
    else:
        shares = _pick(b, b.Softmax(router_probs), chosen, experts)
    return _mixture(b, input, chosen, shares, experts, features, _network(first, activation, second))


def _network(first: Layer, activation: _Activation, second: Layer) -> Layer:
    return lambda b, rows, expert: second(b, activation(b, first(b, rows, expert)), expert)


@translation("QMoE")
def _quantised_moe(
    b: Builder,
    input: Value,
    router_probs: Value,
    fc1_experts_weights: Value,
    fc1_scales: Value,
    fc1_experts_bias: Value | None,
    fc2_experts_weights: Value,
    fc2_scales: Value,
    fc2_experts_bias: Value | None,
    fc3_experts_weights: Unsupported,
    fc3_scales: Unsupported,
    fc3_experts_bias: Unsupported,
    fc1_zero_points: Value | None,
    fc2_zero_points: Value | None,
    fc3_zero_points: Unsupported,
    router_weights: Value | None,
    fc1_global_scale: Unsupported,
    fc2_global_scale: Unsupported,
    *,
    k: int = 1,
    normalize_routing_weights: Literal[0, 1] = 0,
    activation_type: Activation = "relu",
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    swiglu_fusion: Literal[0, 1] = 0,
    swiglu_limit: float | None = None,
    swiglu_limit_after_activation: Literal[0] = 0,
    use_sparse_mixer: Literal[0] = 0,
    quant_type: Literal["int"] = "int",
    expert_weight_bits: Literal[2, 4, 8] = 4,
    fc1_expert_weight_bits: Literal[2, 4, 8] | None = None,
    fc2_expert_weight_bits: Literal[2, 4, 8] | None = None,
    fc3_expert_weight_bits: Literal[2, 4, 8] | None = None,
    block_size: int = 0,
    weights_prepacked: Literal[-1, 0] = -1,
    accuracy_level: int = 0,
) -> Value:
    """As on ONNX Runtime's CPU provider, shares from `router_probs` are normalised whatever the attribute says."""
    activation = _Activation(activation_type, swiglu_fusion, activation_alpha, activation_beta, swiglu_limit)
    first_bits, second_bits = fc1_expert_weight_bits or expert_weight_bits, fc2_expert_weight_bits or expert_weight_bits
    if fc3_expert_weight_bits not in (None, first_bits):
        raise Error("attribute fc3_expert_weight_bits must equal the first layer's number of bits")
    experts, features, units = _sizes(input, fc2_experts_weights, 8 // second_bits)

    def layer(data: Value, scales: Value, zeros: Any, bias: Value | None, bits: int, columns: int, depth: int) -> Layer:
        in_blocks = block_size > 0 and scales.rank == 3
        if zeros is not None and not in_blocks:  # one for each column, packed along the columns
            zeros = cast(b, unpacked(b, zeros, bits, experts, columns), input.dtype)
        operands = (data, cast(b, scales, input.dtype), zeros)
        parts = list(zip(*(_each_expert(b, x, experts, columns, -1) for x in operands)))
        attributes = {
            "shape": (columns, depth),
            "bits": bits,
            "block_size": block_size if in_blocks else depth,
            "accuracy_level": 4 if accuracy_level == 4 else 0,
        }

        def product(b: Builder, rows: Value, expert: int) -> Value:
            return own_operator(b, "BlockQuantizedMatMul")(rows, *parts[expert], **attributes)

        return _with_bias(b, product, bias, experts, columns)

    columns = units * activation.inputs_per_output
    first = layer(fc1_experts_weights, fc1_scales, fc1_zero_points, fc1_experts_bias, first_bits, columns, features)
    second = layer(fc2_experts_weights, fc2_scales, fc2_zero_points, fc2_experts_bias, second_bits, features, units)
    chosen = _choose(b, router_probs, experts, k)
    shares = _pick(b, router_weights or router_probs, chosen, experts)
    if router_weights is None:
        shares = b.Softmax(shares)
    elif normalize_routing_weights:
        shares = _normalised(b, shares)
    return _mixture(b, input, chosen, shares, experts, features, _network(first, activation, second))
