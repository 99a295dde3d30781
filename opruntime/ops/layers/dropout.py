"""Dropout."""

from typing import Any

import numpy as np

from opruntime.errors import Error
from opruntime.ir import Builder, Node, TensorType, Type, Value, dims, register, types
from opruntime.kernels import random
from opruntime.kernels.precision import accumulator
from opruntime.ops.axes import of_first_input
from opruntime.ops.common import cast, scalar, widen

_DEFAULT_RATIO = 0.5


def _may_drop(_: Value, ratio: Value | None = None, training_mode: Value | None = None, **__: Any) -> bool:
    """False where the node is known to pass its input on unchanged."""
    if training_mode is None:
        return False
    return not any(
        value is not None and value.const is not None and not value.const.any() for value in (ratio, training_mode)
    )


def _infer(x: Value, *settings: Value | None, **_: Any) -> list[Type]:
    for setting in settings:
        if setting is not None and setting.has_rank and dims.differ(dims.product(setting.dims), 1):
            raise Error("ratio and training_mode must each be one number")
    return [x.type, TensorType(types.BOOL, x.tensor_type.dims)]


def _dropout(
    x: np.ndarray, ratio: Any = None, training_mode: Any = None, *, seed: int | None
) -> tuple[np.ndarray, ...]:
    share = _DEFAULT_RATIO if ratio is None else float(ratio.item())
    if training_mode is None or not training_mode.item() or share == 0:
        return x, np.broadcast_to(True, x.shape)
    if not 0 < share < 1:
        raise Error(f"ratio must be at least 0 and below 1, not {share}")
    # A seed gives the mask that ONNX's own implementation draws, which uses NumPy's first generator.
    generator = random.generator(None) if seed is None else np.random.RandomState(seed % 2**32)
    kept = np.asarray(generator.random(x.shape) >= share)
    y = x.astype(accumulator(x.dtype), copy=False) * kept
    y /= 1 - share
    return y.astype(x.dtype, copy=False), kept


def _gradient(b: Builder, node: Node, seeds: tuple[Value, None]) -> Value:
    dy, ratio, training_mode = seeds[0], node.input(1), node.input(2)
    if training_mode is None or not _may_drop(node.operands[0], ratio, training_mode):
        return dy
    _, kept = node.output.builder.all_outputs(node)
    wide = widen(b, dy)
    share = scalar(b, _DEFAULT_RATIO, wide) if ratio is None else cast(b, b.Squeeze(ratio), wide.dtype)
    return cast(b, b.Where(kept, b.Div(wide, b.Where(b.Squeeze(training_mode), 1 - share, 1)), 0), dy.dtype)


def _simplify(b: Builder, node: Node, x: Value, ratio: Any = None, training: Any = None) -> tuple[Value, ...] | None:
    is_off = training is None or (training.const is not None and not training.const.any())
    return (x, b.Expand(np.array(True), b.Shape(x)))[: len(node.outputs)] if is_off else None


register(
    "Dropout",
    infer=_infer,
    kernel=_dropout,
    gradient=_gradient,
    random=_may_drop,
    kind="move",
    axes=of_first_input,
    settings=(1,),
    simplify=_simplify,
)
