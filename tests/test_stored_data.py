"""What the first release stored still opens, and gives the results that it gave then."""

import pickle
from pathlib import Path

import numpy as np
import pytest

import opruntime

STORED = Path(__file__).parent / "data" / "stored"


def unpickle(name):
    return pickle.loads((STORED / f"{name}.pickle").read_bytes())


RECORDED = unpickle("recorded")
GRAPHS = [name for name in RECORDED if name != "checkpoint"]


def assert_gives_recorded(session, name):
    feeds, expected = RECORDED[name]
    for found, wanted in zip(session.run(None, feeds), expected, strict=True):
        assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
        if wanted.dtype.kind == "f":
            np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-5 * np.abs(wanted).max())
        else:
            np.testing.assert_array_equal(found, wanted)


@pytest.mark.parametrize("name", GRAPHS)
def test_a_pickled_graph_runs_and_exports(name):
    graph = unpickle(name)
    assert_gives_recorded(opruntime.Session(graph), name)
    assert_gives_recorded(opruntime.Session(opruntime.load(opruntime.to_onnx(graph))), name)


def test_a_pickled_graph_keeps_its_sizes_weights_and_metadata():
    graph = unpickle("images")
    assert graph.value("x").shape == ("batch", 4, "height", None)
    assert {"w", "bias", "scale"} <= set(graph.weights)
    model = opruntime.to_onnx(graph)
    assert (model.doc_string, model.metadata_props[0].key) == ("A small network.", "licence")
    assert_gives_recorded(opruntime.Session(opruntime.grad(graph, "y", "x")), "images-gradient")


def test_a_pickled_session_runs():
    assert_gives_recorded(unpickle("session"), "images")


def test_every_operator_that_a_pickle_may_name_is_found():
    assert {"PadImage", "ConvInputGradient"} <= {op.name for op in unpickle("own-operators")}


@pytest.mark.parametrize("name", ["images", "control-gradient"])
def test_a_saved_model_runs(name):
    assert_gives_recorded(opruntime.Session(opruntime.load(STORED / f"{name}.onnx")), name)


def test_training_resumes_from_a_checkpoint():
    batch, losses = RECORDED["checkpoint"]
    trainer = opruntime.Trainer(unpickle("recurrent"), "squared_error", ["w", "r"], opruntime.AdamW(0.1))
    trainer.load_checkpoint(STORED / "checkpoint.npz")
    assert trainer.steps == 1
    np.testing.assert_allclose([trainer.step(batch), trainer.step(batch)], losses, rtol=1e-4)
