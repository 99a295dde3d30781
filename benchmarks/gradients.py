"""One forward and backward pass through a benchmark model: ours from the ONNX file alone, and PyTorch's from source."""

import hashlib
from functools import partial
from typing import Any

import numpy as np

from benchmarks import runtimes
from benchmarks.models import MODELS
from benchmarks.runtimes import Feeds
from benchmarks.timing import Call, Outputs

OUTPUT_NAMES = {
    "resnet50": "logits",
    "vit": "logits",
    "whisper": "last_hidden_state",
    "minilm": "last_hidden_state",
    "distilgpt2": "logits",
}


def output_gradient(shape: tuple[int, ...]) -> np.ndarray:
    """The seed of the backward pass. Ones would not do: the sum of a normalised output hardly depends on anything."""
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def float_inputs(feeds: Feeds) -> list[str]:
    return [name for name, array in feeds.items() if array.dtype == np.float32]


class OurStep:
    """Its call returns the model's output, the gradients of `inputs`, then those of `weights`."""

    def __init__(self, name: str, feeds: Feeds, output_shape: tuple[int, ...], inputs: list[str]) -> None:
        import opruntime

        graph = opruntime.load(MODELS[name].path())
        # Single numbers are an exporter's constants, such as an epsilon or an exponent.
        self.weights = {key: array for key, array in graph.weights.items() if array.dtype == "f4" and array.size > 1}
        backward = opruntime.grad(graph, of={OUTPUT_NAMES[name]: "dy"}, wrt=[*inputs, *self.weights])
        self.call: Call = partial(runtimes.our_graph(backward), feeds | {"dy": output_gradient(output_shape)})


class TorchStep:
    """Its call returns the model's output, the gradients of `inputs`, then those of `parameters`."""

    def __init__(self, name: str, feeds: Feeds, inputs: list[str]) -> None:
        from benchmarks.sources.export import torch_module

        self.torch = torch = runtimes.pytorch()
        self.module = torch_module(name).requires_grad_()
        self.module.to(memory_format=torch.channels_last)  # type: ignore[call-overload]  # missing from its stubs
        self.parameters = dict(self.module.named_parameters())
        self.tensors = {key: torch.from_numpy(array) for key, array in feeds.items()}
        for key, tensor in self.tensors.items():
            if tensor.ndim == 4:
                self.tensors[key] = tensor.contiguous(memory_format=torch.channels_last)
        self.wrt = [*(self.tensors[key].requires_grad_() for key in inputs), *self.parameters.values()]
        with torch.no_grad():
            self.output_shape = tuple(self.module(*self.tensors.values()).shape)
        self.seed = torch.from_numpy(output_gradient(self.output_shape))

    def call(self) -> Outputs:
        output = self.module(*self.tensors.values())
        return [tensor.detach().numpy() for tensor in (output, *self.torch.autograd.grad(output, self.wrt, self.seed))]


def as_parameter_gradients(outputs: Outputs, weights: dict[str, np.ndarray], parameters: dict[str, Any]) -> Outputs:
    """Our outputs, with the weights' gradients rearranged to stand for PyTorch's parameters.

    Exporters rename, transpose and duplicate parameters, so a weight is recognised by its contents.
    """
    leading = len(outputs) - len(weights)
    by_contents: dict[bytes, list[np.ndarray]] = {}
    for weight, gradient in zip(weights.values(), outputs[leading:]):
        by_contents.setdefault(_digest(weight), []).append(gradient)

    gradients = []
    for name, parameter in parameters.items():
        value = parameter.detach().numpy()
        shares = [gradient.reshape(value.shape) for gradient in by_contents.get(_digest(value), [])]
        if value.ndim == 2:
            shares += [gradient.T for gradient in by_contents.get(_digest(value.T), [])]
        if not shares:
            raise LookupError(f"no weight of the ONNX file holds PyTorch's {name}")
        gradients.append(np.sum(shares, axis=0))
    return [*outputs[:leading], *gradients]


def _digest(array: np.ndarray) -> bytes:
    return hashlib.sha256(array.tobytes()).digest()
