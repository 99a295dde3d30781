"""Seeded random problems for the window operators."""

import numpy as np
from hypothesis import HealthCheck, assume, settings
from hypothesis import strategies as st

from tests.ops import naive

ORDERS = st.sampled_from(["NCHW", "NHWC"])


def seeded(examples):
    return settings(
        max_examples=examples, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
    )


def sample(shape, dtype, seed=0):
    """Floats are multiples of 1/8, so that sums are exact in any order. int64 is past what a double holds."""
    dtype, rng = np.dtype(dtype), np.random.default_rng(seed)
    whole = rng.integers(-20, 21, shape)
    if dtype == np.int64:
        return np.asarray(whole + rng.integers(-2, 3, shape) * 2**53)
    if dtype.kind == "O":
        return np.asarray(whole).astype(str).astype(object)
    if dtype.kind == "c":
        return np.asarray(whole + 1j * rng.integers(-9, 9, shape), dtype)
    return np.asarray(whole > 5 if dtype.kind == "b" else whole / 8 if "float" in dtype.name else whole).astype(dtype)


def arranged(x, order, batched=True):
    """NCHW images in this order; without `batched`, the first of them alone."""
    x = np.moveaxis(x, 1, -1) if order == "NHWC" else x
    return np.ascontiguousarray(x if batched else x[0])


def _each(draw, count, low, high):
    return draw(st.lists(st.integers(low, high), min_size=count, max_size=count))


@st.composite
def image_shapes(draw, empty=True):
    rank = draw(st.integers(1, 3))
    batch = draw(st.sampled_from([1, 2, 2, 3, 1, 0] if empty else [1, 2]))
    return (
        batch,
        draw(st.sampled_from([1, 2, 3, 17] if rank < 3 else [1, 2])),
        *_each(draw, rank, 1, (40, 9, 5)[rank - 1]),
    )


@st.composite
def pads_for(draw, lengths, mode):
    """Begins then ends that are legal in this mode, crops included."""
    pairs = []
    for n in lengths:
        most = max(n - 1, 0) if mode == "reflect" else 0 if n == 0 and mode != "constant" else min(2 * n + 1, 7)
        slack = {"constant": 2, "wrap": -1}.get(mode, 0) if n else 0
        begin = draw(st.integers(-min(n + slack, n + most), most))
        least = -(n - 1 + min(begin, 0)) if mode == "wrap" and n else -(n + begin)
        pairs.append((begin, draw(st.integers(max(least, -n - 2), most))))
    return [begin for begin, _ in pairs] + [end for _, end in pairs]


@st.composite
def window_attributes(draw, shape, ceil_mode=True):
    rank = len(shape) - 2
    attributes = {"kernel_shape": _each(draw, rank, 1, (9, 4, 3)[rank - 1]), "strides": _each(draw, rank, 1, 4)}
    if draw(st.booleans()):
        attributes["dilations"] = _each(draw, rank, 1, 3)
    auto_pad = draw(st.sampled_from(["NOTSET"] * 5 + ["SAME_UPPER", "SAME_LOWER", "VALID"]))
    attributes |= (
        {"pads": _each(draw, 2 * rank, 0, draw(st.sampled_from([1, 2, 5])))}
        if auto_pad == "NOTSET"
        else {"auto_pad": auto_pad}
    )
    if ceil_mode:
        attributes["ceil_mode"] = draw(st.integers(0, 1))
    assume(min(naive.windows(shape, **attributes)[0]) > 0)
    return attributes


@st.composite
def average_attributes(draw, shape):
    return {
        **draw(window_attributes(shape)),
        "count_include_pad": draw(st.integers(0, 1)),
        "divisor_override": draw(st.sampled_from([None, None, None, None, 1, 5, -3])),
    }


@st.composite
def unfoldings(draw):
    """A shape, and Unfold's attributes."""
    shape = tuple(draw(st.lists(st.sampled_from([1, 2, 3, 5, 8, 19, 0]), max_size=3)))
    rank = max(len(shape), 1)
    dim = draw(st.integers(-rank, rank - 1))
    length = shape[dim] if shape else 1
    size = draw(st.sampled_from([*range(1, length + 1), 0]))
    return shape, {"dim": dim, "size": size, "step": draw(st.integers(1, 5))}
