"""From a routine to machine code in this process. Code is compiled once, kept on disk, and never unloaded."""

import ctypes
import functools
import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from opruntime import cache
from opruntime.codegen.arguments import Parameter
from opruntime.codegen.kernel import Routine, Task
from opruntime.codegen.lock import planning_lock
from opruntime.codegen.machine import Machine

# A routine's code follows from its fields and this package's source, so a cached one need not even be written out.
_GENERATOR = hashlib.sha256(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.rglob("*.py"))))).hexdigest()
_loaded: dict[tuple[Routine, Machine], "Compiled"] = {}


@dataclass(frozen=True)
class Compiled:
    address: int
    parameters: tuple[Parameter, ...] = ()
    may_fault: bool = False


def load(routine: Routine, machine: Machine) -> Compiled:
    if (routine, machine) not in _loaded:
        with planning_lock:
            _loaded[routine, machine] = _loaded.get((routine, machine)) or _link(routine, machine)
    return _loaded[routine, machine]


def compile_object(source: str, machine: Machine, assembly: bool = False) -> Any:
    """The object code for any machine, or its assembly text."""
    from llvmlite import binding

    target = _target(machine)
    module = binding.parse_assembly(source)
    module.triple, module.data_layout = machine.triple, str(target.target_data)
    module.verify()
    # The kernels are vectorised and unrolled as written, so a few clean-up passes do what a full pipeline would.
    passes = binding.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, binding.create_pass_builder(target, binding.create_pipeline_tuning_options(speed_level=1)))
    return target.emit_assembly(module) if assembly else target.emit_object(module)


def _link(routine: Routine, machine: Machine) -> Compiled:
    """A cache entry is a line of JSON with the routine's interface, then its object code."""
    from llvmlite import __version__, binding

    whole_machine = (type(machine), vars(machine) | {"features": sorted(machine.features)})  # a set's order varies
    identity = (_GENERATOR, __version__, whole_machine, routine)
    name = "k" + hashlib.sha256(repr(identity).encode()).hexdigest()
    entry = cache.read(name)
    if entry is None:
        function = routine.function(machine)
        interface = (list(function.interface), function.may_fault) if isinstance(function, Task) else ([], False)
        entry = json.dumps(interface).encode() + b"\n" + compile_object(function.source(name), machine)
        cache.write(name, entry)
    header, _, code = entry.partition(b"\n")
    parameters, may_fault = json.loads(header)
    engine = _engine()
    engine.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return Compiled(
        engine.get_function_address(name),
        tuple(Parameter(source, tuple(path), is_pointer) for source, path, is_pointer in parameters),
        may_fault,
    )


@functools.cache
def _target(machine: Machine) -> Any:
    from llvmlite import binding

    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    # Naming the processor turns on all that its kind can have, so those that this one lacks are turned off by name.
    absent = (
        binding.get_host_cpu_features().keys() - machine.features if machine.cpu == binding.get_host_cpu_name() else ()
    )
    features = ",".join([*(f"-{name}" for name in sorted(absent)), *(f"+{name}" for name in sorted(machine.features))])
    return binding.Target.from_triple(machine.triple).create_target_machine(machine.cpu, features, opt=2, jit=True)


@functools.cache
def _engine() -> Any:
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    target = binding.Target.from_triple(binding.get_process_triple()).create_target_machine(jit=True)
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), target)
    # A worker may still be inside the engine's code when the interpreter exits, so the engine is never freed.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(engine))
    return engine
