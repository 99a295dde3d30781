"""A forward value that only the backward pass would keep is worked out again, from one tensor that is kept."""

from collections.abc import Callable

from opruntime.ir import Node, Value
from opruntime.lowering import optimisations
from opruntime.lowering.expressions import HEAVIEST_PENDING, Expression, Pending
from opruntime.lowering.registry import rule_of
from opruntime.lowering.values import Values

_DEEPEST = 12


class Recomputation:
    def __init__(self, values: Values) -> None:
        self._values, self._depth = values, 0
        self._known: dict[Value, Expression | None] = {}

    def expression(self, value: Value, lower: Callable[[Node], Pending]) -> Expression | None:
        """The value for a backward node, if recomputing it pays. `lower` runs an elementwise node's rule again."""
        values, producer = self._values, value.producer
        if not optimisations.RECOMPUTATION or value not in values.makers or value in values.outputs:
            return None
        if producer is None or producer.is_gradient or self._depth > _DEEPEST:
            return None
        if value not in self._known:
            kinds = [rule_of(node).kind for node in (producer, *values.users[value]) if not node.is_gradient]
            is_free = kinds[0] == "elementwise" and set(kinds) <= {"elementwise", "reduction"}
            self._known[value] = self._again(producer, lower) if is_free else None
        return self._known[value]

    def _again(self, producer: Node, lower: Callable[[Node], Pending]) -> Expression | None:
        self._depth += 1
        try:
            expression = lower(producer).expression
        finally:
            self._depth -= 1
        kept = {view.buffer for view in expression.loads if not view.is_broadcast and view.size != 1}
        return expression if len(kept) <= 1 and expression.weight < HEAVIEST_PENDING else None
