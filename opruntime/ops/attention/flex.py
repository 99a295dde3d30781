"""FlexAttention: attention whose scores and probabilities pass through the model's own subgraphs."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opruntime.errors import Error
from opruntime.ir import Builder, Graph, Parameter, TensorType, Value, register, shapes, types
from opruntime.ir.rewriting import inline
from opruntime.ir.schema import FLOATS
from opruntime.kernels.precision import accumulator
from opruntime.ops.attention.attend import check_operands, scores_of, weigh_values
from opruntime.ops.attention.heads import check_rank
from opruntime.ops.common import cast, shape_of, widen
from opruntime.ops.control.bodies import CAPTURES, retype

_MODIFIERS = ("score_mod", "prob_mod")


def _score_dtype(q: Value, softmax_precision: int | None) -> np.dtype:
    dtype = types.as_dtype(softmax_precision) if softmax_precision else accumulator(q.dtype)
    if not types.is_float(dtype):
        raise Error(f"softmax_precision must be a float type, not {dtype}")
    return dtype


def _sizes(x: Value) -> tuple[Any, ...]:
    if not x.has_rank:
        return shapes.unknown(4)
    check_rank(x, 4)
    return x.dims


def _specialise(q: Value, k: Value, v: Value, *captured: Value, captures: int, **attributes: Any) -> dict[str, Graph]:
    if len(captured) != captures:
        raise Error("it takes only Q, K and V; its subgraphs read outer values directly")
    scores = TensorType(_score_dtype(q, attributes["softmax_precision"]), (*_sizes(q)[:3], _sizes(k)[2]))
    bodies = {name: retype(attributes[name], [scores, *captured]) for name in _MODIFIERS if attributes[name]}
    for name, body in bodies.items():
        if [value.dtype for value in body.outputs] != [scores.dtype]:
            raise Error(f"its {name} must return one {scores.dtype} tensor")
        shapes.same_shape(_sizes(body.outputs[0]), body.inputs[0].dims, f"the input and output shapes of its {name}")
    return bodies


def _infer(q: Value, k: Value, v: Value, *_: Value, **__: Any) -> TensorType:
    check_operands(_sizes(q), _sizes(k), _sizes(v))
    return TensorType(q.dtype, (*_sizes(q)[:3], _sizes(v)[3]))


def _modified(b: Builder, x: Value, body: Graph | None, captured: Sequence[Value]) -> Value:
    if body is None:
        return x
    (y,) = inline(b, body, [x, *captured])
    return y if y.type == x.type else b.CheckShape(y, shape_of(b, x))


def _expand(b: Builder, q: Value, k: Value, v: Value, *captured: Value, **attributes: Any) -> Value:
    scores = scores_of(b, widen(b, q), widen(b, k), attributes["scale"])
    scores = cast(b, scores, _score_dtype(q, attributes["softmax_precision"]))
    probabilities = b.Softmax(_modified(b, scores, attributes["score_mod"], captured), axis=-1)
    return cast(b, weigh_values(b, _modified(b, probabilities, attributes["prob_mod"], captured), widen(b, v)), q.dtype)


register(
    "FlexAttention",
    domain="ai.onnx.preview",
    inputs=(*(Parameter(name, FLOATS, "T") for name in "QKV"), Parameter("captured", arity="variadic")),
    attributes={"captures": CAPTURES},
    specialise=_specialise,
    infer=_infer,
    expand=_expand,
    export=_expand,
    flops="parts",  # few runtimes know the preview domain
)
