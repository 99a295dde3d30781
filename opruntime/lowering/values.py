"""Where each value of a region lives: in a view, or in an expression that has not been computed yet."""

import collections
from collections.abc import Collection, Mapping, Sequence

from opruntime.ir import Node, Value
from opruntime.ir.assumptions import Assumptions
from opruntime.ir.dims import Dim
from opruntime.lowering.buffers import Constants, allocate
from opruntime.lowering.drafting import Drafts
from opruntime.lowering.expressions import HEAVIEST_PENDING, Expression, Pending, load
from opruntime.lowering.requirements import broadcast
from opruntime.lowering.views import View


class Values:
    def __init__(
        self,
        nodes: Sequence[Node],
        outputs: Collection[Value],
        input_orders: Mapping[Value, Sequence[int]],
        residents: Mapping[Value, Value],
        assumptions: Assumptions,
        constants: Constants,
        drafts: Drafts,
    ) -> None:
        """`input_orders` are the layouts in which earlier regions leave their outputs. Each of the `residents` lies
        at the start of a stream's buffer, which is an input of the region.
        """
        self._residents = residents
        self.outputs, self._input_orders = outputs, input_orders
        self._assumptions, self._constants, self._drafts = assumptions, constants, drafts
        self.inputs: dict[Value, View] = {}
        self.users: dict[Value, list[Node]] = collections.defaultdict(list)
        for node in nodes:
            for value in dict.fromkeys(node.inputs):
                if value is not None:
                    self.users[value].append(node)
        self.makers: dict[Value, list[Node]] = {}
        """For each value made so far, the nodes whose work went into it."""
        self._tensors: dict[Value, View | Pending] = {}

    @property
    def views(self) -> dict[Value, View]:
        return {value: tensor for value, tensor in self._tensors.items() if isinstance(tensor, View)}

    def define(self, node: Node, tensors: Sequence[View | Pending], makers: list[Node]) -> None:
        for value, tensor in zip(node.outputs, tensors):
            self._tensors[value], self.makers[value] = tensor, makers

    def place(self, value: Value, view: View) -> None:
        """Say where a value lies that no node here makes, such as the input of a subgraph."""
        self._tensors[value] = view

    def view(self, value: Value) -> View:
        """Where the value is in memory, computing it first if it is pending."""
        tensor = self._tensors.get(value)
        if tensor is None:
            if (array := value.const) is not None:
                tensor = self._constants.constant(array)
            elif (resident := self.resident(value)) is not None:
                tensor = resident
            else:
                tensor = self.inputs[value] = allocate(value.dtype, value.dims, self._input_orders.get(value))
        elif isinstance(tensor, Pending):
            with self._drafts.on_behalf_of(self.makers[value]):
                tensor = self._drafts.compute(tensor)
        self._tensors[value] = tensor
        return tensor

    def resident(self, value: Value) -> View | None:
        """The place of a value that is part of a stream's cache, whether it has been written yet or not."""
        if value not in self._residents:
            return None
        whole = self.view(self._residents[value])
        whole.buffer.may_be_constant = False
        return whole.restride(value.dims, whole.strides)

    def expression(self, value: Value, sizes: Sequence[Dim]) -> Expression:
        """The value as part of an expression over these sizes, to which it is broadcast."""
        tensor, credited = self._tensors.get(value), self._drafts.credited
        if isinstance(tensor, Pending):
            pending, same_space = tensor.expression, value.dims == tuple(sizes)
            if same_space and pending.weight < HEAVIEST_PENDING and self._is_only_user(credited[-1], value):
                credited[:0] = self.makers[value]
                return pending
            if not same_space and _is_quicker_repeated(pending):
                credited[:0] = self.makers[value]
                return pending.replace_loads(lambda view: load(broadcast(self._assumptions, view, sizes)))
        return load(broadcast(self._assumptions, self.view(value), sizes))

    def _is_only_user(self, node: Node, value: Value) -> bool:
        """Backward users of a forward value do not count, since they may recompute it."""
        is_gradient = self.makers[value][-1].is_gradient
        users = [user for user in self.users[value] if user.is_gradient == is_gradient]
        return users == [node] and value not in self.outputs


def _is_quicker_repeated(expression: Expression) -> bool:
    """Whether a broadcast expression, such as a product of two scales, is too slight to be worth a launch."""
    is_slight = expression.op in ("multiply", "cast") and all(part.op == "load" for part in expression.arguments)
    return is_slight and not all(view.buffer.is_constant for view in expression.loads)
