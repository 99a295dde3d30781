import numpy as np
import pytest

import opruntime
from tests.support import assert_differentiates, assert_matches_onnxruntime, normal, run

REAL, COMPLEX = normal(3, 6, 5, 1), normal(3, 6, 5, 2)


def dft(length=None, axis=None, **attributes):
    return lambda b, x: b.DFT(x, length, axis, **attributes)


GRADIENT_CASES = {
    "complex": (dft(), COMPLEX),
    "real, padded": (dft(8, 1), REAL),
    "inverse, cut": (dft(4, 1, inverse=1), COMPLEX),
    "one-sided, odd": (dft(onesided=1), REAL),
    "one-sided, even": (dft(None, -3, onesided=1), REAL),
    "inverse one-sided": (dft(inverse=1, onesided=1), COMPLEX),
    "inverse one-sided, odd": (dft(13, 1, inverse=1, onesided=1), COMPLEX),
    "axis at run time": (lambda b, x, axis: b.DFT(x, None, axis, inverse=1, onesided=1), COMPLEX, np.array(1)),
    "windowed frames": (lambda b, x, window: b.STFT(x, 3, window), normal(2, 20, 1), normal(8)),
    "odd frames": (lambda b, x: b.STFT(x, 2, None, 5, onesided=0), normal(2, 12, 1)),
    "complex frames": (lambda b, x: b.STFT(x, 4, None, 6, onesided=0), normal(1, 15, 2)),
}


@pytest.mark.parametrize("case", GRADIENT_CASES)
def test_transforms_match_onnxruntime(case):
    function, *arrays = GRADIENT_CASES[case]
    assert_matches_onnxruntime(function, *(x.astype(np.float32) if x.dtype.kind == "f" else x for x in arrays))


@pytest.mark.parametrize("case", GRADIENT_CASES)
def test_gradients(case):
    assert_differentiates(*GRADIENT_CASES[case])


def test_a_signal_may_come_without_its_last_axis():
    x = normal(2, 20)
    spectra = run(lambda b, x: b.STFT(x, 4, None, 8), x)
    np.testing.assert_allclose(spectra[:, 1].view(complex)[..., 0], np.fft.rfft(x[:, 4:12]), atol=1e-12)


@pytest.mark.parametrize("periodic", [0, 1])
@pytest.mark.parametrize("name", ["HannWindow", "HammingWindow", "BlackmanWindow"])
def test_windows_match_onnxruntime(name, periodic):
    assert_matches_onnxruntime(lambda b, size: getattr(b, name)(size, periodic=periodic), np.array(11))


@pytest.mark.parametrize("arguments", [(400, 16000, 0.0, 8000.0), (64, 8000, 125.0, 3800.0), (2048, 44100, 20.0, 2e4)])
def test_mel_filters_match_onnxruntime(arguments):
    assert_matches_onnxruntime(lambda b, bands: b.MelWeightMatrix(bands, *arguments), np.array(40))


@pytest.mark.parametrize(
    ("function", "shape", "message"),
    [
        (dft(), [4, 3], "last axis of length 1"),
        (dft(None, -1), [4, 2], "cannot be transformed"),
        (dft(onesided=1), [4, 2], "needs a real signal"),
        (lambda b, x: b.STFT(x, 0, None, 4), [1, 8, 1], "steps of 0"),
        (lambda b, x: b.STFT(x, 1, None, 9), [1, 8, 1], "from 8 samples"),
    ],
)
def test_mistakes_are_reported_at_the_call(function, shape, message):
    b = opruntime.Builder()
    with pytest.raises(opruntime.Error, match=message):
        function(b, b.input("x", np.float32, shape))


def test_the_faint_bins_of_a_steady_signal_do_not_cancel_to_zero(kernels):
    window = (0.5 - 0.5 * np.cos(np.arange(20, dtype=np.float32) * np.float32(np.pi / 10))).astype(np.float32)
    window[3] = np.nextafter(window[3], 1)
    levels = np.linspace(0.001, 0.01, 200, dtype=np.float32)[:, None, None].repeat(20, axis=1)
    spectra = run(lambda b, x: b.STFT(x, 5, window), levels, kernels=kernels)
    exact = np.fft.rfft(levels[:, :, 0].astype(np.float64) * window)
    np.testing.assert_allclose(np.hypot(*np.moveaxis(spectra[:, 0], -1, 0)), np.abs(exact), rtol=1e-5)


def test_a_signal_without_an_axis_of_parts_exports():
    assert_matches_onnxruntime(lambda b, x: b.STFT(x, 4, None, 8), normal(2, 32, dtype=np.float32))
