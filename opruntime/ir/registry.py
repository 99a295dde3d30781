"""The operator record, and the table of all of them. docs/adding-an-operator.md shows how to add one."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from opruntime import providers
from opruntime.errors import Error, did_you_mean
from opruntime.ir.schema import Attribute, Parameter, Schema
from opruntime.lazy import cached_property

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
    """The name in a file.
    A vendor's built-in has its domain in `name`, as does a custom operator whose name is taken."""
    domain: str = ""
    module: str = ""
    """The module that registered it."""
    custom: bool = False
    """Whether the user's program registered it, with `custom_operator`."""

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
    """Whether its integer and 8-bit float operands stand for real numbers, whose gradients are float32."""

    random: bool | Callable[..., bool] = False
    """Whether a node must run each time and on its own: never folded, and never merged with a twin."""

    runs_once: bool = False
    """Whether a node has an effect outside the run, so that no plan may reorder it or start the run again."""

    specialise: Callable[..., Mapping[str, Any]] | None = None
    """(*values, **attributes) -> the graph attributes, retyped for these inputs."""

    # What passes, transforms and tools know of an operator. None of them is needed for a right result.

    kind: Literal["compute", "move", "reshape", "cast", "bitcast", "branch", "loop"] = "compute"
    """What it does with cells. A move copies or fills them, a reshape passes on all of the first input's in their
    order, a cast keeps their numbers and a bitcast their bits. A branch runs one subgraph, and a loop repeats one."""

    axes: Callable[..., Any] | None = None
    """(node) -> how its tensors share their axes, or None. See `ops/axes.py`."""

    batch: Callable[..., Any] | None = None
    """(batch) -> the outputs for all examples at once, or None. See `ops/batching.py`. `vmap` tries this, then `axes`,
    then `expand`, and last runs the node in a Scan."""

    images: tuple[int, ...] | None = None
    """For an operator that gives an NCHW image and has no `order`: the inputs that are such images too."""

    settings: tuple[int, ...] = ()
    """The float inputs that are statistics or settings, which no gradient step should move."""

    weights: tuple[int, ...] = ()
    """For a layer: the inputs that it learns, even where one has a single element."""

    counts: tuple[int, ...] = ()
    """The inputs in whose data it counts something, as NonZero does, so that output sizes change from run to run."""

    flops: Callable[..., Any] | Literal["parts"] | None = None
    """(node) -> the operations of a node that takes many for each cell, a multiply-add being two. "parts" counts
    its expansion."""

    turns: Callable[..., Any] | None = None
    """(node) -> the most steps that it takes one after another, or None if only the data tells. Many of them are worth
    generating code for, however small the tensors are."""

    simplify: Callable[..., Any] | None = None
    """(builder, node, *inputs) -> what replaces the node in a plan, or None: its outputs, or the subgraph that gives
    them from the node's captures. The inputs are simplified already, and the replacement is taken as it is."""

    caches: Mapping[int, int] = dataclasses.field(default_factory=dict)
    """The inputs that it adds rows to, each with the output that results. Its expansion takes them in 16 bits beside
    float32 operands."""

    widens: bool = False
    """Whether its shape rule and kernels take `widened=1`, with which a 16-bit first input gives float32. A plan then
    makes no float32 copy of an input that may be far larger than the output."""

    numpy: str | None = None
    """The name of the ufunc or NumPy function that it is, which then takes Values."""

    searches: bool = False
    """Whether its NumPy kernel takes dozens of steps however small its tensors are, so that compiling always pays."""

    fuses: bool = True
    """Whether a plan gains by expanding a node that has a kernel."""

    def __post_init__(self) -> None:
        if self.kernel is None and (prepare := self.prepare) is not None:
            object.__setattr__(self, "kernel", lambda *arrays, **attributes: prepare(**attributes)(*arrays))

    @cached_property
    def schema(self) -> Schema:
        if self.signature is not None:
            return self.signature
        from opruntime.ir import onnx_defs  # importing onnx is slow

        standard = onnx_defs.schema(self.name, self.domain)

        def widened(parameter: Parameter) -> Parameter:
            if not self.also_takes or parameter.allowed is None or parameter.group != standard.inputs[0].group:
                return parameter
            return dataclasses.replace(parameter, allowed=parameter.allowed | self.also_takes)

        inputs, outputs = self.inputs or tuple(map(widened, standard.inputs)), tuple(map(widened, standard.outputs))
        attributes = {**standard.attributes, **self.attributes}
        return dataclasses.replace(standard, inputs=inputs, outputs=outputs, attributes=attributes)

    @cached_property
    def is_available(self) -> bool:
        """False for a standard operator that the installed onnx package lacks."""
        from opruntime.ir import onnx_defs

        return not self.standard or onnx_defs.has(self.op_type, self.domain)

    @property
    def standard(self) -> bool:
        return self.signature is None

    @property
    def documentation(self) -> str:
        """The signature and description. A standard operator's text is the onnx package's."""
        from opruntime.ir import onnx_defs

        schema = self.schema
        attributes = [name if a.required else f"{name}={a.default!r}" for name, a in schema.attributes.items()]
        arguments = ", ".join([*(parameter.name for parameter in schema.inputs), *attributes])
        text = onnx_defs.definition_of(self.name, self.domain).doc if self.standard else schema.doc
        return f"{self.name}({arguments}) -> {', '.join(p.name for p in schema.outputs)}\n\n{str(text).strip()}"

    def __repr__(self) -> str:
        return f"<operator {self.name}>"


_built_in: dict[tuple[str, str], Operator] = {}
_by_name: dict[str, Operator] = {}
"""The built-ins by their unique names."""
_custom: dict[tuple[str, str], Operator] = {}
_custom_methods: dict[str, Operator] = {}
"""The custom operators by the names of their Builder methods."""


def register(name: str, schema: Schema | None = None, **fields: Any) -> Operator:
    """Add a built-in operator: a standard one by its name alone, or one of our own or a vendor's with its schema.

    A standard operator that the installed onnx package lacks is left out.
    """
    domain = fields.pop("domain", "" if schema is None else OWN_DOMAIN)
    unique = name if schema is None or domain == OWN_DOMAIN else f"{domain}.{name}"
    record = Operator(name=unique, op_type=name, domain=domain, module=_running_module(), signature=schema, **fields)
    if (earlier := _by_name.get(unique)) is not None:
        raise Error(f"operator {unique!r} is registered twice: by {earlier.module} and by {record.module}")
    _built_in[domain, name] = _by_name[unique] = record
    return record


def _running_module() -> str:
    """The module whose top level is running, through any factories that it calls."""
    frame = sys._getframe()
    while frame.f_code.co_name != "<module>" and frame.f_back is not None:
        frame = frame.f_back
    return frame.f_globals.get("__name__", "")


def register_custom(name: str, schema: Schema, domain: str, takes_method: bool, **fields: Any) -> Operator:
    """Add a program's own operator, in place of an earlier one and ahead of a built-in of that domain and name.

    With `takes_method` it is what the program's `b.Name` means, unless a custom one of another domain came first.
    """
    first = _custom_methods.get(name)
    takes_method = takes_method and (first is None or first.domain == domain)
    unique = name if takes_method and built_in(name) is None else f"{domain}.{name}"
    if (domain, name) in _built_in:
        unique = f"custom.{unique}"
    record = Operator(name=unique, op_type=name, domain=domain, custom=True, signature=schema, **fields)
    _custom[domain, name] = _custom_methods[name if takes_method else f"{domain}.{name}"] = record
    return record


def _provide(name: str | None) -> None:
    for provider in providers.operators:
        provider(name)


def built_ins() -> list[Operator]:
    _provide(None)
    return [record for record in _built_in.values() if record.is_available]


def operators() -> list[Operator]:
    return [*built_ins(), *_custom.values()]


def method_names() -> list[str]:
    return list(dict.fromkeys([*(op.op_type for op in built_ins()), *_custom_methods]))


def built_in(name: str, domain: str | None = None) -> Operator | None:
    """The built-in of that domain. Given none, ONNX's or our own comes before a vendor's."""
    if domain is not None:
        record = registered(name, domain)
        return record if record is not None and record.is_available else None
    if name not in _by_name:
        _provide(name)
    if (record := _by_name.get(name)) is not None and record.is_available:
        return record
    namesakes = (_built_in[key] for key in sorted(_built_in) if key[1] == name)
    return next((record for record in namesakes if record.is_available), None)


def registered(name: str, domain: str) -> Operator | None:
    """Available or not. Running a cached plan needs no schema, and so need not import onnx."""
    if (domain, name) not in _built_in:
        _provide(name)
    return _built_in.get((domain, name))


def custom_names() -> list[tuple[str, str]]:
    return sorted(_custom)


def custom(name: str, domain: str | None = None) -> Operator | None:
    """The custom operator of that domain or, given none, of that Builder method."""
    return _custom_methods.get(name) if domain is None else _custom.get((domain, name))


def find(name: str, domain: str | None = None) -> Operator | None:
    """What a file's node means or, given no domain, a program's `b.Name`."""
    return custom(name, domain) or built_in(name, domain)


def lookup(name: str, domain: str | None = None) -> Operator:
    """As `find`, for an operator that must exist. Pickles name this function."""
    if (record := find(name, domain)) is None:
        raise Error(f"there is no operator {name!r}.{did_you_mean(name, method_names())}")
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
