"""The table of lowering rules. An operator without one runs on the NumPy tier."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import numpy as np

from opruntime.errors import Error
from opruntime.ir import Node, Operator, TensorType, Value
from opruntime.ir.assumptions import Assumptions
from opruntime.ir.dims import Dim
from opruntime.ir.registry import built_in
from opruntime.ir.types import BOOL, FLOAT32, FLOAT64, HALVES
from opruntime.ops.index import MODULES

FLOATS: frozenset[np.dtype] = frozenset({FLOAT32, FLOAT64})
NUMBERS: frozenset[np.dtype] = FLOATS | {np.dtype(name) for name in ("int8", "uint8", "int16", "int32", "int64")}
ELEMENTS: frozenset[np.dtype] = NUMBERS | {BOOL, *HALVES}
_MOST_AXES = 12
_WINDOW_ATTRIBUTES = ("kernel_shape", "strides", "dilations", "pads")
_LONGEST_WINDOW = 1 << 16  # kernels list every cell that a window spans, those in the padding too

Kind = Literal["view", "elementwise", "reduction", "kernel"]
F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Rule:
    lower: Callable[..., Any]
    """(lowering, node) -> a View or a Pending for the output, or a tuple of them."""
    dtypes: Collection[np.dtype]
    data_inputs: int | tuple[int, ...] | None
    """How many inputs the kernel reads, or which; the rest, such as shapes, matter only to the plan. None is all."""
    refuses: Callable[[Node], str | None] | None
    """What about a node is beyond the rule, in a user's words, or None."""
    kind: Kind
    """A view computes nothing, and an elementwise rule gives a Pending."""
    expands: Callable[[Node], bool] | None = None
    """Which nodes of a composite operator are better off in parts all the same."""
    takes_empty: bool = False
    """Whether its inputs may be tensors that are known to be empty."""

    def data(self, node: Node) -> list[Value]:
        read = self.data_inputs
        values = map(node.input, read) if isinstance(read, tuple) else node.inputs[:read]
        return [value for value in values if value is not None]


_rules: dict[str, Rule] = {}
"""By the operators' names, so that only those which a model has are imported."""


def lowers(
    *operators: str | Operator,
    dtypes: Collection[np.dtype] = FLOATS,
    data_inputs: int | tuple[int, ...] | None = None,
    refuses: Callable[[Node], str | None] | None = None,
    kind: Kind = "kernel",
    expands: Callable[[Node], bool] | None = None,
    takes_empty: bool = False,
) -> Callable[[F], F]:
    """Register a rule. It sees only nodes whose data inputs and outputs have these dtypes, known sizes and no zeros."""

    def register(function: F) -> F:
        for operator in operators:
            name = operator if isinstance(operator, str) else operator.name
            if isinstance(operator, str) and name not in MODULES and built_in(name) is None:
                raise Error(f"there is no operator {operator!r} to lower")
            if name in _rules:
                raise Error(f"operator {name!r} already has a lowering rule")
            _rules[name] = Rule(function, dtypes, data_inputs, refuses, kind, expands, takes_empty)
        return function

    return register


def rule_for(node: Node) -> Rule | None:
    return None if node.op.custom else _rules.get(node.op.name)


def rule_of(node: Node) -> Rule:
    """The rule of a node that `why_not_generated` has let through."""
    return _rules[node.op.name]


def why_not_generated(node: Node, assumptions: Assumptions) -> str | None:
    """Why the node must run on the NumPy tier, as far as can be told before lowering it. None if its rule may try."""
    rule = rule_for(node)
    if rule is None:
        return "no generated kernel"
    sizes: list[Dim] = []
    for value in (*rule.data(node), *node.outputs):
        tensor = value.type
        if not isinstance(tensor, TensorType) or tensor.dims is None:
            return "a value that is not a tensor of known rank"
        if tensor.dtype not in rule.dtypes:
            return f"no generated kernel for {'strings' if tensor.dtype.kind == 'O' else tensor.dtype}"
        if len(tensor.dims) > _MOST_AXES:
            return f"a tensor of more than {_MOST_AXES} axes"
        if not (rule.takes_empty and 0 in tensor.dims and value not in node.outputs):
            sizes += tensor.dims
    for name in _WINDOW_ATTRIBUTES if node.attrs else ():
        if any(abs(length) > _LONGEST_WINDOW for length in node.attrs.get(name) or ()):
            return f"{name} beyond {_LONGEST_WINDOW}"
    if rule.refuses is not None and (reason := rule.refuses(node)) is not None:
        return reason
    for size in dict.fromkeys(sizes):
        if not assumptions.at_least(size, 1):
            return "an empty tensor" if size == 0 else "a size that may be zero"
    return None


def unless(accepts: Callable[[Node], bool], why: str) -> Callable[[Node], str | None]:
    """A rule's `refuses`, where there is only one reason."""
    return lambda node: None if accepts(node) else why
