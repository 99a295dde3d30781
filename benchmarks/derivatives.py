"""Jacobians, Hessians, per-example gradients and recurrent layers' gradients, against torch.func and jitted JAX.

Every runtime holds the weights as constants, and takes and returns NumPy arrays.
"""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import opruntime
from benchmarks import command, runtimes
from benchmarks.results import Row
from benchmarks.timing import Call, Schedule, Setup, compare

SCHEDULE = Schedule(rounds=4, block_seconds=0.3)
JAX = "JAX"

Setups = tuple[Setup, Setup, Setup]  # ours, PyTorch's and JAX's


def _random(rng: np.random.Generator, *shape: int, fan_in: int = 1) -> np.ndarray:
    return rng.standard_normal(shape, np.float32) * fan_in**-0.5


def _ours(graph: opruntime.Graph, skipped: int, **feeds: np.ndarray) -> Call:
    model = runtimes.our_graph(graph)
    return lambda: model(feeds)[skipped:]


def _on_torch(function: Callable[..., Any], *arrays: np.ndarray) -> Call:
    torch = runtimes.pytorch()
    return lambda: [y.detach().numpy() for y in function(*map(torch.from_numpy, arrays))]


def _on_jax(function: Callable[..., Any], *arrays: np.ndarray) -> Call:
    import jax

    compiled = jax.jit(function)
    return lambda: [np.asarray(y) for y in compiled(*arrays)]


def tanh_network(transform: str, *widths: int) -> Setups:
    """`transform` is the name that both peers give it."""
    rng = np.random.default_rng(0)
    layers = [(_random(rng, m, n, fan_in=m), _random(rng, n, fan_in=m)) for m, n in itertools.pairwise(widths)]
    point = _random(rng, widths[0])

    def network(tanh: Callable[[Any], Any], layers: list[Any], x: Any) -> Any:
        for weight, bias in layers[:-1]:
            x = tanh(x @ weight + bias)
        y = x @ layers[-1][0] + layers[-1][1]
        return y[0] if widths[-1] == 1 else y

    def ours() -> Call:
        b = opruntime.Builder()
        graph = b.build(y=network(b.Tanh, layers, b.input("x", np.float32, point.shape)))
        derive = opruntime.hessian if transform == "hessian" else opruntime.jacobian
        return _ours(derive(graph, of="y", wrt="x"), 1, x=point)

    def on_torch() -> Call:
        torch = runtimes.pytorch()
        tensors = [tuple(map(torch.from_numpy, layer)) for layer in layers]
        derivative = getattr(torch.func, transform)(partial(network, torch.tanh, tensors))
        return _on_torch(lambda x: [derivative(x)], point)

    def on_jax() -> Call:
        import jax

        derivative = getattr(jax, transform)(partial(network, jax.numpy.tanh, layers))
        return _on_jax(lambda x: [derivative(x)], point)

    return ours, on_torch, on_jax


def per_example_gradients(batch: int) -> Setups:
    """Two convolutions with max pooling and a dense layer, on 28 × 28 images, under cross-entropy."""
    rng = np.random.default_rng(0)
    shapes = [(16, 1, 3, 3), (16,), (32, 16, 3, 3), (32,), (10, 32 * 7 * 7), (10,)]
    weights = [_random(rng, *shape, fan_in=int(np.prod(shape[1:])) if len(shape) > 1 else 100) for shape in shapes]
    images, labels = _random(rng, batch, 1, 1, 28, 28), rng.integers(0, 10, (batch, 1))

    def ours() -> Call:
        b = opruntime.Builder()
        x, names = b.input("image", np.float32, [1, 1, 28, 28]), [f"w{i}" for i in range(len(weights))]
        w = list(map(b.constant, weights, names))
        for i in (0, 2):
            x = b.MaxPool(b.Relu(b.Conv(x, w[i], w[i + 1], pads=[1] * 4)), kernel_shape=[2, 2], strides=[2, 2])
        loss = b.SoftmaxCrossEntropyLoss(b.Gemm(b.Flatten(x), w[4], w[5], transB=1), b.input("label", np.int64, [1]))
        graph = opruntime.vmap(opruntime.grad(b.build(loss=loss), of="loss", wrt=names), ["image", "label"])
        return _ours(graph, 1, image=images, label=labels)

    def on_torch() -> Call:
        torch = runtimes.pytorch()
        nn = torch.nn.functional

        def loss(w: list[Any], x: Any, label: Any) -> Any:
            for i in (0, 2):
                x = nn.max_pool2d(nn.relu(nn.conv2d(x, w[i], w[i + 1], padding=1)), 2)
            return nn.cross_entropy(nn.linear(x.flatten(1), w[4], w[5]), label)

        gradients = torch.func.vmap(torch.func.grad(loss), (None, 0, 0))
        return _on_torch(partial(gradients, list(map(torch.from_numpy, weights))), images, labels)

    def on_jax() -> Call:
        import jax

        def loss(w: list[Any], x: Any, label: Any) -> Any:
            for i in (0, 2):
                x = jax.nn.relu(jax.lax.conv(x, w[i], (1, 1), "SAME") + w[i + 1][:, None, None])
                x = jax.lax.reduce_window(x, -np.inf, jax.lax.max, (1, 1, 2, 2), (1, 1, 2, 2), "VALID")
            return -jax.nn.log_softmax(w[4] @ x.ravel() + w[5])[label[0]]

        return _on_jax(partial(jax.vmap(jax.grad(loss), (None, 0, 0)), weights), images, labels)

    return ours, on_torch, on_jax


def recurrent_gradients(kind: str, steps: int, batch: int, width: int, directions: int) -> Setups:
    """The output, then the gradients of the input and of both weights. The weights' gates are in ONNX's order."""
    rng = np.random.default_rng(0)
    torch_order = [0, 2, 3, 1] if kind == "LSTM" else [1, 0, 2]
    gates = len(torch_order)
    w, r = (_random(rng, directions, gates * width, width, fan_in=3 * width) for _ in range(2))
    x, seed = _random(rng, steps, batch, width), _random(rng, steps, directions, batch, width)

    def ours() -> Call:
        b = opruntime.Builder()
        options: dict[str, Any] = {"linear_before_reset": 1} if kind == "GRU" else {}
        options |= {"hidden_size": width, "direction": "bidirectional" if directions == 2 else "forward"}
        inputs = b.input("x", np.float32, ["steps", batch, width]), b.constant(w, "w"), b.constant(r, "r")
        graph = b.build(y=getattr(b, kind)(*inputs, **options)[0])
        return _ours(opruntime.grad(graph, of={"y": "dy"}, wrt=["x", "w", "r"]), 0, x=x, dy=seed)

    def on_torch() -> Call:
        torch = runtimes.pytorch()
        layer = getattr(torch.nn, kind)(width, width, bias=False, bidirectional=directions == 2)
        rows = torch.arange(gates * width).reshape(gates, width)[torch_order].ravel()
        parameters = list(layer.parameters())
        for parameter, array in zip(parameters, itertools.chain(*zip(w, r))):
            parameter.data.copy_(torch.from_numpy(array)[rows])

        def step(x: Any, dy: Any) -> list[Any]:
            y = layer(x.requires_grad_())[0].unflatten(2, (directions, width)).transpose(1, 2)
            dx, *rest = torch.autograd.grad(y, [x, *parameters], dy)
            return [y, dx, *(torch.stack(rest[first::2])[:, rows.argsort()] for first in (0, 1))]

        return _on_torch(step, x, seed)

    def on_jax() -> Call:
        import jax
        from jax import numpy as jnp
        from jax.nn import sigmoid

        def cell(r: Any, state: Any, projected: Any) -> Any:
            h, c = state
            if kind == "LSTM":
                i, o, f, g = jnp.split(projected + h @ r.T, 4, axis=1)
                c = sigmoid(f) * c + sigmoid(i) * jnp.tanh(g)
                h = sigmoid(o) * jnp.tanh(c)
            else:
                (xz, xr, xn), (hz, hr, hn) = jnp.split(projected, 3, axis=1), jnp.split(h @ r.T, 3, axis=1)
                h = (1 - (z := sigmoid(xz + hz))) * jnp.tanh(xn + sigmoid(xr + hr) * hn) + z * h
            return (h, c), h

        def layer(x: Any, w: Any, r: Any) -> Any:
            start = (jnp.zeros((batch, width)),) * 2
            runs = [jax.lax.scan(partial(cell, r[d]), start, x @ w[d].T, reverse=d == 1) for d in range(directions)]
            return jnp.stack([outputs for _, outputs in runs], axis=1)

        def step(x: Any, dy: Any) -> list[Any]:
            y, pull = jax.vjp(layer, x, w, r)
            return [y, *pull(dy)]

        return _on_jax(step, x, seed)

    return ours, on_torch, on_jax


ROWS: dict[str, Callable[[], Setups]] = {
    "Jacobian, 400 to 10": partial(tanh_network, "jacrev", 400, 400, 400, 400, 10),
    "Jacobian, 10 to 400": partial(tanh_network, "jacfwd", 10, 400, 400, 400, 400),
    "Hessian, 100 inputs": partial(tanh_network, "hessian", 100, 400, 400, 1),
    "Per-example gradients, CNN": partial(per_example_gradients, 64),
    "LSTM gradients, two-way": partial(recurrent_gradients, "LSTM", 100, 32, 256, 2),
    "GRU gradients, two-way": partial(recurrent_gradients, "GRU", 100, 32, 256, 2),
    "LSTM gradients, long and narrow": partial(recurrent_gradients, "LSTM", 2000, 1, 32, 1),
}


def measure(name: str, quick: bool) -> Row:
    ours, on_torch, on_jax = ROWS[name]()
    return compare(name, ours, {runtimes.PYTORCH: on_torch, JAX: on_jax}, SCHEDULE.shortened(quick))


BENCHMARK = command.Benchmark("Derivatives", "≥ 1.5×, and no row below 1×", ROWS, measure)

if __name__ == "__main__":
    command.main(__doc__, BENCHMARK)
