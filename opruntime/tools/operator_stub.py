"""Writes the stub from which editors complete the Builder's operators. `make catalogue` runs it."""

import keyword
from pathlib import Path

import numpy as np

from opruntime.ir import Attribute, Operator, builder, operator_methods, registry

PATH = Path(operator_methods.__file__).with_suffix(".pyi")

_HEADER = """\
# The Builder's operators, generated from the registry by `make catalogue`.
# fmt: off
# ruff: noqa
from collections.abc import Iterable, Sequence
from typing import Any

from opruntime.ir.graph import Value

class OperatorMethods:
"""
_ANNOTATIONS = {"int": "int", "float": "float", "string": "str"}


def text() -> str:
    found = (registry.built_in(name) for name in sorted({op.op_type for op in registry.built_ins()}))
    return _HEADER + "".join(_method(op) for op in found if op is not None)


def _method(op: Operator) -> str:
    schema, inputs = op.schema, []
    attributes = {name: a for name, a in schema.attributes.items() if name != "captures" and a.kind != "object"}
    for position, parameter in enumerate(schema.inputs):
        is_usable = parameter.name.isidentifier() and not keyword.iskeyword(parameter.name)
        name = parameter.name if is_usable and parameter.name not in attributes else f"input_{position}"
        may_be_absent = any(earlier.arity == "optional" for earlier in schema.inputs[: position + 1])
        inputs.append(f"*{name}: Any" if parameter.arity == "variadic" else f"{name}: Any" + " = None" * may_be_absent)
    if not any(parameter.arity == "variadic" for parameter in schema.inputs):
        inputs.append("*")
    keywords = [_keyword(name, attribute) for name, attribute in sorted(attributes.items())]
    keywords += ["name: str | Sequence[str] | None = None"] * ("name" not in attributes)
    keywords.append("outputs: int | None = None")
    is_single = [parameter.arity for parameter in schema.outputs] == ["one"]
    summary = " ".join(f"{schema.doc} Gives {', '.join(parameter.name for parameter in schema.outputs)}.".split())
    return (
        f"    def {op.op_type}({', '.join(['self', *inputs, *keywords])}) -> {'Value' if is_single else 'Any'}:\n"
        f"        {summary!r}\n"
    )


def _keyword(name: str, attribute: Attribute) -> str:
    single = _ANNOTATIONS.get(attribute.kind.removesuffix("s"), "Any")
    annotation = f"Iterable[{single}]" if attribute.kind.endswith("s") else single
    if name in builder.PER_AXIS:
        annotation = f"int | {annotation}"
    elif name in ("to", "dtype") or name.endswith(("_dtype", "_datatype")):
        annotation = "Any"  # a NumPy dtype, or ONNX's number for it
    if attribute.required:
        return f"{name}: {annotation}"
    default = attribute.default
    if isinstance(default, float):  # ONNX keeps floats in 32 bits, which would show 1e-05 as 9.999999747e-06
        default = float(str(np.float32(default))) if np.isfinite(default) else ...
    shown = "..." if isinstance(default, np.ndarray | type(...)) else repr(default)
    return f"{name}: {annotation}{' | None' * (annotation != 'Any')} = {shown}"


if __name__ == "__main__":
    PATH.write_text(text(), encoding="utf-8")
