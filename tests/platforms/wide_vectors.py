"""A pytest plugin that runs AVX-512's kernels on a processor with AVX2.

Plans and kernels are made for AVX-512. LLVM splits their vectors in two, and the few instructions that a kernel names
are written in others here. That tries the tiles, masks and schedules, but neither LLVM's own AVX-512 code nor speed.
Each kernel is also compiled as it would be for such a processor.
"""

import dataclasses
import functools
import operator

import numpy as np

from opruntime.codegen import backlog, functions, llvm, machine
from opruntime.codegen.kinds import short_sums
from opruntime.codegen.kinds.transpose import joined
from opruntime.codegen.language import F32, I32, U8, Function

FEATURES = {"avx512f", "avx512bw", "avx512dq", "avx512vl"}
WATCH_THE_COMPILER = {
    "test_a_warm_cache_compiles_nothing",
    "test_llvms_answer_is_kept_only_for_the_same_processor",
    "test_processes_fill_one_cache_at_once",
}


def halves(vector):
    return [vector.shuffle(range(start, start + vector.lanes // 2)) for start in (0, vector.lanes // 2)]


def by_halves(name):
    return lambda k, *vectors: joined([k.intrinsic(name, *parts) for parts in zip(*map(halves, vectors))])


def scale(k, _, mantissa, exponent, *__):
    whole = exponent.to(I32)
    return mantissa * functions._power_of_two(whole >> 1, F32) * functions._power_of_two(whole - (whole >> 1), F32)


def permute(k, _, words, picks):
    table = k.array(16, I32)
    table.store(words)
    return table.gather(picks & 15)


def dot_bytes(k, _, total, unsigned, signed):
    products = unsigned.reinterpret(U8).to(I32) * signed.reinterpret(np.dtype(np.int8)).to(I32)
    return functools.reduce(operator.add, (products.shuffle(range(i, products.lanes, 4)) for i in range(4)), total)


INSTRUCTIONS = {
    "x86.avx512.mask.scalef.ps.512": scale,
    "x86.avx512.permvar.si.512": permute,
    "x86.avx512.pmaddubs.w.512": by_halves("x86.avx2.pmadd.ub.sw"),
    "x86.avx512.pmaddw.d.512": by_halves("x86.avx2.pmadd.wd"),
    "x86.avx512.vpdpbusd.512": dot_bytes,
}


def pytest_addoption(parser):
    parser.addoption("--vnni", action="store_true", help="with the instructions for 8-bit products")


def pytest_collection_modifyitems(items):
    items[:] = [item for item in items if item.originalname not in WATCH_THE_COMPILER]


def pytest_configure(config):
    host, find_machine, find_target, intrinsic = machine.current(), machine._machine, llvm._target, Function.intrinsic
    features = host.features | FEATURES | ({"avx512vnni"} if config.getoption("--vnni") else set())
    wide = dataclasses.replace(host, features=features, level2_bytes=1 << 20)

    def replaced(k, name, *arguments):
        if k.machine.cpu == host.cpu and name in INSTRUCTIONS:
            return INSTRUCTIONS[name](k, *arguments)
        return intrinsic(k, name, *arguments)

    def compile_twice(job, name, routine, wanted):
        if wanted == wide:
            real = dataclasses.replace(wide, cpu="skylake-avx512")
            llvm.compile_object(routine.function(real).source(name), real, movable=True)
        begin_job(job, name, routine, wanted)

    begin_job, backlog._Job.__init__ = backlog._Job.__init__, compile_twice
    short_sums._kept = lambda value: value  # it asks for one register
    machine._machine = lambda isa: find_machine(isa) if isa else wide
    llvm._target = lambda wanted, movable: find_target(host if wanted.cpu == host.cpu else wanted, movable)
    Function.intrinsic = replaced
