"""Small ONNX models for the tests, and ONNX's own node cases."""

import functools
import importlib
import warnings
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.backend.test.loader import load_model_tests

import opruntime

RECORDED_CASES = sorted((Path(__file__).parents[1] / "data" / "onnx-cases").iterdir())


def parse(text, opset=21, ir_version=10, functions=""):
    """A model from a graph in ONNX's textual syntax. The domain "local" is there for functions."""
    imports = f'["": {opset}, "local": 1, "ai.onnx.ml": 1, "ai.onnx.preview.training": 1]'
    return onnx.parser.parse_model(f"<ir_version: {ir_version}, opset_import: {imports}> {text} {functions}")


def one_node(operator, opset, inputs, attributes=None, outputs=1, constants=(), dynamic=False):
    """A model of one node, and its feeds. The inputs at the positions in `constants` are initializers."""
    names = ["" if x is None else f"x{i}" for i, x in enumerate(inputs)]
    arrays = {name: np.asarray(x) for name, x in zip(names, inputs) if name}
    fixed = [numpy_helper.from_array(arrays.pop(names[i]), names[i]) for i in constants if names[i]]
    declared = [
        helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(x.dtype), [f"n{n}" if dynamic and n > 1 else n for n in x.shape]
        )
        for name, x in arrays.items()
    ]
    domain, _, operator = operator.rpartition(".")
    node = helper.make_node(operator, names, [f"y{i}" for i in range(outputs)], domain=domain, **(attributes or {}))
    graph = helper.make_graph([node], "g", declared, [onnx.ValueInfoProto(name=name) for name in node.output], fixed)
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid(domain, opset)]), arrays


def run(model, **feeds):
    """The outputs of a graph, or of anything that `load` takes."""
    graph = model if isinstance(model, opruntime.Graph) else opruntime.load(model)
    return opruntime.Session(graph, kernels="numpy").run(None, feeds)


def floats(*values):
    return np.array(values, np.float32)


@functools.cache
def node_cases():
    with warnings.catch_warnings(action="ignore"):  # generating them overflows on purpose
        cases = load_model_tests(kind="node")
        if cases[0].model is None:  # an older onnx package lists folders, and makes the cases only when asked
            cases = importlib.import_module("onnx.backend.test.case.node").collect_testcases(None)
        return {case.name: case for case in cases}


def case_feeds(case):
    arrays = [numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in case.data_sets[0][0]]
    return {info.name: np.asarray(x) if np.isscalar(x) else x for info, x in zip(case.model.graph.input, arrays)}
