"""Attention, a block of queries at a time, so that memory is linear in the length."""

import math

import numpy as np

from opruntime.kernels import blas, memory
from opruntime.kernels.precision import widened

_BLOCK_SCORES = 1 << 21


@widened
def attend(
    q: np.ndarray,
    k: np.ndarray,
    v: np.ndarray,
    bias: np.ndarray | None = None,
    starts: np.ndarray | None = None,
    stops: np.ndarray | None = None,
    sinks: np.ndarray | None = None,
    *,
    scale: float | None,
    softcap: float,
    zeros_for: str,
) -> np.ndarray:
    """The record of Attend says what this computes."""
    (batch, heads, length, size), (_, shared_heads, keys, _) = q.shape, k.shape
    y = memory.empty((batch, heads, length, v.shape[3]), q.dtype)
    scale = 1 / math.sqrt(max(size, 1)) if scale is None else scale
    starts = np.broadcast_to(np.clip(0 if starts is None else starts, 0, keys), (batch, length))
    stops = np.broadcast_to(np.clip(keys if stops is None else stops, starts, keys), (batch, length))
    if bias is not None:
        bias = np.broadcast_to(bias, (batch, heads, length, keys))
    for entry in range(batch if y.size else 0):
        places = _seen_keys(starts[entry], stops[entry], keys)
        is_run = len(places) > 0 and places[-1] - places[0] < len(places)
        seen = slice(places[0], places[-1] + 1) if is_run else places
        turned_keys, values = k[entry][:, seen].swapaxes(1, 2), v[entry][:, seen]
        step = max(1, _BLOCK_SCORES // (heads * max(len(places), 1)))
        for first in range(0, length, step):
            rows = slice(first, first + step)
            queries = q[entry, :, rows]
            count = queries.shape[1]
            grouped = (shared_heads, heads // shared_heads * count)
            logits = blas.matmul(queries.reshape(*grouped, size), turned_keys).reshape(heads, count, len(places))
            logits *= scale
            if softcap > 0:
                logits = np.tanh(logits / softcap) * softcap
            visible = (starts[entry, rows, None] <= places) & (places < stops[entry, rows, None])
            added = np.where(visible, q.dtype.type(0) if bias is None else bias[entry, :, rows][..., seen], -np.inf)
            logits += added
            weights = _softmax(logits, sinks)
            if zeros_for == "nan":
                weights[np.isnan(weights)] = 0
            result = blas.matmul(weights.reshape(*grouped, len(places)), values).reshape(heads, count, -1)
            if zeros_for == "blind":
                np.copyto(result, 0, where=np.isneginf(added).all(-1, keepdims=True))
            y[entry, :, rows] = result
    return y


def _seen_keys(starts: np.ndarray, stops: np.ndarray, keys: int) -> np.ndarray:
    """The places of the keys that lie in some query's range."""
    return np.flatnonzero(np.cumsum(np.bincount(starts, minlength=keys + 1) - np.bincount(stops, minlength=keys + 1)))


def _softmax(logits: np.ndarray, sinks: np.ndarray | None) -> np.ndarray:
    sink = logits.dtype.type(-np.inf) if sinks is None else sinks[:, None, None]
    top = np.maximum(logits.max(-1, keepdims=True, initial=-np.inf), sink)
    logits -= top
    np.exp(logits, out=logits)
    logits /= logits.sum(-1, keepdims=True) + np.exp(sink - top)
    return logits
