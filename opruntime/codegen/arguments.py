"""A kernel's arguments: one class, which a rule fills with sizes and views and which `emit` reads as generated values.

A field is a size `S`, a pointer `P`, a sequence or mapping of fields, or a dataclass of them. A routine may be given
for a size, and stands for its address. Only what `emit` reads takes room in the launch's record.
"""

from __future__ import annotations

import dataclasses
import functools
import types
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, Literal, NamedTuple, dataclass_transform

import numpy as np

from opruntime.codegen.language import Expr, Pointer
from opruntime.codegen.structs import Struct


class Parameter(NamedTuple):
    """What a record holds: the part at `path` of the launch's arguments, or of its cut.

    A pointer takes two words, a base's index and a byte offset.
    """

    source: Literal["arguments", "cut"]
    path: tuple[str | int, ...]
    is_pointer: bool = False

    def part(self, key: str | int) -> Parameter:
        return Parameter(self.source, (*self.path, key))


Read = Callable[[Parameter], Any]


class Address:
    """A view or an array, as `emit` sees it."""

    def __init__(self, read: Read, parameter: Parameter) -> None:
        self._read, self._parameter = read, parameter

    def of(self, dtype: np.dtype) -> Pointer:
        """Its first element."""
        return self._read(self._parameter._replace(is_pointer=True)).of(dtype)

    @property
    def strides(self) -> Sequence[Expr]:
        """A view's, in elements."""
        return lazily(Sequence[int], self._read, self._parameter.part("strides"))


if TYPE_CHECKING:  # the defaults are what `emit` sees
    from typing_extensions import TypeVar

    S = TypeVar("S", default=Expr, covariant=True)
    P = TypeVar("P", default=Address, covariant=True)
else:
    S, P = typing.TypeVar("S"), typing.TypeVar("P")


@dataclass_transform(frozen_default=True, kw_only_default=True)
class Arguments(Struct, Generic[S, P]):
    """The base of each kernel's arguments, and of the groups within them."""


def lazily(annotation: Any, read: Read, parameter: Parameter) -> Any:
    """A stand-in for a value of this type, which reads each of its parts when that is first used."""
    kind, parts = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if kind in (typing.Union, types.UnionType):  # optional
        return lazily(parts[0], read, parameter)
    if kind in (Sequence, Mapping):
        return _Items(lambda index: lazily(parts[-1], read, parameter.part(index)))
    if dataclasses.is_dataclass(kind):
        return _Fields(kind, read, parameter)
    return Address(read, parameter) if annotation is P else read(parameter)  # type: ignore[misc]


_annotations = functools.cache(typing.get_type_hints)


class _Fields:
    def __init__(self, kind: Any, read: Read, parameter: Parameter) -> None:
        self._kind, self._read, self._parameter = kind, read, parameter

    def __getattr__(self, name: str) -> Any:
        if name not in _annotations(self._kind):
            raise AttributeError(f"{self._kind.__name__} has no field {name!r}")
        return lazily(_annotations(self._kind)[name], self._read, self._parameter.part(name))


class _Items:
    """Only the kernel knows how many there are, so they are counted from the front: `[i]`, or `[:count]` for a list."""

    def __init__(self, item: Callable[[int], Any]) -> None:
        self._item = item

    def __getitem__(self, key: int | slice) -> Any:
        if isinstance(key, slice):
            assert key.stop is not None and key.stop >= 0, self.__doc__
            return [self[index] for index in range(key.start or 0, key.stop, key.step or 1)]
        assert key >= 0, self.__doc__
        return self._item(key)

    def __iter__(self) -> Iterator[Any]:
        raise TypeError(self.__doc__)
