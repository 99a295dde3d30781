"""What follows a node whose result's size depends on the data is generated too, and may get nothing."""

import pickle

import numpy as np

import opruntime
from tests.support import assert_close, make_graph, normal, run_graph


def head(b, x, scores):
    kept = b.Compress(x, scores > 0, axis=0)
    y = b.Softmax(b.Relu(kept @ normal(16, 9, dtype=np.float32)))
    again = b.Compress(y, y[:, 0] > 0.2, axis=0)
    return (
        y,
        b.Reshape(again * 2, b.Concat(b.Shape(again, end=1), [3, 3], axis=0), allowzero=1),
        b.ReduceSum(y, [0]),
        kept,
    )


def test_one_plan_serves_every_count(generated):
    graph, feeds = make_graph(head, normal(40, 16, dtype=np.float32), normal(40, dtype=np.float32))
    session, name = pickle.loads(pickle.dumps(opruntime.Session(graph, threads=2))), graph.inputs[1].name
    plans = set()
    for count in (17, 0, 1, 40, 0):
        feeds[name] = count - np.arange(40, dtype=np.float32)
        assert_close(session.run(None, feeds), run_graph(graph, feeds), 1e-5)
        assert any(step.kernel == "Product" or step.kernel == "Chain" for step in session._trace(None, feeds)) == (
            count > 0
        )
        plans.add(id(session._plans(feeds)[0].plan))
    assert len(plans) == 1


def test_a_count_of_zero_leaves_the_layers_after_it_generated(generated):
    def patched(b, x, scores):
        places = b.Transpose(b.NonZero(scores > 0))
        return b.ScatterND(x, places, b.GatherND(x, places) * 2) @ normal(16, 9, dtype=np.float32)

    graph, feeds = make_graph(patched, normal(40, 16, dtype=np.float32), -np.ones(40, np.float32))
    session = opruntime.Session(graph)
    assert_close(session.run(None, feeds), run_graph(graph, feeds), 1e-5)
    assert session._trace(None, feeds)[-1].kernel == "Product"


def test_a_search_is_generated_however_few_its_boxes():
    boxes, scores = normal(1, 9, 4, dtype=np.float32), normal(1, 1, 9, dtype=np.float32)
    graph, feeds = make_graph(lambda b, *inputs: b.NonMaxSuppression(*inputs, np.array([3])), boxes, scores)
    assert "Suppress" in [step.kernel for step in opruntime.Session(graph)._trace(None, feeds)]
