"""When code is compiled, for which machines, and that how the work is cut never shows in a result."""

import re

import numpy as np
import pytest

import opruntime
from opruntime.codegen import compiler, machine, team
from opruntime.codegen.kernel import Kernel
from tests.conftest import force_generated_code
from tests.runtime.models import run_script
from tests.support import assert_close, make_graph, normal

AARCH64 = machine.Machine("aarch64-unknown-linux-gnu", "generic", frozenset({"neon"}))
AVX512 = machine.Machine(
    "x86_64-unknown-linux-gnu",
    "skylake-avx512",
    frozenset({"avx2", "fma", "f16c", "avx512f", "avx512bw", "avx512dq", "avx512vl"}),
)


def floats(*shape):
    return normal(*shape, dtype=np.float32) / 4


def convolutional(b, x):
    y = b.Relu(b.Conv(x, floats(32, 3, 5, 5), floats(32), pads=[2] * 4))
    y = b.Conv(y, floats(32, 32, 3, 3), pads=[1] * 4) + y
    y = b.Conv(b.MaxPool(y, kernel_shape=[2, 2], strides=[2, 2]), floats(32, 1, 3, 3), pads=[1] * 4, group=32)
    y = b.Resize(y, None, np.float32([1, 1, 2, 2]), mode="linear")
    return b.PadImage(b.AveragePool(y, kernel_shape=[3, 3], pads=[1] * 4), pads=[1] * 4, mode="reflect")


def attending(b, x):
    y = b.LayerNormalization(x, floats(64), floats(64))
    scores = b.Softmax(b.MatMul(y, b.Transpose(y, perm=[0, 2, 1])) / 8)
    y = b.Gelu(b.MatMul(b.MatMul(scores, y), floats(64, 3000)))
    return b.MatMul(y, floats(3000, 20)), b.ReduceSum(y), b.ReduceMean(y, [0, 1])


def others(b, x, codes):
    embedded = b.Gather(x, b.Cast(codes, to=np.int64))
    states = b.LSTM(embedded, floats(1, 32, 24), floats(1, 32, 8), hidden_size=8)[0] @ floats(8, 1)
    bounded = b.Sin(x) + b.Cos(x) + b.Log(x) + b.Cast(b.Round(b.Cast(x, to=np.float64)), to=np.float32)
    halved = b.Cast(x, to=np.float16) * 2
    return states, bounded, halved, b.MatMulInteger(codes, np.ones((9, 5), np.int8))


def model(function, *shape):
    b = opruntime.Builder()
    outputs = function(b, b.input("x", np.float32, shape))
    return b.build(*outputs) if isinstance(outputs, tuple) else b.build(outputs)


def with_gradient(graph):
    return opruntime.grad(graph, of=graph.outputs[0].name, wrt=graph.inputs[0].name)


MODELS = {
    "convolutional": (lambda: model(convolutional, "n", 3, "h", "w"), [(2, 3, 40, 36), (1, 3, 8, 70), (3, 3, 22, 6)]),
    "attending": (lambda: model(attending, "n", "length", 64), [(2, 150, 64), (1, 3, 64), (5, 17, 64)]),
}


def noted_routines(monkeypatch, processor):
    """Sessions now plan for this processor, and add their routines here instead of loading them."""
    force_generated_code(monkeypatch)
    routines = {}

    def note(routine, target):
        routines[routine] = function = routine.function(target)
        return compiler.Compiled(0, tuple(getattr(function, "interface", ())))

    monkeypatch.setattr(machine, "current", lambda: processor)
    monkeypatch.setattr(compiler, "load_all", lambda many, target: [note(routine, target) for routine in many])
    monkeypatch.setattr(team, "_callable", lambda routine, target: note(routine, target) and (lambda *words: None))
    return routines


def test_every_kind_of_kernel_compiles_for_aarch64(monkeypatch):
    routines = noted_routines(monkeypatch, AARCH64)
    graphs = [make() for make, _ in MODELS.values()] + [
        make_graph(others, floats(7, 24), np.ones((40, 9), np.uint8))[0]
    ]
    for graph in graphs:
        opruntime.Session(graph, threads=2)
    for graph in graphs[::2]:
        opruntime.Session(with_gradient(graph), threads=2)

    kinds = {type(routine).__name__ for routine in routines}
    assert kinds >= {"Lead", "Follow", "Chain", "Loops", "Transpose", "Pack", "Lookup", "Resample", "Recurrence"}
    assert kinds >= {"Product", "Tile", "NarrowTile", "IntegerTile", "Stencil", "FromImage", "ToImage", "Remap"}
    for function in routines.values():
        assembly = compiler.compile_object(function.source("routine"), AARCH64, assembly=True)
        assert "\tret" in assembly
        assert "\tbl\t" not in assembly, "generated code is linked with no library that it could call"


def single_operators(b, x, places):
    rows, grid = b.Reshape(x, [-1, 64]), b.Reshape(x, [1, -1, 32, 2])
    split = {"nodes_modes": np.uint8([0]), "nodes_splits": np.float32([0]), "leaf_weights": np.float32([1, 2])}
    tree = {f"nodes_{name}": [1] for name in ("featureids", "truenodeids", "trueleafs", "falseleafs")}
    wide = b.Cast(rows, to=np.float64)
    return (
        *b.TopK(rows, [5]),
        *b.TopK(wide, [70], axis=0),
        b.GridSample(x, grid),
        b.GridSample(x[:, :2], grid, padding_mode="reflection"),
        b.RoiAlign(x, rows[:, :4], places[:, 0]),
        b.NonMaxSuppression(b.Reshape(x, [1, -1, 4]), b.Reshape(rows[:, :16], [1, 1, -1]), np.array([9])),
        b.ScatterElements(rows, places % places, b.GatherElements(rows, places)),
        b.MaxUnpool(x, b.Reshape(places, b.Shape(x)), kernel_shape=[2, 2]),
        b.Col2Im(b.Reshape(x, [1, -1, 64]), [9, 16], [2, 2], strides=[1, 2]),
        b.CumSum(rows, 0) + b.CumProd(rows, 1),
        b.TreeEnsemble(rows, tree_roots=[0], leaf_targetids=[0, 0], nodes_falsenodeids=[0], **split, **tree),
        b.Pow(b.Erf(b.Tanh(b.Asin(b.Tan(wide)))), wide) + b.Mod(wide, b.Cosh(wide), fmod=1),
    )


@pytest.mark.parametrize("processor", [AARCH64, AVX512], ids=["aarch64", "avx512"])
def test_the_kinds_for_single_operators_compile_elsewhere(monkeypatch, processor):
    routines = noted_routines(monkeypatch, processor)
    opruntime.Session(make_graph(single_operators, floats(1, 128, 8, 8), np.ones((128, 64), np.int64))[0], threads=1)
    kinds = {type(routine).__name__ for routine in routines}
    assert kinds >= {
        "Top",
        "Suppress",
        "Sample",
        "AlignRegions",
        "Scatter",
        "FoldPatches",
        "RunningTotals",
        "WalkTrees",
    }
    for routine, function in routines.items():
        assembly = compiler.compile_object(function.source("routine"), processor, assembly=True)
        assert "\tret" in assembly
        assert not isinstance(routine, Kernel) or not re.search(r"\t(bl|callq)\t", assembly), routine


@pytest.mark.parametrize("name", MODELS)
def test_results_have_the_same_bits_on_every_run_and_thread_count(generated, name):
    make, shapes = MODELS[name]
    graph, feeds = with_gradient(make()) if name == "convolutional" else make(), {"x": floats(*shapes[0])}
    expected = opruntime.Session(graph, threads=1).run(None, feeds)
    for threads in (2, 5):
        session = opruntime.Session(graph, threads)
        for _ in range(2):
            assert_close(session.run(None, feeds), expected, tolerance=0)


@pytest.mark.parametrize("name", MODELS)
def test_a_new_shape_compiles_nothing(monkeypatch, name):
    make, shapes = MODELS[name]
    session, plain = opruntime.Session(make(), threads=2), opruntime.Session(make(), kernels="numpy")
    monkeypatch.setattr(compiler, "load_all", lambda many, target: pytest.fail(f"{many} were asked for"))
    for shape in shapes:
        feeds = {"x": floats(*shape)}
        assert_close(session.run(None, feeds), plain.run(None, feeds), 1e-4)
    assert any(step.kernel for step in session._trace(None, feeds))


def test_a_tiny_problem_loads_no_compiler():
    printed = run_script("""
        import sys
        import opruntime
        from tests.runtime.models import layer, rows

        session = opruntime.Session(layer())
        for count in (4, 4000):
            session.run(None, {"x": rows(count)})
            print("opruntime.codegen.compiler" in sys.modules)
    """)
    assert printed.split() == ["False", "True"]


def test_an_unknown_instruction_set_is_refused(monkeypatch):
    monkeypatch.setenv("OPRUNTIME_ISA", "sse")
    with pytest.raises(opruntime.Error, match="OPRUNTIME_ISA"):
        opruntime.Session(model(attending, "n", "length", 64))
