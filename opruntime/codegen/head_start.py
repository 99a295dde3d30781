"""With an empty cache, the routines that nearly every model needs are compiled while its plan is being made."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from opruntime.codegen import compiler, team
from opruntime.codegen.kernel import Routine
from opruntime.codegen.machine import Machine
from opruntime.kernels import pool

if TYPE_CHECKING:
    from opruntime.codegen.backlog import Backlog

_running: list["Backlog"] = []


@contextlib.contextmanager
def compiling_ahead(machine: Machine, threads: int, has_products: bool) -> Iterator[None]:
    """Use it under the planning lock, around planning and linking. What is not begun by the end is dropped."""
    routines = team.routines(threads)
    if pool.default_threads() == 1 or compiler.is_compiled(routines[0], machine):
        yield
        return
    from opruntime.codegen import backlog

    with backlog.opened() as waiting, contextlib.ExitStack() as undo:
        _running.append(waiting)
        undo.callback(_running.pop)
        waiting.add(compiler.by_name(routines, machine), machine)
        if has_products:
            waiting.add(compiler.by_name(_for_products(machine), machine), machine, is_guess=True)
        yield


def begin(routines: Iterable[Routine], machine: Machine) -> None:
    """Within `compiling_ahead`, start on routines that the plan turns out to need."""
    if _running:
        missing = [routine for routine in dict.fromkeys(routines) if not compiler.is_compiled(routine, machine)]
        _running[-1].add(compiler.by_name(missing, machine), machine)


def _for_products(machine: Machine) -> list[Routine]:
    from opruntime.codegen.kinds.tile import choose_tile
    from opruntime.codegen.kinds.transpose import Pack

    float32 = np.dtype(np.float32)
    tiles = [choose_tile(machine, float32, columns) for columns in (64, 384)]
    return [*tiles, Pack(float32, None, Pack.USUAL_RANK, 1, "inner")]
