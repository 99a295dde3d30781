"""What the parts of a session share, and what the parts of one run do."""

import collections
import time
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from opruntime.errors import Error
from opruntime.ir import Node


class PlanDoesNotApplyError(Exception):
    """A plan's bet on the sizes was wrong or, with `because_of_data`, a kernel met numbers that it cannot handle."""

    def __init__(self, because_of_data: bool = False) -> None:
        self.because_of_data = because_of_data


@dataclass
class Settings:
    threads: int
    generates: bool
    workspaces: collections.deque[Any] = field(default_factory=collections.deque)
    """Idle memory for generated code to work in: one block for each run that has been under way at once."""
    constant_bytes: int = 0
    """About how much the constants of all plans hold."""


@dataclass(frozen=True)
class Timing:
    """One step of a traced run. Fused nodes share a step."""

    nodes: Sequence[Node]
    kernel: str | None
    """The kind of generated kernel, or None on the NumPy tier."""
    start: float
    seconds: float
    flops: int
    """Zero where the step does not know."""
    bytes: int


@dataclass
class Watch:
    """What a run that is timed, limited or observed needs. Ordinary runs have none, and pay for none."""

    timeout: float | None = None
    timings: list[Timing] | None = None
    shapes: dict[str, tuple[int, ...]] | None = None
    started: float = field(default_factory=time.perf_counter)

    def check_deadline(self) -> None:
        if self.timeout is not None and time.perf_counter() - self.started > self.timeout:
            raise Error(f"the run passed its timeout of {self.timeout:g} seconds")


watch: ContextVar[Watch | None] = ContextVar("watch", default=None)
