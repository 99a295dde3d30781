"""What each operating system is asked, against recorded answers, and against the one that runs the tests."""

import ctypes
import os
import struct
import sys

import pytest

from opruntime.codegen import machine
from opruntime.kernels import pool, system
from opruntime.kernels.system import linux, macos, windows

CPU = "sys/devices/system/cpu/cpu"
VERSION_2 = {"proc/self/cgroup": "0::/a/b\n", "proc/self/mountinfo": "1 0 0:1 / /cg rw shared:9 - cgroup2 none rw\n"}
VERSION_1 = {
    "proc/self/cgroup": "3:cpuset:/c\n2:cpu,cpuacct:/a/b\n",
    "proc/self/mountinfo": "1 0 0:1 / /cg rw - cgroup cgroup rw,cpu,cpuacct\n",
    **{f"cg/{group}cpu.cfs_period_us": "100000\n" for group in ("", "a/", "a/b/", "c/")},
}
CONTAINED = {"proc/self/mountinfo": "1 0 0:1 /a/b /cg rw - cgroup cgroup rw,cpu,cpuacct\n"}


@pytest.fixture
def linux_with(tmp_path, monkeypatch):
    def make(files, allowed=range(8)):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(text.encode())
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed), raising=False)

    monkeypatch.setattr(linux, "_ROOT", str(tmp_path))
    monkeypatch.setattr(linux, "_performance_cpus", linux._performance_cpus.__wrapped__)
    monkeypatch.setattr(os, "cpu_count", lambda: 8)
    return make


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 8),
        (VERSION_2 | {"cg/a/b/cpu.max": "max 100000\n"}, 8),
        (VERSION_2 | {"cg/a/b/cpu.max": "250000 100000\n", "cg/c/cpu.max": "1000 100000\n"}, 3),
        (VERSION_2 | {"cg/a/b/cpu.max": "400000 100000\n", "cg/a/cpu.max": "200000 100000\n"}, 2),
        (VERSION_2 | {"proc/self/cgroup": "0::/\n", "cg/cpu.max": "500000 100000\n"}, 5),
        (VERSION_1 | {"cg/cpu.cfs_quota_us": "-1\n", "cg/c/cpu.cfs_quota_us": "1000\n"}, 8),
        (VERSION_1 | {"cg/a/b/cpu.cfs_quota_us": "-1\n", "cg/a/cpu.cfs_quota_us": "50000\n"}, 1),
        (VERSION_1 | CONTAINED | {"cg/cpu.cfs_quota_us": "400000\n", "cg/a/cpu.cfs_quota_us": "1000\n"}, 4),
        ({"sys/devices/cpu_core/cpus": "0-2,5\n"}, 4),
        ({f"{CPU}{i}/cpu_capacity": f"{size}\n" for i, size in enumerate([300] * 3 + [850] * 4 + [1024])}, 5),
        ({f"{CPU}{i}/cpu_capacity": "1024\n" for i in range(8)}, 8),
    ],
)
def test_linux_counts_performance_cores_within_the_quota(linux_with, files, expected):
    linux_with(files)
    assert linux.usable_cpus() == expected


def test_a_process_kept_to_efficiency_cores_uses_them(linux_with):
    linux_with({"sys/devices/cpu_core/cpus": "0-3\n"}, allowed=[5, 6, 7])
    assert linux.usable_cpus() == 3


def test_linux_gives_a_performance_cores_caches(linux_with):
    sizes = {f"{CPU}0/cache/index2/size": "128K\n", f"{CPU}4/cache/index2/size": "1280K\n"}
    linux_with({"sys/devices/cpu_core/cpus": "4-7\n", **sizes})
    assert (linux.cache_bytes(2), linux.cache_bytes(3)) == (1280 * 1024, None)


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere LLVM is asked each time")
def test_llvms_answer_is_kept_only_for_the_same_processor(linux_with, tmp_path, monkeypatch):
    from opruntime.codegen import llvm

    def name_of(flags, megahertz, answer):
        linux_with({"proc/cpuinfo": f"processor\t: 0\nmodel\t\t: 1\ncpu MHz\t\t: {megahertz}\nflags\t\t: {flags}\n\n"})
        monkeypatch.setattr(llvm, "host", lambda: ("x86_64-linux", answer, []))
        return machine._machine.__wrapped__("").cpu

    monkeypatch.setenv("OPRUNTIME_CACHE_DIR", str(tmp_path / "cache"))
    names = name_of("avx2 avx512f", 900, "a"), name_of("avx2 avx512f", 3000, "b"), name_of("avx2", 900, "c")
    assert names == ("a", "a", "c")


def test_macos_describes_the_performance_cluster(monkeypatch):
    m2 = {"hw.perflevel0.logicalcpu": 4, "hw.perflevel0.l2cachesize": 16 << 20, "hw.perflevel0.cpusperl2": 4}
    m2 |= {"hw.l2cachesize": 4 << 20, "hw.optional.arm.FEAT_DotProd": 1, "hw.optional.arm.FEAT_I8MM": 1}
    monkeypatch.setattr(macos, "_number", lambda name: m2.get(name, 0))
    assert (macos.usable_cpus(), macos.cache_bytes(2), macos.cache_bytes(3)) == (4, 4 << 20, None)
    assert macos.arm_features() == {"dotprod", "i8mm"}


def test_accelerate_is_held_to_one_thread_and_let_go(monkeypatch):
    settings = [0]

    class Accelerate:
        BLASGetThreading, BLASSetThreading = staticmethod(lambda: settings[-1]), settings.append

    monkeypatch.setattr(macos, "_accelerate", Accelerate)
    with macos.blas_on_this_thread():
        assert settings == [0, 1]
    assert settings == [0, 1, 0]


def test_windows_describes_the_performance_cores(monkeypatch):
    cores = [struct.pack("<BB20xHQH6x", 0, rank, 1, mask, 0) for rank, mask in [(0, 1), (1, 0b110), (1, 0b11000)]]
    sizes = [(2, 2 << 20, 1), (2, 1 << 20, 0b110), (3, 24 << 20, 0b11111)]
    caches = [struct.pack("<BBHII18xHQH6x", level, 8, 64, size, 0, 1, mask, 0) for level, size, mask in sizes]
    monkeypatch.setattr(windows, "_records", {0: cores, 2: caches}.get)
    assert (windows.usable_cpus(), windows.cache_bytes(2), windows.cache_bytes(3)) == (4, 1 << 20, 24 << 20)


def test_this_system_answers():
    assert 1 <= pool.default_threads() <= os.cpu_count()
    assert 1 << 16 <= machine.current().level2_bytes <= 1 << 26
    assert ctypes.cast(system.yielder(), ctypes.c_void_p).value
    assert machine.why_unsupported(machine.current()) is None


@pytest.mark.skipif(machine.current().is_x86, reason="an instruction of AArch64")
def test_the_dot_product_is_found_where_numpy_finds_it():
    from numpy._core._multiarray_umath import __cpu_features__

    assert ("dotprod" in machine.current().features) >= __cpu_features__["ASIMDDP"]
