"""Comparisons, If and While, as `brew` and `NetBuilder` write them.

A subnet sees only the blobs that the operator reads, under the names in its argument `names`, and only the operator's
outputs leave it.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opruntime.autodiff.sweep import through_stand_in
from opruntime.errors import Error
from opruntime.formats.caffe2.derivatives import as_outputs
from opruntime.formats.caffe2.operators.arithmetic import lined_up, one_number
from opruntime.formats.caffe2.table import MANY, STOPS, Call, Gradient, translates
from opruntime.ir import Builder, Value, types
from opruntime.ops.common import cast, zeros_like

_COMPARISONS = {
    "EQ": "Equal",
    "NE": "Equal",
    "LT": "Less",
    "LE": "LessOrEqual",
    "GT": "Greater",
    "GE": "GreaterOrEqual",
}


@translates(*_COMPARISONS, inputs=(2, 2), keeps_rank=True, gradient=STOPS)
def _compare(call: Call, left: Value, right: Value) -> Value:
    result = getattr(call.b, _COMPARISONS[call.type])(left, lined_up(call, left, right))
    return ~result if call.type == "NE" else result


def _names(call: Call, argument: str) -> list[str]:
    if argument not in call.args:
        raise Error("opruntime runs it only as its own brew and NetBuilder write it")
    return call.args.array(argument, types.STRING).tolist()


def _after(
    call: Call, b: Builder, nets: Sequence[str], blobs: Mapping[str, Value], wanted: Sequence[str]
) -> list[Value]:
    """The wanted blobs once the subnets in these arguments have run."""
    ops = [op for net in nets if net in call.args for op in call.args.net(net).op]
    return call.translate(b, ops, blobs, wanted)


def _flag(b: Builder, condition: Value) -> Value:
    return b.Reshape(cast(b, b.adopt(condition), types.BOOL), np.zeros(0, np.int64))


def _signature(op: Any) -> Gradient:
    reads = [f"x{index}" for index in range(len(op.input))] + [f"dy{index}" for index in range(len(op.output))]
    return Gradient(f"{op.type}Gradient", " ".join(reads), range(len(op.input)))


_CONTROL: dict[str, Any] = {"inputs": (0, MANY), "outputs": (1, MANY)}


@translates("If", gradient=_signature, **_CONTROL)
def _if(call: Call, *inputs: Value) -> Any:
    blobs, branches = dict(zip(_names(call, "names"), inputs)), {}
    for side in ("then", "else"):
        inner = call.b.subgraph(side)
        branches[f"{side}_branch"] = inner.finish(_after(call, inner, [f"{side}_net"], blobs, _names(call, "results")))
    return call.b.If(_flag(call.b, one_number(call, blobs[call.args.text("condition")])), **branches)


@translates("While", gradient=_signature, **_CONTROL)
def _while(call: Call, *inputs: Value) -> Any:
    """The condition's net runs before every round, and once more at the end."""
    b, blobs, results = call.b, dict(zip(_names(call, "names"), inputs)), _names(call, "results")
    wanted = [call.args.text("condition"), *results]
    condition, *initial = _after(call, b, ["cond_net"], blobs, wanted)
    body = b.subgraph()
    body.input(body.unique_name("round"), np.int64, [])
    body.input(body.unique_name("goes_on"), np.bool_, [])
    blobs |= {blob: body.input(body.unique_name(blob), x.type) for blob, x in zip(results, initial)}
    goes_on, *carried = _after(call, body, ["loop_net", "cond_net"], blobs, wanted)
    return b.Loop(None, _flag(b, condition), *initial, body=body.finish([_flag(body, goes_on), *carried]))


@translates("IfGradient", "WhileGradient", **_CONTROL)
def _gradient(call: Call, *given: Value) -> list[Value]:
    b, forward, count = call.b, _if if call.type == "IfGradient" else _while, len(_names(call, "names"))
    inputs, results = given[:count], as_outputs(forward(call, *given[:count]))
    floats = [position for position, y in enumerate(results) if types.is_float(y.dtype)]

    def build(*values: Value) -> tuple[Value, ...]:
        outputs = as_outputs(forward(call, *values))
        return tuple(outputs[position] for position in floats)

    seeds = [given[count + position] for position in floats]
    found = through_stand_in(b, build, inputs, seeds, [types.is_float(x.dtype) for x in inputs])
    return [gradient or zeros_like(b, x) for gradient, x in zip(found, inputs)]
