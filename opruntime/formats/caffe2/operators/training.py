"""Losses, accuracy, the iteration counter, learning rates and parameter updates."""

from typing import Any

import numpy as np

from opruntime.errors import Error
from opruntime.formats.caffe2.derivatives import shaped_like, translates_with_gradient
from opruntime.formats.caffe2.operators.arithmetic import one_number
from opruntime.formats.caffe2.operators.layers import as_matrix, softmax
from opruntime.formats.caffe2.table import STOPS, Call, translates
from opruntime.ir import Builder, Value
from opruntime.ir.types import FLOAT32, is_integer
from opruntime.ops.common import cast, reshape, size_of
from opruntime.ops.windows.graph_geometry import counting

_LABELLED: dict[str, Any] = {"inputs": (2, 2), "dtypes": {1: np.int32}}
_LEAST_PROBABILITY = 1e-20


def _label_column(b: Builder, rows: Value, labels: Value) -> Value:
    """One label for each row. A negative one is sent out of range, where it would otherwise count from the back."""
    if not is_integer(labels.dtype):
        raise Error(f"labels must be integers, but {labels.name!r} is {labels.type}")
    column = reshape(b, cast(b, labels, np.int64), size_of(b, rows, 0), 1)
    return b.Where(column < 0, size_of(b, rows, 1) - column, column)


def _at_labels(b: Builder, rows: Value, labels: Value) -> Value:
    return b.Squeeze(b.GatherElements(rows, _label_column(b, rows, labels), axis=1), [1])


@translates_with_gradient("LabelCrossEntropy", reads="x0 x1 dy0", **_LABELLED)
def _label_cross_entropy(call: Call, probabilities: Value, labels: Value) -> Value:
    b = call.b
    chosen = _at_labels(b, as_matrix(b, probabilities, 1), labels)
    # The floor changes the value and lets the gradient through, so that a hopeless example still pulls.
    return -b.Log(chosen + b.StopGradient(b.Relu(_LEAST_PROBABILITY - chosen)))


@translates_with_gradient("SoftmaxWithLoss", reads="x0 x1 y0 dy1", outputs=(2, 2), **_LABELLED)
def _softmax_with_loss(call: Call, scores: Value, labels: Value) -> tuple[Value, Value]:
    b = call.b
    logs = b.LogSoftmax(as_matrix(b, scores, call.args.integer("axis", 1)))
    if call.args.integer("label_prob", 0):
        likelihoods = b.ReduceSum(logs * b.Reshape(labels, b.Shape(logs)), [1])
    else:
        likelihoods = _at_labels(b, logs, labels)
    return softmax(call, scores), b.ReduceMean(likelihoods, keepdims=0) * -call.args.number("scale", 1)


@translates_with_gradient("SquaredL2Distance", reads="x0 x1 dy0", writes=(0, 1), inputs=(2, 2))
def _squared_distance(call: Call, x: Value, y: Value) -> Value:
    b = call.b
    difference = as_matrix(b, x - shaped_like(b, y, x), 1)
    return b.ReduceSum(difference * difference, [1], keepdims=0) * 0.5


@translates_with_gradient("AveragedLoss", reads="x0 dy0")
def _averaged_loss(call: Call, x: Value) -> Value:
    return call.b.ReduceMean(x, keepdims=0)


@translates("Accuracy", gradient=STOPS, **_LABELLED)
def _accuracy(call: Call, scores: Value, labels: Value) -> Value:
    """The share of rows whose label is among the `top_k` scores. Of equal scores, the earlier class ranks higher."""
    b = call.b
    scores = as_matrix(b, scores, 1)
    column = _label_column(b, scores, labels)
    own = b.GatherElements(scores, column, axis=1)
    ahead = (scores > own) | (b.Equal(scores, own) & (counting(b, size_of(b, scores, 1)) < column)) | b.IsNaN(own)
    is_hit = b.ReduceSum(cast(b, ahead, np.int64), [1]) < call.args.integer("top_k", 1)
    return b.ReduceMean(cast(b, is_hit, FLOAT32), keepdims=0)


@translates("Iter", dtypes={0: np.int64}, gradient=STOPS)
def _iterate(call: Call, count: Value) -> Value:
    return count + 1


@translates("LearningRate", dtypes={0: np.int64}, gradient=STOPS)
def _learning_rate(call: Call, count: Value) -> Value:
    b, args = call.b, call.args
    step, policy = cast(b, one_number(call, count), np.float64), args.text("policy")
    if policy == "fixed":
        factor = b.constant(1, dtype=np.float64)
    elif policy == "step":
        if (stepsize := args.integer("stepsize")) < 1:
            raise Error(f"stepsize must be positive, not {stepsize}")
        factor = args.number("gamma") ** b.Floor(step / stepsize)
    elif policy == "exp":
        factor = args.number("gamma") ** step
    elif policy == "inv":
        factor = (1 + args.number("gamma") * step) ** -args.number("power")
    elif policy == "poly":
        factor = (1 - step / args.integer("max_iter")) ** args.number("power")
    else:
        raise Error(f"policy must be fixed, step, exp, inv or poly, not {policy!r}")
    return cast(b, factor * args.number("base_lr"), FLOAT32)


@translates("MomentumSGDUpdate", inputs=(4, 4), outputs=(3, 3))
def _momentum_update(call: Call, gradient: Value, velocity: Value, rate: Value, parameter: Value) -> tuple[Value, ...]:
    b, momentum = call.b, call.args.number("momentum", 0)
    velocity = shaped_like(b, velocity, parameter)
    new_velocity = velocity * momentum + shaped_like(b, gradient, parameter) * one_number(call, rate)
    step = new_velocity * (1 + momentum) - velocity * momentum if call.args.integer("nesterov", 0) else new_velocity
    return step, new_velocity, parameter - step


@translates("Adam", inputs=(6, 6), outputs=(3, 4), dtypes={5: np.int64})
def _adam(
    call: Call, parameter: Value, mean: Value, square: Value, gradient: Value, rate: Value, count: Value
) -> tuple[Value, ...]:
    b, beta1, beta2 = call.b, call.args.number("beta1", 0.9), call.args.number("beta2", 0.999)
    mean, square, gradient = (shaped_like(b, x, parameter) for x in (mean, square, gradient))
    steps = cast(b, one_number(call, count), np.float64) + 1
    correction = cast(b, b.Sqrt(1 - beta2**steps) / (1 - beta1**steps), parameter.dtype)
    mean, square = mean * beta1 + gradient * (1 - beta1), square * beta2 + gradient * gradient * (1 - beta2)
    step = correction * mean / (b.Sqrt(square) + call.args.number("epsilon", 1e-5))
    return parameter + one_number(call, rate) * step, mean, square, step


@translates("Adagrad", inputs=(4, 4), outputs=(2, 2))
def _adagrad(call: Call, parameter: Value, squares: Value, gradient: Value, rate: Value) -> tuple[Value, Value]:
    b, args = call.b, call.args
    squares, gradient = (shaped_like(b, x, parameter) for x in (squares, gradient))
    if weight_decay := args.number("weight_decay", 0):
        gradient = gradient + parameter * weight_decay
    squares = squares * args.number("decay", 1) + gradient * gradient
    return parameter + one_number(call, rate) * gradient / (b.Sqrt(squares) + args.number("epsilon", 1e-5)), squares
