"""Recognising attention that an exporter wrote out, so that a plan runs it as one Attend.

It reads a simplified graph, where Softmax is in parts. Scores or weights that something else reads, as a backward pass
does, are left as they are.
"""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from opruntime.ir import Builder, Dim, Node, Value, own_operator, proofs, registry
from opruntime.ir.types import FLOAT32
from opruntime.ops.axes import elementwise
from opruntime.ops.common import int_vector, sizes_of
from opruntime.passes.patching import Readers, made_by, patched, readers_of
from opruntime.passes.simplify import Simplifier

_HIDING = -1e30  # a fill this low absorbs any score, so adding it does what putting it in place does
_LONGEST_FORM = 12  # nodes between the product and the Softmax, or behind a mask


def is_attend(node: Node) -> bool:
    return node.op.name == "Attend"


def with_attention(nodes: Sequence[Node], outputs: Sequence[Value]) -> list[Node]:
    if not any(node.op.name == "Exp" for node in nodes):
        return list(nodes)
    return patched(nodes, _Recogniser(readers_of(nodes, outputs)).attention)


@dataclass(frozen=True)
class _Mask:
    """A term added to the scores or, with `fill`, a condition that chooses between them and that."""

    value: Value
    fill: Value | None = None
    keeps: bool = True


@dataclass(frozen=True)
class _Logits:
    product: Node
    shaped_as: Value
    """Scores with the axes that the masks broadcast against. Older exports fold the heads into the batch elsewhere."""
    scale: float = 1.0
    softcap: float = 0.0
    masks: tuple[_Mask, ...] = ()


def _number(value: Value) -> float | None:
    return float(value.const.item()) if value.const is not None and value.const.size == 1 else None


def _scaling(value: Value) -> tuple[Value, float] | None:
    """What the value is a positive multiple of, and the factor."""
    node = made_by(value, "Mul") or made_by(value, "Div")
    if node is None:
        return None
    for x, factor in (node.operands, node.operands[::-1])[: 1 + (node.op.name == "Mul")]:
        if (number := _number(factor)) and 1e-6 < number < 1e6 and x.dims == value.dims:
            return x, number if node.op.name == "Mul" else 1 / number
    return None


def _unscaled(value: Value) -> tuple[Value, float]:
    return _scaling(value) or (value, 1.0)


def _same(a: Sequence[Dim], b: Sequence[Dim]) -> bool:
    return len(a) == len(b) and all(map(proofs.equal, a, b))


def _reshaped_from(value: Value) -> Value | None:
    """The same matrices, under other leading axes."""
    node = made_by(value, "Reshape")
    source = node and node.operands[0]
    return source if source and source.has_rank and source.rank > 2 and source.dims[-2:] == value.dims[-2:] else None


def _untransposed(value: Value) -> Value | None:
    """The tensor whose last two axes were swapped to make this one, perhaps with the others folded meanwhile."""
    node = made_by(_reshaped_from(value) or value, "Transpose")
    if node is None or list(node.attrs["perm"] or ())[-2:] != [node.output.rank - 1, node.output.rank - 2]:
        return None
    keeps_order = list(node.attrs["perm"][:-2]) == list(range(node.output.rank - 2))
    swapped = (*value.dims[:-2], value.dims[-1], value.dims[-2])
    sources = (node.operands[0], _reshaped_from(node.operands[0]))
    return next((x for x in sources if keeps_order and x and x.dims == swapped), None)


def _unrepeated(value: Value) -> Value:
    """The heads that were each repeated in place to make these."""
    reshape = made_by(value, "Reshape")
    expand = reshape and made_by(reshape.operands[0], "Expand")
    spread = expand and (made_by(expand.operands[0], "Unsqueeze") or made_by(expand.operands[0], "Reshape"))
    if expand is None or spread is None or not all(x.has_rank for x in (spread.operands[0], spread.output)):
        return value
    source = spread.operands[0]
    if source.rank != 4 or expand.output.rank != 5:
        return value
    (batch, heads, length, size), copies = source.dims, expand.output.dims[2]
    is_repeat = (
        spread.output.dims == (batch, heads, 1, length, size)
        and _same(expand.output.dims, (batch, heads, copies, length, size))
        and _same(value.dims, (batch, heads * copies, length, size))
    )
    return source if is_repeat else value


class _Recogniser:
    def __init__(self, readers: Readers) -> None:
        self._readers = readers
        self._simplifier = Simplifier(lambda *_: False)  # so that layers share what is built for their mask
        self._unexpanded = functools.cache(self._without_expansion)

    def _has_readers(self, value: Value, count: int) -> bool:
        return len(self._readers.get(value, ())) == count

    def attention(self, b: Builder, node: Node) -> Value | None:
        tensors = (*node.operands, node.output)
        if node.op.name != "MatMul" or not all(x.has_rank and x.rank in (3, 4) and x.dtype == FLOAT32 for x in tensors):
            return None
        (weights, v), zeros_for = node.operands, "nothing"
        while self._has_readers(weights, 1) and (source := _reshaped_from(weights)):
            weights = source
        if self._has_readers(weights, 1) and (source := self._guarded(weights)):
            weights, zeros_for = source, "nan"
        given = self._softmax_input(weights) if self._has_readers(weights, 1 + (zeros_for == "nan")) else None
        logits = self._logits(given, _LONGEST_FORM) if given else None
        return self._attend(b, node, logits, v, zeros_for) if logits else None

    def _guarded(self, value: Value) -> Value | None:
        """x, if this is Where(IsNaN(x), 0, x)."""
        where = made_by(value, "Where")
        test = where and made_by(where.operands[0], "IsNaN")
        if where is None or test is None or not self._has_readers(test.output, 1):
            return None
        _, zero, x = where.operands
        return x if test.operands[0] is x and _number(zero) == 0 and x.dims == value.dims else None

    def _softmax_input(self, value: Value) -> Value | None:
        """x, if this is the expansion of a Softmax along x's last axis."""
        scaled = made_by(value, "Mul")
        inverse = scaled and made_by(scaled.operands[1], "Reciprocal")
        total = inverse and made_by(inverse.operands[0], "ReduceSum")
        power = scaled and made_by(scaled.operands[0], "Exp")
        shift = power and made_by(power.operands[0], "Sub")
        top = shift and made_by(shift.operands[1], "ReduceMax")
        if total is None or power is None or shift is None or top is None:
            return None
        x = shift.operands[0]
        for reduction, source in ((top, x), (total, power.output)):
            axes = reduction.input(1)
            if reduction.operands[0] is not source or not self._has_readers(source, 2):
                return None
            if not (axes and x.has_rank and axes.items in ((-1,), (x.rank - 1,)) and reduction.attrs["keepdims"]):
                return None
        return x if self._has_readers(shift.output, 1) else None

    def _logits(self, value: Value, depth: int) -> _Logits | None:
        node = value.producer
        if node is None or not depth or not all(x.has_rank for x in (*node.operands, value)):
            return None

        def below(x: Value, same_shape: bool = True) -> _Logits | None:
            found = self._logits(x, depth - 1) if self._has_readers(x, 1) else None
            return found if found and (not same_shape or _same(x.dims, value.dims)) else None

        def masked(found: _Logits, mask: _Mask) -> _Logits | None:
            if found.masks and not _same(found.shaped_as.dims, value.dims):
                return None
            return dataclasses.replace(found, shaped_as=value, masks=(*found.masks, mask))

        if node.op.name == "MatMul":
            return _Logits(node, value)
        if source := _reshaped_from(value):
            return below(source, same_shape=False)
        if (scaling := _scaling(value)) and (found := below(scaling[0])) and not found.masks:
            return dataclasses.replace(found, scale=found.scale * scaling[1], softcap=found.softcap * scaling[1])
        if node.op.name == "Tanh" and (found := below(node.operands[0])) and not (found.masks or found.softcap):
            return dataclasses.replace(found, softcap=1.0)
        if node.op.name == "Add":
            for scores, bias in (node.operands, node.operands[::-1]):
                if scores is not bias and (found := below(scores)):
                    return masked(found, _Mask(bias))
        if node.op.name == "Where":
            condition, *choices = node.operands
            for keeps, (scores, fill) in ((True, choices), (False, choices[::-1])):
                if (_number(fill) or 0) <= _HIDING and (found := below(scores)):
                    return masked(found, _Mask(condition, fill, keeps))
        return None

    def _attend(self, b: Builder, node: Node, logits: _Logits, v: Value, zeros_for: str) -> Value | None:
        (q, q_scale), (turned, k_scale) = map(_unscaled, logits.product.operands)
        leading = logits.product.output.dims[:-2]
        if turned.const is not None or len(leading) not in (1, 2) or logits.shaped_as.rank not in (3, 4):
            return None
        if not (isinstance(q.dims[-1], int) and isinstance(v.dims[-1], int) and _same(q.dims[:-2], leading)):
            return None
        shares_one_head = logits.shaped_as.dims[:-2] == leading and turned.dims[:-2] == (leading[0], 1)
        sharing = (leading[0], 1) if shares_one_head else leading
        if not (_same(turned.dims[:-2], sharing) and _same(v.dims[:-1], (*sharing, turned.dims[-1]))):
            return None
        if not (_same(node.output.dims[:-2], leading) and proofs.equal(q.dims[-1], turned.dims[-2])):
            return None
        if _sum_is_as_large_as_scores(logits):
            return None

        rank = turned.rank
        k, more_scale = _unscaled(
            _untransposed(turned) or b.Transpose(turned, perm=[*range(rank - 2), rank - 1, rank - 2])
        )
        if logits.shaped_as.dims[:-2] != leading:
            shape = sizes_of(b, logits.shaped_as)[:-2]
            q, k, v = (b.Reshape(x, int_vector(b, [*shape, *sizes_of(b, x)[-2:]]), allowzero=1) for x in (q, k, v))
        bias = self._bias(b, logits.masks)
        if q.rank == 3:
            q, k, v = (b.Unsqueeze(x, [0]) for x in (q, k, v))
        if _unrepeated(k).dims[1] == _unrepeated(v).dims[1]:
            k, v = _unrepeated(k), _unrepeated(v)
        scale = logits.scale * q_scale * k_scale * more_scale
        y = own_operator(b, "Attend")(q, k, v, bias, scale=scale, softcap=logits.softcap, zeros_for=zeros_for)
        if y.dims == node.output.dims:
            return y
        return b.Reshape(y, b.Concat(b.Shape(node.operands[0], end=-1), [v.dims[-1]], axis=0), allowzero=1)

    def _build(self, b: Builder, name: str, *inputs: Value) -> Value:
        return self._simplifier(b, Node(registry.lookup(name), inputs, {}, outputs=inputs[:1]), inputs)[0]

    def _bias(self, b: Builder, masks: Sequence[_Mask]) -> Value | None:
        bias: Any = None
        for mask in masks:
            value = self._unexpanded(mask.value, _LONGEST_FORM)
            if mask.fill is not None:
                choices = (bias or b.constant(np.float32(0)), mask.fill)
                bias = self._build(b, "Where", value, *(choices if mask.keeps else choices[::-1]))
            elif value.const is None or value.const.any():
                bias = value if bias is None else self._build(b, "Add", bias, value)
        return bias

    def _without_expansion(self, value: Value, depth: int) -> Value:
        """A value that broadcasts to this one. A padding mask is then a row, and not a row for every query."""
        node, b = value.producer, value.builder
        if node is None or not depth or value.contents is not None or node.is_random:
            return value
        if node.op.name == "Expand":
            return self._unexpanded(node.operands[0], depth - 1)
        if node.op.axes is not elementwise or len(node.outputs) > 1:
            return value
        inputs = tuple(x and self._unexpanded(x, depth - 1) for x in node.inputs)
        return value if inputs == node.inputs else self._simplifier(b, node, inputs)[0]


def _sum_is_as_large_as_scores(logits: _Logits) -> bool:
    """Such as a bias for each head and a mask for each batch entry. A chain adds those without storing their sum."""
    full = logits.shaped_as.dims

    def axes_held(value: Value) -> set[int]:
        return {axis for axis in range(-value.rank, 0) if value.dims[axis] != 1}

    every, held = axes_held(logits.shaped_as), [axes_held(mask.value) for mask in logits.masks]
    return full[-3] != 1 and len(held) > 1 and every not in held and set().union(*held) == every
