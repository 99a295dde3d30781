import pytest

from opruntime import cache
from opruntime.codegen import machine
from opruntime.runtime import program
from opruntime.runtime.executor import table
from opruntime.runtime.planner import partition


@pytest.fixture(autouse=True)
def plans_are_not_cached(monkeypatch):
    """Many tests change how plans are made, which the cache's keys do not show."""
    monkeypatch.setattr(cache, "KEEPS_PLANS", False)


@pytest.fixture(params=["", "avx2"] if machine.current().has_avx512 else [""], ids=lambda isa: isa or "host")
def generated(request, monkeypatch):
    """Makes `kernels="auto"` generate code however small the problem is, with guard bytes around every buffer."""
    monkeypatch.setenv("OPRUNTIME_ISA", request.param)
    force_generated_code(monkeypatch)


@pytest.fixture(params=["numpy", "auto"])
def kernels(request, monkeypatch):
    """Each tier in turn."""
    force_generated_code(monkeypatch)
    return request.param


def force_generated_code(monkeypatch):
    monkeypatch.setattr(program, "TINY", 0)
    monkeypatch.setattr(partition, "SMALLEST_REGION", -1)
    monkeypatch.setattr(table, "GUARD_BYTES", 256)
