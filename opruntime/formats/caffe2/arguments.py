"""An operator's arguments: reading them by type, and making them from Python values."""

import numbers
from collections.abc import Iterable
from typing import Any

import numpy as np

from opruntime.errors import Error
from opruntime.formats.caffe2.messages import Argument, NetDef, TensorProto

REQUIRED: Any = object()

DTYPES = {
    TensorProto.FLOAT: np.dtype(np.float32),
    TensorProto.INT32: np.dtype(np.int32),
    TensorProto.STRING: np.dtype(object),
    TensorProto.BOOL: np.dtype(np.bool_),
    TensorProto.UINT8: np.dtype(np.uint8),
    TensorProto.INT8: np.dtype(np.int8),
    TensorProto.UINT16: np.dtype(np.uint16),
    TensorProto.INT16: np.dtype(np.int16),
    TensorProto.INT64: np.dtype(np.int64),
    TensorProto.FLOAT16: np.dtype(np.float16),
    TensorProto.DOUBLE: np.dtype(np.float64),
}


def dtype_of(data_type: int | str) -> np.dtype:
    """The dtype for one of Caffe2's DataType numbers or names."""
    number = getattr(TensorProto, data_type.upper(), None) if isinstance(data_type, str) else data_type
    if not isinstance(number, int) or number not in DTYPES:
        raise Error(f"{data_type!r} is not a Caffe2 DataType that opruntime supports")
    return DTYPES[number]


class Arguments:
    """One operator's arguments. Those that nobody asks for are ignored, as real nets expect."""

    def __init__(self, arguments: Iterable[Any]) -> None:
        self._by_name: dict[str, Any] = {}
        for argument in arguments:
            first = self._by_name.setdefault(argument.name, argument)
            if first is not argument and first != argument:
                raise Error(f"the argument {argument.name!r} is given twice, with different values")

    def __contains__(self, name: str) -> bool:
        return name in self._by_name

    def field(self, name: str) -> str | None:
        """Which field holds the argument: "i", "floats" and so on. None for an absent argument or an empty list."""
        present = self._by_name[name].ListFields() if name in self else []
        return next((field.name for field, _ in present if field.name != "name"), None)

    def integer(self, name: str, default: Any = REQUIRED) -> Any:
        return self._read(name, default, ("i",), "an integer")

    def number(self, name: str, default: Any = REQUIRED) -> Any:
        value = self._read(name, default, ("f", "i"), "a number")
        return None if value is None else float(value)

    def text(self, name: str, default: Any = REQUIRED) -> Any:
        value = self._read(name, default, ("s",), "a string")
        return value.decode() if isinstance(value, bytes) else value

    def integers(self, name: str, default: Any = REQUIRED) -> Any:
        value = self._read(name, default, ("ints", None), "a list of integers")
        return None if value is None else list(value)

    def net(self, name: str) -> Any:
        return self._read(name, REQUIRED, ("n",), "a net")

    def array(self, name: str, dtype: np.dtype) -> np.ndarray:
        """A list as a vector of this dtype. For uint8, a string stands for its bytes."""
        if dtype.hasobject:
            strings = self._read(name, REQUIRED, ("strings", None), "a list of strings")
            return np.array([item.decode() for item in strings], dtype)
        if dtype == np.uint8 and (field := self.field(name)) in ("s", "strings"):
            data = getattr(self._by_name[name], field)
            return np.frombuffer(data if field == "s" else b"".join(data), dtype)
        fields = ("floats", "ints", None) if dtype.kind == "f" else ("ints", None)
        return np.asarray(self._read(name, REQUIRED, fields, f"a list of {dtype} values")).astype(dtype, copy=False)

    def dtype(self, name: str, default: Any = REQUIRED) -> np.dtype:
        return dtype_of(self.text(name) if self.field(name) == "s" else self.integer(name, default))

    @property
    def order(self) -> str:
        order = self.text("order", "NCHW").upper()
        if order not in ("NCHW", "NHWC"):
            raise Error(f"order must be NCHW or NHWC, not {order!r}")
        return order

    def _read(self, name: str, default: Any, fields: tuple[str | None, ...], wanted: str) -> Any:
        if name not in self:
            if default is REQUIRED:
                raise Error(f"it needs the argument {name!r}")
            return default
        field = self.field(name)
        if field not in fields:
            found = "an empty list" if field is None else f"in the field {field!r}"
            raise Error(f"the argument {name!r} must be {wanted}, but its value is {found}")
        return [] if field is None else getattr(self._by_name[name], field)


def make_argument(name: str, value: Any) -> Any:
    """The Argument for a number, a string, a NetDef, or a list or array of one of those."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.ravel().tolist() if value.ndim else value.item()
    is_list = isinstance(value, Iterable) and not isinstance(value, str | bytes)
    items = list(value) if is_list else [value]
    kinds = set(map(type, items))
    choices: list[tuple[Any, str, str, Any]] = [
        (numbers.Integral | np.bool_, "i", "ints", int),
        (numbers.Real, "f", "floats", float),
        (str | bytes, "s", "strings", lambda item: item.encode() if isinstance(item, str) else item),
        (NetDef, "n", "nets", lambda item: item),
    ]
    for accepted, single, plural, convert in choices:
        if all(issubclass(kind, accepted) for kind in kinds):
            try:
                return Argument(name=name, **({plural: map(convert, items)} if is_list else {single: convert(value)}))
            except ValueError as error:
                raise Error(f"the argument {name!r} cannot hold {value!r:.80}: {error}") from None
    raise Error(f"the argument {name!r} must be a number, a string or a list of either, not {value!r:.80}")
