"""Shrinking a long axis, which takes no table or copy of that length."""

import tracemalloc

import numpy as np
import pytest

import opruntime
from opruntime.kernels import resampling
from tests.conftest import force_generated_code
from tests.support import make_graph, normal, run_graph


@pytest.mark.parametrize("dtype", [np.float32, np.uint8])
@pytest.mark.parametrize("antialias", [0, 1])
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("transformation", ["half_pixel", "tf_crop_and_resize"])
def test_it_gives_what_a_whole_table_does(monkeypatch, dtype, antialias, mode, transformation):
    attributes = {"mode": mode, "antialias": antialias, "coordinate_transformation_mode": transformation}
    roi, sizes = np.float32([0, 0, -0.2, 1, 1, 1]), np.int64([2, 7, 9])
    x = (np.abs(normal(2, 5, 100)) * 50).astype(dtype)
    graph, feeds = make_graph(lambda b, x: b.Resize(x, roi, None, sizes, extrapolation_value=3.0, **attributes), x)
    (expected,) = run_graph(graph, feeds)
    monkeypatch.setattr(resampling, "LONG_AXIS", 50)
    monkeypatch.setattr(resampling, "_BLOCK", 70)
    np.testing.assert_allclose(run_graph(graph, feeds)[0], expected, atol=1e-4 if dtype == np.float32 else 1)


@pytest.mark.parametrize(("mode", "antialias"), [("nearest", 0), ("cubic", 0), ("linear", 1)])
def test_it_takes_less_memory_than_the_axis(kernels, mode, antialias):
    x, sizes = np.zeros((1, 1 << 22), np.float32), np.int64([1, 256])
    graph, feeds = make_graph(lambda b, x: b.Resize(x, None, None, sizes, mode=mode, antialias=antialias), x)
    session = opruntime.Session(graph, threads=1, kernels=kernels)
    tracemalloc.start()
    try:
        session.run(None, feeds)
        assert tracemalloc.get_traced_memory()[1] < x.nbytes // 2
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize(("shape", "sizes"), [((4, 300), (2, 11)), ((300, 19), (11, 19))])
def test_generated_code_reads_the_axis_where_it_lies(monkeypatch, dtype, shape, sizes):
    force_generated_code(monkeypatch)
    monkeypatch.setattr(resampling, "LONG_AXIS", 250)
    x = normal(*shape).astype(dtype)
    graph, feeds = make_graph(lambda b, x: b.Resize(x, None, None, np.int64(sizes), mode="cubic"), x, dynamic=True)
    session = opruntime.Session(graph)
    np.testing.assert_allclose(
        session.run(None, feeds)[0], run_graph(graph, feeds)[0], atol=4e-3 if dtype == np.float16 else 1e-5
    )
    assert [step.kernel for step in session._trace(None, feeds)] == ["Resample"]
