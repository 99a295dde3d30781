"""An operator's signature: its inputs, outputs and typed attributes, and the checks that follow from them."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from opruntime.errors import Error, did_you_mean
from opruntime.ir import types
from opruntime.ir.graph import Graph

if TYPE_CHECKING:
    from opruntime.ir.graph import Value


def tensors(*names: str) -> frozenset[str]:
    """The tensor types with these ONNX element names, for `Parameter.allowed`."""
    return frozenset(f"tensor({name})" for name in names)


FLOATS = tensors("float16", "bfloat16", "float", "double")
INTEGERS = tensors(*(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)))
NUMBERS = FLOATS | INTEGERS | tensors("complex64", "complex128")
INDICES = tensors("int64")


@dataclass(frozen=True)
class Parameter:
    """An input or output. Those in one `group` share a type; `allowed` lists the ONNX types, and None allows all."""

    name: str
    allowed: frozenset[str] | None = None
    group: str | None = None
    arity: Literal["one", "optional", "variadic"] = "one"


@dataclass(frozen=True)
class Attribute:
    """`kind` is a key of `_CONVERTERS`. An attribute with no default that is not required is None when left out."""

    kind: str
    default: Any = None
    required: bool = False
    choices: tuple[Any, ...] | None = None


@dataclass(frozen=True)
class Schema:
    doc: str
    inputs: tuple[Parameter, ...]
    outputs: tuple[Parameter, ...]
    attributes: Mapping[str, Attribute] = field(default_factory=dict)
    min_inputs: int = 0  # only a variadic input needs to say it

    def parameter(self, position: int) -> Parameter:
        if position < len(self.inputs):
            return self.inputs[position]
        if self.inputs and self.inputs[-1].arity == "variadic":
            return self.inputs[-1]
        raise Error(f"it takes at most {len(self.inputs)} inputs ({', '.join(p.name for p in self.inputs)})")

    def check_inputs(self, inputs: Sequence[Value | None]) -> None:
        seen: dict[str, Value] = {}
        for position in range(max(len(inputs), len(self.inputs), self.min_inputs)):
            parameter = self.parameter(position)
            value = inputs[position] if position < len(inputs) else None
            if value is None:
                if parameter.arity == "one" or (parameter.arity == "variadic" and position < self.min_inputs):
                    raise Error(f"input {parameter.name} is missing")
                if parameter.arity == "variadic" and position < len(inputs):
                    raise Error(f"input {position} is missing")
                continue
            name = value.type.onnx_name
            # An optional is held as its content, so a plain value serves where an optional one is asked for.
            if parameter.allowed is not None and parameter.allowed.isdisjoint((name, f"optional({name})")):
                raise Error(f"input {parameter.name} cannot be {name}; it takes {', '.join(sorted(parameter.allowed))}")
            first = seen.setdefault(parameter.group, value) if parameter.group else value
            if first is not value and first.type.onnx_name != name:
                raise Error(f"{first.name!r} and {value.name!r} must have the same type; Cast one of them")

    def complete(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Every attribute in its one internal form, with defaults filled in."""
        for name in given:
            if name not in self.attributes:
                hint = did_you_mean(name, self.attributes) or f" It has: {', '.join(self.attributes) or 'none'}."
                raise Error(f"it has no attribute {name!r}.{hint}")
        return {name: _convert(name, attribute, given.get(name)) for name, attribute in self.attributes.items()}


def _convert(name: str, attribute: Attribute, value: Any) -> Any:
    if value is None:
        if attribute.required:
            raise Error(f"attribute {name} is required")
        return attribute.default
    try:
        converted = _CONVERTERS[attribute.kind](value)
    except (TypeError, ValueError, OverflowError) as error:
        raise Error(f"attribute {name} must be of kind {attribute.kind}, not {value!r:.80}") from error
    if attribute.choices is not None and converted not in attribute.choices:
        raise Error(f"attribute {name} must be one of {', '.join(map(repr, attribute.choices))}, not {converted!r}")
    return converted


def _int(value: Any) -> int:
    if isinstance(value, np.dtype | type):  # such as Cast's `to=np.float32`
        return types.onnx_code(value)
    return int(np.int64(int(value) if isinstance(value, np.bool_) else operator.index(value)))


def _float(value: Any) -> float:
    return float(_instance(numbers.Real, np.generic)(value))


def _string(value: Any) -> str:
    return value.decode() if isinstance(value, bytes) else str(_instance(str)(value))


def _scalar(value: Any) -> Any:
    return np.asarray(value).item()


def _instance(*classes: Any) -> Callable[[Any], Any]:
    def check(value: Any) -> Any:
        if not isinstance(value, classes):
            raise TypeError
        return value

    return check


def _several(convert: Callable[[Any], Any]) -> Callable[[Iterable[Any]], tuple[Any, ...]]:
    def convert_each(values: Iterable[Any]) -> tuple[Any, ...]:
        if isinstance(values, str | bytes):
            raise TypeError
        return tuple(map(convert, values))

    return convert_each


def frozen_array(value: Any, dtype: np.dtype | None = None) -> np.ndarray:
    """An array that nobody can change: a copy, unless it is read-only already."""
    array = np.asarray(value, dtype)
    array = array.astype(types.as_dtype(array.dtype), copy=array.flags.writeable)
    array.flags.writeable = False
    return array


_CONVERTERS: dict[str, Callable[[Any], Any]] = {
    "int": _int,
    "float": _float,
    "string": _string,
    "scalar": _scalar,  # a number of any type, or a string, kept exactly
    "tensor": frozen_array,
    "graph": _instance(Graph),
    "type": _instance(types.Type),
    "ints": _several(_int),
    "floats": _several(_float),
    "strings": _several(_string),
    "tensors": _several(frozen_array),
    "object": lambda value: value,  # for operators that only a plan holds
}
