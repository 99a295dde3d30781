"""SVMRegressor and SVMClassifier. Without support vectors, either is a linear model in its coefficients."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from opruntime.errors import Error
from opruntime.ir import Attribute, NoGradient, TensorType, Value, dims, shapes
from opruntime.ir.types import FLOAT32
from opruntime.kernels import memory, svm
from opruntime.ops.ml.common import as_rows, batch_rows, register_ml, rows_and_features, strings_or_integers
from opruntime.ops.ml.scores import POST_TRANSFORM, for_binary, transform

_ATTRIBUTES = {
    "kernel_type": Attribute("string", "LINEAR", choices=("LINEAR", "POLY", "RBF", "SIGMOID")),
    "post_transform": POST_TRANSFORM,
}
_NO_GRADIENT = NoGradient("support vector machines are only evaluated; write the kernel in ordinary operators")


def _feature_count(attributes: Mapping[str, Any], supports: int, weights: int, linear_rows: int, pairs: int) -> int:
    """Check the lengths of the lists. Each support vector has `weights` coefficients."""
    coefficients = attributes["coefficients"] or ()
    vectors, count = (attributes["support_vectors"], supports) if supports else (coefficients, linear_rows)
    if count < 1 or not vectors or len(vectors) % count:
        raise Error(f"{'support_vectors' if supports else 'coefficients'} must hold {count} equally long vectors")
    if len(coefficients) < supports * weights or len(attributes["rho"] or ()) < pairs:
        raise Error(f"it needs {supports * weights} coefficients and {pairs} values of rho")
    if len(attributes["kernel_params"] or range(3)) != 3:
        raise Error("kernel_params must be gamma, coef0 and the degree")
    return len(vectors) // count


def _row_count(shape: Any, features: int) -> Any:
    if shape is None:
        return dims.unknown()
    rows, given = rows_and_features(shape)
    shapes.same_size(given, features, "the numbers of features in X and in the model")
    return rows


def _decision_function(
    attributes: Mapping[str, Any], features: int, coefficients: np.ndarray | None
) -> Callable[[np.ndarray], np.ndarray]:
    """With no coefficients it is the linear model."""
    linear = coefficients is None
    vectors = np.array(attributes["coefficients" if linear else "support_vectors"], FLOAT32).reshape(-1, features)
    offsets = np.array(attributes["rho"][: 1 if coefficients is None else coefficients.shape[1]], FLOAT32)
    kernel, parameters = "LINEAR" if linear else attributes["kernel_type"], attributes["kernel_params"] or (0, 0, 0)
    function = svm.DecisionFunction(kernel, parameters, vectors, coefficients, offsets)

    def decide(x: np.ndarray) -> np.ndarray:
        _row_count(x.shape, features)
        return function(as_rows(x))

    return decide


def _infer_regressor(x: Value, *, n_supports: int, **attributes: Any) -> TensorType:
    return TensorType(FLOAT32, [_row_count(x.tensor_type.dims, _feature_count(attributes, n_supports, 1, 1, 1)), 1])


def _prepare_regressor(
    *, n_supports: int, one_class: int, post_transform: str, **attributes: Any
) -> Callable[..., Any]:
    coefficients = np.array(attributes["coefficients"][:n_supports], FLOAT32)[:, None] if n_supports else None
    decide = _decision_function(attributes, _feature_count(attributes, n_supports, 1, 1, 1), coefficients)
    if one_class:
        return lambda x: np.where(decide(x) > 0, np.float32(1), np.float32(-1))
    return decide  # ONNX Runtime applies no post_transform here


register_ml(
    "SVMRegressor",
    attributes=_ATTRIBUTES,
    infer=_infer_regressor,
    prepare=_prepare_regressor,
    gradient=_NO_GRADIENT,
    batch=batch_rows,
)


def _classifier_layout(attributes: Mapping[str, Any]) -> tuple[np.ndarray, int, int]:
    """The labels, the number of features and the number of scores."""
    labels = strings_or_integers(attributes, "classlabels_strings", "classlabels_ints")
    classes, sizes = len(labels), attributes["vectors_per_class"] or ()
    if not any(sizes):
        return labels, _feature_count(attributes, 0, 0, classes, 1), classes
    pairs = classes * (classes - 1) // 2
    if len(sizes) != classes or min(sizes) < 0 or not pairs:
        raise Error("it needs two classes or more, and a count in vectors_per_class for each")
    if {len(attributes[name] or ()) for name in ("prob_a", "prob_b")} not in ({0}, {pairs}):
        raise Error(f"prob_a and prob_b need an entry for each of the {pairs} pairs of classes")
    features = _feature_count(attributes, sum(sizes), classes - 1, classes, pairs)
    return labels, features, classes if attributes["prob_a"] else max(pairs, 2)


def _infer_classifier(x: Value, **attributes: Any) -> tuple[TensorType, TensorType]:
    labels, features, columns = _classifier_layout(attributes)
    rows = _row_count(x.tensor_type.dims, features)
    return TensorType(labels.dtype, [rows]), TensorType(FLOAT32, [rows, columns])


def _pair_coefficients(attributes: Mapping[str, Any], first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """[vectors, pairs], from LIBSVM's layout: a coefficient for each vector against each class but its own."""
    sizes = attributes["vectors_per_class"]
    owner = np.repeat(np.arange(len(sizes)), sizes)[:, None]
    memory.check_size([len(owner), len(first)], FLOAT32)
    given = np.array(attributes["coefficients"][: (len(sizes) - 1) * len(owner)], FLOAT32).reshape(-1, len(owner)).T
    return np.where(owner == first, given[:, second - 1], np.where(owner == second, given[:, first], 0))


def _prepare_classifier(*, post_transform: str, **attributes: Any) -> Callable[..., Any]:
    labels, features, _ = _classifier_layout(attributes)
    linear, classes = not any(attributes["vectors_per_class"] or ()), len(labels)
    first, second = np.triu_indices(0 if linear else classes, 1)
    decide = _decision_function(attributes, features, None if linear else _pair_coefficients(attributes, first, second))
    slopes, offsets = (np.array(attributes[name] or (), FLOAT32) for name in ("prob_a", "prob_b"))
    name = for_binary(post_transform) if classes == 2 and not linear and not slopes.size else post_transform

    def classify(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        votes = scores = decide(x)
        if not linear:
            winners = np.where(scores > 0, first, second) + np.arange(len(scores))[:, None] * classes
            votes = np.bincount(winners.ravel(), minlength=len(scores) * classes).reshape(-1, classes)
            if slopes.size:
                scores = svm.couple(transform(-(scores * slopes + offsets), "LOGISTIC"), classes)
            elif classes == 2:
                scores = np.hstack([-scores if post_transform in ("NONE", "LOGISTIC") else 1 - scores, scores])
        return labels[votes.argmax(axis=1)], transform(scores, name)

    return classify


register_ml(
    "SVMClassifier",
    attributes=_ATTRIBUTES,
    infer=_infer_classifier,
    prepare=_prepare_classifier,
    gradient=_NO_GRADIENT,
    batch=batch_rows,
)
