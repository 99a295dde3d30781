"""`vmap` of every case of the gradient tables, and of its gradient, against a Python loop."""

import importlib
from pathlib import Path

import numpy as np
import pytest

import opruntime
from tests.support import assert_close, make_graph, run_graph

EXAMPLES = 2


def cases():
    tests = Path(__file__).parents[1]
    for path in sorted([*tests.glob("ops/test_*.py"), *tests.glob("autodiff/test_*.py")]):
        if path != Path(__file__):
            module = importlib.import_module(f"tests.{path.parent.name}.{path.stem}")
            for name, (function, *rest) in getattr(module, "GRADIENT_CASES", {}).items():
                yield pytest.param(function, [x for x in rest if not isinstance(x, dict)], id=name)


def examples_of(x):
    """Floats shrink a little, which keeps them in every function's domain. Indices stay as they are."""
    return np.stack([x * x.dtype.type(1 - 0.02 * i) if x.dtype.kind == "f" else x for i in range(EXAMPLES)])


def assert_maps(graph, feeds, names):
    stacked = {name: examples_of(feeds[name]) for name in names}
    session = opruntime.Session(graph, kernels="numpy")
    looped = [session.run(None, feeds | {name: x[i, ...] for name, x in stacked.items()}) for i in range(EXAMPLES)]
    mapped = opruntime.vmap(graph, names)
    assert_close(run_graph(mapped, feeds | stacked), [np.stack(ys) for ys in zip(*looped)])


@pytest.mark.parametrize(("function", "arrays"), list(cases()))
def test_a_case_and_its_gradient_match_a_loop(function, arrays):
    """Some cases map all their floats, and the others only the first."""
    graph, feeds = make_graph(function, *arrays, dynamic=True)
    if any(node.is_random or 0 in node.op.counts for node in graph.nodes):
        pytest.skip("no loop gives its draws, or its shapes differ; test_vmap.py has these")
    floats = [name for name, x in feeds.items() if x.dtype.kind == "f"]
    gradient = opruntime.grad(graph, [y.name for y in graph.outputs if y.dtype.kind == "f"], floats)
    assert_maps(gradient, feeds, floats if len(gradient.nodes) % 2 else floats[:1])
