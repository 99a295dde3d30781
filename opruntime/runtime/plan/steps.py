"""A plan: a fixed list of steps over numbered registers.

Register 0 holds None, for inputs that are left out, and the plan's inputs follow it.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

from opruntime.codegen.structs import Struct
from opruntime.ir import Node
from opruntime.ir.assumptions import Guard
from opruntime.ir.dims import Atom, Dim
from opruntime.runtime.plan.constants import Constant, Packed
from opruntime.runtime.plan.launches import Launch, NodeInfo, Table, Tensor

NOTHING = 0


class ShapeCheck(NamedTuple):
    """Where arrays enter a plan, from a feed or a NumPy kernel. Generated code trusts only shapes that passed here."""

    registers: tuple[int, ...]
    shapes: tuple[tuple[Dim, ...], ...]
    bindings: tuple[tuple[int, int, Atom], ...]
    """The symbols that get their values here, each after the position and the axis that shows it."""
    guards: tuple[Guard, ...] = ()
    """The assumptions whose last symbol is among those."""
    lengths: tuple[tuple[int, Atom], ...] = ()
    """The registers whose one integer is a size, each with its symbol."""


class NumpyStep(Struct):
    """One node's NumPy kernel."""

    node: Node
    """A copy that is linked to no graph."""
    info: NodeInfo
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    reason: str = ""
    """Why it is not generated code, unless that is the whole plan's reason."""
    is_fallback: bool = True
    """False for a step that computes no tensor worth the name itself: it runs other plans, or handles a few indices."""
    check: ShapeCheck | None = None
    decided_by: tuple[Atom, ...] | None = None
    """The sizes that its results depend on, if they depend on nothing else."""

    def __eq__(self, other: object) -> bool:  # a node equals only itself
        return isinstance(other, NumpyStep) and self._values()[1:] == other._values()[1:]

    def __hash__(self) -> int:
        return hash(self.writes)


class SizesStep(NamedTuple):
    """A small integer tensor whose entries follow from the sizes, so that its own nodes need not run."""

    writes: tuple[int]
    tensor: Tensor
    items: tuple[Dim, ...]
    reads: tuple[()] = ()


class NativeStep(NamedTuple):
    """A region of generated kernels, which every thread runs in one native call."""

    launches: tuple[Launch, ...]
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    arena: tuple[tuple[Dim, ...], ...]
    """For each slot, the different sizes in bytes of the buffers that take turns in it."""
    tables: tuple[Table, ...] = ()
    tensor_bytes: tuple[Dim, ...] = ()
    """The sizes of its nodes' tensors. Many get no memory, but computing terabytes would take hours all the same."""
    in_place: tuple[tuple[int, int], ...] = ()
    """The position of each output that may overwrite an input, and that input's."""
    provisos: tuple[Guard, ...] = ()
    otherwise: tuple[NumpyStep | SizesStep, ...] = ()
    """What a run does instead if its counts break one of the provisos."""


class ReserveStep(NamedTuple):
    """Finds buffers for some of a stream's caches, with room for `length` rows, and binds their common `capacity`."""

    reads: tuple[int, ...]
    """The state inputs."""
    writes: tuple[int, ...]
    axis: int
    length: Dim
    capacity: Dim


class PreserveStep(NamedTuple):
    """Saves the rows of some caches that a later step overwrites: `rows` of the `length`, from each start."""

    reads: tuple[int, ...]
    """The starts, then the buffers."""
    axis: int
    rows: Dim
    length: Dim
    kept: Dim
    """How many rows belong to the state."""
    is_circular: bool
    writes: tuple[()] = ()


class ViewStep(NamedTuple):
    """The first `length` rows of some caches' buffers."""

    reads: tuple[int, ...]
    writes: tuple[int, ...]
    axis: int
    length: Dim


class EvictStep(NamedTuple):
    """Of the `used` rows of some windows' buffers, drops each batch entry's count and gives the next `length`."""

    reads: tuple[int, ...]
    """The counts, then the buffers."""
    writes: tuple[int, ...]
    used: Dim
    length: Dim


Step: TypeAlias = NumpyStep | SizesStep | NativeStep | ReserveStep | PreserveStep | ViewStep | EvictStep


class Plan(NamedTuple):
    input_names: tuple[str, ...]
    steps: tuple[Step, ...]
    outputs: tuple[int, ...]
    register_count: int
    constants: tuple[Constant | Packed, ...]
    preset: tuple[tuple[int, int], ...]
    """The registers that start out with a constant, each with that constant's number."""
    setup: tuple[Launch, ...] = ()
    """The recipes of the packed constants, in an order that can run."""
    entry: ShapeCheck | None = None
    """A reference plan has none, since it assumes nothing."""
    in_place: tuple[int, ...] = ()
    """The positions of the outputs that are a stream's state, in the memory that it had."""

    @property
    def launches(self) -> Iterator[Launch]:
        return (launch for step in self.steps if isinstance(step, NativeStep) for launch in step.launches)

    @property
    def checks(self) -> Iterator[ShapeCheck]:
        inner = (step.check for step in self.steps if isinstance(step, NumpyStep))
        return (check for check in (self.entry, *inner) if check is not None)

    @property
    def numpy_steps(self) -> Iterator[NumpyStep]:
        return (step for step in self.steps if isinstance(step, NumpyStep))

    def __str__(self) -> str:
        from opruntime.runtime.plan.text import plan_text

        return plan_text(self, {})
