"""Kernels get from LLVM into the process: as images that need no linker, or through LLVM's."""

import ctypes
import mmap
import struct
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest

from opruntime.codegen import compiler, elf, llvm, machine
from opruntime.codegen.kernel import Routine
from opruntime.codegen.language import F32, I32, U8
from tests.runtime.models import run_script

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="images are Linux's")


@dataclass(frozen=True)
class Scale(Routine):
    """Scales a vector by one of many constants, which takes a table of jumps and pages of constants."""

    cases: int
    parameter_count = 2

    def emit(self, k):
        x = k.at(k.parameters[0], F32)

        def scale(case):
            for step in range(40):
                (x + 4 * step).store((x + 4 * step).load(4) * k.vector([case, step, case + step, 0.5], F32))

        k.switch(k.parameters[1], [lambda case=case: scale(case) for case in range(self.cases)])


@dataclass(frozen=True)
class Remainder(Routine):
    """It calls the C library's fmodf."""

    parameter_count = 1

    def emit(self, k):
        x = k.at(k.parameters[0], F32)
        x[0] = k.compute(f"frem {x[0].typed}, {x[1].ref}", F32)


@dataclass(frozen=True)
class CopySome(Routine):
    dtype: np.dtype
    parameter_count = 4

    def emit(self, k):
        source, loaded, stored = (k.at(address, self.dtype) for address in k.parameters[:3])
        lanes = k.machine.lanes(self.dtype)
        mask = k.first_lanes(k.parameters[3], lanes)
        loaded.store(source.load(lanes, mask, 7))
        stored.store(source.load(lanes, mask), mask)


def functions(*routines):
    loaded = compiler.load_all(routines, machine.current())
    return [ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * r.parameter_count)(c.address) for r, c in zip(routines, loaded)]


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("OPRUNTIME_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(compiler, "_loaded", {})


def test_routines_that_are_loaded_together_find_their_own_constants():
    routines = Scale(9), Scale(2), Scale(9), Scale(1)
    for routine, function in zip(routines, functions(*routines)):
        for case in range(routine.cases):
            x = np.ones((40, 4), np.float32)
            function(x.ctypes.data, case)
            assert x.tolist() == [[case, step, case + step, 0.5] for step in range(40)]


@on_linux
def test_what_needs_a_library_is_left_to_llvms_linker():
    host, x = machine.current(), np.array([7.5, 2], np.float32)
    assert elf.link(llvm.compile_object(Remainder().function(host).source("f"), host, movable=True)) is None
    functions(Remainder())[0](x.ctypes.data)
    assert x[0] == 1.5


def test_an_aarch64_image_addresses_its_constants():
    """Decodes each ADRP, and the load that follows it."""
    arm = machine.Machine("aarch64-unknown-linux-gnu", "generic", frozenset({"neon"}))
    image = elf.link(compiler.compile_object(Scale(3).function(arm).source("f"), arm))
    pages, found = {}, set()
    for index, word in enumerate(np.frombuffer(image[: len(image) // 4 * 4], "<u4").tolist()):
        if word & 0x9F000000 == 0x90000000:
            pages[word & 31] = (4 * index >> 12) + (word >> 29 & 3 | (word >> 5 & 0x7FFFF) << 2) << 12
        elif word & 0xFFC00000 == 0x3DC00000 and (base := word >> 5 & 31) in pages:
            found.add(struct.unpack_from("<4f", image, pages[base] + 16 * (word >> 10 & 0xFFF)))
    assert found >= {(case, step, case + step, 0.5) for case in range(3) for step in range(40)}


@on_linux
@pytest.mark.parametrize("dtype", [U8, I32])
def test_masked_lanes_never_reach_the_next_page(dtype):
    block, lanes = mmap.mmap(-1, 2 * mmap.PAGESIZE), machine.current().lanes(dtype)
    page = np.frombuffer(block, dtype, mmap.PAGESIZE // dtype.itemsize)
    page[:] = np.arange(page.size) % 100 + 10
    end = page.ctypes.data + page.nbytes
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(end), ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    (copy,) = functions(CopySome(dtype))
    for count in range(lanes + 1):
        for start in (3, page.size - count):
            loaded, stored = np.ones((2, lanes), dtype)
            copy(page.ctypes.data + start * dtype.itemsize, loaded.ctypes.data, stored.ctypes.data, count)
            assert loaded.tolist() == [*page[start : start + count], *[7] * (lanes - count)]
            assert stored.tolist() == [*page[start : start + count], *[1] * (lanes - count)]


@on_linux
def test_a_warm_start_does_without_llvm():
    script = """
        import sys
        import numpy as np
        import opruntime
        from tests.runtime.models import layer, layer_result, rows

        (y,) = opruntime.Session(layer(), threads=2).run(None, {"x": rows(4000)})
        print(np.allclose(y, layer_result(rows(4000)), atol=1e-4), "llvmlite" in sys.modules)
    """
    assert (run_script(script), run_script(script)) == ("True True\n", "True False\n")


def test_sources_and_assembly_are_dumped_even_for_cached_kernels(tmp_path, monkeypatch):
    functions(Scale(1))
    monkeypatch.setattr(compiler, "_loaded", {})
    monkeypatch.setenv("OPRUNTIME_DUMP_DIR", str(tmp_path / "dump"))
    functions(Scale(1))
    source, assembly = sorted((tmp_path / "dump").iterdir())
    assert source.name.startswith("Scale-")
    assert "Scale(cases=1)" in source.read_text()
    assert "fmul <4 x float>" in source.read_text()
    assert "mul" in assembly.read_text()


def test_threads_that_compile_at_once_make_the_same_code():
    host = machine.current()
    sources = [CopySome(dtype).function(host).source("f") for dtype in (U8, I32, F32)] * 8
    with ThreadPoolExecutor(8) as threads:
        together = list(threads.map(lambda source: compiler.compile_object(source, host), sources))
    assert together == [compiler.compile_object(source, host) for source in sources[:3]] * 8
