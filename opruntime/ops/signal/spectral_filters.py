"""What a spectrogram is weighted with: the Hann, Hamming and Blackman windows, and the mel filter bank."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opruntime.errors import Error
from opruntime.ir import Builder, NoGradient, TensorType, Value, register
from opruntime.ir.types import as_dtype
from opruntime.kernels import memory
from opruntime.ops.common import cast
from opruntime.ops.signal.fourier import known_size


def _register_window(name: str, coefficients_of: Callable[..., Sequence[float]], **fields: Any) -> None:
    """A window that is a sum of cosines of 0, 1, ... periods."""

    def window(size: np.ndarray, *, periodic: int, output_datatype: int, **shape: float) -> np.ndarray:
        length, coefficients = size.item(), coefficients_of(**shape)
        if length < 0:
            raise Error(f"a window cannot have size {length}")
        memory.check_size([length, len(coefficients)], np.float64)
        angles = 2 * np.pi * np.arange(length) / max(length if periodic else length - 1, 1)
        cosines = np.cos(angles[:, None] * np.arange(len(coefficients)))
        return (cosines * coefficients).sum(axis=1).astype(as_dtype(output_datatype))

    register(
        name,
        infer=lambda size, *, output_datatype, **_: TensorType(output_datatype, [known_size(size)]),
        kernel=window,
        gradient=NoGradient("its only input is a size", zero=True),
        **fields,
    )


def _export_hamming(
    b: Builder, size: Value, *, alpha: float, beta: float, periodic: int, output_datatype: int
) -> Value:
    """Older opsets fix other coefficients, and a raised Hann window means the same in all of them."""
    hann = b.HannWindow(size, periodic=periodic, output_datatype=np.float64)
    return cast(b, alpha - beta + 2 * beta * hann, as_dtype(output_datatype))


_register_window("HannWindow", lambda: [0.5, -0.5])
_register_window("HammingWindow", lambda alpha, beta: [alpha, -beta], export=_export_hamming)
_register_window("BlackmanWindow", lambda: [0.42, -0.5, 0.08])


def _infer_mel(bands: Value, dft_length: Value, *_: Value, output_datatype: int) -> TensorType:
    return TensorType(output_datatype, [known_size(dft_length) // 2 + 1, known_size(bands)])


def _mel_weight_matrix(*inputs: np.ndarray, output_datatype: int) -> np.ndarray:
    bands, dft_length, sample_rate, lowest, highest = (x.item() for x in inputs)
    if bands < 0 or dft_length < 1 or sample_rate < 1 or not 0 <= lowest <= highest < np.inf:
        raise Error("the sizes and the sample rate must be positive, and the edges in rising order from 0")
    bins = dft_length // 2 + 1
    memory.check_size([bins, bands + 2], np.float64)
    # The corners of the triangles are evenly spaced in mels, which go as the logarithm of 700 + hertz.
    mels = np.linspace(np.log1p(lowest / 700), np.log1p(highest / 700), bands + 2, endpoint=False)
    hertz = 700 * np.expm1(mels)
    hertz[0] = lowest
    corners = (dft_length + 1) * hertz // sample_rate
    if corners[-1] > bins:
        raise Error(f"an upper edge of {highest} Hz is beyond the spectrum of a signal sampled at {sample_rate} Hz")
    left, peak, right = corners[:-2], corners[1:-1], corners[2:]
    offset = np.arange(bins)[:, None] - peak
    half_width = np.maximum(np.where(offset < 0, peak - left, right - peak), 1)
    return np.maximum(1 - np.abs(offset) / half_width, 0).astype(as_dtype(output_datatype))


register(
    "MelWeightMatrix",
    infer=_infer_mel,
    kernel=_mel_weight_matrix,
    gradient=NoGradient("the edges are rounded to whole bins", zero=True),
)
