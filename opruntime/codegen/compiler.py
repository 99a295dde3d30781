"""From a routine to machine code in this process. Code is compiled once, kept on disk, and never unloaded.

On Linux it is kept as a linked image, so a process that finds all its kernels in the cache never loads LLVM.
"""

import hashlib
import json
import os
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from opruntime import cache
from opruntime.codegen import elf, executable_memory
from opruntime.codegen.arguments import Parameter
from opruntime.codegen.generator import GENERATOR
from opruntime.codegen.kernel import Routine, Task
from opruntime.codegen.lock import planning_lock
from opruntime.codegen.machine import Machine
from opruntime.kernels import pool

_loaded: dict[tuple[Routine, Machine], "Compiled"] = {}


@dataclass(frozen=True)
class Compiled:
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


def compile_object(source: str, machine: Machine, assembly: bool = False) -> Any:
    """The object code for any machine, or its assembly text."""
    from opruntime.codegen import llvm

    return (llvm.assembly if assembly else llvm.compile_object)(source, machine, _takes_images(machine))


def _takes_images(machine: Machine) -> bool:
    return "linux" in machine.triple


def _link(routines: Sequence[Routine], machine: Machine) -> list[Compiled]:
    """A cache entry is a line of JSON with the routine's interface, then its image or else its object code."""
    # A routine's code follows from its fields and the generator, so a cached one need not even be written out.
    prefix = GENERATOR + machine.identity
    names = ["k" + hashlib.sha256(f"{prefix}{routine!r}".encode()).hexdigest() for routine in routines]
    named = dict(zip(names, routines))
    if folder := os.environ.get("OPRUNTIME_DUMP_DIR"):
        _dump(named, machine, Path(folder))
    entries = {name: entry for name in named if (entry := cache.read(name)) is not None}
    if len(entries) < len(named):
        entries |= _compile({name: routine for name, routine in named.items() if name not in entries}, machine)

    interfaces, images, addresses = {}, {}, {}
    for name, entry in entries.items():
        header, _, code = entry.partition(b"\n")
        listed, may_fault, is_image = json.loads(header)
        interfaces[name] = tuple(Parameter(source, tuple(path), pointer) for source, path, pointer in listed), may_fault
        if is_image:
            images[name] = code
        else:
            from opruntime.codegen import llvm

            addresses[name] = llvm.link(code, name)
    if images:
        addresses.update(zip(images, executable_memory.place(list(images.values()))))
    return [Compiled(addresses[name], *interfaces[name]) for name in names]


def _compile(named: dict[str, Routine], machine: Machine) -> dict[str, bytes]:
    """All sources are written first. A thread that ran Python meanwhile would hold up each call into LLVM."""
    from opruntime.codegen import llvm

    functions = {name: routine.function(machine) for name, routine in named.items()}
    longest_first = sorted(((f.source(name), name) for name, f in functions.items()), key=lambda pair: -len(pair[0]))
    entries = {}

    def compile_some(part: slice) -> None:
        for source, name in longest_first[part]:
            image = elf.link(compile_object(source, machine)) if _takes_images(machine) else None
            function = functions[name]
            interface = (list(function.interface), function.may_fault) if isinstance(function, Task) else ([], False)
            header = json.dumps([*interface, image is not None]).encode()
            entries[name] = header + b"\n" + (image or llvm.compile_object(source, machine))
            cache.write(name, entries[name])

    with pool.using(pool.default_threads()):
        pool.parallel_for(len(named), compile_some, len(named) * pool.GRAIN, chunk=1)
    return entries


def _dump(named: dict[str, Routine], machine: Machine, folder: Path) -> None:
    for name, routine in named.items():
        stem, source = folder / f"{type(routine).__name__}-{name[1:13]}", routine.function(machine).source(name)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            stem.with_suffix(".ll").write_text(f"; {routine!r}\n{source}\n", encoding="utf-8")
            stem.with_suffix(".s").write_text(compile_object(source, machine, assembly=True), encoding="utf-8")
        except OSError as error:
            warnings.warn(f"nothing can be written in OPRUNTIME_DUMP_DIR: {error.strerror}", RuntimeWarning, 1)
