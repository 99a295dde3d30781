"""ONNX's backend suite, and recorded cases that other runtimes have got wrong."""

import itertools
import warnings

import numpy as np
import onnx
import onnx.backend.test
import pytest

import opruntime
from opruntime import backend
from tests.formats.models import RECORDED_CASES, floats, parse
from tests.support import assert_close

_RANDOM = "it records one generator's random draws"
EXPECTED_FAILURES = {
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "it counts cells that a ceil_mode window overhangs, unlike PyTorch and ONNX Runtime"
    ),
    "test_loop16_seq_none": "ONNX's runner cannot compare the 0-d array in its expected sequence",
    **{
        f"test_logsoftmax_small_log_probability_float{bits}_axis_{axis}_expanded{version}": (
            "it expects digits that the expansion's own log(1 + tiny) rounds away"
        )
        for bits, axis, version in itertools.product((32, 64), (0, 1, -1), ("", "_ver18"))
    },
    **{f"test_bernoulli{kind}{form}": _RANDOM for kind in ("", "_double", "_seed") for form in ("", "_expanded")},
}

with warnings.catch_warnings(action="ignore"):  # generating the cases overflows on purpose
    SUITE = {
        name.removesuffix("_cpu"): test
        for name, test in vars(onnx.backend.test.BackendTest(backend).tests).items()
        if name.endswith("_cpu")
    }


def _marked(name):
    if name not in EXPECTED_FAILURES:
        return name
    return pytest.param(
        name, marks=pytest.mark.xfail(reason=EXPECTED_FAILURES[name], raises=(AssertionError, TypeError))
    )


@pytest.fixture(scope="module", autouse=True)
def _scratch_folder_for_light_models(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ONNX_MODELS", str(tmp_path_factory.mktemp("light")))
        yield


@pytest.mark.parametrize("name", [_marked(name) for name in SUITE])
def test_onnx_suite(name):
    SUITE[name](None)


@pytest.mark.parametrize("folder", RECORDED_CASES, ids=lambda folder: folder.name)
def test_recorded_case(folder, kernels):
    def arrays(pattern):
        tensors = map(onnx.load_tensor, sorted(folder.glob(f"test_data_set_0/{pattern}_*.pb")))
        return [(tensor.name, onnx.numpy_helper.to_array(tensor)) for tensor in tensors]

    graph, expected = opruntime.load(folder / "model.onnx"), [array for _, array in arrays("output")]
    for version in (graph, opruntime.load(opruntime.to_onnx(graph))):
        outputs = opruntime.Session(version, kernels=kernels).run(None, dict(arrays("input")))
        assert [y.dtype for y in outputs] == [y.dtype for y in expected]
        assert_close(outputs, expected, 1e-3 if expected[0].dtype == np.float16 else 1e-5)


def test_inputs_come_as_a_list_a_dict_or_one_array():
    prepared = backend.prepare(parse("g (float[2] x) => (float[2] y) { y = Neg(x) }"))
    for inputs in ([floats(1, 2)], {"x": floats(1, 2)}, floats(1, 2)):
        assert prepared.run(inputs)["y"].tolist() == [-1, -2]
    with pytest.raises(opruntime.Error, match="2 inputs were given"):
        prepared.run([floats(1, 2)] * 2)


def test_run_node_takes_an_opset():
    node, x = onnx.helper.make_node("Softmax", ["x"], ["y"]), np.zeros((1, 2, 2), np.float32)
    assert backend.run_node(node, [x])[0].max() == 0.5
    assert backend.run_node(node, [x], opset_version=11)[0].max() == 0.25


def test_only_the_cpu_is_supported():
    assert backend.supports_device("CPU") and not backend.supports_device("CUDA")
    with pytest.raises(opruntime.Error, match="CUDA"):
        backend.prepare(onnx.ModelProto(), "CUDA")


def test_a_node_takes_none_for_an_input_that_it_leaves_out():
    node = onnx.helper.make_node("Clip", ["x", "", "high"], ["y"])
    assert backend.run_node(node, [floats(0, 2), None, np.float32(1)])[0].tolist() == [0, 1]
