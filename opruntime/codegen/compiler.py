"""From a routine to machine code in this process. Code is compiled once, kept on disk, and never unloaded.

On Linux it is kept as a linked image, so a process that finds all its kernels in the cache never loads LLVM.
"""

import hashlib
import os
import pickle
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from opruntime import cache
from opruntime.codegen import executable_memory
from opruntime.codegen.arguments import Parameter
from opruntime.codegen.generator import GENERATOR
from opruntime.codegen.kernel import Routine
from opruntime.codegen.lock import planning_lock
from opruntime.codegen.machine import Machine
from opruntime.codegen.structs import Struct

_loaded: dict[tuple[Routine, Machine], "Compiled"] = {}


class Compiled(Struct):
    address: int
    parameters: tuple[Parameter, ...] = ()
    may_fault: bool = False


def load(routine: Routine, machine: Machine) -> Compiled:
    return _loaded.get((routine, machine)) or load_all([routine], machine)[0]


def load_all(routines: Iterable[Routine], machine: Machine) -> list[Compiled]:
    """Quicker than loading them in turn: those that are not in the cache are compiled on all cores."""
    routines = list(routines)
    with planning_lock:
        if missing := [routine for routine in dict.fromkeys(routines) if (routine, machine) not in _loaded]:
            _loaded.update(zip([(routine, machine) for routine in missing], _link(missing, machine)))
    return [_loaded[routine, machine] for routine in routines]


def is_compiled(routine: Routine, machine: Machine) -> bool:
    return (routine, machine) in _loaded or any(map(cache.read, by_name([routine], machine)))


def by_name(routines: Iterable[Routine], machine: Machine) -> dict[str, Routine]:
    """A routine's code follows from its fields and the generator, so a cached one need not even be written out."""
    prefix = GENERATOR + machine.identity
    return {"k" + hashlib.sha256(f"{prefix}{routine!r}".encode()).hexdigest(): routine for routine in routines}


def compile_object(source: str, machine: Machine, assembly: bool = False) -> Any:
    """The object code for any machine, or its assembly text."""
    from opruntime.codegen import llvm

    return (llvm.assembly if assembly else llvm.compile_object)(source, machine, machine.takes_images)


def _link(routines: Sequence[Routine], machine: Machine) -> list[Compiled]:
    names = [name for routine in routines for name in by_name([routine], machine)]
    named = dict(zip(names, routines))
    if folder := os.environ.get("OPRUNTIME_DUMP_DIR"):
        _dump(named, machine, Path(folder))
    entries = {name: entry for name in named if (entry := cache.read(name)) is not None}
    if missing := {name: routine for name, routine in named.items() if name not in entries}:
        entries |= _compile(missing, machine)

    interfaces, images, addresses = {}, {}, {}
    for name, entry in entries.items():
        interfaces[name], is_image, code = pickle.loads(entry)
        if is_image:
            images[name] = code
        else:
            from opruntime.codegen import llvm

            addresses[name] = llvm.link(code, name)
    if images:
        addresses.update(zip(images, executable_memory.place(list(images.values()))))
    return [Compiled(addresses[name], *interfaces[name]) for name in names]


def _compile(named: dict[str, Routine], machine: Machine) -> dict[str, bytes]:
    from opruntime.codegen import backlog

    with backlog.opened() as waiting:
        waiting.add(named, machine)
        return waiting.entries(named)


def _dump(named: dict[str, Routine], machine: Machine, folder: Path) -> None:
    for name, routine in named.items():
        stem, source = folder / f"{type(routine).__name__}-{name[1:13]}", routine.function(machine).source(name)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            stem.with_suffix(".ll").write_text(f"; {routine!r}\n{source}\n", encoding="utf-8")
            stem.with_suffix(".s").write_text(compile_object(source, machine, assembly=True), encoding="utf-8")
        except OSError as error:
            warnings.warn(f"nothing can be written in OPRUNTIME_DUMP_DIR: {error.strerror}", RuntimeWarning, 1)
