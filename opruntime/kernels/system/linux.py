"""Linux's answers, from /proc and /sys. A file that is not there, as on another Unix, gives no answer."""

import contextlib
import ctypes
import functools
import itertools
import math
import mmap
import os
import posixpath
import re
import sys
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np

_ROOT = ""
_CPU = "/sys/devices/system/cpu/cpu"
_QUOTA_FILES = {"cgroup2": ["cpu.max"], "cgroup": ["cpu.cfs_quota_us", "cpu.cfs_period_us"]}
_PERFORMANCE_SHARE = 0.6  # of the greatest capacity. Of three kinds of core, the middle one is above it
_HWCAP, _HWCAP2 = 16, 26
_ARM_BITS = {"dotprod": (_HWCAP, 20), "i8mm": (_HWCAP2, 13)}
_FICLONE = 0x40049409
_IDENTIFYING = ("vendor_id", "cpu family", "model", "stepping", "flags", "Features", "CPU ")


def usable_cpus() -> int:
    """The CPUs that this process may run on, or fewer if a control group has a quota."""
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))
    return min([len(allowed & _performance_cpus() or allowed), *_quotas()])


def cache_bytes(level: int) -> int | None:
    size = _read(f"{_CPU}{min(_performance_cpus(), default=0)}/cache/index{level}/size").removesuffix("K")
    return int(size) << 10 if size.isdigit() else None


def arm_features() -> set[str]:
    """Those that kernels can choose instructions by, under LLVM's names."""
    return {name for name, (word, bit) in _ARM_BITS.items() if _auxiliary_word(word) >> bit & 1}


def processor_identity() -> str | None:
    """Text that differs between any two processors that LLVM tells apart, if the system has one."""
    try:
        with open(f"{_ROOT}/proc/cpuinfo", encoding="utf-8", errors="replace") as file:
            first = [line for line in itertools.takewhile(str.strip, file) if line.startswith(_IDENTIFYING)]
    except OSError:
        return None
    # Under an emulator that file describes the real processor, while NumPy has asked the one that it runs on.
    seen = np._core._multiarray_umath.__cpu_features__  # type: ignore[attr-defined]
    return repr((os.uname().machine, first, seen, _auxiliary_word(_HWCAP), _auxiliary_word(_HWCAP2))) if first else None


def yielder() -> Any:
    """The C function that offers this thread's core to another."""
    return ctypes.CDLL(None).sched_yield


def spare_address_space() -> float:
    """The bytes that `ulimit -v` leaves this process."""
    import resource

    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    if limit == resource.RLIM_INFINITY:
        return math.inf
    return limit - int(_read("/proc/self/statm").partition(" ")[0] or 0) * resource.getpagesize()


@contextlib.contextmanager
def clone(descriptor: int, folder: str) -> Iterator[BinaryIO]:
    """A nameless file that shares this one's blocks, or an OSError. Btrfs and XFS can make one."""
    import fcntl

    with open(os.open(folder, getattr(os, "O_TMPFILE", 0) | os.O_RDWR, 0o600), "rb") as file:
        fcntl.ioctl(file, _FICLONE, descriptor)
        yield file


def give_back_pages(library: str) -> None:
    """Those of a loaded library that are still its file's own, and so lose nothing."""
    for start, size in _clean_segments(library):
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_DONTNEED)


@functools.cache
def _clean_segments(library: str) -> list[tuple[int, int]]:
    """A read-only one may have been written to while it was being loaded, and then has anonymous pages."""
    header = rf"^(\w+)-(\w+) r-[-x]p .* {re.escape(os.path.realpath(library))}\n"
    found = re.findall(header + r"((?:[A-Z].*\n)+)", _read("/proc/self/smaps") + "\n", re.MULTILINE)
    clean = [
        span for *span, fields in found if len(re.findall(r"^(?:Anonymous|Swap): +0 kB", fields, re.MULTILINE)) == 2
    ]
    return [(int(start, 16), int(end, 16) - int(start, 16)) for start, end in clean]


def _read(path: str) -> str:
    try:
        with open(_ROOT + path, "rb") as file:
            return os.fsdecode(file.read()).strip()
    except OSError:
        return ""


def _auxiliary_word(kind: int) -> int:
    if sys.platform != "linux":
        return 0
    return ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", ctypes.CDLL(None)))(kind)


@functools.cache
def _performance_cpus() -> frozenset[int]:
    """Intel's hybrids list them, and ARM's give each core a capacity. The set is empty where neither is so."""
    if listed := _read("/sys/devices/cpu_core/cpus"):
        spans = [span.split("-") for span in listed.split(",")]
        return frozenset(cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1))
    texts = (_read(f"{_CPU}{cpu}/cpu_capacity") for cpu in itertools.count())
    capacities = list(map(int, itertools.takewhile(str.isdigit, texts)))
    if not capacities or len(capacities) < (os.cpu_count() or 1):
        return frozenset()
    least = _PERFORMANCE_SHARE * max(capacities)
    return frozenset(cpu for cpu, capacity in enumerate(capacities) if capacity >= least)


def _quotas() -> Iterator[int]:
    """In whole CPUs. The process's own control group binds it, and so does each one above that."""
    groups = {}
    for line in _read("/proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = path
    for line in _read("/proc/self/mountinfo").splitlines():
        mount, _, filesystem = line.partition(" - ")
        if (kind := filesystem.partition(" ")[0]) not in groups:
            continue
        top, folder = mount.split()[3:5]  # a container has only its own part of the hierarchy mounted
        names = posixpath.relpath(groups[kind], top).split("/")
        for depth in range(1 if names[0] in (".", "..") else len(names) + 1):
            group = "/".join([folder, *names[:depth]])
            numbers = " ".join(_read(f"{group}/{name}") for name in _QUOTA_FILES[kind]).split()
            if len(numbers) == 2 and numbers[0].isdigit():  # no quota is "max" or -1
                yield max(1, -(-int(numbers[0]) // int(numbers[1])))
