"""LinearRegressor and LinearClassifier."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from opruntime.errors import Error
from opruntime.ir import Builder, TensorType, Value, shapes
from opruntime.ops.common import cast
from opruntime.ops.ml.common import register_ml, rows_and_features, strings_or_integers
from opruntime.ops.ml.scores import POST_TRANSFORM, build_transform, for_binary, for_columns


def _row_count(x: Value, targets: int, attributes: Mapping[str, Any]) -> Any:
    coefficients, intercepts = attributes["coefficients"], attributes["intercepts"]
    if targets < 1 or not coefficients or len(coefficients) % targets or (intercepts and len(intercepts) != targets):
        raise Error(f"it needs a row of coefficients, and an intercept if any, for each of {targets} targets")
    if not x.has_rank:
        return None
    rows, features = rows_and_features(x.dims)
    shapes.same_size(features, len(coefficients) // targets, "the numbers of features and of a target's coefficients")
    return rows


def _scores(b: Builder, x: Value, targets: int, attributes: Mapping[str, Any]) -> Value:
    weights = np.array(attributes["coefficients"], np.float32).reshape(targets, -1).T.copy()
    if not x.has_rank or x.rank == 1:
        x = b.Flatten(x, axis=-1)
    scores = cast(b, x, np.float32) @ weights
    return scores + np.array(attributes["intercepts"], np.float32) if attributes["intercepts"] else scores


def _infer_regressor(x: Value, *, targets: int, **attributes: Any) -> TensorType:
    return TensorType(np.float32, [_row_count(x, targets, attributes), targets])


def _expand_regressor(b: Builder, x: Value, *, targets: int, post_transform: str, **attributes: Any) -> Value:
    return build_transform(b, _scores(b, x, targets, attributes), for_columns(post_transform, targets))


register_ml(
    "LinearRegressor",
    attributes={"post_transform": POST_TRANSFORM},
    infer=_infer_regressor,
    expand=_expand_regressor,
    flops="parts",
)


def _labels_and_targets(attributes: Mapping[str, Any]) -> tuple[np.ndarray, int]:
    labels = strings_or_integers(attributes, "classlabels_strings", "classlabels_ints")
    targets = len(attributes["intercepts"] or labels)
    if targets != len(labels) and (targets, len(labels)) != (1, 2):
        raise Error(f"it has {len(labels)} labels for {targets} intercepts")
    return labels, targets


def _infer_classifier(x: Value, **attributes: Any) -> tuple[TensorType, TensorType]:
    labels, targets = _labels_and_targets(attributes)
    rows = TensorType(labels.dtype, [_row_count(x, targets, attributes)])
    return rows, TensorType(np.float32, [*(rows.dims or ()), len(labels)])


def _expand_classifier(b: Builder, x: Value, *, post_transform: str, **attributes: Any) -> tuple[Value, Value]:
    labels, targets = _labels_and_targets(attributes)
    scores = _scores(b, x, targets, attributes)
    if targets == len(labels):
        return b.Gather(labels, b.ArgMax(scores, axis=1, keepdims=0)), build_transform(b, scores, post_transform)
    # One score for two classes is the second's.
    both = b.Concat(-scores if post_transform == "LOGISTIC" else 1 - scores, scores, axis=1)
    return b.Gather(labels, cast(b, scores[:, 0] > 0, np.int64)), build_transform(b, both, for_binary(post_transform))


register_ml(
    "LinearClassifier",
    attributes={"post_transform": POST_TRANSFORM},
    infer=_infer_classifier,
    expand=_expand_classifier,
    flops="parts",
)
