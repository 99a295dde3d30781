"""What a run takes, and what it gives back."""

import itertools

import numpy as np
import pytest

import opruntime
from tests.runtime.models import W, layer, layer_result, rows
from tests.support import assert_close, normal


def test_any_value_can_be_fetched(kernels):
    x = rows(5)
    hidden, w, same_x, y = opruntime.Session(layer(), kernels=kernels).run(["hidden", "w", "x", "y"], {"x": x})
    assert_close([hidden, w, same_x, y], [x @ W, W, x, layer_result(x)])


def test_feeding_an_intermediate_makes_its_inputs_unnecessary(kernels):
    hidden = normal(3, 40, dtype=np.float32)
    session = opruntime.Session(layer(), kernels=kernels)
    assert_close(session.run(None, {"hidden": hidden}), [np.maximum(hidden, 0)])
    assert_close(session.run(["w"], {}), [W])


def test_a_fed_weight_holds_for_that_run_only(kernels):
    session, x = opruntime.Session(layer(), kernels=kernels), rows(5)
    assert_close(session.run(None, {"x": x, "w": -W}), [layer_result(-x)])
    assert_close(session.run(None, {"x": x}), [layer_result(x)])


def test_feeding_one_output_of_a_node_leaves_it_the_others(kernels):
    b = opruntime.Builder()
    left, right = b.Split(b.input("x", np.float32, [4]), num_outputs=2, outputs=2, name=["left", "right"])
    feeds = {"x": np.float32([1, 2, 3, 4]), "left": np.float32([10, 20])}
    assert opruntime.Session(b.build(y=left + right), kernels=kernels).run(None, feeds)[0].tolist() == [13, 24]


def test_feeding_an_intermediate_overrides_what_was_known_of_it(kernels):
    b = opruntime.Builder()
    x = b.input("x", np.float32, [2, 6])
    shape = b.Identity([4, 3], name="shape")
    session = opruntime.Session(b.build(y=b.Neg(b.Reshape(x, shape))), kernels=kernels)
    assert session.run(None, {"x": np.ones((2, 6), np.float32), "shape": np.array([3, 4])})[0].shape == (3, 4)


def misaligned(x):
    return np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape)


FORMS = {
    "column-major": np.asfortranarray,
    "reversed": lambda x: x[::-1, ::-1].copy()[::-1, ::-1],
    "with gaps": lambda x: np.repeat(x, 3, axis=1)[:, ::3],
    "byte-swapped": lambda x: x.astype(x.dtype.newbyteorder()),
    "misaligned": misaligned,
    "memoryview": memoryview,
    "list": np.ndarray.tolist,
    "subclass": np.ma.masked_array,
    "dlpack": lambda x: type("Tensor", (), {"__dlpack__": x.__dlpack__, "__dlpack_device__": x.__dlpack_device__})(),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_feed_may_be_anything_that_numpy_can_view(kernels, form):
    (y,) = opruntime.Session(layer(), kernels=kernels).run(None, {"x": FORMS[form](rows(5))})
    assert type(y) is np.ndarray
    assert_close(y, layer_result(rows(5)))


@pytest.mark.parametrize("count", [3, 3000])
def test_outputs_belong_to_the_caller(kernels, count):
    b = opruntime.Builder()
    x, w = b.input("x", np.float32, ["rows", 48]), b.constant(W, "w")
    y = b.Relu(x)
    views = [b.Identity(x), b.Transpose(x), b.Identity(y), b.Reshape(y, [-1]), y[1:], b.Transpose(w), b.Shape(x)]
    session = opruntime.Session(b.build(x, w, y, y, b.Neg(w), b.ConstantOfShape(b.Shape(x)), *views), kernels=kernels)
    feed = rows(count)
    first = session.run(None, {"x": feed})
    kept = [output.copy() for output in first]
    assert all(output.flags.writeable and output.flags.c_contiguous for output in first)
    assert not any(np.shares_memory(*pair) for pair in itertools.combinations([feed, *first], 2))

    session.run(None, {"x": rows(count, seed=1)})
    assert_close(first, kept, tolerance=0)
    for output in first:
        output[...] = 7
    assert_close(session.run(None, {"x": feed}), kept, tolerance=0)


@pytest.mark.parametrize(
    ("names", "feeds", "message"),
    [
        (None, {"x": np.zeros((2, 48))}, "input 'x' must be float32, but the feed is float64"),
        (None, {"x": np.zeros((2, 47), np.float32)}, r"input 'x' must have shape \[rows, 48\].* has \[2, 47\]"),
        (None, {"x": np.zeros(48, np.float32)}, "lacks the batch axis"),
        (None, {"x": [[1.0], [1.0, 2.0]]}, "input 'x' cannot be read"),
        (None, {"x": None}, "input 'x' must be float32, but the feed is NoneType"),
        (None, {}, "no feed was given for the input 'x'"),
        (None, {"X": rows(1)}, "no input or value named 'X'. Did you mean 'x'"),
        (None, [rows(1)], "a dict from input name to array"),
        (["hiden"], {"x": rows(1)}, "Did you mean 'hidden'"),
        ("y", {"x": rows(1)}, "a list of output names"),
        ([["y"]], {"x": rows(1)}, "a list of output names"),
        (3, {"x": rows(1)}, "a list of output names"),
    ],
)
def test_a_wrong_call_says_what_is_wrong(names, feeds, message):
    with pytest.raises(opruntime.Error, match=message):
        opruntime.Session(layer()).run(names, feeds)


def test_a_channels_last_feed_suggests_the_order():
    b = opruntime.Builder()
    session = opruntime.Session(b.build(y=b.Relu(b.input("pixels", np.float32, ["batch", 3, 8, 8]))))
    with pytest.raises(opruntime.Error, match=r"input 'pixels'.*NHWC"):
        session.run(None, {"pixels": np.zeros((1, 8, 8, 3), np.float32)})


def test_run_takes_the_keywords_of_onnxruntime():
    b = opruntime.Builder()
    session = opruntime.Session(b.build(y=-b.input("x", np.float32, [1])))
    assert session.run(output_names=["y"], input_feed={"x": [2]})[0].tolist() == [-2]
