"""The optimizers of ONNX's training domain. Each takes a rate, a step number, then its tensors in equal groups."""

from collections.abc import Callable, Sequence
from typing import Any

from opruntime.errors import Error
from opruntime.ir import Attribute, Builder, Value, register
from opruntime.ops.common import cast, scalar


def _register(name: str, update: Callable[..., Sequence[Value]], state_count: int, **fields: Any) -> None:
    """`update` steps one tensor: (builder, rate, step, x, gradient, *states, **attributes) -> (x, *states)."""

    def expand(b: Builder, rate: Value, step: Value, *tensors: Value, **attributes: Any) -> tuple[Value, ...]:
        count, rest = divmod(len(tensors), 2 + state_count)
        if rest or not count:
            raise Error(f"it takes {2 + state_count} tensors for each one that it updates, but has {len(tensors)}")
        decay, updated = attributes.pop("norm_coefficient"), []
        for index in range(count):
            x, gradient, *states = tensors[index::count]
            gradient = gradient + x * decay if decay else gradient
            updated.append(
                update(b, cast(b, rate, x.dtype), cast(b, step, x.dtype), x, gradient, *states, **attributes)
            )
        return tuple(value for group in zip(*updated) for value in group)

    # Few runtimes know the training domain, so a file gets the expansion too.
    register(name, domain="ai.onnx.preview.training", expand=expand, export=expand, **fields)


def _adagrad(
    b: Builder,
    rate: Value,
    step: Value,
    x: Value,
    gradient: Value,
    squares: Value,
    *,
    decay_factor: float,
    epsilon: float,
) -> Sequence[Value]:
    squares = squares + gradient * gradient
    return x - rate / (step * decay_factor + 1) * gradient / (b.Sqrt(squares) + epsilon), squares


def _adam(
    b: Builder,
    rate: Value,
    step: Value,
    x: Value,
    gradient: Value,
    mean: Value,
    squares: Value,
    *,
    alpha: float,
    beta: float,
    epsilon: float,
    norm_coefficient_post: float,
) -> Sequence[Value]:
    mean = mean * alpha + gradient * (1 - alpha)
    squares = squares * beta + gradient * gradient * (1 - beta)
    mean_bias, squares_bias = (b.Where(step > 0, 1 - b.Pow(scalar(b, keep, x), step), 1) for keep in (alpha, beta))
    x = x - rate * b.Sqrt(squares_bias) / mean_bias * mean / (b.Sqrt(squares) + epsilon)
    return x * (1 - norm_coefficient_post), mean, squares


def _momentum(
    b: Builder,
    rate: Value,
    step: Value,
    x: Value,
    gradient: Value,
    velocity: Value,
    *,
    alpha: float,
    beta: float,
    mode: str,
) -> Sequence[Value]:
    velocity = velocity * alpha + gradient * b.Where(step > 0, scalar(b, beta, x), 1)
    return x - rate * (gradient + velocity * alpha if mode == "nesterov" else velocity), velocity


_register("Adagrad", _adagrad, 1)
_register("Adam", _adam, 2)
_register(
    "Momentum", _momentum, 1, attributes={"mode": Attribute("string", required=True, choices=("standard", "nesterov"))}
)
