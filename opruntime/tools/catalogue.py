"""The operator catalogue in schemas/, generated from the registry: `python -m opruntime.tools.catalogue FOLDER`."""

import collections
import functools
import json
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from opruntime.ir import Attribute, NoGradient, Operator, Parameter, registry

_INTRODUCTION = """\
# Operators

Generated from the registry by `make catalogue`; [operators.json](operators.json) holds the same for programs.

Each operator is a Builder method. A standard one has its newest ONNX meaning, and "opsets" lists the versions at which
ONNX changed it, all of which load. Those in the domain `opruntime` are exported as standard operators. An input marked
`?` is optional, and one marked `...` repeats. `b.Conv.__doc__` has an operator's full description.
"""
_GRADIENT_WORDS = {"maker": "its own maker", "expansion": "through its expansion", "zero": "zero", "none": "none"}


def gradient_of(op: Operator) -> dict[str, str]:
    """The gradient's kind: "maker", "expansion", or with a reason "zero" (by nature) or "none" (an error)."""
    if isinstance(op.gradient, NoGradient):
        return {"kind": "zero" if op.gradient.zero else "none", "reason": op.gradient.reason}
    if op.gradient is None and op.expand is None:
        return {"kind": "none", "reason": "it has no gradient maker"}
    return {"kind": "maker" if op.gradient else "expansion"}


def contents() -> dict[str, str]:
    """The text of each file of the catalogue, by name."""
    operators = sorted(registry.operators(), key=lambda op: (op.domain, op.name))
    entries = [_entry(op) for op in operators]
    lines = ",\n".join(json.dumps(entry, ensure_ascii=False, allow_nan=False) for entry in entries)
    return {"operators.json": f"[\n{lines}\n]\n", "operators.md": _markdown(entries)}


def _entry(op: Operator) -> dict[str, Any]:
    schema = op.schema
    return {
        "name": op.name,
        "domain": op.domain or "ai.onnx",
        "opsets": sorted(_versions()[op.domain, op.name]),
        "doc": schema.doc,
        "inputs": [_parameter(parameter) for parameter in schema.inputs],
        "outputs": [_parameter(parameter) for parameter in schema.outputs],
        "attributes": {
            name: _attribute(attribute, is_extension=op.standard and name in op.attributes)
            for name, attribute in sorted(schema.attributes.items())
            if name != "captures" and attribute.kind != "object"  # the Builder fills these in
        },
        "gradient": gradient_of(op),
    }


@functools.cache
def _versions() -> dict[tuple[str, str], set[int]]:
    versions = collections.defaultdict(set)
    for definition in onnx.defs.get_all_schemas_with_history():
        versions[definition.domain, definition.name].add(definition.since_version)
    return versions


def _parameter(parameter: Parameter) -> dict[str, Any]:
    allowed = None if parameter.allowed is None else sorted(parameter.allowed)
    return {"name": parameter.name, "arity": parameter.arity, "group": parameter.group, "types": allowed}


def _attribute(attribute: Attribute, is_extension: bool) -> dict[str, Any]:
    entry = {"kind": attribute.kind, "required": attribute.required, "default": _plain(attribute.default)}
    if attribute.choices:
        entry["choices"] = list(attribute.choices)
    if is_extension:
        entry["extension"] = True
    return entry


def _plain(default: Any) -> Any:
    if isinstance(default, float):  # ONNX keeps floats in 32 bits, which would show 1e-05 as 9.999999747e-06
        return float(str(np.float32(default))) if math.isfinite(default) else str(default)
    return [_plain(item) for item in default] if isinstance(default, tuple) else default


def _markdown(entries: Sequence[dict[str, Any]]) -> str:
    parts = [_INTRODUCTION]
    for domain in dict.fromkeys(entry["domain"] for entry in entries):
        members = [entry for entry in entries if entry["domain"] == domain]
        index = ", ".join(f"[{entry['name']}](#{entry['name'].lower()})" for entry in members)
        parts += [f"## Domain {domain}\n\n{index}\n", *map(_section, members)]
    return "\n".join(parts)


def _section(entry: dict[str, Any]) -> str:
    marks = {"one": "", "optional": "?", "variadic": "..."}
    inputs, outputs = (", ".join(p["name"] + marks[p["arity"]] for p in entry[side]) for side in ("inputs", "outputs"))
    opsets = f" Opsets {', '.join(map(str, entry['opsets']))}." if entry["opsets"] else ""
    lines = [f"### {entry['name']}", "", f"`({inputs}) -> ({outputs})`. {entry['doc']}{opsets}", ""]
    by_types = collections.defaultdict(list)
    for parameter in (*entry["inputs"], *entry["outputs"]):
        by_types[_type_list(parameter["types"])].append(f"`{parameter['name']}`")
    lines += [f"- {', '.join(names)}: {listed}" for listed, names in by_types.items()]
    lines += [f"- Attribute `{name}`: {_attribute_text(attribute)}" for name, attribute in entry["attributes"].items()]
    gradient = entry["gradient"]
    reason = f" ({gradient['reason']})" if "reason" in gradient else ""
    return "\n".join([*lines, f"- Gradient: {_GRADIENT_WORDS[gradient['kind']]}{reason}", ""])


def _type_list(names: Sequence[str] | None) -> str:
    """Such as "float, int64; seq of float, int64"."""
    by_container = collections.defaultdict(list)
    for name in names or ():
        container, _, element = name.rstrip(")").rpartition("tensor(")
        by_container[container.replace("(", " of ")].append(element)
    listed = [container + ", ".join(by_container[container]) for container in sorted(by_container)]
    return "; ".join(listed) or "any type that its shape rule accepts"


def _attribute_text(attribute: dict[str, Any]) -> str:
    parts = [attribute["kind"]]
    if "choices" in attribute:
        parts.append("one of " + " ".join(f"`{choice}`" for choice in attribute["choices"]))
    if attribute["required"]:
        parts.append("required")
    elif attribute["default"] is not None:
        parts.append(f"default `{json.dumps(attribute['default'])}`")
    return ", ".join(parts + ["not in ONNX"] * ("extension" in attribute))


if __name__ == "__main__":
    for file_name, text in contents().items():
        Path(sys.argv[1], file_name).write_text(text, encoding="utf-8")
