"""Whatever is wrong with the kernel cache, it costs only time."""

import dataclasses
import os
import stat
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import opruntime
from opruntime import cache
from opruntime.codegen import compiler, head_start, llvm, machine, team
from opruntime.kernels import pool
from tests.runtime.models import layer, layer_result, rows, run_script
from tests.support import assert_close

needs_owners = pytest.mark.skipif(not hasattr(os, "geteuid"), reason="needs POSIX permissions")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("OPRUNTIME_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache" / "kernels"


@pytest.fixture
def compilations(folder, monkeypatch):
    """A function that runs a model as a new process would, and says how many kernels that compiled."""
    compile_object = llvm.compile_object
    monkeypatch.setattr(
        head_start, "_for_products", lambda host: []
    )  # how many guesses get compiled is a matter of time

    def run():
        compiled = []
        monkeypatch.setattr(llvm, "compile_object", lambda *a, **k: compiled.append(1) or compile_object(*a, **k))
        monkeypatch.setattr(compiler, "_loaded", {})
        team._callable.cache_clear()
        assert_close(opruntime.Session(layer(), threads=1).run(None, {"x": rows(300)}), [layer_result(rows(300))])
        return len(compiled)

    return run


def test_a_warm_cache_compiles_nothing(compilations, folder):
    assert compilations() == len(list(folder.glob("k*"))) > 0
    assert compilations() == 0


def test_machines_that_differ_in_any_way_share_no_entry(compilations, monkeypatch):
    class Variant(machine.Machine):
        pass

    host = machine.current()
    compilations()
    for other in (Variant(**vars(host)), dataclasses.replace(host, level3_bytes=2 * host.level3_bytes)):
        monkeypatch.setattr(machine, "current", lambda other=other: other)
        assert compilations() > 0


def test_damaged_entries_are_compiled_again_and_replaced(compilations, folder):
    count = compilations()
    flipped, truncated, misnamed, *rest = sorted(folder.glob("k*"))
    misnamed.write_bytes(flipped.read_bytes())
    flipped.write_bytes(flipped.read_bytes()[:-1] + b"\xff")
    truncated.write_bytes(truncated.read_bytes()[:100])
    for emptied in rest:
        emptied.write_bytes(b"")
    assert (compilations(), compilations()) == (count, 0)


def test_a_cache_that_cannot_be_written_is_done_without(compilations, folder):
    folder.parent.write_text("a file where the folder should be")
    assert compilations() > 0


def test_a_failed_write_leaves_no_draft(folder):
    (folder / "key").mkdir(parents=True, mode=0o700)
    folder.chmod(0o700)
    cache.write("key", b"code")
    assert (cache.read("key"), os.listdir(folder)) == (None, ["key"])


@needs_owners
def test_the_cache_is_private(folder):
    cache.write("key", b"code")
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, folder / "key")] == [0o700, 0o600]


@needs_owners
def test_code_that_others_could_have_written_is_not_run(folder, monkeypatch):
    cache.write("key", b"code")
    folder.chmod(0o777)
    assert cache.read("key") is None
    folder.chmod(0o700)
    assert cache.read("key") == b"code"
    if os.geteuid() == 0:  # what root put there, as in a container's image, is for everyone
        monkeypatch.setattr(os, "geteuid", lambda: 1000)
        assert cache.read("key") == b"code"
        os.chown(folder, 1001, -1)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
    assert cache.read("key") is None


def test_the_entries_used_longest_ago_make_room(folder, monkeypatch):
    monkeypatch.setattr(opruntime.limits, "cache_bytes", 1 << 17)
    for number in range(40):
        cache.write(f"key{number}", bytes(10_000))
        os.utime(folder / f"key{number}", (number, number))
        assert cache.read("key0") is not None
    assert sum(path.stat().st_size for path in folder.iterdir()) <= 1 << 17
    assert (cache.read("key1"), cache.read("key39")) == (None, bytes(10_000))


def test_processes_fill_one_cache_at_once(compilations):
    script = """
        import numpy as np
        import opruntime
        from tests.runtime.models import layer, layer_result, rows

        (y,) = opruntime.Session(layer(), threads=1).run(None, {"x": rows(300)})
        print(np.allclose(y, layer_result(rows(300)), atol=1e-4))
    """
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(run_script, [script] * 3)) == ["True\n"] * 3
    assert compilations() == 0


def test_the_usual_kernels_are_begun_before_the_plan_is_made(folder, monkeypatch):
    from opruntime.codegen import backlog
    from opruntime.runtime.planner import optimised

    begun, plan, interval = [], optimised.optimised_plan, sys.getswitchinterval()
    monkeypatch.setattr(
        optimised, "optimised_plan", lambda *given: begun.extend(backlog._open[0]._jobs) or plan(*given)
    )
    monkeypatch.setattr(pool, "default_threads", lambda: 2)
    monkeypatch.setattr(compiler, "_loaded", {})
    assert_close(opruntime.Session(layer(), threads=2).run(None, {"x": rows(300)}), [layer_result(rows(300))])
    assert set(begun) > compiler.by_name(team.routines(2), machine.current()).keys()
    assert (backlog._open, sys.getswitchinterval()) == ([], interval)
