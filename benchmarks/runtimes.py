"""opruntime and its peers behind one interface, all on two threads.

Each runtime is imported only when it is used, so that start-up and memory measurements pay for that one alone.
"""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

THREADS = 2
ORT, OPENVINO, PYTORCH = "ONNX Runtime", "OpenVINO", "PyTorch"

Feeds = dict[str, np.ndarray]
Model = Callable[[Feeds], Sequence[np.ndarray]]  # returns every output, in arrays that the caller owns


def our_graph(graph: Any, threads: int = THREADS, kernels: str = "auto") -> Model:
    import opruntime

    session = opruntime.Session(graph, threads=threads, kernels=kernels)
    return lambda feeds: session.run(None, feeds)


def ours(path: Path, threads: int = THREADS) -> Model:
    import opruntime

    return our_graph(opruntime.load(path), threads)


def onnx_runtime(model: Path | bytes) -> Model:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return lambda feeds: session.run(None, feeds)


def openvino(path: Path, example: Feeds) -> Model:
    """Compiled for the shapes of `example`, which is how OpenVINO is fastest."""
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # blocks the import, and so its usage reports
    import openvino

    core = openvino.Core()
    model = core.read_model(path)
    model.reshape({name: list(array.shape) for name, array in example.items()})
    # Without the precision hint it computes in bfloat16 where the CPU has that.
    config = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": THREADS, "PERFORMANCE_HINT": "LATENCY"}
    request = core.compile_model(model, "CPU", config).create_infer_request()
    return lambda feeds: request.infer(feeds, share_inputs=True).to_tuple()


def pytorch() -> ModuleType:
    import torch

    torch.set_num_threads(THREADS)
    return torch
