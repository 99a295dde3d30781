"""Frozen dataclasses that cost next to nothing to define.

`dataclass(frozen=True)` compiles six methods for each class, which takes most of a millisecond, and a warm start
defines dozens. These share one set of methods.
"""

import dataclasses
import functools
import inspect
from collections.abc import Iterable
from typing import Any, ClassVar, dataclass_transform, get_origin


class _Fields:
    """What `dataclasses.replace` and the like look for, made for the few classes that they are used on."""

    def __get__(self, instance: object, owner: Any) -> dict[str, Any]:
        return _fields(owner)


@functools.cache
def _fields(kind: Any) -> dict[str, Any]:
    twin: Any = type(kind.__name__, (), {"__annotations__": kind._names, "__doc__": kind.__name__, **kind._defaults})
    return dataclasses.dataclass(twin, init=False, repr=False, eq=False).__dataclass_fields__  # type: ignore[attr-defined]


@dataclass_transform(frozen_default=True)
class Struct:
    """A subclass is a frozen dataclass, with no decorator."""

    __slots__ = ("__dict__", "_hash")
    __dataclass_fields__: ClassVar[Any] = _Fields()
    _names: ClassVar[dict[str, None]] = {}
    _defaults: ClassVar[dict[str, Any]] = {}

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        own = [name for name, type_ in inspect.get_annotations(cls).items() if not _is_class_variable(type_)]
        bases = [base for base in reversed(cls.__bases__) if issubclass(base, Struct)]
        cls._names = dict.fromkeys([*(name for base in bases for name in base._names), *own])
        cls._defaults = {name: value for base in bases for name, value in base._defaults.items()}
        cls._defaults |= {name: getattr(cls, name) for name in own if hasattr(cls, name)}
        cls.__match_args__ = tuple(cls._names)  # type: ignore[attr-defined,misc]

    def __init__(self, *values: Any, **named: Any) -> None:
        own = self.__dict__
        if len(values) == len(self._names) and not named:
            own.update(zip(self._names, values))
            return
        own.update(self._defaults)
        own.update(named)
        if values:
            own.update(zip(self._names, values))
        if own.keys() != self._names.keys() or len(values) + len(named) > len(own):
            raise TypeError(f"{type(self).__name__} takes {list(self._names)}, not {len(values)} and {list(named)}")

    def _values(self) -> tuple[Any, ...]:
        own = self.__dict__
        return tuple([own[name] for name in self._names])

    def __setattr__(self, name: str, value: Any) -> None:
        raise dataclasses.FrozenInstanceError(name)

    def __eq__(self, other: Any) -> bool:
        return self is other or (type(self) is type(other) and self._values() == other._values())

    def __hash__(self) -> int:
        if not hasattr(self, "_hash"):
            object.__setattr__(self, "_hash", hash(self._values()))
        return self._hash  # type: ignore[attr-defined]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._values()  # without the hash, which differs between processes

    def __repr__(self) -> str:
        return f"{type(self).__qualname__}({', '.join(f'{name}={getattr(self, name)!r}' for name in self._names)})"


def _is_class_variable(annotation: Any) -> bool:
    return annotation.startswith("ClassVar") if isinstance(annotation, str) else get_origin(annotation) is ClassVar


def pick(value: Any, path: Iterable[str | int]) -> Any:
    """The part that these field names and indices lead to."""
    for key in path:
        value = getattr(value, key) if isinstance(key, str) else value[key]
    return value
