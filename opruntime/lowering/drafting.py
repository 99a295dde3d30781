"""The list of launches being drafted, and the choice of the one that an expression joins."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Sequence

from opruntime.codegen.fusion import REDUCTIONS
from opruntime.codegen.machine import Machine
from opruntime.codegen.schedules import parts_of
from opruntime.ir import Node, dims
from opruntime.lowering import optimisations
from opruntime.lowering.buffers import allocate
from opruntime.lowering.drafts import Draft, FusedDraft
from opruntime.lowering.expressions import Expression, Pending, load
from opruntime.lowering.launch import Launch
from opruntime.lowering.launchers.loops import loops_launch, transpose_launch
from opruntime.lowering.views import Buffer, View, magnitude

_RECENT = 3  # drafts that a reduction tries to join besides the one that makes its input


class Drafts:
    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self.each_run: list[Draft] = []
        self.setup: list[Draft] = []
        """Those on constants alone, such as packing weights, which run once."""
        self.writers: dict[Buffer, Draft] = {}
        """The last draft that writes to each buffer in a run."""
        self.credited: list[Node] = []
        """The nodes whose work the next draft does. The last is the one being lowered."""
        self.dense_copies: dict[tuple[View, tuple[int, ...] | None], View] = {}

    @contextlib.contextmanager
    def on_behalf_of(self, nodes: list[Node]) -> Iterator[None]:
        outer, self.credited = self.credited, nodes
        try:
            yield
        finally:
            self.credited = outer

    def launch(self, launch: Launch, outputs: Sequence[View], inputs: Sequence[View] | None = None) -> None:
        """Append a kernel that takes no fusion. Without `inputs`, it reads the other buffers among its arguments."""
        if inputs is None:
            written = {view.buffer for view in outputs}
            inputs = [view for view in parts_of(launch.arguments, View) if view.buffer not in written]
        self._add(Draft(lambda _: launch, inputs, outputs), outputs)

    def produce(
        self, build: Callable[[FusedDraft], Launch], inputs: Sequence[View], target: View, expression: Expression
    ) -> None:
        """Append a kernel whose space is the target's dims. It stores `expression`, and later nodes may join it."""
        draft = FusedDraft(build, inputs, target.dims)
        draft.store(target, expression)
        self._add(draft, [target])

    def compute(
        self, pending: Pending, target: View | None = None, reduced: Collection[int] = (), may_join: bool = True
    ) -> View:
        """Store an expression: in the launch that makes its last input where that is possible, else in one of its own.

        Without a target it gets a buffer laid out like its input. A reduction's target has 1 for the `reduced` axes.
        """
        expression, sizes, loads = pending.expression, pending.dims, pending.expression.loads
        own_sizes = [1 if axis in reduced else size for axis, size in enumerate(sizes)]

        def place(like: View | None) -> View:
            view = target or allocate(expression.dtype, own_sizes, None if like is None else like.order)
            return view.restride(sizes, view.strides)

        stored = self._join(expression, loads, place) if may_join and optimisations.FUSION else None
        if stored is None:
            lead = max(loads, key=self._lead_rank, default=None)
            stored = place(lead)
            if expression.op != "load" or not self._transposed(expression.payload, stored):
                self._add_loops(
                    expression, stored, lead.order if lead and expression.op in REDUCTIONS else stored.order
                )
        return stored.restride(own_sizes, stored.strides)

    def reduce(self, op: str, pending: Pending, axes: Collection[int], target: View | None = None) -> View:
        """The reduction, with the reduced axes kept at size 1."""
        axes = [axis for axis in axes if pending.dims[axis] != 1]
        if not axes:
            return self.compute(pending, target)
        reduction = Expression(op, pending.expression.dtype, (pending.expression,))
        return self.compute(Pending(reduction, pending.dims), target, axes)

    def copy(self, source: View, target: View, may_join: bool = True) -> View:
        return target if source == target else self.compute(Pending(load(source), source.dims), target, (), may_join)

    def dense(self, view: View, order: Sequence[int] | None = None) -> View:
        """The view if it is laid out densely in that order, by default row-major, or else a copy that is."""
        if view.strides == View.dense(view.buffer, view.dims, order).strides:
            return view
        key = view, None if order is None else tuple(order)
        if key not in self.dense_copies:
            self.dense_copies[key] = self.copy(view, allocate(view.dtype, view.dims, order))
        return self.dense_copies[key]

    def contiguous_last(self, view: View) -> View:
        """The view if its last axis is contiguous, or else a row-major copy."""
        return view if view.is_unit(-1) else self.dense(view)

    def _add(self, draft: Draft, outputs: Sequence[View]) -> None:
        """One that makes whole buffers from constants alone goes to the setup."""
        reads = draft.reads
        is_constant = (
            optimisations.SETUP
            and bool(reads)
            and all(view.buffer.is_constant for view in reads)
            and not (isinstance(draft, FusedDraft) and draft.reads_sizes)
            and all(view.buffer not in self.writers and view.is_whole(view.order) for view in outputs)
            and all(isinstance(view.buffer.size, int) and view.buffer.may_be_constant for view in outputs)
        )
        draft.position, draft.is_gradient = len(self.each_run), self.credited[-1].is_gradient
        draft.nodes.update(dict.fromkeys(self.credited))
        (self.setup if is_constant else self.each_run).append(draft)
        for view in outputs:
            view.buffer.is_constant = is_constant
            if not is_constant:
                self.writers[view.buffer] = draft

    def _position(self, view: View) -> int:
        """That of the last draft that writes to the view's buffer, or -1."""
        writer = self.writers.get(view.buffer)
        return -1 if writer is None else writer.position

    def _join(self, expression: Expression, loads: Sequence[View], place: Callable[[View], View]) -> View | None:
        """Where an earlier draft now stores the expression, if one could take it."""
        last = max(map(self._position, loads), default=-1)
        candidates = [self.each_run[last]] if last >= 0 else []
        if expression.op in REDUCTIONS:  # those of one tensor, such as its minimum and its maximum, share a pass
            candidates += self.each_run[max(last + 1, len(self.each_run) - _RECENT) :]
        for draft in candidates:
            if not isinstance(draft, FusedDraft) or draft.is_gradient != self.credited[-1].is_gradient:
                continue
            if (stored := draft.join(expression, place)) is not None:
                draft.nodes.update(dict.fromkeys(self.credited))
                if self._position(stored) < draft.position:
                    self.writers[stored.buffer] = draft
                return stored
        return None

    def _lead_rank(self, view: View) -> tuple[int, int]:
        """The operand that sets a loop's order is the largest, and of those the one computed last."""
        cells = dims.product(size for size, stride in zip(view.dims, view.strides) if stride != 0)
        return magnitude(cells), self._position(view)

    def _add_loops(self, expression: Expression, target: View, order: Sequence[int]) -> None:
        axes = [axis for axis in order if target.dims[axis] != 1]

        @functools.cache
        def operand(view: View) -> Expression:
            """One that is contiguous along another axis than the loop's is transposed first, not gathered."""
            if axes and view.strides[axes[-1]] not in (0, 1) and 1 in view.strides:
                cells = view.restride([n if step != 0 else 1 for n, step in zip(view.dims, view.strides)], view.strides)
                turned = allocate(view.dtype, cells.dims, order)
                view = turned.restride(view.dims, turned.strides) if self._transposed(cells, turned) else view
            return load(view.along(axes or [None]))

        placed = target.along(axes or [None])
        draft = FusedDraft(functools.partial(loops_launch, self._machine), [], placed.dims, may_reduce=True)
        draft.store(placed, expression.replace_loads(operand))
        self._add(draft, [target])

    def _transposed(self, source: View, target: View) -> bool:
        """Copy with the transposing kernel if it suits these views, and say whether it did."""
        launch = transpose_launch(self._machine, source, target)
        if launch is not None:
            self._add(Draft(lambda _: launch, [source], [target]), [target])
        return launch is not None
