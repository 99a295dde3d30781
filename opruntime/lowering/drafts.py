"""Drafts: launches in the making, and how an elementwise expression joins one."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from opruntime.codegen.fusion import REDUCTIONS
from opruntime.ir import Node
from opruntime.ir.dims import Dim, Size
from opruntime.lowering.expressions import Expression, in_order, load
from opruntime.lowering.launch import Launch
from opruntime.lowering.views import Buffer, View, merge_axes, reshaped_strides

_LONGEST_FUSION = 200  # operations; compile time and register pressure grow with it


class Draft:
    """A kernel that reads `inputs` and writes `outputs`, and takes no fusion."""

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


class FusedDraft(Draft):
    """A kernel that evaluates a fusion at each position of `space`, whose last axis is the vector axis.

    The views of its loads and stores have the space's dims.
    """

    def __init__(
        self, build: Callable[[Any], Launch], inputs: Sequence[View], space: Sequence[Dim], may_reduce: bool = False
    ) -> None:
        super().__init__(build, inputs)
        self.space, self.may_reduce = tuple(space), may_reduce
        self.stores: dict[View, Expression] = {}
        self.reduced: frozenset[int] = frozenset()
        self._parts: set[Expression] = set()
        self.loads: dict[View, None] = {}
        """The views that the stores read, in order."""

    @property
    def reads_sizes(self) -> bool:
        """Whether a number in the fusion is one of a run's sizes."""
        return any(part.op == "size" and isinstance(part.payload, Size) for part in self._parts)

    @property
    def operands(self) -> list[View]:
        return [*self.loads, *self.stores]

    @property
    def reads(self) -> list[View]:
        return [*self.inputs, *self.loads]

    @property
    def writes(self) -> list[View]:
        return list(self.stores)

    def drop_unread(self, live: set[Buffer]) -> None:
        if all(view.buffer in live for view in self.stores):
            return
        self.stores = {view: expression for view, expression in self.stores.items() if view.buffer in live}
        self._parts, self.loads = set(), {}
        self._take_in(self.stores.values())
        if not any(part.op in REDUCTIONS for part in self._parts):
            self.reduced = frozenset()

    def _take_in(self, expressions: Iterable[Expression]) -> None:
        self.loads.update((part.payload, None) for part in in_order(expressions, self._parts) if part.op == "load")

    def launch(self) -> Launch:
        launch = super().launch()
        # Unless a reduction's result is used here, each position is read, and then written, once.
        if not self.reduced or not any(x.op in REDUCTIONS for part in self._parts for x in part.arguments):
            readers = collections.Counter([view.buffer for view in launch.reads])
            launch.overwritable = [
                (read, written)
                for read in self.loads
                if readers[read.buffer] == 1
                for written in self.stores
                if (read.offset, read.strides) == (written.offset, written.strides)
                and (not self.reduced or (not read.is_broadcast and read in self.stores[written].loads))
            ]
        return launch

    def store(self, target: View, expression: Expression) -> None:
        self.stores[target] = expression
        self._take_in([expression])
        if expression.op in REDUCTIONS:
            self.reduced = frozenset(axis for axis in self._axes if target.strides[axis] == 0)

    def join(self, expression: Expression, place: Callable[[View], View]) -> View | None:
        """Compute the expression here too, if its space is this one's under other names, and say where it is stored.

        Its inputs must all exist by the time this launch has run. `place` chooses the view to store it in, given the
        load through which the two spaces were matched.
        """
        if len(self._parts) + len(expression.parts) > _LONGEST_FUSION:
            return None
        loads = list(dict.fromkeys(expression.loads))
        for anchor, axes in self._anchors(loads, whole_only=expression.op in REDUCTIONS):
            target = place(anchor)
            order = tuple(anchor.moving_axes)
            mapped = {view: self._translate(view, order, axes) for view in (*loads, target)}
            if self._accepts(expression, mapped, target):
                known: dict[View, Any] = mapped
                moved = {view: self.stores.get(known[view]) or load(known[view]) for view in loads}
                self.store(known[target], expression.replace_loads(moved.__getitem__))
                return target
        return None

    @property
    def _axes(self) -> set[int]:
        return {axis for axis, size in enumerate(self.space) if size != 1}

    def _anchors(self, loads: Sequence[View], whole_only: bool) -> Iterator[tuple[View, tuple[int, ...]]]:
        """Loads that cover the same cells as one of this launch's operands, with the operand's axes in memory order."""
        levels = [self._axes] if whole_only else [self._axes, self._axes - self.reduced]
        operands = collections.defaultdict(list)
        for operand in self.operands:
            operands[operand.buffer].append(operand)
        for view in loads:
            for operand in operands.get(view.buffer, ()):
                if operand.offset == view.offset and not view.is_broadcast:
                    axes = operand.moving_axes
                    if set(axes) in levels and (operand == view or _footprint(operand) == _footprint(view)):
                        yield view, tuple(axes)

    def _translate(self, view: View, order: tuple[int, ...], axes: tuple[int, ...]) -> View | None:
        strides = _translated(view.dims, view.strides, order, self.space, axes)
        return None if strides is None else View(view.buffer, view.offset, self.space, strides, view.read_as)

    def _accepts(self, expression: Expression, mapped: dict[View, View | None], target: View) -> bool:
        written = {view.buffer for view in self.stores}
        for original, view in mapped.items():
            if view is None or view.strides[-1] not in (0, 1):
                return False
            if original is not target and view.buffer in written and view not in self.stores:
                return False  # it reads what this launch writes at another position
        if expression.op not in REDUCTIONS:
            return True
        stored = mapped[target]
        assert stored is not None
        reduced = {axis for axis in self._axes if stored.strides[axis] == 0}
        return self.may_reduce and self.reduced in (frozenset(), reduced)


@functools.lru_cache(maxsize=256)
def _translated(
    sizes: tuple[Dim, ...],
    strides: tuple[Dim, ...],
    order: tuple[int, ...],
    space: tuple[Dim, ...],
    axes: tuple[int, ...],
) -> tuple[Dim, ...] | None:
    """The strides over `space` that walk its `axes` as the given ones walk their own in this `order`."""
    reshaped = reshaped_strides([sizes[a] for a in order], [strides[a] for a in order], [space[a] for a in axes])
    if reshaped is None:
        return None
    along = dict(zip(axes, reshaped))
    return tuple(0 if size == 1 else along.get(axis, 0) for axis, size in enumerate(space))


def _footprint(view: View) -> tuple[list[Dim], list[Dim]]:
    sizes, axes = merge_axes(view.dims, [view], view.moving_axes)
    return sizes, [view.strides[axis] for axis in axes]
