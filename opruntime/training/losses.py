"""The built-in losses. Each adds an input named "target", and is a mean."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from opruntime.errors import Error
from opruntime.ir import Builder, TensorType, Value, dims, own_operator, shapes, types
from opruntime.ops.common import cast, int_vector, size_of, widen
from opruntime.training.optimizers import checked_setting

TARGET = "target"
IGNORED = -100


class BuiltInLoss:
    def _build(self, b: Builder, prediction: Value) -> Value:
        raise NotImplementedError

    def _checked(self, target: Any, prediction: TensorType) -> Any:
        """The target as its input takes it."""
        return target

    def _weight(self, target: Any) -> float:
        """What the mean divides by, which is a batch's share in the mean of several."""
        return np.size(target)


class SquaredError(BuiltInLoss):
    def _build(self, b: Builder, prediction: Value) -> Value:
        error = widen(b, prediction) - widen(b, _target(b, prediction.dtype, prediction))
        return b.ReduceMean(error * error, keepdims=0)


class BinaryCrossEntropy(BuiltInLoss):
    def _build(self, b: Builder, prediction: Value) -> Value:
        last = prediction.producer
        logits = widen(b, last.operands[0] if last is not None and last.op.name == "Sigmoid" else prediction)
        target = widen(b, _target(b, prediction.dtype, prediction))
        return b.ReduceMean(target * b.Softplus(-logits) + (1 - target) * b.Softplus(logits), keepdims=0)

    def _checked(self, target: Any, prediction: TensorType) -> Any:
        return _probabilities(target, prediction.dtype)


@dataclass(frozen=True, kw_only=True, eq=False)
class CrossEntropy(BuiltInLoss):
    """Cross-entropy with settings, which mean what they do in PyTorch. Labels of -100 are ignored.

    The classes lie along `axis`. With `soft_labels`, the target holds probabilities in the scores' shape.
    """

    axis: int = -1
    smoothing: float = 0.0
    class_weights: Any = None
    soft_labels: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.axis, int | np.integer):
            raise Error(f"axis must be an integer, not {self.axis!r}")
        if checked_setting("smoothing", self.smoothing) > 1:
            raise Error(f"smoothing must be at most 1, not {self.smoothing}")
        if self.class_weights is not None:
            weights = _numbers("class_weights", self.class_weights).astype(np.float64)
            if weights.ndim != 1 or not np.all((weights >= 0) & np.isfinite(weights)):
                raise Error("class_weights must list a number of at least 0 for each class")
            object.__setattr__(self, "class_weights", weights)

    def _build(self, b: Builder, prediction: Value) -> Value:
        """Labels are compared with the class numbers, not gathered and scattered. The gradient is then one elementwise
        pass over the scores, which a plan writes in their place.
        """
        axis = shapes.axis_index(self.axis, prediction.rank) if prediction.rank >= 2 else None
        if axis is None or prediction.dims[axis] == 1:
            raise Error(
                f"cross-entropy needs scores of shape [batch, ..., classes], but {prediction.name!r} is "
                f'{prediction.type}; for one score, use "binary_cross_entropy"'
            )
        last = prediction.producer
        is_softmax = last is not None and last.op.name == "Softmax" and last.attrs["axis"] % prediction.rank == axis
        scores = widen(b, last.operands[0] if last and is_softmax else prediction)
        # Otherwise the backward pass would recompute them from a product without its bias.
        scores = own_operator(b, "After")(scores, scores)
        classes = b.Squeeze(int_vector(b, [size_of(b, scores, axis)]), [0])
        along = [-1, *[1] * (scores.rank - axis - 1)]
        listed = None
        if self.class_weights is not None:
            shapes.same_size(len(self.class_weights), scores.dims[axis], "the numbers of class weights and of classes")
            listed = b.CheckShape(b.constant(self.class_weights, dtype=scores.dtype), b.Unsqueeze(classes, [0]))

        # The maximum's own term is left to Log1p, as in LogSoftmax, so that a confident row keeps its small loss.
        top = b.StopGradient(b.ReduceMax(scores, [axis]))
        shifted = scores - top
        is_top = b.Cast(b.Equal(shifted, 0), to=scores.dtype)
        log_total = b.Log1p(b.ReduceSum(b.Exp(shifted) - is_top, [axis]) + (b.ReduceSum(is_top, [axis]) - 1))
        evenly = self.smoothing / cast(b, classes, scores.dtype)

        if self.soft_labels:
            shares = widen(b, _target(b, prediction.dtype, scores))
            shares = shares * (1 - self.smoothing) + evenly if self.smoothing else shares
            shares = shares * b.Reshape(listed, along) if listed else shares
            picked = b.ReduceSum(shares * b.Where(b.Equal(shares, 0), 0, shifted), [axis])  # a score may be -inf
            return b.ReduceMean(log_total * b.ReduceSum(shares, [axis]) - picked, keepdims=0)

        labels = b.Unsqueeze(_target(b, types.INT64, scores, without=axis), [axis])
        counts = b.Not(b.Equal(labels, IGNORED))
        labels = b.Where(counts, labels, 0)
        if not isinstance(scores.dims[axis], int):
            labels = own_operator(b, "CheckBounds")(
                labels, classes - 1, counted="a label", bound="the number of classes"
            )
        numbers = b.Reshape(b.Cast(b.Range(0, classes, 1), to=np.int32), along)
        picked = b.ReduceSum(b.Where(b.Equal(numbers, b.Cast(labels, to=np.int32)), scores, 0), [axis]) - top
        shares = b.Where(counts, b.Gather(listed, labels), 0) if listed else cast(b, counts, scores.dtype)
        losses = (log_total - picked) * shares
        if self.smoothing:
            spread = b.ReduceSum(shifted * b.Reshape(listed, along) if listed else shifted, [axis])
            whole = b.ReduceSum(listed, keepdims=0) if listed else cast(b, classes, scores.dtype)
            losses = losses * (1 - self.smoothing) + (log_total * whole - spread) * evenly
        total = b.ReduceSum(shares, keepdims=0)
        return b.ReduceSum(b.Where(counts, losses, 0), keepdims=0) / b.Where(total > 0, total, 1)

    def _checked(self, target: Any, prediction: TensorType) -> Any:
        if self.soft_labels:
            return _probabilities(target, prediction.dtype)
        labels, classes = _numbers(repr(TARGET), target), (prediction.dims or ())[self.axis]
        if labels.size and (labels.dtype.kind == "f" or np.any((labels < 0) & (labels != np.int64(IGNORED)))):
            raise Error(
                f"{TARGET!r} must hold class numbers, which are integers from 0 up, or {IGNORED} to be ignored; "
                "for probabilities, use opruntime.CrossEntropy(soft_labels=True)"
            )
        classes = classes if self.class_weights is None else len(self.class_weights)
        if isinstance(classes, int) and labels.size and labels.max() >= classes:
            raise Error(f"the label {labels.max()} is out of range for {classes} classes")
        return labels.astype(np.int64, copy=False)

    def _weight(self, target: Any) -> float:
        if self.soft_labels:
            return target.size and target.size / target.shape[self.axis]
        counted = target[target != IGNORED]
        return counted.size if self.class_weights is None else float(self.class_weights[counted].sum())


BUILT_IN = {
    "cross_entropy": CrossEntropy(),
    "binary_cross_entropy": BinaryCrossEntropy(),
    "squared_error": SquaredError(),
}


def _numbers(what: str, data: Any) -> np.ndarray:
    try:
        array = np.asarray(data)
    except (TypeError, ValueError, RuntimeError) as error:
        raise Error(f"{what} cannot be read as an array: {error}") from error
    if array.dtype.kind not in "biu" and not types.is_float(array.dtype):
        raise Error(f"{what} must hold numbers, not {array.dtype}")
    return array


def _probabilities(target: Any, dtype: np.dtype) -> np.ndarray:
    array = _numbers(repr(TARGET), target).astype(dtype, copy=False)
    if array.size and not 0 <= array.min() <= array.max() <= 1:
        raise Error(f"{TARGET!r} must hold probabilities, from 0 to 1")
    return array


def _target(b: Builder, dtype: np.dtype, prediction: Value, without: int | None = None) -> Value:
    """A new input with the prediction's sizes. It must not broadcast, which would train towards nonsense."""
    fed_sizes = {size for value in b.inputs if value.has_rank for size in value.dims}
    axes = [axis for axis in range(prediction.rank) if axis != without]
    sizes = tuple(prediction.dims[axis] for axis in axes)
    declared = tuple(size if isinstance(size, int) or size in fed_sizes else dims.unknown() for size in sizes)
    target = b.input(TARGET, TensorType(dtype, declared))
    if declared == sizes:
        return target
    return b.CheckShape(target, int_vector(b, [size_of(b, prediction, axis) for axis in axes]))
