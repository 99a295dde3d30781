import numpy as np
import pytest

import opruntime
from tests.support import run


def naive_pack(codes, radix, group, word_bits):
    width = (radix**group - 1).bit_length()
    stream = sum(code * radix ** (i % group) << (i // group * width) for i, code in enumerate(codes))
    return [(stream >> start) % 2**word_bits for start in range(0, -(-len(codes) // group) * width, word_bits)]


@pytest.mark.parametrize("count", [0, 1, 43])
@pytest.mark.parametrize("storage", [np.uint8, np.uint32])
@pytest.mark.parametrize(("radix", "group"), [(2, 1), (8, 1), (256, 1), (3, 5), (5, 3), (3, 39), (256, 7), (16, 2)])
def test_packing_and_back(radix, group, storage, count):
    codes = np.random.default_rng(0).integers(radix, size=(count, 3)).astype(np.uint8)
    spelling = {"bits": radix.bit_length() - 1} if group == 1 else {"radix": radix, "group_size": group}

    def function(b, x):
        packed = b.Pack(x, axis=0, output_type=storage, **spelling)
        return packed, b.Unpack(packed, b.Shape(x)[0], axis=0, **spelling)

    packed, unpacked = run(function, codes, dynamic=True)
    assert packed.T.tolist() == [naive_pack(row, radix, group, np.iinfo(storage).bits) for row in codes.T.tolist()]
    np.testing.assert_array_equal(unpacked, codes)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda b, x: b.Pack(x), "either bits"),
        (lambda b, x: b.Pack(x, bits=9), "between 1 and 8"),
        (lambda b, x: b.Pack(x, radix=3, group_size=40), "below 2"),
        (lambda b, x: b.Pack(x, bits=2), "one is 4"),
        (lambda b, x: b.Unpack(x, 9, bits=2), "do not hold"),
    ],
)
def test_mistakes(function, message):
    with pytest.raises(opruntime.Error, match=message):
        run(function, np.uint8([1, 4]))
