"""The table of upgrade rules, and the node that they work on."""

from __future__ import annotations

import bisect
import importlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from opruntime.errors import Error
from opruntime.ir import Builder, Value, registry

Rule: TypeAlias = Callable[[Builder, "Call"], Any]
"""Either edits the call into the next version's form and returns None, or builds the outputs and returns them."""

_rules: dict[tuple[str, str], list[tuple[float, Rule]]] = {}
_translated: set[tuple[str, str]] = set()


@dataclass
class Call:
    """A node on its way from a file's opset to the newest. `attrs` includes the defaults of the file's opset."""

    domain: str
    name: str
    opset: int
    inputs: list[Any]
    attrs: dict[str, Any]
    output_count: int
    rules_applied: int = 0

    def build(self, b: Builder) -> tuple[Value, ...]:
        """Apply the rules that remain, oldest first, and add the node. A rule calls this to work on the outputs."""
        key = self.domain, self.name
        is_custom = registry.custom(self.name, self.domain) is not None  # the program's own wins
        for before, rule in [] if is_custom else _rules.get(key, [])[self.rules_applied :]:
            self.rules_applied += 1
            if self.opset < before and (outputs := rule(b, self)) is not None:
                return registry.as_tuple(outputs)
        return b.apply(registry.lookup(self.name, self.domain), self.inputs, self.attrs, self.output_count)

    def input(self, position: int) -> Any:
        return self.inputs[position] if position < len(self.inputs) else None

    def set_input(self, position: int, value: Any) -> None:
        self.inputs += [None] * (position + 1 - len(self.inputs))
        self.inputs[position] = value

    def take(self, attribute: str) -> Any:
        """Remove an attribute that must be there, and give its value."""
        if attribute not in self.attrs:
            raise Error(f"attribute {attribute} is required")
        return self.attrs.pop(attribute)

    def move_to_input(self, attribute: str, position: int, dtype: Any = np.int64) -> None:
        if (value := self.attrs.pop(attribute, None)) is not None:
            with np.errstate(over="ignore"):
                self.set_input(position, np.array(value).astype(dtype))


def upgrade(*names: str, before: float = math.inf, domain: str = "") -> Callable[[Rule], Rule]:
    """Register a rule for these operators in the opsets before the given one."""

    def add(rule: Rule) -> Rule:
        for name in names:
            bisect.insort(_rules.setdefault((domain, name), []), (before, rule), key=lambda entry: entry[0])
        return rule

    return add


def translate(name: str, domain: str = "") -> Callable[[Rule], Rule]:
    """Register the rule that builds an operator which has no record, in every opset."""
    _translated.add((domain, name))
    return upgrade(name, domain=domain)


def is_translated(domain: str, name: str) -> bool:
    if (domain, name) not in _translated and (domain == "com.microsoft" or registry.find(name, domain) is None):
        importlib.import_module("opruntime.formats.onnx.microsoft")  # a standard file need not wait for this to load
    return (domain, name) in _translated
