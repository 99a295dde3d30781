"""Checking what callers feed, and bringing it into its run-time form."""

import operator
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opruntime.errors import Error
from opruntime.ir import MapType, OptionalType, SequenceType, TensorType, Type, Value, dims, shapes
from opruntime.ir.types import STRING
from opruntime.kernels import geometry

USAGE = "run takes a list of output names or None, and a dict from input name to array"

SharedSize = tuple[int, int, int, int]
"""(input, axis, earlier input, its axis): two axes that are declared to have the same size."""


class Intake:
    """Converts the feeds of one set of inputs. Arrays that fit as they are take only a glance."""

    def __init__(self, names: Sequence[str], types: Sequence[Type]) -> None:
        self._names, self._types = names, types
        numbers: dict[Type, int] = {}
        self._numbers = [numbers.setdefault(type_, len(numbers)) for type_ in types]
        self._glances = list(map(_glance, numbers))

    def arrays(self, feeds: Mapping[str, Any]) -> list[Any]:
        given = [*map(feeds.get, self._names)]
        try:
            looks: Any = zip(self._numbers, map(_look, given))
            # A decoder's dozens of caches are all alike, and a loop in Python would show.
            for number, (kind, dtype, shape) in set(looks) if len(given) > _FEW else looks:
                wanted, rank, fixed_axes, fixed = self._glances[number]
                if (
                    kind is not np.ndarray
                    or len(shape) != rank
                    or (dtype is not wanted and dtype != wanted)
                    or fixed_axes(shape) != fixed
                ):
                    break
            else:
                return given
        except (AttributeError, TypeError):
            pass
        return list(map(convert, self._names, given, self._types))


_FEW = 8
_look = operator.attrgetter("__class__", "dtype", "shape")


def _glance(type_: Type) -> tuple[Any, ...]:
    """The dtype, the rank, a function that picks the fixed sizes from a shape, and what it must give."""
    if not isinstance(type_, TensorType) or type_.dims is None or type_.dtype == STRING:
        return None, None, None, None
    axes = [axis for axis, size in enumerate(type_.dims) if isinstance(size, int)]
    pick = operator.itemgetter(*axes) if axes else len
    return type_.dtype, len(type_.dims), pick, pick(type_.dims)


def convert(name: str, data: Any, type_: Type) -> Any:
    """The feed in its run-time form, if it is of the type."""
    if isinstance(type_, TensorType):
        # Strings are never ready as they are, because an object array may hold anything.
        is_ready = type(data) is np.ndarray and data.dtype == type_.dtype != STRING
        array = data if is_ready else _as_array(name, data, type_)
        if type_.dims is not None and array.shape != type_.dims and not _fits(array.shape, type_.dims):
            if type_.dims == () and array.shape == (1,):  # as ONNX Runtime allows
                return array.reshape(())
            raise Error(
                f"input {name!r} must have shape {shapes.describe(type_.dims)}, but the feed has {list(array.shape)}."
                + _layout_hint(array.shape, type_.dims)
            )
        return array
    if isinstance(type_, OptionalType):
        return None if data is None else convert(name, data, type_.element)
    if isinstance(type_, SequenceType) and isinstance(data, list | tuple):
        return [convert(f"{name}[{position}]", item, type_.element) for position, item in enumerate(data)]
    if isinstance(type_, MapType) and isinstance(data, Mapping):
        return dict(data)
    raise Error(f"input {name!r} must be {type_}, but the feed is a {type(data).__name__}")


def _as_array(name: str, data: Any, type_: TensorType) -> np.ndarray:
    """Arrays must have the dtype already. Python's own numbers and lists take it, where it can hold them."""
    try:
        array = _viewed(data)
        is_literal = isinstance(data, list | tuple | bool | int | float | str) and not isinstance(data, np.generic)
        if type_.dtype == STRING and (array.dtype.kind in "USTO" or array.size == 0):
            if array.dtype == STRING and set(map(type, array.ravel().tolist())) == {str}:
                return array
            items = [item.decode() if isinstance(item, bytes) else item for item in array.ravel().tolist()]
            if all(isinstance(item, str) for item in items):
                return np.array(items, object).reshape(array.shape)
        elif is_literal and (array.size == 0 or _holds(type_.dtype, array.dtype)):
            return np.array(data, type_.dtype)
        elif array.dtype.newbyteorder("=") == type_.dtype:
            return array.astype(type_.dtype, copy=False)
    except (TypeError, ValueError, OverflowError, RuntimeError, BufferError) as error:
        raise Error(f"the feed for input {name!r} cannot be read as {type_}: {error}") from error
    wanted = "strings" if type_.dtype == STRING else type_.dtype.name
    advice = f"; convert it with .astype(np.{wanted})" if hasattr(np, wanted) and array.dtype.kind in "biuf" else ""
    found = type(data).__name__ if array.dtype == STRING and array.ndim == 0 else array.dtype.name
    raise Error(f"input {name!r} must be {wanted}, but the feed is {found}{advice}")


def _viewed(data: Any) -> np.ndarray:
    torch = sys.modules.get("torch")
    tensor: Any = getattr(torch, "Tensor", ())
    if isinstance(data, tensor):
        data, name = data.detach(), str(data.dtype).removeprefix("torch.")
        if name.startswith(("bfloat", "float8")):  # PyTorch will not hand NumPy these, so they go as their bits
            dtype = np.dtype(name)
            return np.asarray(data.view(getattr(torch, f"int{8 * dtype.itemsize}"))).view(dtype)
    exported = hasattr(data, "__dlpack__") and not hasattr(data, "__array__")
    return np.from_dlpack(data) if exported else np.asarray(data)


def _holds(dtype: np.dtype, literal: np.dtype) -> bool:
    """Whether the dtype is of the literal's kind or a wider one. It goes by name, since ml_dtypes' kinds are opaque."""
    needed = {"b": ("",), "i": ("int", "float", "complex"), "f": ("float", "complex"), "c": ("complex",)}
    return any(word in dtype.name for word in needed.get(literal.kind.replace("u", "i"), ()))


def _fits(shape: Sequence[int], declared: Sequence[dims.Dim]) -> bool:
    if len(shape) != len(declared):
        return False
    return all(size == actual for actual, size in zip(shape, declared) if isinstance(size, int))


def _layout_hint(shape: Sequence[int], declared: Sequence[dims.Dim]) -> str:
    if len(shape) == len(declared) - 1 and _fits((1, *shape), declared):
        return " It lacks the batch axis: feed x[None]."
    if len(shape) != len(declared) or len(shape) < 3:
        return ""
    for permutation, fed, wanted in (
        (geometry.to_channels_first(len(shape)), "NHWC", "NCHW"),
        (geometry.to_channels_last(len(shape)), "NCHW", "NHWC"),
    ):
        if _fits([shape[axis] for axis in permutation], declared):
            return (
                f" The feed looks {fed} and the input is {wanted}: feed x.transpose{permutation}, "
                f'or convert the graph with opruntime.to_order(graph, "{fed}").'
            )
    return ""


def shared_sizes(inputs: Sequence[Value]) -> list[SharedSize]:
    first: dict[dims.Dim, tuple[int, int]] = {}
    pairs = []
    for position, value in enumerate(inputs):
        for axis, size in enumerate(value.dims if value.has_rank else ()):
            if not isinstance(size, int) and first.setdefault(size, (position, axis)) != (position, axis):
                pairs.append((position, axis, *first[size]))
    return pairs


def check_shared_sizes(names: Sequence[str], arrays: Sequence[Any], pairs: Sequence[SharedSize]) -> None:
    for position, axis, other, other_axis in pairs:
        if arrays[position].shape[axis] != arrays[other].shape[other_axis]:
            raise Error(
                f"axis {axis} of {names[position]!r} and axis {other_axis} of {names[other]!r} must have "
                f"the same size, but their shapes are {list(arrays[position].shape)} and {list(arrays[other].shape)}"
            )


def describe(data: Any) -> str:
    """A run-time value's type and shape, for messages."""
    if isinstance(data, np.ndarray):
        return f"{'string' if data.dtype == STRING else data.dtype.name}{list(data.shape)}"
    return f"a sequence of {len(data)}" if isinstance(data, list) else type(data).__name__
