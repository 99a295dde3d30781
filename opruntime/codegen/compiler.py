"""From a routine to machine code in this process. Code is compiled once, kept on disk, and never unloaded."""

import ctypes
import functools
import hashlib
from dataclasses import dataclass
from typing import Any

from opruntime.codegen import disk_cache
from opruntime.codegen.kernel import Routine, Slot, Task
from opruntime.codegen.lock import planning_lock
from opruntime.codegen.machine import Machine

_PIPELINE = 1  # part of the cache's key: raise it when `compile_object` changes
_loaded: dict[tuple[Routine, Machine], "Compiled"] = {}
_addresses: dict[str, int] = {}


@dataclass(frozen=True)
class Compiled:
    address: int
    slots: tuple[Slot, ...] = ()
    may_fault: bool = False


def load(routine: Routine, machine: Machine) -> Compiled:
    if (routine, machine) not in _loaded:
        function = routine.function(machine)
        with planning_lock:
            address = _address(function.source("routine"), machine)
        if isinstance(function, Task):
            _loaded[routine, machine] = Compiled(address, tuple(function.slots), function.may_fault)
        else:
            _loaded[routine, machine] = Compiled(address)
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


def _address(source: str, machine: Machine) -> int:
    from llvmlite import __version__, binding

    identity = (_PIPELINE, __version__, machine.triple, machine.cpu, sorted(machine.features), source)
    name = "k" + hashlib.sha256(repr(identity).encode()).hexdigest()
    if name not in _addresses:
        code = disk_cache.read(name)
        if code is None:
            code = compile_object(source.replace("@routine(", f"@{name}(", 1), machine)
            disk_cache.write(name, code)
        engine = _engine()
        engine.add_object_file(binding.ObjectFileRef.from_data(code))
        engine.finalize_object()
        _addresses[name] = engine.get_function_address(name)
    return _addresses[name]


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
