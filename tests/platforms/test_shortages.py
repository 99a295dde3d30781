"""Without an instruction, executable memory or threads, the work is done all the same."""

import dataclasses
import sys
import threading

import pytest

import opruntime
from opruntime.codegen import machine
from opruntime.kernels import pool
from tests.runtime.models import layer, layer_result, rows, run_script
from tests.support import assert_close


def check_a_run(**options):
    assert_close(opruntime.Session(layer(), **options).run(None, {"x": rows(4000)}), [layer_result(rows(4000))])


@pytest.mark.parametrize(
    ("triple", "features", "reason"),
    [
        ("x86_64-unknown-linux-gnu", {"avx2", "fma"}, "lacks F16C"),
        ("x86_64-unknown-linux-gnu", {"sse2"}, "lacks AVX2, FMA, F16C"),
        ("riscv64-unknown-linux-gnu", set(), "is riscv64"),
    ],
)
def test_a_processor_without_the_instructions_gets_numpy_and_one_warning(triple, features, reason, monkeypatch):
    lacking = dataclasses.replace(machine.current(), triple=triple, features=frozenset(features))
    monkeypatch.setattr(machine, "current", lambda: lacking)
    machine.warn_of_fallback.cache_clear()
    with pytest.warns(RuntimeWarning, match=reason) as warned:
        check_a_run()
        check_a_run()
    assert len(warned) == 1


@pytest.mark.skipif(sys.platform != "linux", reason="denies it with prctl")
@pytest.mark.parametrize("when", ["from the start", "after the probe"])
def test_a_process_without_executable_memory_gets_numpy_and_a_warning(when):
    printed = run_script(f"""
        import ctypes, warnings
        import numpy as np
        import opruntime
        from opruntime.codegen import machine
        from tests.runtime.models import layer, layer_result, rows

        if ctypes.CDLL(None).prctl(65, 1, 0, 0, 0):  # PR_SET_MDWE
            raise SystemExit(print("unavailable"))
        if {when!r} == "after the probe":
            machine.why_unsupported = lambda host: None
        with warnings.catch_warnings(record=True) as warned:
            (y,) = opruntime.Session(layer()).run(None, {{"x": rows(4000)}})
        print(np.allclose(y, layer_result(rows(4000)), atol=1e-4), *(warning.message for warning in warned))
    """)
    if printed == "unavailable\n":
        pytest.skip("needs Linux 6.3")
    assert printed.startswith("True the system does not let this process make memory executable")


@pytest.mark.parametrize("kernels", ["numpy", "auto"])
def test_the_work_goes_on_when_no_thread_can_be_started(kernels, monkeypatch):
    refusals = []

    def refuse(thread):
        refusals.append(thread)
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    monkeypatch.setattr(pool, "_workers", [])
    monkeypatch.setattr(pool, "GRAIN", 1000)
    pool.submissions.value += 1
    check_a_run(threads=4, kernels=kernels)
    assert refusals


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not enforce the limit")
def test_a_limit_on_memory_gives_an_error_or_fewer_threads():
    printed = run_script("""
        import resource, threading
        import opruntime
        from tests.runtime.models import layer, rows

        session, x = opruntime.Session(layer(), threads=16, kernels="numpy"), rows(20_000)
        for spare in (20 << 20, 400 << 20):
            used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (used + spare, resource.RLIM_INFINITY))
            try:
                print(len(session.run(None, {"x": x})[0]), threading.active_count() < 4)
            except opruntime.Error as error:
                print("no memory" in str(error))
    """)
    assert printed == "True\n20000 True\n"
