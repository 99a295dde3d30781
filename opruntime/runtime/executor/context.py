"""What the plans of a Session share, and what the parts of one run do."""

from __future__ import annotations

import collections
import numbers
import time
from collections.abc import Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple

from opruntime.errors import Error

if TYPE_CHECKING:
    from opruntime.ir import Node
    from opruntime.ir.dims import Atom
    from opruntime.runtime.executor.weights import WeightStore
    from opruntime.runtime.plan.launches import NodeInfo
    from opruntime.runtime.plan.steps import Plan


class PlanDoesNotApplyError(Exception):
    """One of a plan's assumptions is wrong for this run, so another plan may suit it."""


class BeyondKernelError(PlanDoesNotApplyError):
    """The run met numbers or sizes that generated code does not handle, which only the reference plan can."""


class Resources:
    """Shared by all the plans and streams of a Session."""

    def __init__(self, threads: int, weights: WeightStore) -> None:
        self.threads, self.weights = threads, weights
        self.workspaces = collections.deque[Any]()
        """Idle memory for generated code to work in: one block for each run that has been under way at once."""


class Timing(NamedTuple):
    """One launch or NumPy step of a traced run."""

    nodes: Sequence[NodeInfo]
    kernel: str | None
    """The kind of generated kernel, or None on the NumPy tier."""
    start: float
    seconds: float
    flops: int
    """Zero where the plan does not know."""
    bytes: int
    node: Node | None = None
    """A NumPy step's."""


class Chosen(NamedTuple):
    """A plan that a run took, or would."""

    title: str
    plan: Plan
    sizes: dict[Atom, int]
    reason: str = ""
    """Why it is the reference plan."""


class Watch:
    """What a run that is timed, limited or observed needs. Ordinary runs have none, and pay for none."""

    def __init__(self, timeout: float | None = None) -> None:
        self.timeout, self.started = timeout, time.perf_counter()
        self.timings: list[Timing] | None = None
        self.shapes: dict[str, tuple[int, ...]] | None = None
        self.plans: dict[int, Chosen] | None = None

    def check_deadline(self) -> None:
        if self.timeout is not None and time.perf_counter() - self.started > self.timeout:
            raise Error(f"the run passed its timeout of {self.timeout:g} seconds")


def watch_for(timeout: float) -> Watch:
    if not (isinstance(timeout, numbers.Real) and timeout >= 0):
        raise Error(f"timeout must be a number of seconds or None, not {timeout!r}")
    return Watch(timeout)


watch: ContextVar[Watch | None] = ContextVar("watch", default=None)
