"""Launches of generated kernels, with numbered buffers where the executor will put addresses."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from opruntime.codegen.structs import Struct
from opruntime.ir import registry
from opruntime.ir.dims import Dim

if TYPE_CHECKING:
    from opruntime.codegen.arguments import Arguments
    from opruntime.codegen.kernel import Kernel
    from opruntime.codegen.schedules import Recipe, Schedule


class NodeInfo(NamedTuple):
    """A node of the simplified graph, as `explain` and profiles name it."""

    operator: str
    name: str
    """Its own name in the model, or that of its output."""

    @property
    def op(self) -> registry.Operator:
        return registry.built_in(self.operator) or registry.lookup(self.operator)


class Tensor(NamedTuple):
    dtype: np.dtype
    dims: tuple[Dim, ...]
    order: tuple[int, ...] | None = None
    """The axes from the outermost in memory to the innermost, or None for row-major."""


class Pointer(NamedTuple):
    """A view among a kernel's arguments: of the launch's operand with this number, from `offset` bytes on."""

    operand: int
    offset: Dim
    dims: tuple[Dim, ...]
    strides: tuple[Dim, ...]


class Operand(NamedTuple):
    """Where a buffer lives, and its number there.

    `array` counts the step's inputs and then its outputs, `arena` its slots, `table` its tables, `constant` the plan's
    constants, and `scratch` the call's `row_bytes`.
    """

    space: Literal["array", "arena", "table", "constant", "scratch"]
    number: int


class Table(NamedTuple):
    """An array that is made once for each set of sizes."""

    recipe: Recipe
    dtype: np.dtype


class Call(Struct):
    """A launch apart from its buffers, so that the like layers of a model share one."""

    kernel: Kernel
    arguments: Arguments[Any, Any]
    schedule: Schedule
    members: tuple[Call, ...] = ()
    """For a chain, loop or branch: the calls that it runs, on its own operands and with its cut's `members`."""
    row_bytes: tuple[Dim, ...] = ()
    """For a chain: the length of a row of each buffer that its members pass on in a thread's scratch."""

    @property
    def may_pause(self) -> bool:
        return self.kernel.may_pause or any(member.may_pause for member in self.members)


class Launch(NamedTuple):
    call: Call
    operands: tuple[Operand, ...]
    nodes: tuple[NodeInfo, ...] = ()
    """Those whose work it does."""
    result: Tensor | None = None
    """The output of the last of them."""
    flops: Dim = 0
    bytes: Dim = 0
    """What it reads and writes."""

    @property
    def kernel_name(self) -> str:
        return type(self.call.kernel).__name__
