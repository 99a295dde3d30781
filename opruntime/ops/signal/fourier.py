"""DFT and STFT. A signal's last axis holds a real part, or a real and an imaginary one."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from opruntime.errors import Error
from opruntime.ir import Builder, Dim, Node, TensorType, Value, dims, register, shapes
from opruntime.kernels import memory
from opruntime.kernels.pool import parallel_for
from opruntime.kernels.precision import widened
from opruntime.ops.batching import folded, leading
from opruntime.ops.common import cast, entries, int_vector, shape_of, size_of

_BLOCK = 1 << 16  # samples transformed together


def _check_parts(shape: Sequence[Dim]) -> None:
    if len(shape) < 2 or (dims.differ(shape[-1], 1) and dims.differ(shape[-1], 2)):
        raise Error("the signal needs a last axis of length 1 if it is real, or 2 if it is complex")


def _as_numbers(x: np.ndarray) -> np.ndarray:
    """The signal without its last axis."""
    return (x if x.shape[-1] == 1 else np.ascontiguousarray(x).view(np.result_type(x, np.complex64)))[..., 0]


def _transform(signal: np.ndarray, length: int, out: np.ndarray, name: str, window: np.ndarray | None = None) -> None:
    """Run one of SciPy's transforms along the last axis of 3-D arrays. `out` may keep only the first bins."""
    import scipy.fft

    if signal.shape[0] < signal.shape[1]:
        signal, out = signal.swapaxes(0, 1), out.swapaxes(0, 1)

    def run(part: slice) -> None:
        block = signal[part] if window is None else signal[part] * window
        out[part] = getattr(scipy.fft, name)(block, length)[..., : out.shape[2]]

    if out.size:
        parallel_for(len(signal), run, 4 * out.size, max(1, _BLOCK // out[0].size))


# DFT


def _dft_layout(
    shape: Sequence[Dim], length: Dim | None, axis: int, inverse: int, onesided: int
) -> tuple[int, Dim, list[Dim]]:
    """The axis from the front, the length of the transform, and the output's shape."""
    _check_parts(shape)
    axis = shapes.axis_index(axis, len(shape))
    if axis == len(shape) - 1:
        raise Error("the last axis holds the real and imaginary parts, so it cannot be transformed")
    if onesided and not inverse and shape[-1] == 2:
        raise Error("a one-sided transform needs a real signal")
    if length is None:
        length = 2 * (shape[axis] - 1) if inverse and onesided else shape[axis]
    if dims.below(length, 1):
        raise Error(f"the length of the transform must be positive, not {length}")
    result = [*shape[:-1], 1 if inverse and onesided else 2]
    result[axis] = length // 2 + 1 if onesided and not inverse else length
    return axis, length, result


def known_size(scalar: Value) -> Dim:
    """The size that a scalar input holds, or a new unknown."""
    sizes = entries(scalar) or shapes.unknown(1)
    if len(sizes) != 1:
        raise Error(f"{scalar.name!r} must be one number")
    return sizes[0]


def _infer_dft(x: Value, length: Any = None, axis: Any = None, *, inverse: int, onesided: int) -> TensorType:
    if axis is not None and axis.const is None:
        return TensorType(x.dtype, [*[None] * (x.rank - 1), 1 if inverse and onesided else 2])
    index = -2 if axis is None else axis.const.item()
    return TensorType(x.dtype, _dft_layout(x.dims, length and known_size(length), index, inverse, onesided)[2])


@widened
def _dft(x: np.ndarray, length: Any = None, axis: Any = None, *, inverse: int, onesided: int) -> np.ndarray:
    length = None if length is None else length.item()
    axis = -2 if axis is None else axis.item()
    axis, length, shape = _dft_layout(x.shape, length, axis, inverse, onesided)
    out = memory.empty(shape, x.dtype)  # type: ignore[arg-type]
    before, after = math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 : -1])
    signal, target = (_as_numbers(y).reshape(before, y.shape[axis], after).swapaxes(1, 2) for y in (x, out))
    _transform(signal, length, target, "i" * bool(inverse) + "r" * bool(onesided) + "fft")
    return out


def _dft_gradient(b: Builder, node: Node, dy: Value) -> Value:
    """The adjoint of a transform is the opposite transform, rescaled, then cut or padded to the input's length."""
    x, inverse, onesided = node.operands[0], node.attrs["inverse"], node.attrs["onesided"]
    axis = node.input(2) or b.constant(-2)
    axes = b.Reshape(axis, [1])

    def length_of(value: Value) -> Value:
        return b.Gather(shape_of(b, value), axes)

    def with_length(value: Value, length: Value) -> Value:
        missing = length - length_of(value)
        return value if missing.items == (0,) else b.Pad(value, int_vector(b, [0, missing]), None, axes)

    if (given := node.input(1)) is not None:
        length = b.Reshape(cast(b, given, np.int64), [1])
    else:
        length = length_of(dy if inverse else x)
    count = cast(b, length, dy.dtype)
    if not inverse:
        dx = b.DFT(with_length(dy, length), None, axis, inverse=1) * count
    else:
        dx = b.DFT(dy, None, axis, onesided=onesided) / count
    if inverse and onesided:
        # Every bin but the first and the Nyquist one also stands for its mirror image.
        bins = b.Range(0, b.Squeeze(length // 2 + 1, [0]), 1)
        copies = cast(b, (bins > 0) & (2 * bins < length), dy.dtype) + 1
        dx = dx * b.Reshape(copies, b.Where(b.Equal(np.arange(x.rank), axes % x.rank), -1, 1))
    dx = with_length(dx, length_of(x))
    return dx if x.dims[-1] == 2 else b.Slice(dx, [0], int_vector(b, [size_of(b, x, -1)]), [-1])


register("DFT", infer=_infer_dft, kernel=_dft, gradient=_dft_gradient, batch=leading(axis=2))


# STFT


def _stft_layout(
    shape: Sequence[Dim], step: Dim, window: Sequence[Dim] | None, length: Dim | None, onesided: int
) -> tuple[Dim, list[Dim]]:
    """The length of a frame, and the output's shape. PyTorch exports a real signal without its last axis."""
    if len(shape) not in (2, 3) or (window is not None and len(window) != 1):
        raise Error("the signal must be [batch, samples, 1 or 2], and the window a vector")
    _check_parts((*shape, 1)[:3])
    if window is not None:
        length = window[0] if length is None else shapes.same_size(window[0], length, "the window and frame lengths")
    length = shape[1] if length is None else length
    if dims.below(step, 1) or dims.below(length, 1) or dims.below(shape[1], length):
        raise Error(f"frames of length {length} at steps of {step} cannot be taken from {shape[1]} samples")
    return length, [shape[0], (shape[1] - length) // step + 1, length // 2 + 1 if onesided else length, 2]


def _infer_stft(x: Value, step: Value, window: Any = None, length: Any = None, *, onesided: int) -> TensorType:
    _, shape = _stft_layout(x.dims, known_size(step), window and window.dims, length and known_size(length), onesided)
    return TensorType(x.dtype, shape)


@widened
def _stft(x: np.ndarray, step: np.ndarray, window: Any = None, length: Any = None, *, onesided: int) -> np.ndarray:
    window_shape = None if window is None else window.shape
    length = None if length is None else length.item()
    length, shape = _stft_layout(x.shape, step.item(), window_shape, length, onesided)
    out = memory.empty(shape, x.dtype)  # type: ignore[arg-type]
    # In float32 a faint bin can cancel to exactly zero, and vocoders that take its phase as atan(im / re) get NaN.
    wide = x.astype(np.float64, copy=False)
    signal = wide if x.ndim == 2 else _as_numbers(wide)
    frames = np.lib.stride_tricks.sliding_window_view(signal, length, axis=1)[:, :: step.item()]
    _transform(frames, length, _as_numbers(out), "rfft" if onesided and np.isrealobj(signal) else "fft", window)
    return out


def _expand_stft(b: Builder, x: Value, step: Value, window: Any = None, length: Any = None, *, onesided: int) -> Value:
    def as_count(value: int | Value) -> Value:
        return b.Reshape(cast(b, b.adopt(value), np.int64), np.zeros(0, np.int64))

    signal = b.Unsqueeze(x, [2]) if x.rank == 2 else x
    samples = as_count(size_of(b, x, 1))
    length = as_count(size_of(b, window, 0) if window else length or samples)
    starts = b.Range(0, samples - length + 1, as_count(step))
    frames = b.Gather(signal, b.Unsqueeze(starts, [1]) + b.Range(0, length, 1), axis=1)
    if window is not None:
        frames = frames * b.Unsqueeze(window, [1])
    if not onesided or signal.dims[2] == 1:
        return b.DFT(frames, onesided=onesided)
    return b.Slice(b.DFT(frames), [0], b.Unsqueeze(length // 2 + 1, [0]), [2])


def _export_stft(b: Builder, x: Value, *rest: Value | None, onesided: int) -> Value | None:
    """ONNX's checker wants the axis of a real signal's one part."""
    return b.STFT(b.Unsqueeze(x, [2]), *rest, onesided=onesided) if x.has_rank and x.rank == 2 else None


# Its parts would still wait for NumPy, and round more often.
register("STFT", infer=_infer_stft, kernel=_stft, expand=_expand_stft, export=_export_stft, batch=folded(), fuses=False)
