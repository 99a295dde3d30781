"""The `light` nets that ship with onnx, given weights that would show up wrong indexing.

As shipped, each weight is one repeated constant, and a final Softmax flattens what differences remain.
"""

import math
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper


def write_with_random_weights(name: str, path: Path) -> None:
    model = onnx.load(Path(onnx.__file__).parent / f"backend/test/data/light/light_{name}.onnx")
    graph = model.graph
    stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    shapes = {key: array.shape for key, array in stored.items() if array.dtype == np.float32}
    shapes |= {node.output[0]: tuple(stored[node.input[0]]) for node in graph.node if node.op_type == "ConstantOfShape"}
    nodes = [node for node in graph.node if node.op_type != "ConstantOfShape"]

    output = graph.output[0]
    if nodes[-1].op_type == "Softmax":
        output.name = nodes.pop().input[0]

    uses = {value: (node, position) for node in nodes for position, value in enumerate(node.input)}
    rng = np.random.default_rng(0)
    weights = {key: array for key, array in stored.items() if key in uses}
    for key, shape in shapes.items():
        if key in uses:
            node, position = uses[key]
            if node.op_type == "Unsqueeze":
                node, position = uses[node.output[0]]
            weights[key] = _random_weight(rng, shape, node.op_type, position).astype(np.float32)
    for node in nodes:
        if node.op_type == "BatchNormalization" and uses[node.output[0]][0].op_type in ("Sum", "Concat"):
            weights[node.input[1]] *= 0.4  # or activations would grow with every residual block

    inputs = [value for value in graph.input if value.name not in stored]
    initializers = [numpy_helper.from_array(array, key) for key, array in weights.items()]
    model.graph.CopyFrom(onnx.helper.make_graph(nodes, name, inputs, [output], initializers))
    model.ir_version = 4  # the first in which a weight need not also be an input
    onnx.save(model, path)


def _random_weight(rng: np.random.Generator, shape: tuple[int, ...], operator: str, position: int) -> np.ndarray:
    """Values that keep activations of order one, for the given input of an operator."""
    match operator, position:
        case "Conv" | "Gemm", 1:
            fan_in = math.prod(shape[1:])
            return rng.normal(0, math.sqrt(2 / fan_in), shape)
        case "BatchNormalization", 4:
            return rng.uniform(1.0, 2.0, shape)  # a variance
        case ("BatchNormalization", 1) | ("Mul", _):
            return rng.uniform(0.7, 1.3, shape)
        case _:
            return rng.normal(0, 0.1, shape)
