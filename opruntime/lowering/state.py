"""The state that lowering rules work on: where each value lives, and the steps so far."""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from opruntime.codegen.formula import REDUCTIONS
from opruntime.codegen.machine import CACHE_LINE, Machine
from opruntime.ir import Node, Value, dims
from opruntime.ir.assumptions import Assumptions
from opruntime.ir.dims import Dim
from opruntime.ir.registry import as_tuple
from opruntime.kernels import memory
from opruntime.lowering.loops import loops_launch, transpose_launch
from opruntime.lowering.registry import NotLowerableError, rule_of
from opruntime.lowering.steps import FormulaStep, Launch, Step
from opruntime.lowering.terms import Pending, Term, load, size_term
from opruntime.lowering.views import Buffer, View, magnitude

_HEAVIEST_PENDING = 64  # terms; a longer chain is cut, which bounds both formulas and recursion
_DEEPEST_RECOMPUTATION = 12
_LARGEST_COPIED = 256 * CACHE_LINE  # bytes in a constant
_RECENT = 3  # steps that a reduction tries to join besides the one that makes its input


class Lowering:
    """What a rule gets as `r`. It reads its inputs with `view` or `term`, states what it relies on with `require`, and
    adds work with `launch`, `produce` or `compute`.
    """

    def __init__(
        self,
        machine: Machine,
        bets: Assumptions,
        nodes: Sequence[Node],
        outputs: Collection[Value],
        input_orders: Mapping[Value, Sequence[int]],
    ) -> None:
        self.machine, self.bets, self.estimate = machine, bets, bets.estimate
        self.steps: list[Step] = []
        self.setup: list[Step] = []
        """Steps on constants alone, such as packing weights, which run once."""
        self.tensors: dict[Value, View | Pending] = {}
        self.inputs: dict[Value, View] = {}
        self._input_orders = input_orders
        """The layouts in which earlier regions leave their outputs."""
        self.memo: dict[Any, Any] = {}
        """For rules to keep what several nodes can share."""
        self.outputs = outputs
        self.users: dict[Value, list[Node]] = collections.defaultdict(list)
        for node in nodes:
            for value in dict.fromkeys(node.operands):
                self.users[value].append(node)
        self._node: Node = nodes[0]
        self._credited: list[Node] = []
        """The nodes whose work the next step does, for profiles."""
        self._fused: dict[Value, list[Node]] = {}
        """The nodes whose work went into each value."""
        self._recomputing = 0

    def lower(self, node: Node) -> None:
        self._node, self._credited = node, [node]
        self.tensors.update(zip(node.outputs, as_tuple(rule_of(node).lower(self, node))))
        self._fused[node.output] = self._credited

    @contextlib.contextmanager
    def on_behalf_of(self, value: Value) -> Iterator[None]:
        """Count the steps made meanwhile as the work of the value's own nodes."""
        assert value.producer is not None
        outer = self._node, self._credited
        self._node, self._credited = value.producer, self._fused.get(value, [value.producer])
        yield
        self._node, self._credited = outer

    # Sizes

    def require(self, condition: bool) -> None:
        """Hand the node to the NumPy tier unless this holds. Conditions on symbolic sizes come from `bets`."""
        if not condition:
            raise NotLowerableError(self._node)

    def require_same(self, a: Sequence[Dim], b: Sequence[Dim]) -> None:
        self.require(len(a) == len(b) and all(map(self.bets.equal, a, b)))

    # Values

    def view(self, value: Value) -> View:
        """Where the value is in memory, computing it first if it is pending."""
        tensor = self.tensors.get(value)
        if tensor is None:
            if value.const is not None:
                tensor = self.constant(value.const)
            else:
                tensor = self.inputs[value] = self.allocate(value.dtype, value.dims, self._input_orders.get(value))
        elif isinstance(tensor, Pending):
            with self.on_behalf_of(value):
                tensor = self.compute(tensor)
        self.tensors[value] = tensor
        return tensor

    def term(self, value: Value, sizes: Sequence[Dim]) -> Term:
        """The value as part of an expression over these sizes, to which it is broadcast."""
        tensor, same_space = self.tensors.get(value), value.dims == tuple(sizes)
        if same_space and (recomputed := self._recompute(value)) is not None:
            return recomputed
        if isinstance(tensor, Pending):
            if same_space and tensor.term.weight < _HEAVIEST_PENDING and self._is_only_user(value):
                self._credited[:0] = self._fused[value]
                return tensor.term
            if not same_space and _is_quicker_repeated(tensor.term):
                self._credited[:0] = self._fused[value]
                return tensor.term.replace_loads(lambda view: load(self.stretch(view, sizes)))
        return load(self.stretch(self.view(value), sizes))

    def _is_only_user(self, value: Value) -> bool:
        """Whether only the current node reads the value. Backward users of a forward value may recompute it."""
        assert value.producer is not None
        users = [user for user in self.users[value] if user.is_gradient == value.producer.is_gradient]
        return users == [self._node] and value not in self.outputs

    def _recompute(self, value: Value) -> Term | None:
        """A forward value that only the backward pass would keep, worked out again from one tensor that is kept."""
        producer = value.producer
        if not self._node.is_gradient or value not in self.tensors or value in self.inputs or value in self.outputs:
            return None
        if producer is None or producer.is_gradient or self._recomputing > _DEEPEST_RECOMPUTATION:
            return None
        rules = [rule_of(node) for node in (producer, *self.users[value]) if not node.is_gradient]
        if rules[0].kind != "elementwise" or any(rule.kind not in ("elementwise", "reduction") for rule in rules):
            return None
        if ("recomputed", value) not in self.memo:
            self._recomputing += 1
            term = rules[0].lower(self, producer).term
            self._recomputing -= 1
            kept = {view.buffer for view in term.loads if not view.is_stretched and view.size != 1}
            self.memo["recomputed", value] = term if len(kept) <= 1 and term.weight < _HEAVIEST_PENDING else None
        return self.memo["recomputed", value]

    def stretch(self, view: View, sizes: Sequence[Dim]) -> View:
        """The view broadcast to these sizes."""
        extra = len(sizes) - view.rank
        self.require(extra >= 0)
        strides: list[Dim] = [0] * extra
        for own, stride, size in zip(view.dims, view.strides, sizes[extra:]):
            fits = own != 1 and self.bets.equal(own, size)
            self.require(fits or self.bets.equal(own, 1))
            strides.append(stride if fits else 0)
        return view.restride(sizes, strides)

    # Buffers

    def allocate(self, dtype: np.dtype, sizes: Sequence[Dim], order: Sequence[int] | None = None) -> View:
        return View.dense(Buffer(dtype, dims.product(sizes)), sizes, order)

    def constant(self, array: np.ndarray) -> View:
        """A view of the array's own memory; only a small or misaligned one is copied."""
        if array.nbytes <= _LARGEST_COPIED or not array.flags.aligned:
            # Equal numbers share a view, and so one operand of a formula.
            key = (array.dtype, array.shape, array.tobytes()) if array.size == 1 else object()
            if key not in self.memo:
                copy = memory.permanent(array.nbytes).view(array.dtype).reshape(array.shape)
                copy[...] = array
                self.memo[key] = View.dense(Buffer(array.dtype, array.size, copy, is_constant=True), array.shape)
            return self.memo[key]
        buffer = Buffer(array.dtype, array.size, array, is_constant=True)
        return View(buffer, 0, (), ()).restride(array.shape, [stride // array.itemsize for stride in array.strides])

    def number(self, value: Any, dtype: np.dtype, sizes: Sequence[Dim]) -> Term:
        if isinstance(value, View):
            return load(self.stretch(value, sizes))
        if isinstance(value, dims.Size):
            return size_term(value, dtype)
        return load(self.stretch(self.constant(np.array(value, dtype)), sizes))

    def table(self, dtype: np.dtype, sizes: Sequence[Dim], make: Callable[..., np.ndarray], *arguments: Any) -> View:
        """The array `make(*arguments)`, made once for each set of sizes. Arguments are hashable, and may be sizes."""
        if not any(isinstance(argument, dims.Size) for argument in (*sizes, *arguments)):
            return self.constant(np.ascontiguousarray(make(*arguments), dtype).reshape(dims.evaluate_all(sizes, {})))
        return View.dense(Buffer(dtype, dims.product(sizes), recipe=(make, arguments)), sizes)

    def filled(self, value: Any, dtype: np.dtype, count: Dim) -> View:
        """A row of one number, such as the zeros that stand in for padding."""
        key = ("filled", value, dtype, count)
        if key not in self.memo and isinstance(value, View):
            self.memo[key] = self.dense(self.stretch(value, [count]))
        elif key not in self.memo:
            self.memo[key] = self.table(dtype, [count], np.full, count, value, dtype)
        return self.memo[key]

    # Steps

    def add(self, step: Step, outputs: Sequence[View]) -> None:
        """Append a step. One that makes whole buffers from constants alone goes to the setup instead."""
        reads = step.reads
        is_constant = bool(reads) and all(view.buffer.is_constant for view in reads)
        is_constant &= all(view.buffer.writer is None and view.is_whole(view.order) for view in outputs)
        is_constant &= all(isinstance(view.buffer.size, int) and view.buffer.may_be_constant for view in outputs)
        step.position, step.is_gradient = len(self.steps), self._node.is_gradient
        self._attribute(step)
        (self.setup if is_constant else self.steps).append(step)
        for view in outputs:
            view.buffer.is_constant, view.buffer.writer = is_constant, None if is_constant else step

    def launch(self, launch: Launch, outputs: Sequence[View]) -> None:
        """Append a kernel that takes no formula. It reads the other buffers among its arguments."""
        written = {view.buffer for view in outputs}
        inputs = [x for x in launch.arguments.values() if isinstance(x, View) and x.buffer not in written]
        self.add(Step(lambda _: launch, inputs, outputs), outputs)

    def produce(self, build: Callable[[FormulaStep], Launch], inputs: Sequence[View], target: View, term: Term) -> None:
        """Append a kernel whose space is the target's dims. It stores `term`, and later nodes may join its formula."""
        step = FormulaStep(build, inputs, target.dims)
        step.stores[target] = term
        self.add(step, [target])

    def _attribute(self, step: Step) -> None:
        step.nodes.update(dict.fromkeys(self._credited))

    def compute(self, pending: Pending, target: View | None = None, reduced: Collection[int] = ()) -> View:
        """Store a term: in the step that makes its last input where that is possible, else in a step of its own.

        Without a target it gets a buffer laid out like its input. A reduction's target has 1 for the `reduced` axes.
        """
        term, sizes = pending.term, pending.dims
        own_sizes = [1 if axis in reduced else size for axis, size in enumerate(sizes)]

        def place(like: View | None) -> View:
            view = target or self.allocate(term.dtype, own_sizes, None if like is None else like.order)
            return view.restride(sizes, view.strides)

        stored = self._join_earlier_step(term, place)
        if stored is None:
            lead = max(term.loads, key=_lead_rank, default=None)
            stored = place(lead)
            if term.op != "load" or not self._transposed(term.payload, stored):
                self._add_loops(term, stored, lead.order if lead and term.op in REDUCTIONS else stored.order)
        return stored.restride(own_sizes, stored.strides)

    def _join_earlier_step(self, term: Term, place: Callable[[View | None], View]) -> View | None:
        """Where an earlier step now stores the term, if one could take it."""
        writers = [view.buffer.writer for view in term.loads if view.buffer.writer is not None]
        last = max(writers, key=lambda step: step.position, default=None)
        # Reductions of one tensor, such as its minimum and its maximum, share a pass.
        recent = self.steps[0 if last is None else last.position + 1 :][-_RECENT:] if term.op in REDUCTIONS else []
        for step in (last, *recent):
            if not isinstance(step, FormulaStep) or step.is_gradient != self._node.is_gradient:
                continue
            if (stored := step.join(term, place)) is not None:
                self._attribute(step)
                return stored
        return None

    def _add_loops(self, term: Term, target: View, order: Sequence[int]) -> None:
        axes = [axis for axis in order if target.dims[axis] != 1]

        @functools.cache
        def operand(view: View) -> Term:
            """One that is contiguous along another axis than the loop's is transposed first, not gathered."""
            if axes and view.strides[axes[-1]] not in (0, 1) and not view.is_stretched and 1 in view.strides:
                turned = self.allocate(view.dtype, view.dims, order)
                view = turned if self._transposed(view, turned) else view
            return load(_in_space(view, axes))

        placed, term = _in_space(target, axes), term.replace_loads(operand)
        step = FormulaStep(functools.partial(loops_launch, self.machine), [], placed.dims, may_reduce=True)
        writer = target.buffer.writer
        step.store(placed, term)
        target.buffer.writer = writer  # `add` must see whether an earlier step wrote part of the buffer
        self.add(step, [target])

    def _transposed(self, source: View, target: View) -> bool:
        """Copy with the transposing kernel if it suits these views, and say whether it did."""
        launch = transpose_launch(self.machine, source, target)
        if launch is not None:
            self.add(Step(lambda _: launch, [source], [target]), [target])
        return launch is not None

    def copy(self, source: View, target: View) -> View:
        return target if source == target else self.compute(Pending(load(source), source.dims), target)

    def fill(self, target: View, value: Any) -> None:
        self.compute(Pending(self.number(value, target.dtype, target.dims), target.dims), target)

    def dense(self, view: View, order: Sequence[int] | None = None) -> View:
        """The view if it is laid out densely in that order, by default row-major, or else a copy that is."""
        if view.strides == View.dense(view.buffer, view.dims, order).strides:
            return view
        key = ("dense", view, order and tuple(order))
        if key not in self.memo:
            self.memo[key] = self.copy(view, self.allocate(view.dtype, view.dims, order))
        return self.memo[key]

    def contiguous_last(self, view: View) -> View:
        """The view if its last axis is contiguous, or else a row-major copy."""
        return view if view.is_unit(-1) else self.dense(view)

    def reduce(self, op: str, pending: Pending, axes: Collection[int], target: View | None = None) -> View:
        """The reduction, with the reduced axes kept at size 1."""
        axes = [axis for axis in axes if pending.dims[axis] != 1]
        if not axes:
            return self.compute(pending, target)
        return self.compute(Pending(Term(op, pending.term.dtype, (pending.term,)), pending.dims), target, axes)


def _is_quicker_repeated(term: Term) -> bool:
    """Whether a broadcast term, such as a product of two scales, is too slight to be worth a step of its own."""
    is_slight = term.op in ("multiply", "cast") and all(argument.op == "load" for argument in term.arguments)
    return is_slight and not all(view.buffer.is_constant for view in term.loads)


def _lead_rank(view: View) -> tuple[int, int]:
    """The operand that sets a loop's order is the largest, and of those the one computed last."""
    cells = dims.product(size for size, stride in zip(view.dims, view.strides) if stride != 0)
    return magnitude(cells), -1 if view.buffer.writer is None else view.buffer.writer.position


def _in_space(view: View, axes: Sequence[int]) -> View:
    return view.permute(axes) if axes else view.restride([1], [0])
