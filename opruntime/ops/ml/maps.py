"""Between maps and tensors: ZipMap, DictVectorizer and CastMap. At run time a map is a dict."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from opruntime.errors import Error
from opruntime.ir import (
    Attribute,
    Builder,
    MapType,
    NoGradient,
    Parameter,
    Schema,
    SequenceType,
    TensorType,
    Value,
    register,
    shapes,
    types,
)
from opruntime.ir.types import FLOAT32, INT64, STRING
from opruntime.kernels import memory
from opruntime.kernels.lookup import KeyIndex
from opruntime.ops.ml.common import as_rows, register_ml, rows_and_features, strings_or_integers

_NOT_THROUGH_MAPS = NoGradient("gradients do not flow through maps; differentiate the tensor next to it")
_CAST_DTYPES: dict[str, np.dtype] = {"TO_FLOAT": FLOAT32, "TO_INT64": INT64, "TO_STRING": STRING}


def _infer_zip_map(x: Value, **attributes: Any) -> SequenceType:
    labels = strings_or_integers(attributes, "classlabels_strings", "classlabels_int64s")
    if x.has_rank:
        shapes.same_size(rows_and_features(x.dims)[1], len(labels), "the numbers of columns and of labels")
    return SequenceType(MapType(labels.dtype, TensorType(FLOAT32, ())))


def _zip_map(x: np.ndarray, *, classlabels_strings: Any, classlabels_int64s: Any) -> list[dict[Any, float]]:
    labels, rows = classlabels_strings or classlabels_int64s, as_rows(x)
    shapes.same_size(rows.shape[1], len(labels), "the numbers of columns and of labels")
    return [dict(zip(labels, row)) for row in rows.tolist()]


register_ml("ZipMap", infer=_infer_zip_map, kernel=_zip_map, gradient=_NOT_THROUGH_MAPS)


def _value_dtype(x: Value, key: np.dtype) -> np.dtype:
    if not isinstance(x.type, MapType) or x.type.key != key:
        raise Error(f"X must be a map with {types.onnx_name(key)} keys")
    return types.innermost(x.type).dtype


def _values(x: Mapping[Any, Any]) -> list[Any]:
    return [np.asarray(value).item() for value in x.values()]


def _blanks(length: int, dtype: np.dtype, blank_string: str) -> np.ndarray:
    out = memory.empty((1, length), dtype)
    out[...] = blank_string if dtype == STRING else 0
    return out


def _infer_map_to_row(x: Value, *, dtype: int, **attributes: Any) -> TensorType:
    return TensorType(dtype, [1, len(strings_or_integers(attributes, "string_vocabulary", "int64_vocabulary"))])


def _prepare_map_to_row(*, dtype: int, **attributes: Any) -> Callable[..., np.ndarray]:
    vocabulary = strings_or_integers(attributes, "string_vocabulary", "int64_vocabulary")
    index = KeyIndex(vocabulary)

    def vectorize(x: Mapping[Any, Any]) -> np.ndarray:
        out, columns = _blanks(len(vocabulary), types.as_dtype(dtype), ""), index(np.array(list(x), vocabulary.dtype))
        out[0, columns[columns >= 0]] = np.array(_values(x), out.dtype)[columns >= 0]
        return out

    return vectorize


register(
    "MapToRow",
    Schema(
        "DictVectorizer, told the element type of the map's values, which a dict does not record.",
        inputs=(Parameter("X"),),
        outputs=(Parameter("Y"),),
        attributes={
            "string_vocabulary": Attribute("strings"),
            "int64_vocabulary": Attribute("ints"),
            "dtype": Attribute("int", required=True),
        },
    ),
    infer=_infer_map_to_row,
    prepare=_prepare_map_to_row,
    export=lambda b, x, *, dtype, **vocabulary: b.DictVectorizer(x, **vocabulary),
    gradient=_NOT_THROUGH_MAPS,
)


def _expand_dict_vectorizer(b: Builder, x: Value, **vocabulary: Any) -> Value:
    return b.MapToRow(x, dtype=_value_dtype(x, STRING if vocabulary["string_vocabulary"] else INT64), **vocabulary)


register_ml("DictVectorizer", expand=_expand_dict_vectorizer, gradient=_NOT_THROUGH_MAPS)


def _infer_cast_map(x: Value, *, cast_to: str, map_form: str, max_map: int) -> TensorType:
    _value_dtype(x, INT64)
    return TensorType(_CAST_DTYPES[cast_to], [1, max_map if map_form == "SPARSE" else None])


def _cast_map(x: Mapping[int, Any], *, cast_to: str, map_form: str, max_map: int) -> np.ndarray:
    keys, values, dtype = np.array(list(x), INT64), _values(x), _CAST_DTYPES[cast_to]
    if dtype == STRING:
        values = [value if isinstance(value, str) else f"{value:f}" for value in values]
    converted = np.array(values, dtype)
    if map_form == "DENSE":
        return converted[None, keys.argsort()]
    if keys.min(initial=0) < 0:
        raise Error("the keys of a sparse map are positions, so they cannot be negative")
    out = _blanks(max_map, dtype, "0.f")
    out[0, keys[keys < max_map]] = converted[keys < max_map]
    return out


register_ml(
    "CastMap",
    attributes={
        "cast_to": Attribute("string", "TO_FLOAT", choices=tuple(_CAST_DTYPES)),
        "map_form": Attribute("string", "DENSE", choices=("DENSE", "SPARSE")),
    },
    infer=_infer_cast_map,
    kernel=_cast_map,
    gradient=_NOT_THROUGH_MAPS,
)
