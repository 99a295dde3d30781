"""Check public Caffe2 nets from facebookarchive/models: python -m benchmarks.caffe2_public FOLDER

FOLDER holds style_crayon/, with its two nets and float_core_{inputs,outputs}.npz recorded in Caffe2, and a
zoo_<name>/predict_net.pb or .pbtxt for each zoo graph.
"""

import argparse
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper
from PIL import Image
from sklearn.datasets import load_sample_image

import opruntime
from benchmarks.sources.light import write_with_random_weights
from opruntime.caffe2 import caffe2_pb2, core, workspace

ZOO = ("squeezenet", "resnet50", "inception_v1", "densenet121")
TOLERANCE = 1e-4


def agrees(label: str, actual: np.ndarray, expected: np.ndarray) -> bool:
    error = np.abs(actual - expected).max() / np.abs(expected).max() if actual.shape == expected.shape else np.inf
    print(f"{label}: differs by {error:.1e} of the largest value")
    return bool(error <= TOLERANCE)


def run_onnxruntime(model: onnx.ModelProto, data: np.ndarray) -> np.ndarray:
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return session.run(None, {session.get_inputs()[0].name: data})[0]


def check_style_core(folder: Path) -> bool:
    """The first operator adds noise, so the recording covers those between it and the last."""
    ops = core.Net(folder / "predict_net.pb").Proto().op
    net = caffe2_pb2.NetDef(op=ops[1:-1], external_output=["b0"])
    session = opruntime.Session(opruntime.load(net, init=folder / "init_net.pb"))
    (result,) = session.run(None, dict(np.load(folder / "float_core_inputs.npz")))
    return agrees("style_crayon against Caffe2", result, np.load(folder / "float_core_outputs.npz")["b0"])


def stylise(folder: Path, picture: Path | None) -> bool:
    rgb = load_sample_image("china.jpg")[:424]  # the net works in blocks of four pixels
    bgra = np.pad(rgb[None, ..., ::-1], [(0, 0), (0, 0), (0, 0), (0, 1)], constant_values=255)
    (styled,) = workspace.Predictor(folder / "init_net.pb", folder / "predict_net.pb").run([bgra])
    if picture is not None:
        Image.fromarray(styled[0, ..., 2::-1]).save(picture)
    converted = opruntime.to_onnx(opruntime.load(folder / "predict_net.pb", init=folder / "init_net.pb"))
    gap = np.abs(run_onnxruntime(converted, bgra).astype(int) - styled).max()
    likeness = np.corrcoef(bgra[..., :3].mean(-1).ravel(), styled[..., :3].mean(-1).ravel())[0, 1]
    print(f"style_crayon on {bgra.shape}: correlation {likeness:.2f} with the photo; its ONNX is within {gap} levels")
    return bool(likeness > 0.5 and gap <= 1)


def init_net(weights: dict[str, np.ndarray]) -> Any:
    net = core.Net("init")
    for blob, array in weights.items():
        net.GivenTensorFill([], blob, shape=array.shape, values=array)
    return net.Proto()


def check_zoo_graph(folder: Path, name: str) -> bool:
    """onnx ships the same graph, converted long ago. It gives the weights' shapes, and an independent answer."""
    with tempfile.TemporaryDirectory() as scratch:
        write_with_random_weights(name, Path(scratch, "twin.onnx"))
        twin = onnx.load(Path(scratch, "twin.onnx"))
    weights = {tensor.name.removesuffix("_0"): numpy_helper.to_array(tensor) for tensor in twin.graph.initializer}
    init = init_net({blob: array for blob, array in weights.items() if array.dtype == np.float32}).SerializeToString()
    path = next(folder.glob("predict_net.pb*"))
    ops = core.Net(path).Proto().op
    data, scores = ops[0].input[0], ops[-1].input[0] if ops[-1].type == "Softmax" else ops[-1].output[0]
    image = np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)

    start = time.perf_counter()
    graph = opruntime.load(path, init=init, shapes={data: image.shape})
    seconds = time.perf_counter() - start
    print(f"{name}: loads {len(init) / 1e6:.0f} MB in {seconds:.2f} s, and infers {graph.outputs[0].type}")
    (result,) = opruntime.Session(graph).run([scores], {data: image})
    return agrees(f"{name} against its ONNX twin in ONNX Runtime", result, run_onnxruntime(twin, image))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--picture", type=Path, help="where to write the stylised picture")
    options = parser.parse_args()
    style = options.folder / "style_crayon"
    passed = [check_style_core(style), stylise(style, options.picture)]
    passed += [check_zoo_graph(options.folder / f"zoo_{name}", name) for name in ZOO]
    print(f"{sum(passed)} of {len(passed)} checks passed")
    return 0 if all(passed) else 1


if __name__ == "__main__":
    raise SystemExit(main())
