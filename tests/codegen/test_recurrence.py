"""Recurrent layers as generated code, against the NumPy tier."""

import numpy as np
import pytest

import opruntime
from opruntime.codegen import machine
from tests.support import assert_close, assert_tiers_agree, make_graph, normal, run, run_graph

pytestmark = pytest.mark.usefixtures("generated")

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
CELLS = [
    ("LSTM", {}),
    ("GRU", {}),
    ("GRU", {"linear_before_reset": 1}),
    ("RNN", {}),
]


def layer(name, steps, batch, hidden, complete=True, lengths=None, fed=False, **attributes):
    """A function for `make_graph` and its arrays. The weights are constants unless they are `fed`."""
    count, rows = 1 + (attributes.get("direction") == "bidirectional"), GATES[name] * hidden
    shapes = [(count, rows, 5), (count, rows, hidden), (count, 2 * rows)]
    weights = [normal(*shape, dtype=np.float32) / np.float32(hidden**0.5) for shape in shapes[: 2 + complete]]
    states = 2 if name == "LSTM" else 1
    arrays = [normal(steps, batch, 5, dtype=np.float32)]
    arrays += [normal(count, batch, hidden, dtype=np.float32, seed=seed) for seed in range(states * complete)]
    arrays = [x.swapaxes(0, 1) for x in arrays] if attributes.get("layout") else arrays

    def function(b, x, *rest):
        initial, given = rest[: states * complete], rest[states * complete :]
        w, r, *bias = given or weights
        return getattr(b, name)(x, w, r, *(bias or [None]), lengths, *initial, outputs=1 + states, **attributes)

    return function, *arrays, *(weights if fed else [])


@pytest.mark.parametrize(("name", "attributes"), CELLS)
@pytest.mark.parametrize(
    ("steps", "batch", "hidden", "direction"),
    [(9, 1, 1, "forward"), (10, 3, 17, "reverse"), (11, 15, 70, "bidirectional"), (9, 131, 16, "forward")],
)
def test_sizes_and_directions(name, attributes, steps, batch, hidden, direction):
    assert_tiers_agree(*layer(name, steps, batch, hidden, direction=direction, **attributes))


@pytest.mark.parametrize(("name", "attributes"), CELLS)
def test_batch_first_with_lengths(name, attributes):
    options = {"layout": 1, "direction": "bidirectional", "lengths": np.int32([12, 0, 5, 1]), **attributes}
    function, x, *states = layer(name, 12, 4, 17, **options)
    x[2, 7] = x[0, 9, 0] = np.nan
    assert_tiers_agree(function, x, *states)


@pytest.mark.parametrize(("name", "attributes"), [*CELLS, ("RNN", {"activations": ["Relu"]})])
@pytest.mark.parametrize("complete", [False, True])
def test_fed_weights_and_missing_inputs(name, attributes, complete):
    assert_tiers_agree(*layer(name, 9, 2, 17, complete=complete, fed=True, **attributes))


def test_one_session_takes_any_length():
    function, x, *states = layer("LSTM", 20, 3, 17)
    graph, feeds = make_graph(function, x, *states, dynamic=True)
    session = opruntime.Session(graph)
    for steps in (20, 1, 2, 0):
        shorter = {**feeds, "x0": x[:steps]}
        assert_close(session.run(None, shorter), run_graph(graph, shorter))


@pytest.mark.parametrize("length", [-1, 10])
def test_a_length_out_of_range_is_reported(length):
    with pytest.raises(opruntime.Error, match="sequence_lens"):
        run(*layer("GRU", 9, 2, 17, lengths=np.int32([3, length])), kernels="auto")


def test_a_cell_that_the_kernel_lacks_runs_under_a_scan():
    assert_tiers_agree(*layer("LSTM", 20, 2, 4, clip=0.5, direction="bidirectional"), dynamic=[True])


def test_with_lengths_such_a_layer_takes_its_numpy_kernel():
    graph, feeds = make_graph(*layer("LSTM", 20, 2, 4, clip=0.5, lengths=np.int32([20, 3])))
    assert [step.nodes[0].op.name for step in opruntime.Session(graph)._trace(None, feeds)] == ["LSTM"]


def check_gradients(function, *arrays, outputs=None, dynamic=False):
    """Generated code agrees with the gradient of the expansion, and runs the steps once each way."""
    graph, feeds = make_graph(function, *arrays, dynamic=dynamic)
    seeded = [(y.name, value) for y, value in zip(graph.outputs, run_graph(graph, feeds))][outputs or slice(None)]
    graph = opruntime.grad(graph, of={name: f"d{name}" for name, _ in seeded}, wrt=list(feeds))
    feeds |= {
        f"d{name}": normal(*value.shape, dtype=np.float32, seed=len(name) + i) for i, (name, value) in enumerate(seeded)
    }
    session = opruntime.Session(graph, threads=2)
    assert_close(session.run(None, feeds), run_graph(graph, feeds), 2e-5)
    return [
        launch.kernel_name for launch in session._plans(feeds)[0].plan.launches if "Recurrence" in launch.kernel_name
    ]


@pytest.mark.parametrize(("name", "attributes"), CELLS)
def test_gradients_with_lengths(name, attributes):
    options = {"layout": 1, "direction": "bidirectional", "lengths": np.int32([10, 0, 5, 1, 9, 9, 3]), **attributes}
    function, x, *rest = layer(name, 10, 7, 17, fed=True, **options)
    x[2, 7] = x[1, 0] = np.nan
    assert check_gradients(function, x, *rest, dynamic=name == "LSTM") == ["Recurrence", "ReverseRecurrence"]


@pytest.mark.parametrize(("name", "attributes"), [*CELLS[:3], ("RNN", {"activations": ["Relu"]})])
def test_gradients_of_one_row_from_one_output(name, attributes):
    case = layer(name, 9, 1, 32, complete=False, fed=True, direction="reverse", **attributes)
    outputs = slice(0, 1) if attributes else slice(-1, None)
    assert check_gradients(*case, outputs=outputs) == ["Recurrence", "ReverseRecurrence"]


@pytest.mark.parametrize(("name", "attributes"), CELLS)
@pytest.mark.parametrize(("batch", "direction"), [(1, "forward"), (3, "bidirectional")])
def test_threads_share_the_columns_of_a_few_rows(name, attributes, batch, direction):
    case = layer(name, 9, batch, 389, lengths=np.int32([7, 0, 9][:batch]), direction=direction, **attributes)
    graph, feeds = make_graph(*case)
    graph = opruntime.grad(graph, of=["y0", "y1"], wrt=list(feeds))
    alone, session = opruntime.Session(graph, threads=1).run(None, feeds), opruntime.Session(graph, threads=5)
    assert_close(alone, run_graph(graph, feeds), 2e-5)
    for _ in range(5):
        assert all(map(np.array_equal, session.run(None, feeds), alone))
    (launch,) = (each for each in session._plans(feeds)[0].plan.launches if each.kernel_name == "Recurrence")
    assert launch.call.schedule.cut(machine.current(), 5).shares > 1


def test_a_layer_in_a_loop_starts_each_turn_afresh():
    function, x, *_ = layer("LSTM", 9, 1, 128, complete=False)

    def repeated(b, xs):
        body = b.subgraph()
        last = function(body, body.input("x", np.float32, x.shape))[1]
        return b.Scan(xs, body=body.build(last), num_scan_inputs=1)

    graph, feeds = make_graph(repeated, np.stack([x, -x, 2 * x]))
    session = opruntime.Session(graph, threads=2)
    assert "Repeat(" in session.explain(feeds)
    assert_close(session.run(None, feeds), run_graph(graph, feeds))


def test_a_gradient_that_is_not_generated_takes_the_expansion():
    assert not check_gradients(*layer("GRU", 9, 2, 4, clip=0.5))


def test_one_gradient_session_takes_any_length():
    graph, feeds = make_graph(*layer("LSTM", 20, 3, 17), dynamic=True)
    graph = opruntime.grad(graph, of="y1", wrt=list(feeds))
    session = opruntime.Session(graph)
    for steps in (20, 1, 0):
        shorter = {**feeds, "x0": feeds["x0"][:steps]}
        assert_close(session.run(None, shorter), run_graph(graph, shorter))


def test_an_infinite_gradient_into_a_gru_spreads_as_on_the_numpy_tier():
    graph, feeds = make_graph(*layer("GRU", 16, 32, 1, complete=False))
    graph, feeds["dy"] = opruntime.grad(graph, of={"y1": "dy"}, wrt="x0"), np.full((1, 32, 1), np.inf, np.float32)
    assert_close(opruntime.Session(graph, kernels="generated").run(None, feeds), run_graph(graph, feeds))
