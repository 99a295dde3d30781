"""Attributes whose products overflow a machine word, or would size a kernel's tables beyond any memory."""

import pytest

from tests.support import assert_tiers_agree, normal

X, W = normal(2, 4, 5, 6), normal(4, 4, 2, 2)
OPERATORS = {
    "dense stride": lambda b, x, n: b.Conv(x, W, strides=[n, n]),
    "depthwise stride": lambda b, x, n: b.Conv(x, W[:, :1], group=4, strides=[n, n]),
    "max window": lambda b, x, n: b.MaxPool(x, kernel_shape=[1, n], auto_pad="SAME_UPPER"),
    "average window": lambda b, x, n: b.AveragePool(x, kernel_shape=[1, n], auto_pad="SAME_UPPER"),
    "shifting pads": lambda b, x, n: b.PadImage(x, pads=[n, n, -n, -n]),
    "shifting pads as an input": lambda b, x, n: b.Pad(x, [n, 0, 0, n, -n, 0, 0, -n]),
    "forward step": lambda b, x, n: -x[::n, :, ::n],
    "backward step": lambda b, x, n: -x[:, :, ::-n],
    "unfolding step": lambda b, x, n: -b.Unfold(x, dim=2, size=2, step=n),
}


@pytest.mark.parametrize("number", [2**33, 2**62])
@pytest.mark.parametrize("name", OPERATORS)
def test_a_huge_attribute_gives_the_same_result(generated, name, number):
    assert_tiers_agree(lambda b, x: OPERATORS[name](b, x, number), X, all_generated=False)
