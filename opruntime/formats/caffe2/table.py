"""The record of a Caffe2 operator, and the table of all of them."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from opruntime.formats.caffe2.arguments import Arguments
from opruntime.ir import Builder, Value

MANY = 1 << 30


@dataclass(frozen=True)
class Call:
    """One use of an operator, apart from its inputs."""

    b: Builder
    type: str
    args: Arguments
    output_count: int
    translate: Callable[..., list[Value]]
    """(builder, operators, blobs, wanted) -> the wanted blobs after a subnet's operators."""
    seed: int | None = None
    """For a filler's draws, where the net asks for repeatable ones."""


@dataclass(frozen=True)
class Gradient:
    """The operator that AddGradientOperators appends. It gets the forward operator's arguments, and `arguments`."""

    type: str
    reads: str
    """Its inputs, such as "x0 y0 dy0": the forward operator's first input, first output and that output's gradient."""
    writes: Sequence[int | None] = (0,)
    """For each of its outputs, the forward input whose gradient that is. None marks a by-product."""
    arguments: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """A value of None removes a forward argument."""

    @property
    def sources(self) -> list[tuple[str, int]]:
        """`reads` as pairs such as ("dy", 0)."""
        return [(kind := word.rstrip("0123456789"), int(word.removeprefix(kind))) for word in self.reads.split()]


STOPS = Gradient("", "", ())
"""Nothing flows back."""
PASSES = Gradient("", "dy0", ())
"""Each input's gradient is the output's own blob."""


@dataclass(frozen=True, kw_only=True)
class Translation:
    build: Callable[..., Any]
    """(call, *values) -> a value, or a sequence with at least as many as the operator has outputs."""

    inputs: tuple[int, int] = (1, 1)
    """The least and the most."""
    outputs: tuple[int, int] = (1, 1)
    by_products: bool = False
    """Whether outputs after the first only serve gradient operators, and so are no result of a net."""

    gradient: Gradient | Callable[[Any], Gradient] | None = None
    """Or a function from the OperatorDef to it. None makes a path through the operator an error."""

    # A net says nothing about its inputs, so the importer goes by how they are used.

    ranks: Callable[[str, Arguments], Sequence[int | None]] | None = None
    """(type, arguments) -> the ranks that the leading inputs have, or usually have."""
    keeps_rank: bool = False
    """Whether the inputs that are no weights have the first output's rank."""
    dtypes: Mapping[int, Any] = dataclasses.field(default_factory=dict)
    """By position, the inputs that are not float32."""
    weighted: bool | Callable[[Arguments], bool] = False
    """Whether the inputs after the first are weights."""

    def takes_weights(self, args: Arguments) -> bool:
        return self.weighted(args) if callable(self.weighted) else self.weighted


_translations: dict[str, Translation] = {}


def translates(*types: str, **fields: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Registers the decorated function as the `build` of these operator types."""

    def register(build: Callable[..., Any]) -> Callable[..., Any]:
        _translations.update(dict.fromkeys(types, Translation(build=build, **fields)))
        return build

    return register


def registered() -> Mapping[str, Translation]:
    """The table so far. `operators` has all of it."""
    return _translations
