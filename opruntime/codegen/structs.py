"""Frozen dataclasses that cost next to nothing to define.

`dataclass(frozen=True)` compiles six methods for each class, which takes most of a millisecond, and a warm start
defines dozens. These share one set of methods.
"""

import dataclasses
from collections.abc import Iterable
from typing import Any, ClassVar, dataclass_transform


@dataclass_transform(frozen_default=True)
class Struct:
    """A subclass is a frozen dataclass, with no decorator."""

    __slots__ = ("__dict__", "_hash")
    _names: ClassVar[dict[str, None]] = {}
    _defaults: ClassVar[dict[str, Any]] = {}

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.__doc__ = cls.__doc__ or cls.__name__  # or else `dataclass` works out a signature for it
        fields = dataclasses.fields(dataclasses.dataclass(cls, init=False, repr=False, eq=False))  # type: ignore[call-overload]
        cls._names = {field.name: None for field in fields}
        cls._defaults = {field.name: field.default for field in fields if field.default is not dataclasses.MISSING}

    def __init__(self, *values: Any, **named: Any) -> None:
        own = self.__dict__
        own.update(self._defaults, **named)
        own.update(zip(self._names, values))
        if own.keys() != self._names.keys() or len(values) + len(named) > len(own):
            raise TypeError(f"{type(self).__name__} takes {list(self._names)}, not {len(values)} and {list(named)}")

    def _values(self) -> tuple[Any, ...]:
        return tuple(map(self.__dict__.__getitem__, self._names))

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


def pick(value: Any, path: Iterable[str | int]) -> Any:
    """The part that these field names and indices lead to."""
    for key in path:
        value = getattr(value, key) if isinstance(key, str) else value[key]
    return value
