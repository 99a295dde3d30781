"""ONNX Runtime's attention operators, against ONNX Runtime on seeded random attributes."""

import numpy as np
import onnx
import pytest

import opruntime
from opruntime.runtime.executor import executable
from tests.formats.models import one_node
from tests.support import assert_close, assert_exports, run_graph, run_onnxruntime

SEEDS = range(12)


class Draw:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def __call__(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def floats(self, *shape):
        return self.rng.standard_normal(shape, np.float32)

    def ints(self, low, high, *shape, dtype=np.int32):
        return self.rng.integers(low, high, shape, endpoint=True).astype(dtype)

    def some(self, **attributes):
        return {name: value for name, value in attributes.items() if self(True, False)}

    def bias(self, batch, heads, length, total):
        return self(None, self.floats(self(1, batch), self(1, heads), length, total))

    def mask(self, batch, length, total, *others):
        lengths, spans = self.ints(0, total, batch), np.append(self.ints(0, total, batch), self.ints(0, 2, batch))
        kinds = {"spans": spans, "rows": self.ints(0, 1, batch, length, total)}
        return self(None, lengths, self.ints(0, 1, batch, total), *(kinds[kind] for kind in others))


def both(operator, inputs, attributes, outputs, dynamic=False):
    """Our outputs and ONNX Runtime's."""
    model, feeds = one_node(f"com.microsoft.{operator}", 1, inputs, attributes, outputs, dynamic=dynamic)
    model.opset_import.add(domain="", version=21)
    for output in model.graph.output:  # it cannot infer the type of the scores
        output.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    expected = run_onnxruntime(model, feeds)
    return run_graph(opruntime.load(model), feeds), expected


# A row that a mask hides wholly has -10000 added to every score, which leaves them ten bits.
MASKED_TOLERANCE = 2e-3


def attention_case(draw):
    batch, heads, length, size, past = draw(1, 3), draw(1, 2), draw(1, 4), draw(3, 8), draw(None, 0, 5)
    widths = [heads * size] * 2 + [heads * (size if past is not None else draw(size, 5))]
    total = length + (past or 0)
    attributes = draw.some(unidirectional=1, scale=0.3, mask_filter_value=-3.0) | {"num_heads": heads}
    if widths[2] != widths[0]:
        attributes["qkv_hidden_sizes"] = widths
    inputs = [draw.floats(batch, length, 6), draw.floats(6, sum(widths)) / 2, draw.floats(sum(widths))]
    inputs.append(draw.mask(batch, length, total, "spans", "rows"))
    inputs.append(None if past is None else draw.floats(2, batch, heads, past, size))
    inputs.append(draw.bias(batch, heads, length, total) if past is None else None)
    return inputs, attributes, 1 if past is None else 2


@pytest.mark.parametrize("seed", SEEDS)
def test_attention(seed):
    inputs, attributes, outputs = attention_case(Draw(seed))
    tolerance = 1e-5 if inputs[3] is None or "mask_filter_value" in attributes else MASKED_TOLERANCE
    assert_close(*both("Attention", inputs, attributes, outputs, dynamic=seed % 2), tolerance)


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 2])
def test_quantised_attention(seed):
    draw = Draw(seed)
    batch, length, past, columns, dtype = (
        draw(1, 2),
        draw(1, 5),
        draw(None, 3),
        draw((), (24,)),
        draw(np.int8, np.uint8),
    )
    x, w = draw.ints(0, 255, batch, length, 6, dtype=np.uint8), draw.ints(0, 60, 6, 24, dtype=dtype)
    scales = np.float32(0.01), draw.ints(1, 3, *columns).astype(np.float32) / 100
    zeros = draw((None, None), (np.uint8(120), draw.ints(20, 40, *columns, dtype=dtype)))
    inputs = [x, w, draw.floats(24), *scales, draw.mask(batch, length, length + (past or 0)), *zeros]
    inputs.append(past and draw.floats(2, batch, 2, past, 4))
    attributes = draw.some(unidirectional=1, scale=0.1) | {"num_heads": 2, "mask_filter_value": -9.0}
    assert_close(*both("QAttention", inputs, attributes, 2 if past else 1), 1e-5)


@pytest.mark.parametrize("seed", SEEDS)
def test_multi_head_attention(seed):
    draw = Draw(seed)
    batch, heads, length, size = draw(1, 3), draw(1, 2), draw(1, 4), draw(3, 8)
    form = draw("self", "cross", "past", "by heads")
    keys, past = 6 if form in ("cross", "by heads") else length, draw(0, 5) if form == "past" else 0
    widths = [size, size, draw(size, 5) if form in ("self", "cross") else size]
    inputs = [draw.floats(batch, count, heads * width) for count, width in zip((length, keys, keys), widths)]
    if form == "by heads":
        inputs[1:] = draw.floats(2, batch, heads, keys, size)
    inputs.append(draw(None, draw.floats(heads * sum(widths))))
    inputs += [draw.mask(batch, length, past + keys, "rows"), draw.bias(batch, heads, length, past + keys)]
    inputs += list(draw.floats(2, batch, heads, past, size)) if form == "past" else []
    attributes = draw.some(unidirectional=1, scale=0.3) | {"num_heads": heads, "mask_filter_value": -4.0}
    outputs = draw(3, 4) if form == "past" else 1
    ours, theirs = both("MultiHeadAttention", inputs, attributes, outputs, dynamic=seed % 2)
    if outputs == 4:  # a key that comes after its query has a score of -inf here, and the lowest float there
        ours[3], theirs[3] = (np.where(scores < -1e30, 0, scores) for scores in (ours[3], theirs[3]))
    assert_close(ours, theirs)


@pytest.mark.parametrize("beams", [1, 2])
def test_multi_head_attention_in_a_shared_buffer(beams):
    draw = Draw(beams)
    inputs = [*draw.floats(3, 2 * beams, 1, 16), None, None, None, *draw.floats(2, 2 * beams, 2, 9, 8)]
    inputs += [np.array([5], np.int32), draw.ints(0, beams - 1, 2, beams, 9)]
    ours, theirs = both("MultiHeadAttention", inputs, {"num_heads": 2}, 3)
    assert_close([ours[0], *(x[:, :, :6] for x in ours[1:])], [theirs[0], *(x[:, :, :6] for x in theirs[1:])])


def test_packed_multi_head_attention_is_the_unpacked_one():
    packed = Draw(0).floats(2, 5, 3, 3, 4)
    q, k, v = (packed[:, :, :, i].reshape(2, 5, 12) for i in range(3))
    _, expected = both("MultiHeadAttention", [q, k, v], {"num_heads": 3}, 1)
    for inputs in ([packed], [q, packed[:, :, :, 1:]]):
        model, feeds = one_node("com.microsoft.MultiHeadAttention", 1, inputs, {"num_heads": 3})
        assert_close(run_graph(opruntime.load(model), feeds), expected)


@pytest.mark.parametrize("seed", SEEDS)
def test_rotary_embedding(seed):
    draw = Draw(seed)
    batch, length, part = draw(1, 2), draw(1, 5), draw(0, 4, 8)
    x = draw(draw.floats(batch, length, 24), draw.floats(batch, 3, length, 8))
    places = draw(np.array([3]), draw.ints(0, 11, batch, length, dtype=np.int64))
    attributes = draw.some(interleaved=1) | ({"rotary_embedding_dim": part, "num_heads": 3} if part else {})
    tables = draw.floats(2, 12, (part or 8) // 2)
    assert_close(*both("RotaryEmbedding", [x, places, *tables], attributes, 1, dynamic=seed % 2))


def group_query_case(draw):
    """Inputs, attributes, and for each batch entry the number of real queries and of rows that the cache holds."""
    shared, group, size = draw(1, 2), draw(1, 3), draw(16, 32)
    heads, step = shared * group, draw("prompt", "token", "later prompt", "chunk")
    batch, length = 1 if step == "later prompt" else draw(1, 3), 1 if step == "token" else draw(2, 7)
    before = draw.ints(1, 12, batch) * (step != "prompt")
    fresh = draw.ints(1, length, batch) if step in ("prompt", "chunk") else np.full(batch, length, np.int32)
    tokens, total = before + fresh, before.max() + length
    attributes = draw.some(scale=0.3, softcap=2.0, local_window_size=draw(1, 3), do_rotary=1, rotary_interleaved=1)
    attributes |= {"num_heads": heads, "kv_num_heads": shared, **draw({}, {}, {"smooth_softmax": 1})}
    held, kept = draw(before.max(), total + 3), tokens
    if "local_window_size" in attributes and (step == "chunk" or min(fresh) == length) and draw(True, False):
        slack = draw(0, 2)
        attributes["sliding_window_cache"], held = 1, attributes["local_window_size"] + slack
        kept = tokens - (slack + 1) * -(-np.maximum(tokens - held, 0) // (slack + 1))
    elif "local_window_size" not in attributes and step != "chunk":
        attributes |= draw({}, {}, {"causal": 0})
    parts = [draw.floats(batch, length, count * size) for count in (heads, shared, shared)]
    inputs = draw(parts, [np.concatenate(parts, 2), None, None])
    inputs += [*draw.floats(2, batch, shared, held, size), tokens - 1, np.int32(total)]
    inputs += list(draw.floats(2, 24, draw(8, size // 2))) if "do_rotary" in attributes else [None, None]
    inputs.append(draw(None, draw.ints(0, 15, batch, length, dtype=np.int64)) if "do_rotary" in attributes else None)
    inputs += [draw.bias(batch, heads, length, total), draw(None, draw.floats(heads))]
    inputs += [None] * 4 + [fresh] if step == "chunk" else []
    return inputs, attributes, fresh, kept


@pytest.mark.parametrize("seed", range(4 * len(SEEDS)))
def test_group_query_attention(seed):
    draw = Draw(seed)
    inputs, attributes, fresh, kept = group_query_case(draw)
    if "sliding_window_cache" not in attributes:
        attributes |= draw({}, {}, {"qk_output": 1}, {"qk_output": 2})
    ours, theirs = both("GroupQueryAttention", inputs, attributes, 3 + ("qk_output" in attributes))
    assert [x.shape for x in ours] == [x.shape for x in theirs]
    for entry, (queries, rows) in enumerate(zip(fresh, kept)):
        for got, expected, count in zip(ours, theirs, (queries, rows, rows, queries)):
            assert_close(got[entry, ..., :count, :], expected[entry, ..., :count, :])


def decoder_layer(held, tokens, total, **attributes):
    draw = Draw(0)
    inputs = [draw.floats(1, 2, 64), None, None, *draw.floats(2, 1, 1, held, 16)]
    inputs += [np.array([tokens - 1], np.int32), np.int32(total), *draw.floats(2, 8, 8)]
    attributes |= {"num_heads": 2, "kv_num_heads": 1, "do_rotary": 1}
    model, feeds = one_node("com.microsoft.GroupQueryAttention", 1, inputs, attributes, 3)
    return opruntime.load(model), feeds


@pytest.mark.parametrize("attributes", [{}, {"sliding_window_cache": 1, "local_window_size": 3, "smooth_softmax": 1}])
def test_group_query_attention_exports_and_differentiates(attributes):
    graph, feeds = decoder_layer(4, 6, 6, **attributes)
    assert_exports(graph, feeds)
    assert not opruntime.check_gradients(graph, feeds, wrt=["x0", "x3", "x4"]).kinks


def test_spare_rows_of_a_cache_are_never_read():
    graph, feeds = decoder_layer(8, 5, 5)
    expected = run_graph(graph, feeds)[0]
    feeds["x3"][:, :, 3:] = feeds["x4"][:, :, 3:] = np.nan
    for version in (graph, opruntime.load(opruntime.to_onnx(graph))):
        assert_close(run_graph(version, feeds)[0], expected)


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ((7, 9, 9), "position is 8, and the table of rotary embeddings allows 0 to 7"),
        ((1, 5, 5), "earlier tokens is 3, and the length of past_key allows 0 to 1"),
        ((6, 6, 5), "seqlens_k \\+ 1 is 6, and total_sequence_length allows 0 to 5"),
    ],
)
def test_lengths_that_do_not_fit_are_errors(sizes, message, kernels):
    with pytest.raises(opruntime.Error, match=message):
        run_graph(*decoder_layer(*sizes), kernels)


def test_a_quantised_cache_is_refused_by_name():
    with pytest.raises(opruntime.Error, match="k_quant_type"):
        decoder_layer(4, 6, 6, k_quant_type="PER_TENSOR")


def test_a_float16_cache_is_read_as_it_is(generated):
    draw, attributes = Draw(0), {"num_heads": 2, "kv_num_heads": 1}
    inputs = [draw.floats(1, 9, 96), None, None, *draw.floats(2, 1, 1, 5, 24), np.array([13], np.int32), np.int32(14)]
    inputs = [x.astype(np.float16) if x is not None and x.dtype.kind == "f" else x for x in inputs]
    model, feeds = one_node("com.microsoft.GroupQueryAttention", 1, inputs, attributes, 3)
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "length"
    session = opruntime.Session(opruntime.load(model))
    for length in (9, 1):
        feeds |= {
            "x0": inputs[0][:, :length],
            "x5": np.array([4 + length], np.int32),
            "x6": np.array(5 + length, np.int32),
        }
        assert_close(session.run(None, feeds), run_onnxruntime(model, feeds), 2e-3)
    casts = [step for step in session._trace(None, feeds) if "Cast" in (node.operator for node in step.nodes)]
    assert {step.kernel for step in casts} >= {"ManyQueries"}


@pytest.mark.parametrize(("batch", "slack"), [(1, 0), (1, 3), (2, 1)])
def test_a_window_slides_in_a_stream_as_it_does_by_hand(generated, monkeypatch, batch, slack):
    draw, attributes = Draw(0), {"local_window_size": 6, "sliding_window_cache": 1, "num_heads": 2, "kv_num_heads": 2}
    inputs = [draw.floats(batch, 4, 48), None, None, *np.zeros((2, batch, 2, 6 + slack, 8), np.float32)]
    inputs += [np.zeros(batch, np.int32), np.int32(0), *[None] * 9, np.zeros(batch, np.int32)]
    model, feeds = one_node("com.microsoft.GroupQueryAttention", 1, inputs, attributes, 3)
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "length"
    session, by_hand = (opruntime.Session(opruntime.load(model), kernels=kernels) for kernels in ("auto", "numpy"))
    stream, state = session.stream({"x3": "y1", "x4": "y2"}), {name: feeds[name] for name in ("x3", "x4")}
    tokens, memories = np.zeros(batch, np.int32), []
    for step in range(45):
        length = {0: 4, 20: 11, 30: 250, 35: 400, 36: 400, 37: 400}.get(step, 1)
        fresh = draw.ints(length // 2, length, batch) if batch > 1 or step == 20 else np.int32([length])
        tokens = tokens + fresh
        feeds = {"x0": draw.floats(batch, length, 48), "x5": tokens - 1, "x6": np.int32(tokens.max()), "x16": fresh}
        if step == 15:  # a run that fails after it has evicted
            with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
                patch.setattr(executable.Executable, "run", failing(executable.Executable.run))
                stream.run(["y0"], feeds)
            assert_close(list(stream.state.values()), list(state.values()))
        (y,), (expected, *presents) = (
            stream.run(["y0"], feeds | ({} if step else state)),
            by_hand.run(None, feeds | state),
        )
        state = dict(zip(state, presents))
        assert_close([y, *stream.state.values()], [expected, *presents])
        memories.append(stream._held[0]["x3"].base)
    assert batch > 1 or all(memory is memories[10] for memory in memories[10:30])


def failing(run):
    return lambda *given, **named: (run(*given, **named), 1 / 0)
