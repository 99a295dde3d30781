"""The operator record, and the table of all of them. docs/adding-an-operator.md shows how to add one."""

from __future__ import annotations

import dataclasses
import functools
import importlib
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from opruntime.errors import Error, did_you_mean
from opruntime.ir import onnx_defs
from opruntime.ir.schema import Attribute, Parameter, Schema

OWN_DOMAIN = "opruntime"


@dataclass(frozen=True)
class NoGradient:
    """Why an operator has no gradient maker.

    With `zero`, nothing flows back by nature, as through Floor. Without it, a path through the operator is an error.
    """

    reason: str
    zero: bool = False


@dataclass(frozen=True, eq=False, kw_only=True)
class Operator:
    """Everything about one operator. Its functions take inputs by position, None for one left out, and attributes by
    keyword. One that names an `output_count` keyword is told how many outputs the node has.
    """

    name: str
    """Unique in the registry, so that a pass can tell operators apart by it alone."""
    op_type: str
    """The name in a file. It differs only for a vendor's operator that is called like another, as in "com.x.Pad"."""
    domain: str = ""

    signature: Schema | None = None
    """None for a standard operator, whose signature is ONNX's newest plus `attributes` and `also_takes`."""

    attributes: Mapping[str, Attribute] = dataclasses.field(default_factory=dict)
    also_takes: frozenset[str] = frozenset()
    """Types that the first input, and those of its group, take beyond ONNX's."""

    inputs: tuple[Parameter, ...] | None = None
    """A standard operator's inputs, where they are not ONNX's: a node also takes what its subgraphs capture."""

    infer: Callable[..., Any] | None = None
    """(*values, **attributes) -> the type of each possible output. The default is `expand`'s, else ONNX's rule."""

    contents: Callable[..., Any] | None = None
    """(*values, **attributes) -> a small integer output as an object array of sizes, or None where it is unknown."""

    kernel: Callable[..., Any] | None = None
    """(*arrays, **attributes) -> an array, or a tuple of them. It may return views, and never writes to an input.
    A graph attribute arrives as a function from its inputs to the list of its outputs."""

    prepare: Callable[..., Callable[..., Any]] | None = None
    """(**attributes) -> a kernel that takes only the arrays. A plan calls it once for each node, so that tables derived
    from large attributes are not rebuilt on every run. A record that has it needs no `kernel`."""

    expand: Callable[..., Any] | None = None
    """(builder, *values, **attributes) -> the same outputs, built from simpler operators. It stands in for a missing
    shape rule, kernel or gradient, lets generated code fuse the parts, and exports an operator that ONNX lacks."""

    export: Callable[..., Any] | None = None
    """Like `expand`, but used only to write standard ONNX. It returns None for a node that is standard as it is."""

    gradient: Callable[..., Any] | NoGradient | None = None
    """(builder, node, dy) -> a gradient for each input; None is zero, and a float input past the end is refused.
    `dy` is a tuple, with None for an unused output, if the operator can have several. A maker that names a `wanted`
    keyword gets a bool for each input."""

    broadcasts: bool = False
    """Whether inputs broadcast, so that the sweep must sum each gradient back to its input's shape."""

    quantised: bool = False
    """Whether its integer and 8-bit float operands stand for real numbers, whose gradients are float32. See `codes`."""

    random: bool | Callable[..., bool] = False
    """Whether a node must run each time and on its own: never folded, and never merged with a twin."""

    runs_once: bool = False
    """Whether a node has an effect outside the run, so that no plan may reorder it or start the run again."""

    specialise: Callable[..., Mapping[str, Any]] | None = None
    """(*values, **attributes) -> the graph attributes, retyped for these inputs."""

    def __post_init__(self) -> None:
        if self.kernel is None and (prepare := self.prepare) is not None:
            object.__setattr__(self, "kernel", lambda *arrays, **attributes: prepare(**attributes)(*arrays))

    @functools.cached_property
    def schema(self) -> Schema:
        if self.signature is not None:
            return self.signature
        standard = onnx_defs.schema(self.name, self.domain)

        def widened(parameter: Parameter) -> Parameter:
            if not self.also_takes or parameter.allowed is None or parameter.group != standard.inputs[0].group:
                return parameter
            return dataclasses.replace(parameter, allowed=parameter.allowed | self.also_takes)

        inputs, outputs = self.inputs or tuple(map(widened, standard.inputs)), tuple(map(widened, standard.outputs))
        attributes = {**standard.attributes, **self.attributes}
        return dataclasses.replace(standard, inputs=inputs, outputs=outputs, attributes=attributes)

    @property
    def standard(self) -> bool:
        return self.signature is None

    @property
    def documentation(self) -> str:
        """The signature and description. A standard operator's text is the onnx package's."""
        schema = self.schema
        attributes = [name if a.required else f"{name}={a.default!r}" for name, a in schema.attributes.items()]
        arguments = ", ".join([*(parameter.name for parameter in schema.inputs), *attributes])
        text = onnx_defs.definition_of(self.name, self.domain).doc if self.standard else schema.doc
        return f"{self.name}({arguments}) -> {', '.join(p.name for p in schema.outputs)}\n\n{str(text).strip()}"

    def __repr__(self) -> str:
        return f"<operator {self.name}>"


_operators: dict[tuple[str, str], Operator] = {}
_by_name: dict[str, Operator] = {}


def register(name: str, schema: Schema | None = None, **fields: Any) -> Operator:
    """Add an operator: a standard one by its name alone, or one of our own with its schema.

    A standard operator that the installed onnx package lacks is left out.
    """
    domain = fields.pop("domain", "" if schema is None else OWN_DOMAIN)
    if (domain, name) in _operators:
        raise Error(f"operator {name!r} is already registered in domain {domain!r}")
    unique = f"{domain}.{name}" if name in _by_name else name
    record = Operator(name=unique, op_type=name, domain=domain, signature=schema, **fields)
    if schema is not None or onnx_defs.has(name, domain):
        _operators[domain, name] = _by_name[unique] = record
    return record


def unregister(name: str, domain: str) -> None:
    """Forget an operator, if there is one. Graphs that use it keep its record."""
    if (record := _operators.pop((domain, name), None)) is not None:
        del _by_name[record.name]


@functools.cache
def load_builtins() -> None:
    """Register our own operators. They are written with the Builder, so they load when first looked up."""
    importlib.import_module("opruntime.ops")


def operators() -> list[Operator]:
    load_builtins()
    return list(_operators.values())


def find(name: str, domain: str | None = None) -> Operator | None:
    """The operator in that domain or, given none, the first one registered under the name."""
    load_builtins()
    return _by_name.get(name) if domain is None else _operators.get((domain, name))


def lookup(name: str, domain: str | None = None) -> Operator:
    if (record := find(name, domain)) is None:
        raise Error(f"there is no operator {name!r}.{did_you_mean(name, _by_name)}")
    return record


@functools.cache
def takes_keyword(function: Callable[..., Any], keyword: str) -> bool:
    return keyword in inspect.signature(function).parameters


def keywords(function: Callable[..., Any], attributes: Mapping[str, Any], count: int | None) -> Mapping[str, Any]:
    """The keyword arguments for one of a record's functions."""
    return {**attributes, "output_count": count} if takes_keyword(function, "output_count") else attributes


def as_tuple(result: Any) -> tuple[Any, ...]:
    """What a record's function returned, as one entry for each output. A list is one output: a sequence."""
    return result if isinstance(result, tuple) else (result,)
