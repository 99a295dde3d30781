"""Einsum. It expands into matrix products, which give it both its speed and its gradient."""

import collections
import functools
import operator
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from opruntime.errors import Error
from opruntime.ir import Builder, Dim, TensorType, Value, register, shapes
from opruntime.ir.types import INT64, is_float
from opruntime.kernels import blas, memory
from opruntime.kernels.precision import accumulator, widened
from opruntime.ops.common import cast, int_vector, reshape, size_of

Labels = list[str]
"""A letter for each axis. The axes under an ellipsis get labels of their own, numbered from the back."""

_TERM = re.compile(r"([A-Za-z]*)(\.\.\.)?([A-Za-z]*)")


def _parse(equation: str, ranks: Sequence[int]) -> tuple[list[Labels], Labels]:
    """The labels of each input, and of the output."""
    left, arrow, right = "".join(equation.split()).partition("->")
    if len(terms := left.split(",")) != len(ranks):
        raise Error(f"equation {equation!r:.80} has {len(terms)} terms for {len(ranks)} inputs")
    inputs, widest = [], 0
    for term, rank in zip(terms, ranks):
        spanned = rank - len(term.replace("...", ""))
        inputs.append(_labels(term, spanned))
        if len(inputs[-1]) != rank:
            raise Error(f"term {term!r:.80} does not fit an input of rank {rank}")
        widest = max(widest, spanned)
    counts = collections.Counter(label for labels in inputs for label in labels)
    if not arrow:
        right = "..." + "".join(sorted(label for label, count in counts.items() if count == 1 and label.isalpha()))
    output = _labels(right, widest)
    if len(set(output)) != len(output) or not counts.keys() >= set(output):
        raise Error(f"the output {right!r:.80} must use letters of the inputs, each at most once")
    return inputs, output


def _labels(term: str, spanned: int) -> Labels:
    if (match := _TERM.fullmatch(term)) is None:
        raise Error(f"term {term!r:.80} must be letters, with at most one ellipsis")
    before, ellipsis, after = match.groups()
    # An ellipsis's axes are numbered from the back, so that shorter ones line up as in broadcasting.
    between = [f"...{i}" for i in range(spanned, 0, -1)] if ellipsis else []
    return [*before, *between, *after]


def _output_shape(inputs: Sequence[Labels], output: Labels, input_shapes: Sequence[Sequence[Dim]]) -> list[Dim]:
    sizes: dict[str, Dim] = {}
    for labels, shape in zip(inputs, input_shapes):
        own: dict[str, Dim] = {}
        for label, size in zip(labels, shape):
            own[label] = shapes.same_size(own.get(label, size), size, f"the sizes along the diagonal {label!r}")
        for label, size in own.items():
            (sizes[label],) = shapes.broadcast([sizes.get(label, 1)], [size])
    return [sizes[label] for label in output]


def _infer(*operands: Value, equation: str) -> TensorType:
    inputs, output = _parse(equation, [x.rank for x in operands])
    return TensorType(operands[0].dtype, _output_shape(inputs, output, [x.dims for x in operands]))


@widened
def _einsum(*arrays: np.ndarray, equation: str) -> np.ndarray:
    inputs, output = _parse(equation, [x.ndim for x in arrays])
    memory.check_size(_output_shape(inputs, output, [x.shape for x in arrays]), arrays[0].dtype)  # type: ignore[arg-type]
    numbers = {label: i for i, label in enumerate(dict.fromkeys(label for labels in inputs for label in labels))}
    arguments = [item for x, labels in zip(arrays, inputs) for item in (x, [numbers[label] for label in labels])]
    with blas.single_threaded():
        return np.asarray(np.einsum(*arguments, [numbers[label] for label in output], optimize=True), arrays[0].dtype)


@dataclass(frozen=True)
class _Term:
    """A value on its way through the expansion, with the labels of its axes."""

    value: Value
    labels: Labels

    def size(self, b: Builder, *labels: str) -> int | Value:
        """The product of these axes' sizes."""
        sizes = [size_of(b, self.value, self.labels.index(label)) for label in labels]
        return functools.reduce(operator.mul, sizes) if sizes else 1

    def dim(self, label: str) -> Dim:
        return self.value.dims[self.labels.index(label)]


def _transpose(b: Builder, x: Value, perm: list[int]) -> Value:
    return x if perm == sorted(perm) else b.Transpose(x, perm=perm)


def _arranged(b: Builder, term: _Term, labels: Labels) -> Value:
    """The value with its axes in this order, and an axis of size 1 for each label that it lacks."""
    x = _transpose(b, term.value, [term.labels.index(label) for label in labels if label in term.labels])
    missing = [axis for axis, label in enumerate(labels) if label not in term.labels]
    return b.Unsqueeze(x, missing) if missing else x


def _simplified(b: Builder, x: Value, labels: Labels) -> _Term:
    """The term with each label once, and without its axes of size 1, which only broadcast."""
    while repeated := [label for label in labels if labels.count(label) > 1]:
        pair = [axis for axis, label in enumerate(labels) if label == repeated[0]][:2]
        others = [axis for axis in range(len(labels)) if axis not in pair]
        side = int_vector(b, [size_of(b, x, pair[0])])
        flat = reshape(b, _transpose(b, x, others + pair), *(size_of(b, x, axis) for axis in others), side * side)
        x = b.Gather(flat, b.Range(0, b.Squeeze(side, [0]), 1) * (side + 1), axis=-1)
        labels = [labels[axis] for axis in [*others, pair[0]]]
    ones = [axis for axis, size in enumerate(x.dims) if size == 1]
    return _Term(b.Squeeze(x, ones) if ones else x, [label for axis, label in enumerate(labels) if axis not in ones])


def _summed_to(b: Builder, term: _Term, needed: set[str]) -> _Term:
    axes = [axis for axis, label in enumerate(term.labels) if label not in needed]
    value = b.ReduceSum(term.value, axes, keepdims=0) if axes else term.value
    return _Term(value, [label for label in term.labels if label in needed])


def _broadcast(b: Builder, term: _Term, other: _Term, labels: Labels) -> _Term:
    """The term broadcast to the other's sizes on these axes, where a symbolic one may turn out to be 1."""
    doubtful = [
        label for label in labels if term.dim(label) != other.dim(label) and not isinstance(term.dim(label), int)
    ]
    if not doubtful:
        return term
    shape = int_vector(b, [other.size(b, label) if label in doubtful else 1 for label in term.labels])
    return _Term(b.Expand(term.value, shape), term.labels)


def _grouped(b: Builder, term: _Term, groups: Sequence[Labels]) -> Value:
    """The value with one axis for each group of labels."""
    x = _arranged(b, term, [label for group in groups for label in group])
    if all(len(group) == 1 for group in groups):
        return x
    return reshape(b, x, *(term.size(b, *group) for group in groups))


def _contract(b: Builder, left: _Term, right: _Term, needed: set[str]) -> _Term:
    """The product of two terms, summed over every label that is not needed later."""
    left, right = _summed_to(b, left, needed | set(right.labels)), _summed_to(b, right, needed | set(left.labels))
    batch = [label for label in left.labels if label in right.labels and label in needed]
    inner = [label for label in left.labels if label not in needed]
    rows = [label for label in left.labels if label not in right.labels]
    columns = [label for label in right.labels if label not in left.labels]
    labels = batch + rows + columns
    if not inner:
        return _Term(_arranged(b, left, labels) * _arranged(b, right, labels), labels)
    left, right = _broadcast(b, left, right, inner), _broadcast(b, right, left, inner)
    singles = [[label] for label in batch]
    y = _grouped(b, left, [*singles, rows, inner]) @ _grouped(b, right, [*singles, inner, columns])
    if len(rows) != 1 or len(columns) != 1:
        sizes = [left.size(b, label) for label in rows] + [right.size(b, label) for label in columns]
        y = reshape(b, y, *(size_of(b, y, axis) for axis in range(len(batch))), *sizes)
    return _Term(y, labels)


def _expand(b: Builder, *operands: Value, equation: str) -> Value:
    inputs, output = _parse(equation, [x.rank for x in operands])
    dtype = operands[0].dtype
    wide = accumulator(dtype) if is_float(dtype) or dtype.itemsize >= 4 else INT64  # MatMul takes no narrow integers
    result, *pending = (_simplified(b, cast(b, x, wide), labels) for x, labels in zip(operands, inputs))
    while pending:
        # Taking the term with the most labels in common first keeps clear of outer products.
        overlaps = [len(set(term.labels) & set(result.labels)) for term in pending]
        partner = pending.pop(overlaps.index(max(overlaps)))
        result = _contract(b, result, partner, set(output).union(*(term.labels for term in pending)))
    return cast(b, _arranged(b, _summed_to(b, result, set(output)), output), dtype)


def _export(b: Builder, *operands: Value, equation: str) -> Value | None:
    """ONNX wants every ellipsis, the output's too, to stand for the same number of axes."""
    if "->" not in equation and not equation.islower() and (letters := re.findall("[A-Za-z]", equation)):
        # ONNX Runtime finds an implicit output only among small letters.
        kept = "".join(sorted(letter for letter in letters if letters.count(letter) == 1))
        equation += "->" + "..." * ("..." in equation) + kept
        return _export(b, *operands, equation=equation) or b.Einsum(*operands, equation=equation)
    if "..." not in equation or not all(x.has_rank for x in operands):
        return None
    inputs, output = _parse(equation, [x.rank for x in operands])
    spans = {sum(not label.isalpha() for label in labels) for labels in (*inputs, output)}
    return None if len(spans) == 1 else _expand(b, *operands, equation=equation)


register("Einsum", numpy="einsum", infer=_infer, kernel=_einsum, expand=_expand, export=_export, flops="parts")
