"""Generated padding, pooling and unfolding against the NumPy tier."""

import dataclasses

import numpy as np
import pytest

import opruntime
from opruntime.codegen import compiler, machine
from opruntime.codegen.kinds.remap import tables
from opruntime.codegen.kinds.remap.axis_maps import Padding, Sliding
from opruntime.codegen.kinds.remap.patterns import line_patterns
from opruntime.codegen.kinds.remap.tabled import Remap
from opruntime.codegen.kinds.remap.unrolled import UnrolledRemap
from opruntime.lowering.launchers import remaps
from tests.support import assert_close, assert_tiers_agree, make_graph, normal, run

# Short and ragged lines, few and many channels, whole vectors of channels, and lines that are cut into pieces.
IMAGES = [(2, 3, 9, 15), (1, 17, 7, 33), (1, 1, 9000), (3, 2, 5, 6, 17), (1, 2100, 6, 6), (1, 64, 7, 70), (2, 48, 6, 6)]
POOLS = [
    {"kernel_shape": 3, "pads": 1},
    {"kernel_shape": 2, "strides": 2},
    {"kernel_shape": 3, "strides": 2, "pads": 1, "ceil_mode": 1, "count_include_pad": 1},
    {"kernel_shape": 2, "strides": 3, "dilations": 2, "auto_pad": "SAME_LOWER", "divisor_override": -3},
    {"kernel_shape": 5, "pads": 6},
]


@pytest.fixture(params=[2**60, 0], ids=["tabled", "unrolled"])
def either_kernel(request, generated, monkeypatch):
    monkeypatch.setattr(remaps, "SMALLEST_UNROLLED", request.param)


@pytest.fixture(params=[False, True], ids=["cached", "streamed"])
def streaming(request, either_kernel, monkeypatch):
    if request.param:
        small = dataclasses.replace(machine.current(), level3_bytes=0)
        monkeypatch.setattr(machine, "current", lambda: small)


def image(shape, order, dtype=np.float32):
    x = normal(*shape, dtype=dtype)
    return np.ascontiguousarray(np.moveaxis(x, 1, -1)) if order == "NHWC" else x


def on_each_axis(attributes, rank):
    counts = {"kernel_shape": rank, "strides": rank, "dilations": rank, "pads": 2 * rank}
    return {name: [value] * counts[name] if name in counts else value for name, value in attributes.items()}


def kernels_used(function, *arrays):
    graph, feeds = make_graph(function, *arrays)
    return [step.kernel for step in opruntime.Session(graph)._trace(None, feeds)]


@pytest.mark.parametrize("order", ["NCHW", "NHWC"])
@pytest.mark.parametrize("mode", ["constant", "reflect", "edge", "wrap"])
def test_padding(streaming, mode, order):
    for index, shape in enumerate(IMAGES):
        rank = len(shape) - 2
        pads = [3, -2, 1, 4, 2, -1, 0, 1][index % 3 :]
        attributes = {"pads": pads[: 2 * rank], "mode": mode, "order": order}

        def both(b, x):
            y = b.PadImage(x, value=-1.5, **attributes)  # noqa: B023
            return y, b.PadImageGradient(y, **attributes)  # noqa: B023

        assert_tiers_agree(both, image(shape, order), dynamic=[index % 2])


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge", "wrap"])
def test_long_pads_on_any_axis(generated, mode):
    def both(b, x):
        y = b.Pad(x, [1, 0, 700, 0, 0, 1200], mode=mode)
        return y, b.PadGradient(y, [1, 0, 700, 0, 0, 1200], mode=mode)

    assert_tiers_agree(both, normal(2, 3, 9000), tolerance=1e-12)


def test_symbolic_pads_and_a_fed_fill(generated):
    def to_multiple_of_eight(b, x, fill):
        return b.Pad(x, b.Concat([1, 0], 7 - (b.Shape(x) + 7) % 8, axis=0), fill)

    assert_tiers_agree(to_multiple_of_eight, normal(5, 19), np.array(np.nan))


@pytest.mark.parametrize("mode, pads", [("reflect", [0, 5, 0, 0]), ("wrap", [0, -5, 0, 2])])
def test_an_axis_that_turns_out_too_short_is_refused(generated, mode, pads):
    graph, feeds = make_graph(lambda b, x: b.Pad(x, pads, mode=mode), normal(3, 9), dynamic=True)
    session = opruntime.Session(graph)
    session.run(None, feeds)
    with pytest.raises(opruntime.Error, match=mode):
        session.run(None, {"x0": normal(3, 5)})


@pytest.mark.parametrize("order", ["NCHW", "NHWC"])
@pytest.mark.parametrize("pool", POOLS)
def test_average_pooling(streaming, pool, order):
    for index, shape in enumerate(IMAGES):
        attributes = {**on_each_axis(pool, len(shape) - 2), "order": order}
        x = image(shape, order, np.float64 if index == 1 else np.float32)
        x.flat[[5, -1]] = np.nan, np.inf
        dy = run(lambda b, x: b.AveragePool(x, **attributes), x)  # noqa: B023

        def both(b, x, dy):
            return b.AveragePool(x, **attributes), b.AveragePoolGradient(dy, b.Shape(x), **attributes)  # noqa: B023

        assert_tiers_agree(both, x, dy, dynamic=[index % 2])


@pytest.mark.parametrize("order", ["NCHW", "NHWC"])
def test_one_window_over_the_whole_image(generated, order):
    window = {"kernel_shape": [5, 7], "order": order}

    def pools(b, x):
        return b.AveragePool(x, **window), b.AveragePool(x, divisor_override=-2, **window), b.MaxPool(x, **window)

    assert_tiers_agree(pools, image((2, 19, 5, 7), order))


def test_the_average_of_equal_cells_is_exact(either_kernel):
    x = np.full((1, 2, 20, 20), 255, np.float32)
    y = run(lambda b, x: b.AveragePool(x, kernel_shape=[7, 3], pads=[3, 1, 3, 1]), x, kernels="auto")
    np.testing.assert_array_equal(y, x)


@pytest.mark.parametrize("shape", IMAGES)
def test_planar_max_pooling(either_kernel, shape):
    x = -np.abs(image(shape, "NCHW"))
    x.flat[[5, -1]] = np.nan, -np.inf
    attributes = on_each_axis({"kernel_shape": 3, "strides": 2, "pads": 1, "ceil_mode": 1}, len(shape) - 2)
    assert_tiers_agree(lambda b, x: b.MaxPool(x, **attributes), x, tolerance=0)


@pytest.mark.parametrize("size, step", [(4, 2), (2, 2), (3, 5), (7, 1), (20, 7)])
def test_unfolding(streaming, size, step):
    problems = [((5, 33), 1), ((9000,), 0), ((2, 41, 3), 1), ((3, 23, 32), -2), ((22, 2100), 0)]
    for index, (shape, dim) in enumerate(problems):
        attributes = {"dim": dim, "size": size, "step": step}
        x = normal(*shape, dtype=np.float32)
        dy = normal(*run(lambda b, x: b.Unfold(x, **attributes), x).shape, dtype=np.float32)  # noqa: B023

        def both(b, x, dy):
            return b.Unfold(x, **attributes), b.UnfoldBackward(dy, b.Shape(x), **attributes)  # noqa: B023

        assert_tiers_agree(both, x, dy, dynamic=[index % 2])


@pytest.mark.parametrize(
    "lengths, block, strides, pads",
    [
        ([12, 20], [4, 4], [4, 4], [0] * 4),
        ([9, 18], [3, 2], [1, 3], [1, 0, 2, 2]),
        ([70], [16], [4], [3, 0]),
        ([4, 5, 6], [2, 3, 1], [2, 1, 2], [1] * 6),
    ],
)
def test_col2im(either_kernel, lengths, block, strides, pads):
    padded = np.add(lengths, np.reshape(pads, (2, -1)).sum(axis=0))
    x = normal(2, 3 * np.prod(block), np.prod((padded - block) // strides + 1), dtype=np.float32)

    def fold(b, x):
        return b.Col2Im(x, lengths, block, strides=strides, pads=pads)

    assert_tiers_agree(fold, x)
    assert all(kernels_used(fold, x))


def test_a_channels_last_view_is_never_transposed(generated):
    pool = {"kernel_shape": [2, 2], "strides": [2, 2]}

    def net(b, x):
        padded = b.PadImage(b.Transpose(x, perm=[0, 3, 1, 2]), pads=[1] * 4, mode="reflect")
        dx = b.AveragePoolGradient(b.Relu(b.AveragePool(padded, **pool)), b.Shape(padded), **pool)
        return b.Transpose(b.PadImageGradient(dx, pads=[1] * 4, mode="reflect"), perm=[0, 2, 3, 1])

    x = normal(2, 6, 9, 24, dtype=np.float32)
    assert_tiers_agree(net, x)
    assert kernels_used(net, x) == ["Remap", "Stencil", "Remap", "Remap"]


@pytest.mark.parametrize("pool", POOLS)
def test_channels_last_pooling_inside_a_model(generated, pool):
    attributes = {**on_each_axis(pool, 2), "order": "NHWC"}
    assert_tiers_agree(lambda b, x: b.Relu(b.AveragePool(x, **attributes)), normal(2, 8, 11, 19, dtype=np.float32))


def test_constant_padding_and_cropping_inside_a_model(generated):
    def net(b, x):
        return b.Relu(b.Pad(b.Pad(x * 2.0, [0, 1, 2, 0, 3, 0], np.float32(7)), [0, -2, 0, -1, 0, -1]))

    assert_tiers_agree(net, normal(3, 5, 19, dtype=np.float32))


def test_only_fixed_and_large_problems_get_a_kernel_of_their_own(generated):
    def kernel(*shape, dynamic=False):
        graph, feeds = make_graph(
            lambda b, x: b.PadImage(x, pads=[1] * 4, mode="edge"), normal(*shape), dynamic=dynamic
        )
        return [step.kernel for step in opruntime.Session(graph)._trace(None, feeds)]

    assert kernel(2, 20, 40, 40) == ["UnrolledRemap"]
    assert kernel(1, 2, 40, 40) == kernel(2, 20, 40, 40, dynamic=True) == ["Remap"]


@pytest.mark.parametrize("order", ["NCHW", "NHWC"])
@pytest.mark.parametrize("channels, width", [(9, 1), (9, 3), (4, 15), (16, 16), (3, 17), (33, 40), (2, 300)])
def test_fixed_lines_in_images_of_any_height(streaming, order, channels, width):
    pad = {"pads": [3, 0, 2, 1], "mode": "edge", "order": order}
    pool = {"kernel_shape": [3, 2], "strides": [2, 1], "pads": [1, 1, 1, 0], "order": order}
    b = opruntime.Builder()
    x = b.input("x", np.float32, ["n", channels, "h", width] if order == "NCHW" else ["n", "h", width, channels])
    padded = b.PadImage(x, **pad)
    spread = b.AveragePoolGradient(b.AveragePool(x, **pool), b.Shape(x), **pool)
    graph = b.build(padded=padded, folded=b.PadImageGradient(padded, **pad), spread=spread)
    tuned, plain = opruntime.Session(graph), opruntime.Session(graph, kernels="numpy")
    for batch, height in [(1, 1), (3, 2), (2, 37)]:
        feeds = {"x": image((batch, channels, height, width), order)}
        assert_close(tuned.run(None, feeds), plain.run(None, feeds))


def test_a_line_with_too_many_patterns_is_left_to_the_tables():
    assert line_patterns(Sliding(5000, 3, 1, 1, 1, 1, 5000), 1, 3, 16) is not None
    assert line_patterns(Sliding(5000, 63, 1, 1, 31, 31, 5000), 1, 3, 16) is None


def test_tables_do_not_grow_with_a_line():
    made = tables.line_tables(Padding(10**6, 200, 200, "reflect"), 1, 16, 512, np.dtype(np.float32))
    assert sum(np.asarray(table).nbytes for table in vars(made).values()) < 10**5


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_compiles_for_aarch64(dtype):
    arm = machine.Machine("aarch64-unknown-linux-gnu", "generic", frozenset({"neon"}))
    source = Remap("weighted", np.dtype(dtype), 8).function(arm).source("remap")
    assert "tbl" in compiler.compile_object(source, arm, assembly=True)
    patterns, _ = line_patterns(Sliding(30, 3, 1, 1, 1, 1, 30), 1, 3, arm.lanes(np.dtype(dtype)))
    source = UnrolledRemap("mean", np.dtype(dtype), 3, patterns, True).function(arm).source("unrolled")
    assert "fdiv" in compiler.compile_object(source, arm, assembly=True)
