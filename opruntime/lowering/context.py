"""What a rule gets as `r`: the parts of one region's lowering, and the vocabulary of theirs that rules use."""

import functools
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, Concatenate, ParamSpec, TypeVar

import numpy as np

from opruntime.codegen.machine import Machine
from opruntime.codegen.recipes import Filled
from opruntime.ir import Node, Value, dims
from opruntime.ir.assumptions import Assumptions
from opruntime.ir.dims import Dim
from opruntime.ir.registry import as_tuple
from opruntime.lowering import buffers, requirements
from opruntime.lowering.drafting import Drafts
from opruntime.lowering.expressions import Expression, Pending, load, scalar
from opruntime.lowering.recomputation import Recomputation
from opruntime.lowering.registry import rule_of
from opruntime.lowering.values import Values
from opruntime.lowering.views import View

Given = ParamSpec("Given")
T = TypeVar("T")


def per_region(function: Callable[Concatenate["Lowering", Given], T]) -> Callable[Concatenate["Lowering", Given], T]:
    """Cache a function of `r` and hashable arguments for one region, so that its nodes share the work."""

    @functools.wraps(function)
    def cached(r: "Lowering", /, *arguments: Given.args, **named: Given.kwargs) -> T:
        key = (function, *arguments, *named.items())
        if key not in r._shared:
            r._shared[key] = function(r, *arguments, **named)
        return r._shared[key]

    return cached


class Lowering:
    """A rule reads its inputs with `view` or `expression`, states what it relies on with `require`, and adds work with
    `launch`, `produce` or `compute`.
    """

    def __init__(
        self,
        machine: Machine,
        assumptions: Assumptions,
        nodes: Sequence[Node],
        outputs: Collection[Value],
        input_orders: Mapping[Value, Sequence[int]],
        residents: Mapping[Value, Value],
        is_body: bool = False,
    ) -> None:
        self.machine, self.assumptions, self.estimate = machine, assumptions, assumptions.estimate
        self.require, self.is_body = requirements.require, is_body

        constants = buffers.Constants()
        self.allocate, self.constant, self.table = buffers.allocate, constants.constant, constants.table

        self.drafts = drafts = Drafts(machine)
        self.launch, self.produce, self.compute, self.reduce = (
            drafts.launch,
            drafts.produce,
            drafts.compute,
            drafts.reduce,
        )
        self.copy, self.dense, self.contiguous_last = drafts.copy, drafts.dense, drafts.contiguous_last

        self.values = values = Values(nodes, outputs, input_orders, residents, assumptions, constants, drafts)
        self.view, self.users, self.outputs = values.view, values.users, values.outputs

        self._recomputation = Recomputation(values)
        self._shared: dict[tuple[Hashable, ...], Any] = {}

    def lower(self, node: Node) -> None:
        """If the rule refuses, the node gets no outputs. Nothing then reads what it drafted, which is thus dropped."""
        self.drafts.credited = makers = [node]
        self.values.define(node, as_tuple(self._apply_rule(node)), makers)

    def _apply_rule(self, node: Node) -> Any:
        return rule_of(node).lower(self, node)

    def forget_copies(self, view: View) -> None:
        """Have later nodes pack or copy the view's buffer anew, so that earlier copies need not be kept for them."""
        caches: list[dict[Any, Any]] = [self._shared, self.drafts.dense_copies]
        for known in caches:
            for key in [key for key in known if any(isinstance(x, View) and x.buffer is view.buffer for x in key)]:
                del known[key]

    def require_same(self, a: Sequence[Dim], b: Sequence[Dim]) -> None:
        requirements.require_same(self.assumptions, a, b)

    def broadcast(self, view: View, sizes: Sequence[Dim]) -> View:
        return requirements.broadcast(self.assumptions, view, sizes)

    def expression(self, value: Value, sizes: Sequence[Dim]) -> Expression:
        """The value as part of an expression over these sizes, to which it is broadcast."""
        may_recompute = self.drafts.credited[-1].is_gradient and value.dims == tuple(sizes)
        recomputed = self._recomputation.expression(value, self._apply_rule) if may_recompute else None
        return recomputed or self.values.expression(value, sizes)

    def before_cast(self, value: Value, dtypes: Collection[np.dtype] | None = None) -> View:
        """The view that the value is a conversion of, such as a float16 input, if of these dtypes. Else its own."""
        expression = self.expression(value, value.dims)
        source = expression.arguments[0] if expression.op == "cast" else None
        is_converted = source is not None and source.op == "load" and (dtypes is None or source.dtype in dtypes)
        return source.payload if source and is_converted else self.view(value)

    def number(self, value: Any, dtype: np.dtype, sizes: Sequence[Dim]) -> Expression:
        """A number, a size or the view of one number, at every position."""
        if isinstance(value, dims.Size):
            return scalar(value, dtype)
        return load(self.broadcast(value if isinstance(value, View) else self.constant(np.array(value, dtype)), sizes))

    def fill(self, target: View, value: Any) -> None:
        self.compute(Pending(self.number(value, target.dtype, target.dims), target.dims), target)

    @per_region
    def filled(self, value: Any, dtype: np.dtype, count: Dim) -> View:
        """A row of one number, such as the zeros that stand in for padding."""
        if isinstance(value, View):
            return self.dense(self.broadcast(value, [count]))
        return self.table(dtype, [count], Filled(count, value, dtype))
