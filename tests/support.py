"""Oracles and checks that the tests share."""

import numpy as np
import onnx
import onnxruntime

import opruntime
from opruntime.ir import TensorType, dims

onnxruntime.set_default_logger_severity(4)


def normal(*shape, dtype=np.float64, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def make_graph(function, *arrays, dynamic=False):
    """The graph of `function(builder, *inputs)`, and its feeds. With `dynamic`, every size but 1 is symbolic."""
    b = opruntime.Builder()
    inputs = [
        b.input(f"x{i}", x.dtype, [f"n{n}" if dynamic and n != 1 else n for n in x.shape]) for i, x in enumerate(arrays)
    ]
    outputs = function(b, *inputs)
    outputs = outputs if isinstance(outputs, tuple | list) else [outputs]
    return b.build(**{f"y{i}": y for i, y in enumerate(outputs)}), {f"x{i}": x for i, x in enumerate(arrays)}


def run_graph(graph, feeds, kernels="numpy"):
    """The outputs, after checking that the inferred dtypes and sizes are the computed ones."""
    outputs = opruntime.Session(graph, kernels=kernels).run(None, feeds)
    symbols = {
        dims.as_symbol(size): actual
        for value in graph.inputs
        if value.has_rank and value.name in feeds
        for size, actual in zip(value.dims, np.shape(feeds[value.name]))
    }
    for value, output in zip(graph.outputs, outputs):
        if isinstance(value.type, TensorType):
            assert output.dtype == value.dtype, f"{value} was computed as {output.dtype}"
        if value.has_rank:
            assert output.ndim == value.rank, f"{value} was computed as {output.shape}"
            for size, actual in zip(value.dims, output.shape):
                if dims.symbols(size) <= symbols.keys():
                    assert dims.evaluate(size, symbols) == actual, f"{value} was computed as {output.shape}"
    return outputs


def run(function, *arrays, kernels="numpy", dynamic=False):
    """`function(builder, *inputs)` on these arrays: one output, or a list of several."""
    outputs = run_graph(*make_graph(function, *arrays, dynamic=dynamic), kernels)
    return outputs[0] if len(outputs) == 1 else outputs


def run_onnxruntime(model, feeds):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def assert_close(actual, expected, tolerance=1e-5):
    """Equal shapes, and equal values to within a share of the largest finite one. Only floats may differ."""
    if isinstance(expected, list | tuple):
        assert len(actual) == len(expected)
        for got, wanted in zip(actual, expected):
            assert_close(got, wanted, tolerance)
        return
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape
    if "float" not in actual.dtype.name:
        np.testing.assert_array_equal(actual, expected)
        return
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1e-2)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale)


def assert_exports(graph, feeds, tolerance=1e-4):
    """The graph's export is standard ONNX on which ONNX Runtime computes what we do."""
    model = opruntime.to_onnx(graph)
    onnx.checker.check_model(model, full_check=True)
    assert_close(run_graph(graph, feeds), run_onnxruntime(model, feeds), tolerance)


def assert_matches_onnxruntime(function, *arrays, tolerance=1e-4):
    for dynamic in (False, True):
        assert_exports(*make_graph(function, *arrays, dynamic=dynamic), tolerance)


def assert_differentiates(function, *arrays, order=2, export=True, dynamic=(False, True), tolerance=1e-5):
    """Gradients for every float64 array match finite differences up to `order`, with fixed and with symbolic sizes.

    `jvp` agrees with them, and so does `hessian`, which is the Jacobian of a gradient. With `export`, the same gradient
    graphs in float32 give the same numbers in ONNX Runtime.
    """
    for symbolic in dynamic:
        graph, feeds = make_graph(function, *arrays, dynamic=symbolic)
        wrt = [name for name, x in feeds.items() if x.dtype.kind == "f"]
        transforms = ["jvp", "hessian" if order > 1 else "jacobian"] if symbolic == dynamic[-1] else []
        report = opruntime.check_gradients(graph, feeds, None, wrt, order, tolerance=tolerance, transforms=transforms)
        assert not report.kinks
        if export:
            narrowed = [x.astype(np.float32) if x.dtype == np.float64 else x for x in arrays]
            graph, feeds = make_graph(function, *narrowed, dynamic=symbolic)
        for level in range(order):
            graph, feeds = _differentiate(graph, feeds, level)
            if export:
                assert_exports(graph, feeds, 1e-3)
        if not export:
            run_graph(graph, feeds)


def _differentiate(graph, feeds, level):
    outputs = {value.name: y for value, y in zip(graph.outputs, run_graph(graph, feeds)) if y.dtype.kind == "f"}
    of = {name: f"seed{level}_{i}" for i, name in enumerate(outputs)}
    seeds = {
        of[name]: normal(*y.shape, dtype=y.dtype, seed=10 * level + i + 1)
        for i, (name, y) in enumerate(outputs.items())
    }
    wrt = [name for name, x in feeds.items() if x.dtype.kind == "f"]
    return opruntime.grad(graph, of=of, wrt=wrt), {**feeds, **seeds}


def assert_tiers_agree(function, *arrays, tolerance=1e-5, dynamic=(False, True), all_generated=True):
    """Generated code computes what the NumPy tier does. Use it with the `generated` fixture."""
    for symbolic in dynamic:
        graph, feeds = make_graph(function, *arrays, dynamic=symbolic)
        session = opruntime.Session(graph, threads=2)
        assert_close(session.run(None, feeds), run_graph(graph, feeds), tolerance)
        if all_generated:
            on_numpy = [step.node for step in session._trace(None, feeds) if step.kernel is None]
            assert not [node for node in on_numpy if node.output.dtype.kind == "f"]


def kernels_and_result(function, *arrays):
    """The kernels that generated code launches, in order, and its first output."""
    graph, feeds = make_graph(function, *arrays)
    session = opruntime.Session(graph, threads=2, kernels="generated")
    return [launch.call.kernel for launch in session._plans(feeds)[0].plan.launches], session.run(None, feeds)[0]
