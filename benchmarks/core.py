"""The core operators, forward and gradient, in both orders, against PyTorch and ONNX Runtime."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from benchmarks import command, runtimes
from benchmarks.results import Row
from benchmarks.timing import Schedule, Setup, compare, on_feeds

Shape = tuple[int, ...]

SHAPES = {"small": (8, 64, 56, 56), "large": (32, 64, 112, 112)}
SCHEDULE = Schedule(rounds=3, block_seconds=0.04)


@dataclass(frozen=True)
class Case:
    """One operator on one input, as each runtime spells it."""

    input_shape: Shape
    build: Callable[[Any, Any], Any]  # from a Builder and its input
    in_pytorch: Callable[[Any], Any]  # from a tensor over the same memory
    in_onnx: bytes | None = None


def ordered(nchw: Shape, order: str) -> Shape:
    return nchw if order == "NCHW" else (nchw[0], *nchw[2:], nchw[1])


def in_order(function: Callable[[Any], Any], order: str) -> Callable[[Any], Any]:
    """PyTorch sees NHWC memory as a channels-last NCHW tensor. Neither permutation copies."""
    return function if order == "NCHW" else lambda x: function(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


def forward_input(shape: Shape, order: str) -> Any:
    """PyTorch's backward functions take the forward input, for its shape and memory format."""
    torch = runtimes.pytorch()
    return torch.empty(shape, memory_format=torch.contiguous_format if order == "NCHW" else torch.channels_last)


def onnx_model(operator: str, shape: Shape, constants: dict[str, np.ndarray], **attributes: Any) -> bytes:
    graph = helper.make_graph(
        [helper.make_node(operator, ["x", *constants], ["y"], **attributes)],
        operator,
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, shape)],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(array, name) for name, array in constants.items()],
    )
    return helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 21)]).SerializeToString()


def pad(mode: str, width: int, shape: Shape, order: str) -> Case:
    torch_mode = {"reflect": "reflect", "edge": "replicate"}[mode]
    torch_pad = partial(runtimes.pytorch().nn.functional.pad, pad=[width] * 4, mode=torch_mode)
    onnx_pads = np.array(ordered((0, 0, width, width), order) * 2, np.int64)
    return Case(
        ordered(shape, order),
        lambda b, x: b.PadImage(x, pads=[width] * 4, mode=mode, order=order),
        in_order(torch_pad, order),
        onnx_model("Pad", ordered(shape, order), {"pads": onnx_pads}, mode=mode),
    )


def pad_gradient(mode: str, width: int, shape: Shape, order: str) -> Case:
    aten = runtimes.pytorch().ops.aten
    backward = {"reflect": aten.reflection_pad2d_backward, "edge": aten.replication_pad2d_backward}[mode]
    x = forward_input(shape, order)
    return Case(
        ordered((*shape[:2], *(size + 2 * width for size in shape[2:])), order),
        lambda b, dy: b.PadImageGradient(dy, pads=[width] * 4, mode=mode, order=order),
        in_order(lambda dy: backward(dy, x, [width] * 4), order),
    )


def pool_attributes(kernel: int, stride: int, padding: int) -> dict[str, Any]:
    return {"kernel_shape": [kernel] * 2, "strides": [stride] * 2, "pads": [padding] * 4}


def pool(kernel: int, stride: int, padding: int, shape: Shape, order: str) -> Case:
    attributes = pool_attributes(kernel, stride, padding)
    avg_pool2d = runtimes.pytorch().nn.functional.avg_pool2d
    return Case(
        ordered(shape, order),
        lambda b, x: b.AveragePool(x, order=order, **attributes),
        in_order(lambda x: avg_pool2d(x, kernel, stride, padding, count_include_pad=False), order),
        onnx_model("AveragePool", shape, {}, **attributes) if order == "NCHW" else None,
    )


def pool_gradient(kernel: int, stride: int, padding: int, shape: Shape, order: str) -> Case:
    attributes = pool_attributes(kernel, stride, padding)
    backward = runtimes.pytorch().ops.aten.avg_pool2d_backward
    x = forward_input(shape, order)
    input_shape = np.array(ordered(shape, order), np.int64)
    return Case(
        ordered((*shape[:2], *((size + 2 * padding - kernel) // stride + 1 for size in shape[2:])), order),
        lambda b, dy: b.AveragePoolGradient(dy, input_shape, order=order, **attributes),
        in_order(lambda dy: backward(dy, x, [kernel] * 2, [stride] * 2, [padding] * 2, False, False, None), order),
    )


def unfold_backward(size: int, step: int, shape: Shape, order: str) -> Case:
    """Along the width, which is the innermost axis in NCHW and has the channels inside it in NHWC."""
    shape, dim = ordered(shape, order), order.index("W")
    backward = runtimes.pytorch().ops.aten.unfold_backward
    return Case(
        (*shape[:dim], (shape[dim] - size) // step + 1, *shape[dim + 1 :], size),
        lambda b, dy: b.UnfoldBackward(dy, np.array(shape, np.int64), dim=dim, size=size, step=step),
        lambda dy: backward(dy, shape, dim, size, step),
    )


OPERATORS: dict[str, Callable[[Shape, str], Case]] = {
    **{
        f"pad {mode} {width} {direction}": partial(make, mode, width)
        for mode, width in itertools.product(("reflect", "edge"), (1, 3))
        for direction, make in (("forward", pad), ("gradient", pad_gradient))
    },
    "pool 3x3/1 forward": partial(pool, 3, 1, 1),
    "pool 3x3/1 gradient": partial(pool_gradient, 3, 1, 1),
    "pool 2x2/2 forward": partial(pool, 2, 2, 0),
    "pool 2x2/2 gradient": partial(pool_gradient, 2, 2, 0),
    "unfold 4/2 gradient": partial(unfold_backward, 4, 2),
    "unfold 2/2 gradient": partial(unfold_backward, 2, 2),
}

CASES = {
    f"{operator} {order} {size}": partial(make, shape, order)
    for size, shape in SHAPES.items()
    for operator, make in OPERATORS.items()
    for order in ("NCHW", "NHWC")
}


def our_model(case: Case, kernels: str) -> runtimes.Model:
    import opruntime

    builder = opruntime.Builder()
    x = builder.input("x", np.float32, list(case.input_shape))
    return runtimes.our_graph(builder.build(y=case.build(builder, x)), kernels=kernels)


def copy_limit(elements_moved: int) -> Callable[[], object]:
    """A two-thread copy that reads and writes as many bytes in all, between buffers that are already mapped."""
    torch = runtimes.pytorch()
    source, target = torch.ones(elements_moved // 2), torch.ones(elements_moved // 2)
    return lambda: target.copy_(source)


def measure(name: str, quick: bool) -> Row:
    case = CASES[name]()
    feeds = {"x": np.random.default_rng(0).random(case.input_shape, np.float32)}
    tensor = runtimes.pytorch().from_numpy(feeds["x"])

    def in_pytorch() -> list[np.ndarray]:
        return [case.in_pytorch(tensor).numpy()]

    peers: dict[str, Setup] = {runtimes.PYTORCH: lambda: in_pytorch}
    if case.in_onnx:
        peers[runtimes.ORT] = on_feeds(partial(runtimes.onnx_runtime, case.in_onnx), feeds)
    row = compare(
        name,
        on_feeds(partial(our_model, case, "auto"), feeds),
        peers,
        SCHEDULE.shortened(quick),
        tolerance=1e-5,
        context={"NumPy tier": on_feeds(partial(our_model, case, "numpy"), feeds)},
        limits={"copy": copy_limit(math.prod(case.input_shape) + in_pytorch()[0].size)},
    )
    # On a busy machine PyTorch's threads can end up on one core, where every call takes whole time slices.
    if row.ours is not None and row.context["copy"] > 3 * row.ours:
        row.notes.append("the copy ran far too slowly, so PyTorch was disturbed and this ratio means nothing")
    return row


BENCHMARK = command.Benchmark("Core operators", "geometric mean ≥ 6×, no row below 1×", CASES, measure)

if __name__ == "__main__":
    command.main(__doc__, BENCHMARK)
