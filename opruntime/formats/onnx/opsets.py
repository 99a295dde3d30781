"""ONNX's domains, and each operator's signature as of a given opset."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx

from opruntime.errors import Error, did_you_mean
from opruntime.ir import onnx_defs
from opruntime.ir.schema import Schema

ML, PREVIEW, TRAINING = "ai.onnx.ml", "ai.onnx.preview", "ai.onnx.preview.training"
INSTALLED = {"": onnx.defs.onnx_opset_version(), ML: onnx.defs.onnx_ml_opset_version(), PREVIEW: 1, TRAINING: 1}
"""The last opsets that can be read: those of the onnx package."""
NEWEST = {domain: min(opset, onnx_defs.DIALECT[domain]) for domain, opset in INSTALLED.items()}
"""The last opsets in which every operator's meaning is known, and so the last that can be written."""


@dataclass(frozen=True)
class Version:
    """One version of a standard operator."""

    schema: Schema
    deprecated: bool
    attribute_types: Mapping[str, int]
    defaults: Mapping[str, Any]

    @property
    def has_variadic_outputs(self) -> bool:
        return self.schema.outputs[-1].arity == "variadic"

    def check_presence(self, inputs: Sequence[object], attrs: Mapping[str, Any]) -> None:
        """Refuse a node that lacks a required input or attribute, or has too many inputs."""
        for position in range(max(len(inputs), self.schema.min_inputs)):
            parameter = self.schema.parameter(position)
            if parameter.arity != "optional" and (position >= len(inputs) or inputs[position] is None):
                raise Error(f"input {parameter.name} is missing")
        for name, attribute in self.schema.attributes.items():
            if attribute.required and name not in attrs and not is_hint(name):
                raise Error(f"attribute {name} is required")


def is_hint(attribute: str) -> bool:
    """Whether it changes no result: the first opset's note on in-place work, or a tool's private one."""
    return attribute == "consumed_inputs" or attribute.startswith("__")


def domain_name(domain: str) -> str:
    return "" if domain == "ai.onnx" else domain


def imported(entries: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {domain_name(entry.domain): entry.version for entry in entries}


@functools.lru_cache(maxsize=4096)
def version(domain: str, name: str, opset: int) -> Version | None:
    """The operator as that opset has it, or None if it doesn't."""
    if domain not in NEWEST or not onnx.defs.has(name, opset, domain):
        return None
    definition = onnx.defs.get_schema(name, opset, domain)
    if definition.since_version > NEWEST[domain]:
        raise Error(
            f"opset {definition.since_version} defines it anew, and its meaning is known up to {NEWEST[domain]}"
        )
    schema = onnx_defs.convert_schema(definition)
    return Version(
        schema,
        definition.deprecated,
        {key: int(formal.type) for key, formal in definition.attributes.items()},  # type: ignore[call-overload]
        {key: formal.default for key, formal in schema.attributes.items() if formal.default is not None},
    )


def check_attribute(domain: str, operator: str, opset: int, name: str, kind: int) -> None:
    """Refuse an attribute of the wrong type, or one that ONNX's operator lacks even if our record has it.

    Exporters sometimes write an attribute that came in a later opset than the file's, so those pass.
    """
    if operator == "MeanVarianceNormalization" and opset < 9:
        return  # an experimental operator of that name came first, with attributes of its own
    versions = [found for number in (opset, NEWEST[domain]) if (found := version(domain, operator, number))]
    expected = next((found.attribute_types[name] for found in versions if name in found.attribute_types), None)
    if versions and expected is None:
        raise Error(f"it has no attribute {name!r} in opset {opset}.{did_you_mean(name, versions[0].attribute_types)}")
    if versions and expected != kind:
        name_of = onnx.AttributeProto.AttributeType.Name
        raise Error(f"attribute {name} must be of type {name_of(expected)}, not {name_of(kind)}")
