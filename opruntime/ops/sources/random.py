"""Operators that draw random numbers. A node with a seed gives the same draws on every run."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opruntime.errors import Error
from opruntime.ir import Dim, NoGradient, TensorType, Value, register, types
from opruntime.ir.types import FLOAT32, FLOAT64
from opruntime.kernels import memory
from opruntime.kernels.random import generator
from opruntime.ops.batching import Batch, folded, leading

_DRAWN = NoGradient("its draws do not change smoothly with any input", zero=True)


def _float_dtype(dtype: Any) -> np.dtype:
    if not types.is_float(found := types.as_dtype(dtype)):
        raise Error(f"dtype must be a float type, not {types.onnx_name(found)}")
    return found


def _draws(method: Callable[..., Any], shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
    wide = FLOAT64 if dtype == FLOAT64 else FLOAT32
    return method(dtype=wide, out=memory.empty(shape, wide))


def _normal(shape: Sequence[int], dtype: np.dtype, *, mean: float, scale: float, seed: float | None) -> np.ndarray:
    y = _draws(generator(seed).standard_normal, shape, dtype)
    y *= scale
    y += mean
    return y.astype(dtype, copy=False)


def _uniform(shape: Sequence[int], dtype: np.dtype, *, low: float, high: float, seed: float | None) -> np.ndarray:
    wide = _draws(generator(seed).random, shape, dtype)
    wide *= high - low
    wide += low
    y = wide.astype(dtype, copy=False)
    if low < high:  # rounding can reach `high`, which the range leaves out
        np.minimum(y, np.nextafter(dtype.type(high), dtype.type(low)), out=y)
    return y


def _register_distribution(name: str, draw: Callable[..., np.ndarray]) -> None:
    """Register the operator that is given a shape, and its twin that copies an input's."""

    def draw_for_each(batch: Batch) -> Value:
        attributes = dict(batch.node.attrs)
        like = batch.b.Expand(np.float32(0), batch.shape(*attributes.pop("shape")))
        return getattr(batch.b, f"{name}Like")(like, **attributes)

    register(
        name,
        infer=lambda *, shape, dtype, **_: TensorType(_float_dtype(dtype), shape),
        kernel=lambda *, shape, dtype, **rest: draw(shape, _float_dtype(dtype), **rest),
        batch=draw_for_each,
        gradient=_DRAWN,
        random=True,
    )
    register(
        f"{name}Like",
        infer=lambda x, *, dtype, **_: TensorType(_float_dtype(dtype or x.dtype), x.tensor_type.dims),
        kernel=lambda x, *, dtype, **rest: draw(x.shape, _float_dtype(dtype or x.dtype), **rest),
        batch=leading(),
        gradient=_DRAWN,
        random=True,
    )


_register_distribution("RandomNormal", _normal)
_register_distribution("RandomUniform", _uniform)


def _bernoulli(p: np.ndarray, *, dtype: int | None, seed: float | None) -> np.ndarray:
    return np.asarray(_draws(generator(seed).random, p.shape, p.dtype) < p).astype(types.as_dtype(dtype or p.dtype))


register(
    "Bernoulli",
    infer=lambda p, *, dtype, seed: TensorType(dtype or p.dtype, p.tensor_type.dims),
    kernel=_bernoulli,
    gradient=_DRAWN,
    random=True,
    batch=leading(),
)


def _sample_shape(logits: Sequence[Dim | None], sample_size: int) -> tuple[Any, int]:
    if len(logits) != 2 or logits[1] == 0:
        raise Error("the input must have shape [batch, classes], with at least one class")
    return logits[0], sample_size


def _infer_multinomial(logits: Value, *, dtype: int, sample_size: int, seed: float | None) -> TensorType:
    if types.as_dtype(dtype) not in (np.int32, np.int64):
        raise Error("dtype must be int32 or int64")
    return TensorType(dtype, _sample_shape(logits.dims if logits.has_rank else [None, None], sample_size))


def _multinomial(logits: np.ndarray, *, dtype: int, sample_size: int, seed: float | None) -> np.ndarray:
    draws = _draws(generator(seed).random, _sample_shape(logits.shape, sample_size), FLOAT64)
    wide = logits.astype(FLOAT64)
    peaks = wide.max(1, keepdims=True)
    if not np.isfinite(peaks).all():
        raise Error("each row of logits needs a finite maximum")
    totals = np.exp(wide - peaks).cumsum(1)
    # Complex numbers sort by their real part first, so with the row's number there one search serves every row.
    rows = np.arange(len(totals))[:, None]
    found = np.searchsorted((rows + 1j * (totals / totals[:, -1:])).ravel(), rows + 1j * draws, side="right")
    return (found - rows * totals.shape[1]).astype(types.as_dtype(dtype))


register("Multinomial", infer=_infer_multinomial, kernel=_multinomial, gradient=_DRAWN, random=True, batch=folded())
