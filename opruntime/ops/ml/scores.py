"""The `post_transform` of a model's scores: on arrays, and in operators for the models that can be differentiated."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from opruntime.ir import Attribute, Builder, Value

TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")  # in the order of TreeEnsemble's numbers
POST_TRANSFORM = Attribute("string", "NONE", choices=TRANSFORMS)
_ZERO = 1e-7  # SOFTMAX_ZERO leaves out scores this close to zero


def _probit(p: Any, log: Callable[[Any], Any], sqrt: Callable[[Any], Any], sign: Callable[[Any], Any]) -> Any:
    """Through Winitzki's approximation of the inverse error function, which ONNX's other runtimes use too."""
    a, x = 0.147, 2 * p - 1
    logarithm = log((1 - x) * (1 + x))
    middle = 2 / (math.pi * a) + logarithm / 2
    return math.sqrt(2) * sign(x) * sqrt(abs(sqrt(middle * middle - logarithm / a) - middle))


def for_columns(name: str, columns: int) -> str:
    """The transform of a regressor with this many targets. A lone score takes only PROBIT."""
    return name if columns > 1 or name == "PROBIT" else "NONE"


def for_binary(name: str) -> str:
    """The transform of two classes' scores that both come from one. They take no softmax."""
    return "NONE" if name.startswith("SOFTMAX") else name


def transform(scores: np.ndarray, name: str) -> np.ndarray:
    if name == "NONE":
        return scores
    if name == "LOGISTIC":
        return 1 / (1 + np.exp(-scores))
    if name == "PROBIT":
        return _probit(scores, np.log, np.sqrt, np.sign)
    if name == "SOFTMAX_ZERO":
        scores = np.where(np.abs(scores) > _ZERO, scores, -np.inf)
    columns = np.ascontiguousarray(scores.T)  # NumPy reduces short rows slowly
    powers = np.exp(columns - columns.max(axis=0, initial=np.finfo(scores.dtype).min))
    return np.ascontiguousarray((powers / np.maximum(powers.sum(axis=0), 1)).T)


def build_transform(b: Builder, scores: Value, name: str) -> Value:
    if name == "NONE":
        return scores
    if name == "LOGISTIC":
        return b.Sigmoid(scores)
    if name == "PROBIT":
        return _probit(scores, b.Log, b.Sqrt, b.Sign)
    if name == "SOFTMAX":
        return b.Softmax(scores, axis=-1)
    absent = abs(scores) <= _ZERO
    return b.Where(absent, 0, b.Softmax(b.Where(absent, float(np.finfo(np.float32).min), scores), axis=-1))
