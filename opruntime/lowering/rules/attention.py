"""Attend, as one launch for many rows and two for a few. Only those of a run's case have tasks."""

import math
from typing import Any

from opruntime.codegen.kinds.attention.common import AttentionArguments, most_few_rows
from opruntime.codegen.kinds.attention.few_queries import FewQueries, FewQueriesSchedule, MergeParts, partials_size
from opruntime.codegen.kinds.attention.many_queries import ManyQueries, ManyQueriesSchedule
from opruntime.ir import Node, dims
from opruntime.ir.types import FLOAT32, HALVES, INT64
from opruntime.lowering import optimisations
from opruntime.lowering.context import Lowering
from opruntime.lowering.launch import Launch
from opruntime.lowering.registry import lowers
from opruntime.lowering.views import View

_WIDEST_HEAD = 1024  # a head's columns are unrolled
_MOST_KEYS = 2**31 - 2**16


def _is_better_in_parts(node: Node) -> bool:
    ends = node.operands[0], node.output
    fits = all(x.dtype == FLOAT32 and x.has_rank and x.dims[3] in range(1, _WIDEST_HEAD + 1) for x in ends)
    return not (optimisations.ATTENTION and fits)


def _why_not(node: Node) -> str | None:
    return "its head size is open or very large" if _is_better_in_parts(node) else None


@lowers("Attend", dtypes={FLOAT32, INT64}, refuses=_why_not, expands=_is_better_in_parts)
def _attend(r: Lowering, node: Node) -> View:
    stored = [r.before_cast(value, HALVES) for value in node.operands[1:3]]  # a 16-bit cache is read as it is
    q, k, v = map(r.contiguous_last, (r.view(node.operands[0]), *stored))
    bias, starts, stops, sinks = (r.view(value) if value else None for value in map(node.input, range(3, 7)))
    (batch, heads, length, _), (_, shared_heads, keys, _) = q.dims, k.dims
    size, value_size = dims.evaluate_all([q.dims[3], node.output.dims[3]], {})
    group = heads // shared_heads
    r.require_same([heads, *k.dims], [group * shared_heads, batch, shared_heads, keys, size])
    r.require_same(v.dims, [batch, shared_heads, keys, value_size])
    r.require(r.assumptions.at_least(_MOST_KEYS, keys), "more keys than 32 bits count")

    bias_kind = "none"
    if bias is not None:
        bias = r.contiguous_last(r.broadcast(bias, [*bias.dims[:-1], keys]))
        bias = r.broadcast(bias, [batch, heads, length, keys])
        bias_kind = "shared" if bias.strides[2] == 0 and (group == 1 or bias.strides[1] == 0) else "by row"
    if sinks is not None:
        r.require_same(sinks.dims, [heads])
    y = r.allocate(FLOAT32, [batch, heads, length, value_size], order=[0, 2, 1, 3])  # as the next product reads it
    y.buffer.may_be_constant = False

    scale = node.attrs["scale"]
    form: dict[str, Any] = {
        "size": size,
        "value_size": value_size,
        "stored": (k.dtype, v.dtype),
        "scale": 1 / math.sqrt(size) if scale is None else scale,
        "softcap": node.attrs["softcap"],
        "bias": bias_kind,
        "has_starts": starts is not None,
        "has_stops": stops is not None,
        "has_sinks": sinks is not None,
        "zeros_for": node.attrs["zeros_for"],
    }
    rows, units = group * length, batch * shared_heads
    sizes: dict[str, Any] = {"units": units, "rows": rows, "keys": keys, "size": size, "value_size": value_size}
    given: dict[str, Any] = {
        **{"q": q, "k": k, "v": v, "y": y, "bias": bias, "sinks": sinks and r.dense(sinks)},
        "starts": starts and r.broadcast(starts, [batch, length]),
        "stops": stops and r.broadcast(stops, [batch, length]),
        **{"shared_heads": shared_heads, "group": group, "rows": rows, "keys": keys},
    }
    flops, few = 2 * units * rows * keys * (size + value_size), most_few_rows(r.machine)
    if not dims.at_least(few, rows):
        arguments = AttentionArguments(**given, partials=None)
        r.launch(Launch(ManyQueries(**form).shared(), arguments, ManyQueriesSchedule(**sizes), flops), [y])
        flops = 0
    if not dims.below(few, rows):
        partials = r.allocate(FLOAT32, [partials_size(r.machine, units, value_size)])
        arguments = AttentionArguments(**given, partials=partials)
        schedule = FewQueriesSchedule(**sizes, merges=False)
        r.launch(Launch(FewQueries(**form).shared(), arguments, schedule, flops), [partials, y])
        r.launch(Launch(MergeParts(**form).shared(), arguments, FewQueriesSchedule(**sizes, merges=True)), [y])
    return y
