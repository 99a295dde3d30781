"""MaxPoolGradient's generated kernels against the NumPy tier."""

import numpy as np
import pytest

from tests.support import assert_tiers_agree, normal, run

pytestmark = pytest.mark.usefixtures("generated")

CASES = [
    ((2, 64, 9, 8), {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 1, 1, 1]}),
    ((1, 17, 7, 10), {"kernel_shape": [2, 3], "strides": [3, 2], "ceil_mode": 1}),
    ((2, 6, 5, 15), {"kernel_shape": [3, 2], "auto_pad": "SAME_LOWER", "order": "NHWC"}),
    ((2, 3, 6, 5), {"kernel_shape": [2, 2], "pads": [3, 0, 1, 3]}),
    ((3, 1, 40), {"kernel_shape": [5], "strides": [2]}),
    ((1, 9, 4, 5, 6), {"kernel_shape": [2, 3, 2], "strides": [1, 2, 2], "pads": [1, 1, 0, 0, 1, 1]}),
]


@pytest.mark.parametrize("ties", ["first", "all"])
@pytest.mark.parametrize(("shape", "attributes"), CASES)
def test_ties_and_special_values_route_as_on_the_numpy_tier(shape, attributes, ties):
    cells = np.array([-np.inf, -np.inf, -1, 0, 0, 1, np.inf, np.nan], np.float32)
    x = np.random.default_rng(0).choice(cells, shape, p=[0.3, 0.3, 0.1, 0.1, 0.1, 0.04, 0.03, 0.03])
    dy = normal(*run(lambda b, x: b.MaxPool(x, **attributes), x).shape, dtype=np.float32)
    dy.flat[::23] = np.inf
    assert_tiers_agree(lambda b, x, dy: b.MaxPoolGradient(x, dy, ties=ties, **attributes), x, dy)


def test_what_follows_is_fused_in_float64():
    def function(b, x, dy):
        return b.MaxPoolGradient(x, dy, kernel_shape=[2, 2], strides=[2, 2], order="NHWC") * x

    assert_tiers_agree(function, normal(2, 40, 38, 9), normal(2, 20, 19, 9), tolerance=1e-12)
