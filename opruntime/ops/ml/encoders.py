"""Operators that look categories up: LabelEncoder, CategoryMapper and OneHotEncoder."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from opruntime.errors import Error
from opruntime.ir import Builder, Node, NoGradient, TensorType, Value
from opruntime.ir.types import FLOAT32, INT64, STRING, is_float
from opruntime.kernels import memory
from opruntime.kernels.lookup import KeyIndex
from opruntime.ops.batching import leading
from opruntime.ops.ml.common import register_ml, strings_or_integers

_LOOKUP = NoGradient("it looks categories up", zero=True)
_LISTS = {"strings": STRING, "int64s": INT64, "floats": FLOAT32, "tensor": None}


def _translator(keys: np.ndarray, values: np.ndarray, default: Any) -> Callable[[np.ndarray], np.ndarray]:
    index, table = KeyIndex(keys), np.append(values, np.array(default, values.dtype))
    return lambda x: table[index(x).ravel()].reshape(x.shape)


def _keys_and_values(attributes: Mapping[str, Any]) -> tuple[np.ndarray, np.ndarray]:
    def listed(prefix: str) -> np.ndarray:
        given = [kind for kind in _LISTS if attributes[f"{prefix}_{kind}"] is not None]
        if len(given) != 1:
            raise Error(f"it needs exactly one of the {prefix}_* attributes")
        return np.array(attributes[f"{prefix}_{given[0]}"], _LISTS[given[0]]).ravel()

    keys, values = listed("keys"), listed("values")
    if len(keys) != len(values):
        raise Error(f"it has {len(keys)} keys and {len(values)} values")
    return keys, values


def _infer_label_encoder(x: Value, **attributes: Any) -> TensorType:
    keys, values = _keys_and_values(attributes)
    if (keys.dtype == STRING) != (x.dtype == STRING):
        raise Error("X and the keys must both be strings, or both be numbers")
    return TensorType(values.dtype, x.tensor_type.dims)


def _prepare_label_encoder(**attributes: Any) -> Callable[..., np.ndarray]:
    keys, values = _keys_and_values(attributes)
    if attributes["default_tensor"] is not None:
        return _translator(keys, values, attributes["default_tensor"].item())
    kind = "string" if values.dtype == STRING else "float" if is_float(values.dtype) else "int64"
    return _translator(keys, values, attributes[f"default_{kind}"])


def _export_label_encoder(b: Builder, x: Value, *, keys_floats: Any, **attributes: Any) -> Value | None:
    """A NaN key is sure to match only from opset 4, which giving the keys as a tensor asks for."""
    if not np.isnan(keys_floats or ()).any():
        return None
    return b.LabelEncoder(x, **{**attributes, "keys_tensor": np.array(keys_floats, FLOAT32)})


register_ml(
    "LabelEncoder",
    infer=_infer_label_encoder,
    prepare=_prepare_label_encoder,
    export=_export_label_encoder,
    gradient=_LOOKUP,
    batch=leading(),
)


def _infer_category_mapper(x: Value, *, cats_strings: Any, cats_int64s: Any, **_: Any) -> TensorType:
    if len(cats_strings or ()) != len(cats_int64s or ()):
        raise Error("cats_strings and cats_int64s must be equally long")
    return TensorType(INT64 if x.dtype == STRING else STRING, x.tensor_type.dims)


def _prepare_category_mapper(
    *, cats_strings: Any, cats_int64s: Any, default_int64: int, default_string: str
) -> Callable[..., np.ndarray]:
    strings, integers = np.array(cats_strings or (), STRING), np.array(cats_int64s or (), INT64)
    to_integers, to_strings = (
        _translator(strings, integers, default_int64),
        _translator(integers, strings, default_string),
    )
    return lambda x: to_integers(x) if x.dtype == STRING else to_strings(x)


register_ml(
    "CategoryMapper", infer=_infer_category_mapper, prepare=_prepare_category_mapper, gradient=_LOOKUP, batch=leading()
)


def _infer_one_hot(x: Value, **attributes: Any) -> TensorType:
    categories = strings_or_integers(attributes, "cats_strings", "cats_int64s")
    if (categories.dtype == STRING) != (x.dtype == STRING):
        raise Error("strings need cats_strings, and numbers need cats_int64s")
    return TensorType(FLOAT32, [*x.dims, len(categories)] if x.has_rank else None)


def _prepare_one_hot(*, zeros: int, **attributes: Any) -> Callable[..., np.ndarray]:
    categories = strings_or_integers(attributes, "cats_strings", "cats_int64s")
    index = KeyIndex(categories)

    def encode(x: np.ndarray) -> np.ndarray:
        columns = index(x.astype(categories.dtype, copy=False)).ravel()
        known = np.flatnonzero(columns >= 0)
        if not zeros and len(known) < x.size:
            raise Error(f"{x.item(int(columns.argmin()))!r:.80} is not one of its categories")
        out = memory.zeros((*x.shape, len(categories)), FLOAT32)
        out.reshape(-1)[known * len(categories) + columns[known]] = 1
        return out

    return encode


def _number_then_mark(b: Builder, node: Node, x: Value) -> Value | None:
    """Only the search needs Python. Generated code then writes the marks where they are wanted."""
    kind = "strings" if x.dtype == STRING else "int64s"
    if not node.attrs["zeros"] or x.dtype not in (STRING, INT64) or not (categories := node.attrs[f"cats_{kind}"]):
        return None
    count = len(categories)
    numbers = b.LabelEncoder(x, **{f"keys_{kind}": categories}, values_int64s=list(range(count)), default_int64=count)
    return b.OneHot(numbers, np.array(count), np.array([0, 1], FLOAT32))


register_ml(
    "OneHotEncoder",
    infer=_infer_one_hot,
    prepare=_prepare_one_hot,
    gradient=_LOOKUP,
    batch=leading(),
    simplify=_number_then_mark,
)
