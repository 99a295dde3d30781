"""The table of lowering rules. An operator without one runs on the NumPy tier."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import numpy as np

from opruntime.ir import Node, Value
from opruntime.ir.assumptions import Assumptions
from opruntime.ir.types import BOOL, FLOAT32, FLOAT64

FLOAT16 = np.dtype(np.float16)
FLOATS: frozenset[np.dtype] = frozenset({FLOAT32, FLOAT64})
NUMBERS: frozenset[np.dtype] = FLOATS | {np.dtype(name) for name in ("int8", "uint8", "int16", "int32", "int64")}
ELEMENTS: frozenset[np.dtype] = NUMBERS | {BOOL, FLOAT16}
_MOST_AXES = 12
_WINDOW_ATTRIBUTES = ("kernel_shape", "strides", "dilations", "pads")
_LONGEST_WINDOW = 1 << 16  # kernels list every cell that a window spans, those in the padding too

Kind = Literal["view", "elementwise", "reduction", "kernel"]
F = TypeVar("F", bound=Callable[..., Any])


class NotLowerableError(Exception):
    """A rule found that it cannot prove a node safe for its kernel after all."""

    def __init__(self, node: Node) -> None:
        self.node = node


@dataclass(frozen=True)
class Rule:
    lower: Callable[..., Any]
    """(lowering, node) -> a View or a Pending for the output, or a tuple of them."""
    dtypes: Collection[np.dtype]
    data_inputs: int | tuple[int, ...] | None
    """How many inputs the kernel reads, or which; the rest, such as shapes, matter only to the plan. None is all."""
    accepts: Callable[[Node], bool] | None
    kind: Kind
    """A view computes nothing, and an elementwise rule gives a Pending."""
    expands: Callable[[Node], bool] | None = None
    """Which nodes of a composite operator are better off in parts all the same."""

    def data(self, node: Node) -> list[Value]:
        read = self.data_inputs
        values = map(node.input, read) if isinstance(read, tuple) else node.inputs[:read]
        return [value for value in values if value is not None]


_rules: dict[str, Rule] = {}


def lowers(
    *names: str,
    dtypes: Collection[np.dtype] = FLOATS,
    data_inputs: int | tuple[int, ...] | None = None,
    accepts: Callable[[Node], bool] | None = None,
    kind: Kind = "kernel",
    expands: Callable[[Node], bool] | None = None,
) -> Callable[[F], F]:
    """Register a rule. It sees only nodes whose data inputs and outputs have these dtypes, known sizes and no zeros."""

    def register(function: F) -> F:
        _rules.update(dict.fromkeys(names, Rule(function, dtypes, data_inputs, accepts, kind, expands)))
        return function

    return register


def rule_for(node: Node) -> Rule | None:
    return _rules.get(node.op.name)


def rule_of(node: Node) -> Rule:
    """The rule of a node that `can_lower` has accepted."""
    return _rules[node.op.name]


def can_lower(node: Node, bets: Assumptions) -> bool:
    rule = rule_for(node)
    if rule is None:
        return False
    tensors = [*rule.data(node), *node.outputs]
    if not all(value.has_rank and value.rank <= _MOST_AXES and value.dtype in rule.dtypes for value in tensors):
        return False
    if any(abs(length) > _LONGEST_WINDOW for name in _WINDOW_ATTRIBUTES for length in node.attrs.get(name) or ()):
        return False
    if rule.accepts is not None and not rule.accepts(node):
        return False
    return all(bets.at_least(size, 1) for value in tensors for size in value.dims)
