"""Operators that rescale, repair, select and join numeric features."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opruntime.errors import Error
from opruntime.ir import Attribute, Builder, Dim, Node, NoGradient, TensorType, Value, dims, shapes
from opruntime.ir.types import is_float
from opruntime.ops.batching import leading
from opruntime.ops.common import cast, int_vector, same_type, shape_of, size_of, zeros_like
from opruntime.ops.ml.common import register_ml


def _as_float(x: Value, **_: Any) -> TensorType:
    return TensorType(np.float32, x.tensor_type.dims)


def _check_per_feature(x: Value, **lists: Sequence[Any] | None) -> None:
    for name, values in lists.items():
        if values and len(values) != 1 and x.has_rank:
            shapes.same_size(
                x.dims[-1] if x.rank else 1, len(values), f"the numbers of features and of entries in {name}"
            )


def _per_feature(values: Sequence[Any], dtype: np.dtype) -> np.ndarray:
    return np.array(values, dtype).squeeze()


def _infer_scaler(x: Value, *, offset: Any, scale: Any) -> TensorType:
    _check_per_feature(x, offset=offset, scale=scale)
    return _as_float(x)


def _expand_scaler(b: Builder, x: Value, *, offset: Any, scale: Any) -> Value:
    x = x if is_float(x.dtype) else cast(b, x, np.float32)
    return cast(b, (x - _per_feature(offset or [0], x.dtype)) * _per_feature(scale or [1], x.dtype), np.float32)


register_ml("Scaler", infer=_infer_scaler, expand=_expand_scaler)


def _expand_normalizer(b: Builder, x: Value, *, norm: str) -> Value:
    """A row whose norm is zero stays as it is."""
    x = cast(b, x, np.float32)
    if norm == "MAX":
        size = b.ReduceMax(x, [-1])
    elif norm == "L1":
        size = b.ReduceSum(abs(x), [-1])
    else:
        size = b.ReduceSum(x * x, [-1])
    size = b.Where(b.Equal(size, 0), 1, size)
    return x / (b.Sqrt(size) if norm == "L2" else size)


register_ml(
    "Normalizer",
    attributes={"norm": Attribute("string", "MAX", choices=("MAX", "L1", "L2"))},
    infer=_as_float,
    expand=_expand_normalizer,
)


def _imputation(x: Value, attributes: dict[str, Any]) -> tuple[Any, Sequence[Any]]:
    """The value to replace, and what replaces it."""
    kind = "float" if is_float(x.dtype) else "int64"
    if not (imputed := attributes[f"imputed_value_{kind}s"]):
        raise Error(f"an X of {x.dtype} needs imputed_value_{kind}s")
    _check_per_feature(x, **{f"imputed_value_{kind}s": imputed})
    return attributes[f"replaced_value_{kind}"], imputed


def _infer_imputer(x: Value, **attributes: Any) -> Any:
    _imputation(x, attributes)
    return x.type


def _expand_imputer(b: Builder, x: Value, **attributes: Any) -> Value:
    replaced, imputed = _imputation(x, attributes)
    return b.Where(b.IsNaN(x) if np.isnan(replaced) else b.Equal(x, replaced), _per_feature(imputed, x.dtype), x)


register_ml("Imputer", infer=_infer_imputer, expand=_expand_imputer)

register_ml(
    "Binarizer",
    infer=same_type,
    kernel=lambda x, *, threshold: (x > np.float32(threshold)).astype(x.dtype),
    gradient=NoGradient("it is a step", zero=True),
    batch=leading(),
)


def _extracted_shape(shape: Sequence[Dim], count: Dim) -> list[Any]:
    if not shape:
        raise Error("X needs an axis to select from")
    return [*(shape[:-1] or [1]), count]


def _extract(x: np.ndarray, indices: np.ndarray) -> np.ndarray:
    shape = _extracted_shape(x.shape, indices.size)
    if indices.size and not 0 <= indices.min() <= indices.max() < x.shape[-1]:
        raise Error(f"indices must be from 0 to {x.shape[-1] - 1}")
    return x.take(indices.ravel(), axis=-1).reshape(shape)


def _extractor_gradient(b: Builder, node: Node, dy: Value) -> Value:
    x, indices = node.operands
    dy = dy[0] if x.rank == 1 else dy
    places = b.Expand(b.Reshape(indices, [-1]), shape_of(b, dy))
    return b.ScatterElements(zeros_like(b, x), places, dy, axis=-1, reduction="add")


register_ml(
    "ArrayFeatureExtractor",
    infer=lambda x, indices: TensorType(x.dtype, _extracted_shape(x.dims, dims.product(indices.dims))),
    kernel=_extract,
    gradient=_extractor_gradient,
)


def _expand_feature_vectorizer(b: Builder, *inputs: Value, inputdimensions: Sequence[int] | None) -> Value:
    """Each input is cut or padded with zeros to its stated width."""
    if len(inputdimensions or ()) != len(inputs):
        raise Error(f"inputdimensions needs a width for each of the {len(inputs)} inputs")
    parts = []
    for x, width in zip(inputs, inputdimensions or ()):
        rows = b.Flatten(cast(b, x, np.float32), axis=int(not x.has_rank or x.rank > 1))
        parts.append(
            rows if rows.dims[1] == width else b.Pad(rows, int_vector(b, [0, 0, 0, width - size_of(b, rows, 1)]))
        )
    return b.Concat(*parts, axis=1)


register_ml("FeatureVectorizer", expand=_expand_feature_vectorizer)
