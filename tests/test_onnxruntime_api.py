"""opruntime.onnxruntime, with the real package as the oracle wherever the two should not differ."""

import json
import pickle
import queue
import subprocess
import sys
import threading

import numpy as np
import onnx
import onnxruntime as real
import pytest

import opruntime
import opruntime.onnxruntime as ort
from tests.formats.models import floats, parse
from tests.support import assert_close

MODEL = parse("""
    sums (float[n,2] x, float[2] w, int64[?] i) => (float[n,2] y, float[?] z) <float[2] w = {1, 2}, float[2] c = {5, 7}>
    { y = Add(x, w) z = Gather(c, i) }""")
MODEL.producer_name, MODEL.model_version, MODEL.doc_string = "tests", 3, "two outputs"
onnx.helper.set_model_props(MODEL, {"labels": "a\nb"})
MODEL.graph.input[2].type.tensor_type.shape.dim[0].dim_param = "?"
MODEL.graph.output[1].type.tensor_type.shape.dim[0].dim_param = "?"
BYTES = MODEL.SerializeToString()
FEEDS = {"x": np.ones((3, 2), np.float32), "i": np.array([1, 0])}


def described(session):
    groups = session.get_inputs(), session.get_outputs(), session.get_overridable_initializers()
    fields = ("producer_name", "graph_name", "domain", "description", "version", "custom_metadata_map")
    return (
        [[(arg.name, arg.type, arg.shape) for arg in group] for group in groups],
        [getattr(session.get_modelmeta(), field) for field in fields],
        (session.get_providers(), session.get_provider_options(), session._model_path, session._providers),
    )


@pytest.mark.parametrize("kind", [str, lambda path: path, lambda path: path.read_bytes()])
def test_a_session_describes_and_runs_a_model_as_the_real_one_does(kind, tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(BYTES)
    ours, theirs = (module.InferenceSession(kind(path), providers=["CPUExecutionProvider"]) for module in (ort, real))
    assert described(ours) == described(theirs)
    for names, feeds in [(None, FEEDS), ([], FEEDS), (["z", "y"], FEEDS | {"w": floats(3, 4), "i": [0]})]:
        assert_close(ours.run(names, feeds), theirs.run(names, feeds))
    assert_close(ours.run(output_names=None, input_feed=FEEDS, run_options=ort.RunOptions()), theirs.run(None, FEEDS))


def test_options_have_the_real_defaults():
    for name in ("SessionOptions", "RunOptions"):
        ours, theirs = getattr(ort, name)(), getattr(real, name)()
        for field in dir(theirs):
            if not field.startswith("_") and not callable(value := getattr(theirs, field)):
                assert getattr(ours, field) == getattr(value, "value", value)
    for name in ("GraphOptimizationLevel", "ExecutionMode", "ExecutionOrder"):
        assert {key: int(value) for key, value in getattr(real, name).__members__.items()} == getattr(
            ort, name
        ).__members__


def test_a_gpu_provider_falls_back_with_a_warning():
    with pytest.warns(UserWarning, match="CUDAExecutionProvider"):
        session = ort.InferenceSession(BYTES, None, [("CUDAExecutionProvider", {"device_id": 0})])
    with pytest.warns(UserWarning, match="CoreMLExecutionProvider"):
        session.set_providers(["CoreMLExecutionProvider", "CPUExecutionProvider"], [{}, {}])
    assert session.get_providers() == ort.get_available_providers() == ["CPUExecutionProvider"]


def stopped(module):
    options = module.RunOptions()
    options.terminate = True
    return options


def bound_to_a_small_buffer(module):
    session = module.InferenceSession(BYTES)
    binding = session.io_binding()
    for name, x in FEEDS.items():
        binding.bind_cpu_input(name, x)
    binding.bind_ortvalue_output("y", module.OrtValue.ortvalue_from_shape_and_type([2, 2], np.float32))
    session.run_with_iobinding(binding)


UNKNOWN = parse("g (float x) => (float y) { y = local.Unknown(x) }").SerializeToString()
FAULTS = {
    "no file": lambda m: m.InferenceSession("no such folder/model.onnx"),
    "no model": lambda m: m.InferenceSession(b"abc"),
    "no path": lambda m: m.InferenceSession(3),
    "unknown operator": lambda m: m.InferenceSession(UNKNOWN),
    "missing feed": lambda m: m.InferenceSession(BYTES).run(None, {"x": FEEDS["x"]}),
    "unknown feed": lambda m: m.InferenceSession(BYTES).run(None, FEEDS | {"q": FEEDS["x"]}),
    "unknown output": lambda m: m.InferenceSession(BYTES).run(["q"], FEEDS),
    "one name": lambda m: m.InferenceSession(BYTES).run("y", FEEDS),
    "rank": lambda m: m.InferenceSession(BYTES).run(None, FEEDS | {"x": floats(1, 2)}),
    "dtype": lambda m: m.InferenceSession(BYTES).run(None, FEEDS | {"x": np.ones((3, 2))}),
    "index": lambda m: m.InferenceSession(BYTES).run(None, FEEDS | {"i": np.array([5])}),
    "terminated": lambda m: m.InferenceSession(BYTES).run(None, FEEDS, stopped(m)),
    "entry": lambda m: m.SessionOptions().get_session_config_entry("absent"),
    "device": lambda m: m.OrtValue.ortvalue_from_numpy(FEEDS["x"], "cuda"),
    "bound name": lambda m: m.InferenceSession(BYTES).io_binding().bind_cpu_input("q", FEEDS["x"]),
    "bound shape": bound_to_a_small_buffer,
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_an_error_of_ours_and_of_the_real_class(fault):
    with pytest.raises(Exception, match=r".") as theirs:
        FAULTS[fault](real)
    with pytest.raises(getattr(ort.capi.onnxruntime_pybind11_state, theirs.type.__name__, theirs.type)) as ours:
        FAULTS[fault](ort)
    assert isinstance(ours.value, opruntime.Error)


def test_another_thread_stops_a_run():
    endless = parse("""g (float x) => (float y) <bool yes = {1}> {
        y = Loop("", yes, x) <body = b (int64 i, bool c, float a) => (bool d, float e) { d = Identity(c) e = Neg(a) }>
    }""")
    session, options = ort.InferenceSession(endless.SerializeToString()), ort.RunOptions()
    threading.Timer(0.05, setattr, (options, "terminate", True)).start()
    with pytest.raises(ort.capi._pybind_state.Fail, match="terminate"):
        session.run(None, {"x": np.float32(1)}, options)


def test_a_binding_reads_and_writes_the_callers_memory():
    session = ort.InferenceSession(BYTES)
    binding, state = session.io_binding(), np.zeros((3, 2), np.float32)
    binding.bind_input("x", "cpu", 0, np.float32, state.shape, state.ctypes.data)
    binding.bind_ortvalue_input("i", indices := ort.OrtValue.ortvalue_from_numpy(np.array([1, 0])))
    binding.bind_output("z")
    binding.bind_output("y", "cpu", 0, onnx.TensorProto.FLOAT, state.shape, state.ctypes.data)
    session.run_with_iobinding(binding)
    first, _ = binding.get_outputs()
    indices.update_inplace(np.array([0, 0]))
    session.run_with_iobinding(binding)
    z, y = binding.copy_outputs_to_cpu()
    assert (first.numpy().tolist(), z.tolist(), state.tolist()) == ([7, 5], [5, 5], [[2, 4]] * 3)
    assert binding.get_outputs()[1].data_ptr() == state.ctypes.data != y.ctypes.data


def test_values_answer_as_the_real_ones_do():
    ours, theirs = (module.OrtValue.ortvalue_from_numpy(FEEDS["x"]) for module in (ort, real))
    for method in (
        "shape",
        "data_ptr",
        "data_type",
        "element_type",
        "device_name",
        "is_tensor",
        "tensor_size_in_bytes",
    ):
        assert getattr(ours, method)() == getattr(theirs, method)()
    session, values = ort.InferenceSession(BYTES), {"x": ours, "i": ort.OrtValue.from_dlpack(FEEDS["i"])}
    assert_close([y.numpy() for y in session.run_with_ort_values(None, values)], session.run(None, FEEDS))
    assert_close(session.run(None, values), session.run(None, FEEDS))


def test_options_change_the_model(tmp_path):
    path, options = tmp_path / "model.onnx", ort.SessionOptions()
    model = onnx.ModelProto.FromString(BYTES)
    model.graph.initializer[1].CopyFrom(onnx.numpy_helper.from_array(floats(5, 7), "c"))
    onnx.save(model, path, save_as_external_data=True, location="data", size_threshold=0)
    in_memory, beside = ort.SessionOptions(), ort.SessionOptions()
    in_memory.add_external_initializers_from_files_in_memory(["data"], [(tmp_path / "data").read_bytes()], [8])
    beside.add_session_config_entry("session.model_external_initializers_file_folder_path", str(tmp_path))
    for source in (in_memory, beside):
        assert ort.InferenceSession(path.read_bytes(), source).run(["z"], FEEDS)[0].tolist() == [7, 5]

    (tmp_path / "data").unlink()
    options.add_external_initializers(["c"], [ort.OrtValue.ortvalue_from_numpy(floats(8, 9))])
    options.add_free_dimension_override_by_name("n", 3)
    options.optimized_model_filepath = str(tmp_path / "saved.onnx")
    for session in (ort.InferenceSession(path, options), real.InferenceSession(tmp_path / "saved.onnx")):
        assert session.get_inputs()[0].shape == [3, 2]
        assert session.run(["z"], FEEDS)[0].tolist() == [9, 8]


def test_profiling_and_asynchronous_runs(tmp_path):
    options, answers = ort.SessionOptions(), queue.Queue()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "trace")
    session = ort.InferenceSession(BYTES, options)
    for feeds in (FEEDS, {}):
        session.run_async(["z"], feeds, lambda *answer: answers.put(answer), "mine")
        outputs, user_data, message = answers.get(timeout=60)
        assert (len(outputs), user_data, not message) == (bool(feeds), "mine", bool(feeds))
    with open(session.end_profiling()) as trace:
        assert [event["name"] for event in json.load(trace)] == ["model_run"]


def test_a_session_pickles():
    session = ort.InferenceSession(BYTES)
    assert_close(pickle.loads(pickle.dumps(session)).run(None, FEEDS), session.run(None, FEEDS))


INSTALLING = """
import importlib.metadata, importlib.util, sys
import opruntime.onnxruntime as ours
assert not {"onnx", "llvmlite", "opruntime.ir"} & set(sys.modules)
ours.install()
ours.install()
import onnxruntime, onnxruntime.capi._pybind_state
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
from onnxruntime.transformers.io_binding_helper import TypeHelper
assert onnxruntime is ours and InvalidArgument is ours.capi._pybind_state.InvalidArgument
assert importlib.util.find_spec("onnxruntime") and not importlib.util.find_spec("onnxruntime.training")
assert [found.version for found in importlib.metadata.distributions(name="onnxruntime")] == [ours.__version__, REAL]
assert TypeHelper.ort_type_to_numpy_type("tensor(float)").__name__ == "float32"
files = [getattr(module, "__file__", None) or "" for name, module in sys.modules.items() if "onnxruntime" in name]
assert all(file.startswith(ours.__path__[0]) for file in files)
"""


def test_install_takes_the_name_and_the_real_package_never_loads():
    subprocess.run([sys.executable, "-c", f"REAL = {real.__version__!r}\n{INSTALLING}"], check=True, timeout=120)
