"""NegativeLogLikelihoodLoss and SoftmaxCrossEntropyLoss."""

from typing import Any

from opruntime.errors import Error
from opruntime.ir import Attribute, Builder, TensorType, Value, register, shapes
from opruntime.ir.types import INT64
from opruntime.ops.common import cast, int_vector, size_of, widen
from opruntime.ops.elementwise.common import in_float32

_REDUCTION = {"reduction": Attribute("string", "mean", choices=("none", "sum", "mean"))}


def _infer_loss(scores: Value, labels: Value, weights: Value | None = None, *, reduction: str, **_: Any) -> TensorType:
    shape = labels.tensor_type.dims
    if scores.has_rank:
        if scores.rank < 2:
            raise Error("the scores need a batch axis and a class axis")
        expected = scores.dims[:1] + scores.dims[2:]
        what = "the labels' shape and the scores' without the class axis"
        shape = expected if shape is None else shapes.same_shape(shape, expected, what)
        if weights is not None and weights.has_rank:
            shapes.same_shape(weights.dims, scores.dims[1:2], "the weights' shape and the number of classes")
    return TensorType(scores.dtype, shape if reduction == "none" else ())


def _matching(b: Builder, labels: Value, scores: Value) -> Value:
    """The labels, checked when they run if need be: GatherElements would quietly accept too few."""
    if not scores.has_rank or labels.tensor_type.dims == scores.dims[:1] + scores.dims[2:]:
        return labels
    return b.CheckShape(labels, int_vector(b, [size_of(b, scores, axis) for axis in range(scores.rank) if axis != 1]))


@in_float32
def _expand_likelihood_loss(
    b: Builder, scores: Value, labels: Value, weights: Value | None = None, *, reduction: str, ignore_index: int | None
) -> Value:
    labels = _matching(b, cast(b, labels, INT64), scores)
    ignored = None if ignore_index is None else b.Equal(labels, ignore_index)

    def unless_ignored(value: Any) -> Value:
        return value if ignored is None else b.Where(ignored, 0, value)

    labels = unless_ignored(labels)
    losses = unless_ignored(-b.Squeeze(b.GatherElements(scores, b.Unsqueeze(labels, [1]), axis=1), [1]))
    shares = None
    if weights is not None:
        shares = unless_ignored(b.Gather(weights, labels))
        losses = losses * shares
    elif ignored is not None:
        shares = cast(b, ~ignored, scores.dtype)
    if reduction == "none":
        return losses
    if reduction == "sum":
        return b.ReduceSum(losses, keepdims=0)
    if shares is None:
        return b.ReduceMean(losses, keepdims=0)
    return b.ReduceSum(losses, keepdims=0) / b.ReduceSum(shares, keepdims=0)


def _expand_cross_entropy(b: Builder, scores: Value, *rest: Value | None, **attributes: Any) -> tuple[Value, Value]:
    log_probabilities = b.LogSoftmax(widen(b, scores), axis=1)
    loss = _expand_likelihood_loss(b, log_probabilities, *rest, **attributes)
    return cast(b, loss, scores.dtype), cast(b, log_probabilities, scores.dtype)


register("NegativeLogLikelihoodLoss", attributes=_REDUCTION, infer=_infer_loss, expand=_expand_likelihood_loss)
register(
    "SoftmaxCrossEntropyLoss",
    attributes=_REDUCTION,
    infer=lambda scores, *rest, **attributes: (_infer_loss(scores, *rest, **attributes), scores.type),
    expand=_expand_cross_entropy,
)
