"""The table of the NumPy functions that Values take, and the operators that are such functions."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from opruntime.errors import UsageError
from opruntime.ir import Builder, Operator, Value, registry

F = TypeVar("F", bound=Callable[..., Any])

_functions: dict[Callable[..., Any], Callable[..., Any]] = {}


def implements(*functions: Callable[..., Any]) -> Callable[[F], F]:
    """The decorated function takes a Builder, then those of NumPy's parameters that it supports, under their names."""

    def register(build: F) -> F:
        _functions.update(dict.fromkeys(functions, build))
        return build

    return register


@functools.cache
def operators() -> dict[str, Operator]:
    """By the name of the NumPy function that each one is."""
    return {op.numpy: op for op in registry.built_ins() if op.numpy}


def values_in(item: Any) -> Iterator[Value]:
    if isinstance(item, Value):
        yield item
    elif isinstance(item, list | tuple):
        for part in item:
            yield from values_in(part)


def builder_for(*arguments: Any) -> Builder:
    """A subgraph can read outer values and not the reverse, so the deepest Builder takes the nodes."""
    return max((value.builder for value in values_in(arguments)), key=lambda b: b.depth)


def unsupported(what: str) -> UsageError:
    return UsageError(f"{what} is not supported on Values; docs/api.md lists what is, and the Builder has more")


def call_function(function: Callable[..., Any], arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    name = f"{function.__module__}.{function.__name__}"
    if function not in _functions:
        raise unsupported(name)
    build, b = _functions[function], builder_for(arguments, list(keywords.values()))
    try:
        given = inspect.signature(build).bind(b, *arguments, **keywords).arguments
    except TypeError as error:
        raise UsageError(f"{name} on Values: {error}") from None
    if given.get("out") is not None:
        raise UsageError(f"{name} cannot write a Value into `out`; use its result")
    return build(b, *arguments, **keywords)
