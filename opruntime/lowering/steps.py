"""Steps: kernel launches in the making, and the rule by which an elementwise term joins one."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from opruntime.codegen.formula import REDUCTIONS
from opruntime.codegen.kernel import Kernel
from opruntime.ir import Node
from opruntime.ir.dims import Dim
from opruntime.lowering.terms import Term, in_order, load
from opruntime.lowering.views import Buffer, View, merge_axes

_LONGEST_FORMULA = 200  # terms; compile time and register pressure grow with it


@dataclass(frozen=True)
class Rows:
    """How a launch can be cut into blocks of whole rows, so that it may be part of a chain."""

    groups: Dim
    count: Dim
    aligned: frozenset[Buffer]
    """The buffers of which a block of rows touches only its own, contiguous share."""
    cut: Callable[..., dict[str, Any]]
    """(machine, groups, rows, block, *the launch's sizes) -> its schedule."""
    tile_rows: int = 0
    """For a product, which decides the groups: the rows in its tile."""
    shared_bytes: Dim = 0
    """What every block of a group reads in full."""


def aligned_buffers(by_rows: Sequence[View], others: Sequence[View] = ()) -> frozenset[Buffer]:
    """Of views whose leading axes are the rows, the buffers that are only ever seen whole and row-major."""
    unaligned = {view.buffer for view in by_rows if not view.is_whole()} | {view.buffer for view in others}
    return frozenset(view.buffer for view in by_rows) - unaligned


@dataclass(eq=False)
class Launch:
    """A kernel with its arguments: sizes, sequences of sizes, views as pointers, and routines as addresses.

    `schedule(machine, threads, *sizes)` runs once the sizes are known; `share_evenly` says what it gives.
    """

    kernel: Kernel
    arguments: dict[str, Any]
    schedule: Callable[..., dict[str, Any]]
    sizes: tuple[Any, ...]
    flops: Dim = 0
    reads: Sequence[View] = ()
    writes: Sequence[View] = ()
    nodes: Sequence[Node] = ()
    overwritable: Sequence[tuple[View, View]] = ()
    """Pairs of a view that is read and one that is written which could share their memory."""
    rows: Rows | None = None
    packs: tuple[View, View, int] | None = None
    """For a launch that only packs a matrix: the matrix, its panels, and the axis that counts them."""
    members: Sequence[Launch] = ()
    """For a chain: the launches that it runs."""
    private: dict[Buffer, Dim] = field(default_factory=dict)
    """For a chain: the buffers between its members, each with the elements in one row."""


class Step:
    """A kernel that reads `inputs` and writes `outputs`, and takes no formula."""

    def __init__(self, build: Callable[[Any], Launch], inputs: Sequence[View], outputs: Sequence[View] = ()) -> None:
        self.build, self.inputs, self.outputs = build, list(inputs), list(outputs)
        self.position, self.is_gradient = 0, False
        self.nodes: dict[Node, None] = {}

    @property
    def reads(self) -> list[View]:
        return self.inputs

    @property
    def writes(self) -> list[View]:
        return self.outputs

    def drop_unread(self, live: set[Buffer]) -> None:
        if not any(view.buffer in live for view in self.outputs):
            self.outputs = []

    def launch(self) -> Launch:
        launch = self.build(self)
        launch.reads, launch.writes, launch.nodes = self.reads, self.writes, list(self.nodes)
        return launch


class FormulaStep(Step):
    """A kernel that evaluates a formula at each position of `space`, whose last axis is the vector axis.

    The views of its loads and stores have the space's dims.
    """

    def __init__(
        self, build: Callable[[Any], Launch], inputs: Sequence[View], space: Sequence[Dim], may_reduce: bool = False
    ) -> None:
        super().__init__(build, inputs)
        self.space, self.may_reduce = tuple(space), may_reduce
        self.stores: dict[View, Term] = {}
        self.reduced: frozenset[int] = frozenset()

    @property
    def loads(self) -> list[View]:
        return list(dict.fromkeys(term.payload for term in in_order(self.stores.values()) if term.op == "load"))

    @property
    def operands(self) -> list[View]:
        return [*self.loads, *self.stores]

    @property
    def reads(self) -> list[View]:
        return self.inputs + self.loads

    @property
    def writes(self) -> list[View]:
        return list(self.stores)

    def drop_unread(self, live: set[Buffer]) -> None:
        self.stores = {view: term for view, term in self.stores.items() if view.buffer in live}
        if not any(term.op in REDUCTIONS for term in in_order(self.stores.values())):
            self.reduced = frozenset()

    def launch(self) -> Launch:
        launch = super().launch()
        # Without a reduction each position is read, and then written, once.
        if not self.reduced:
            buffers = [view.buffer for view in self.reads]
            launch.overwritable = [
                (read, written)
                for read in self.loads
                for written in self.stores
                if buffers.count(read.buffer) == 1 and (read.offset, read.strides) == (written.offset, written.strides)
            ]
        return launch

    def store(self, target: View, term: Term) -> None:
        self.stores[target] = term
        if term.op in REDUCTIONS:
            self.reduced = frozenset(axis for axis in self._axes if target.strides[axis] == 0)
        if target.buffer.writer is None or target.buffer.writer.position < self.position:
            target.buffer.writer = self

    def join(self, term: Term, place: Callable[[View], View]) -> View | None:
        """Compute the term here too, if its space is this one's under other names. Gives the view that it is stored in.

        The term's inputs must all exist by the time this step has run. `place` chooses that view, given the load
        through which the two spaces were matched.
        """
        if len(in_order([*self.stores.values(), term])) > _LONGEST_FORMULA:
            return None
        loads = term.loads
        for anchor, axes in self._anchors(loads, whole_only=term.op in REDUCTIONS):
            target = place(anchor)
            order = anchor.moving_axes
            mapped = {view: self._translate(view.permute(order), axes) for view in (*loads, target)}
            if self._accepts(term, mapped, target):
                known: dict[View, Any] = mapped
                self.store(known[target], term.replace_loads(lambda v: self.stores.get(known[v]) or load(known[v])))  # noqa: B023
                return target
        return None

    @property
    def _axes(self) -> set[int]:
        return {axis for axis, size in enumerate(self.space) if size != 1}

    def _anchors(self, loads: Sequence[View], whole_only: bool) -> Iterator[tuple[View, list[int]]]:
        """Loads that cover the same cells as one of this step's operands, with the operand's axes in memory order."""
        levels = [self._axes] if whole_only else [self._axes, self._axes - self.reduced]
        operands = self.operands
        for view in loads:
            for operand in operands:
                if operand.buffer is view.buffer and operand.offset == view.offset and not view.is_stretched:
                    axes = operand.moving_axes
                    if set(axes) in levels and _footprint(operand) == _footprint(view):
                        yield view, axes

    def _translate(self, view: View, axes: Sequence[int]) -> View | None:
        reshaped = view.reshape([self.space[axis] for axis in axes])
        if reshaped is None:
            return None
        strides = dict(zip(axes, reshaped.strides))
        return view.restride(self.space, [strides.get(axis, 0) for axis in range(len(self.space))])

    def _accepts(self, term: Term, mapped: dict[View, View | None], target: View) -> bool:
        for original, view in mapped.items():
            if view is None or view.strides[-1] not in (0, 1):
                return False
            if original is not target and view.buffer.writer is self and view not in self.stores:
                return False  # it reads what this step writes at another position
        if term.op not in REDUCTIONS:
            return True
        stored = mapped[target]
        assert stored is not None
        reduced = {axis for axis in self._axes if stored.strides[axis] == 0}
        return self.may_reduce and self.reduced in (frozenset(), reduced)


def _footprint(view: View) -> tuple[list[Dim], list[Dim]]:
    sizes, axes = merge_axes(view.dims, [view], view.moving_axes)
    return sizes, [view.strides[axis] for axis in axes]
