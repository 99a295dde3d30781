"""A translation declares its operator's inputs and attributes by its own signature, and all else is refused."""

import inspect
import typing
from collections.abc import Callable
from typing import Any, Literal, TypeAlias, TypeVar

from opruntime.errors import Error
from opruntime.formats.onnx import opsets
from opruntime.formats.onnx.upgrades.table import Call, translate
from opruntime.ir import Attribute, Builder, Parameter, Schema, Value, onnx_defs, registry

DOMAIN = "com.microsoft"

Unsupported: TypeAlias = None
"""The annotation of an input or attribute that ONNX Runtime defines, and that a node must leave out here."""

_Function = TypeVar("_Function", bound=Callable[..., Any])
_KINDS: dict[Any, str] = {int: "int", float: "float", str: "string"}


def translation(*names: str, domain: str = DOMAIN, like: str = "") -> Callable[[_Function], _Function]:
    """Register `function(b, *inputs, **attributes) -> output or outputs` for these operators.

    An input is a `Value`, or `Value | None` if optional. An attribute is keyword-only: an int, float or str, a tuple
    of them, or a `Literal` of the supported values. A keyword `output_count` is told how many outputs the node has.
    `**attributes` takes those of the standard operator that this one is `like`.
    """

    def add(function: _Function) -> _Function:
        _, *parameters = inspect.signature(function, eval_str=True).parameters.values()
        inputs = [p for p in parameters if p.kind not in (p.KEYWORD_ONLY, p.VAR_KEYWORD)]
        attributes = [p for p in parameters if p.kind == p.KEYWORD_ONLY and p.name != "output_count"]
        own = {p.name: _attribute(p) for p in attributes}

        def build(b: Builder, call: Call) -> Any:
            inherited = onnx_defs.schema(like, "").attributes if like else {}
            schema = Schema("", tuple(map(_input, inputs)), (), {**inherited, **own})
            fixed = [p for p in inputs if p.kind != p.VAR_POSITIONAL]
            values = call.inputs + [None] * (len(fixed) - len(call.inputs))
            attrs = schema.complete({key: value for key, value in call.attrs.items() if not opsets.is_hint(key)})
            schema.check_inputs(values if fixed == inputs else values[: len(fixed)])
            given = [("input", p, value) for p, value in zip(fixed, values)]
            for role, parameter, value in given + [("attribute", p, attrs[p.name]) for p in attributes]:
                if parameter.annotation is Unsupported and value is not None:
                    raise Error(f"its {role} {parameter.name} is not supported")
            return function(b, *values, **registry.keywords(function, attrs, call.output_count))

        for name in names:
            translate(name, domain)(build)
        return function

    return add


def _input(parameter: inspect.Parameter) -> Parameter:
    if parameter.kind == parameter.VAR_POSITIONAL:
        return Parameter(parameter.name, arity="variadic")
    return Parameter(parameter.name, arity="one" if parameter.annotation is Value else "optional")


def _attribute(parameter: inspect.Parameter) -> Attribute:
    required = parameter.default is parameter.empty
    hint, default, choices = parameter.annotation, None if required else parameter.default, None
    if hint is Unsupported:
        return Attribute("object")
    if type(None) in typing.get_args(hint):
        hint = typing.get_args(hint)[0]
    if typing.get_origin(hint) is Literal:
        choices = typing.get_args(hint)
        hint = type(choices[0])
    kind = _KINDS[typing.get_args(hint)[0]] + "s" if typing.get_origin(hint) is tuple else _KINDS[hint]
    return Attribute(kind, default, required, choices)
