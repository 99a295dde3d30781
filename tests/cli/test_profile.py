import json
from pathlib import Path

import numpy as np

import opruntime
from opruntime.tools.profiling import Profiler


def test_the_tables_and_the_trace_name_each_step(cli, layer):
    out = cli("profile m.onnx --kernels numpy --runs 2 --trace trace.json").out
    assert all(word in out for word in ("MatMul", "Tanh", "numpy", "GB/s"))
    events = json.loads(Path("trace.json").read_text())["traceEvents"]
    assert [(e["name"], e["ph"], e["args"]["nodes"]) for e in events] == [("MatMul", "X", ["h"]), ("Tanh", "X", ["y"])]


def test_both_tiers_count_a_products_flops(kernels):
    b = opruntime.Builder()
    x = b.input("x", np.float32, ["n", 128])
    graph = b.build(y=b.MatMul(x, b.constant(np.ones((128, 96), np.float32), "w")))
    profiler = Profiler(graph, opruntime.Session(graph, kernels=kernels), {"x": np.ones((100, 128), np.float32)})
    profiler.measure()
    rows = profiler.result().by_operator()
    assert sum(row.flops for row in rows) == 2 * 100 * 128 * 96
    assert {row.tier for row in rows} == {"numpy" if kernels == "numpy" else "generated"}
