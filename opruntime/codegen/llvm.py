"""All that is asked of LLVM. Loading it takes longer than many a model does, so this module is imported late."""

import collections
import contextlib
import ctypes
import functools
from collections.abc import Iterator
from typing import Any

from opruntime.codegen import executable_memory
from opruntime.codegen.machine import Machine
from opruntime.errors import Error
from opruntime.kernels import pool, system

try:
    from llvmlite import binding
    from llvmlite.binding import ffi
except OSError as error:  # its library is large, and is the first thing not to fit under a limit on memory
    raise Error(f"LLVM could not be loaded: {error.__context__ or error}") from error

binding.initialize_native_target()
binding.initialize_native_asmprinter()

_idle_targets: dict[tuple[Machine, bool], collections.deque[Any]] = collections.defaultdict(collections.deque)


def host() -> tuple[str, str, list[str]]:
    """The triple, the processor's name and its features."""
    features = [name for name, present in binding.get_host_cpu_features().items() if present]
    return binding.get_process_triple(), binding.get_host_cpu_name(), features


def compile_object(source: str, machine: Machine, movable: bool = False) -> bytes:
    """The object code for any machine: for `link`, or if `movable`, for `elf.link`. Threads may compile at once."""
    with _optimised(source, machine, movable) as (target, module), ffi.OutputString() as message:
        buffer = _unlocked(ffi.lib.LLVMPY_TargetMachineEmitToMemory)(target, module, 1, message)
        if not buffer:
            raise RuntimeError(str(message))
        code = ctypes.string_at(ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer))
        ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)
        return code


def assembly(source: str, machine: Machine, movable: bool = False) -> str:
    with _optimised(source, machine, movable) as (target, module):
        return target.emit_assembly(module)


def link(code: bytes, name: str) -> int:
    """The address of the object's function, now in this process."""
    if not executable_memory.is_allowed():
        raise executable_memory.DeniedError
    engine = _engine()
    engine.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine.get_function_address(name)


def give_back_pages() -> None:
    """Of LLVM's library, 70 MB would stay resident. They return by themselves if it is called again."""
    system.give_back_pages(ffi.lib._name)


def _unlocked(function: Any) -> Any:
    """llvmlite makes every call under one lock. LLVM needs none while each thread has its own context and target."""
    return getattr(function, "_cfn", function)


@contextlib.contextmanager
def _optimised(source: str, machine: Machine, movable: bool) -> Iterator[tuple[Any, Any]]:
    idle = _idle_targets[machine, movable]
    try:
        target = idle.pop()
    except IndexError:
        target = _target(machine, movable)
    with binding.create_context() as context, binding.parse_assembly(source, context) as module:
        module.triple, module.data_layout = machine.triple, str(target.target_data)
        module.verify()
        options = binding.create_pipeline_tuning_options(speed_level=1)
        with binding.create_pass_builder(target, options) as builder, binding.ModulePassManager() as passes:
            # The kernels are vectorised and unrolled as written, so a few passes do what a full pipeline would.
            passes.add_sroa_pass()
            passes.add_instruction_combine_pass()
            passes.add_simplify_cfg_pass()
            passes.add_loop_rotate_pass()
            passes.add_simplify_cfg_pass()
            _unlocked(ffi.lib.LLVMPY_RunNewModulePassManager)(passes, module, builder)
        yield target, module
    idle.append(target)


def _target(machine: Machine, movable: bool) -> Any:
    if machine.triple != binding.get_process_triple():
        binding.initialize_all_targets()
        binding.initialize_all_asmprinters()
    # Naming the processor turns on all that its kind can have, so those that this one lacks are turned off by name.
    absent = (
        binding.get_host_cpu_features().keys() - machine.features if machine.cpu == binding.get_host_cpu_name() else ()
    )
    features = ",".join([*(f"-{name}" for name in sorted(absent)), *(f"+{name}" for name in sorted(machine.features))])
    placing = {"reloc": "pic", "codemodel": "small"} if movable else {"jit": True}
    return binding.Target.from_triple(machine.triple).create_target_machine(machine.cpu, features, opt=2, **placing)


@functools.cache
def _engine() -> Any:
    target = binding.Target.from_triple(binding.get_process_triple()).create_target_machine(jit=True)
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), target)
    # A worker may still be inside the engine's code when the interpreter exits, so the engine is never freed.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(engine))
    return engine


pool.submit(give_back_pages, 1)  # loading has touched much that compiling will not
