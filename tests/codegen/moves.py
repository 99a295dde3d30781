"""The moves that grow a random graph. Each adds an operator, or a pattern that a plan treats specially."""

import contextlib

import numpy as np

import opruntime
from opruntime.ir import TensorType, dims
from opruntime.ir.rewriting import rewrite
from tests.codegen.draft import BOOL, DTYPES, I64, Draft, UnsuitableError, need

MOVES = {}
_END = 2**63 - 1


def move(weight):
    def register(function):
        MOVES[function] = weight
        return function

    return register


def random_graph(seed):
    """A graph, and the draft that makes feeds for it."""
    d = Draft(seed)
    # A graph that draws on a few kinds of move repeats them, which is where fusion goes wrong.
    moves = [move for move in MOVES if d.chance(0.4)] + [unary, binary] if d.chance(0.6) else list(MOVES)
    wanted, made = d.randint(1, 12), []
    while len(made) < wanted:
        with contextlib.suppress(UnsuitableError, opruntime.Error):
            results = d.choices(moves, [MOVES[move] for move in moves])[0](d, d.b)
            for value in results if isinstance(results, tuple) else [results]:
                need(value.has_rank and value.rank < 6)
                d.check_size(value.dims)
                d.values.append(value)
                made.append(value)
    used = {value for node in d.b.finish(made).nodes for value in node.operands}
    outputs = [value for value in made if value not in used] + [v for v in d.values if d.chance(0.1)]
    if d.chance(0.05):
        outputs.append(d.b.constant(d.array(d.float_dtype, [3, 2])))
    graph = d.b.build(*outputs)
    for level in range(d.choice([0, 0, 0, 0, 1, 1, 1, 2])):
        with contextlib.suppress(opruntime.Error):
            graph = _differentiated(d, graph, level)
    if d.chance(0.08):
        with contextlib.suppress(opruntime.Error):
            graph = rewrite(graph, inputs={x: TensorType(x.dtype, None) for x in graph.inputs if d.chance(0.5)})
    return graph, d


def _differentiated(d, graph, level):
    of = {y.name: y for y in graph.outputs if y.dtype.kind == "f" and y not in graph.inputs}
    wrt = [x.name for x in graph.inputs if x.dtype.kind == "f" and d.chance(0.8)]
    if level or not all(d.is_foreseeable(size) for y in of.values() for size in y.dims):
        return opruntime.grad(graph, of=list(of), wrt=wrt)
    backward = opruntime.grad(graph, of={name: f"{name}_seed" for name in of}, wrt=wrt)
    d.inputs.update({f"{name}_seed": (y.dtype, y.dims, None) for name, y in of.items()})
    return backward


def _one_of(d, b, names):
    return getattr(b, d.choice(names.split()))


# Elementwise


@move(10)
def unary(d, b):
    names = """Neg Abs Relu Relu Sqrt Floor Ceil Round Sign Exp Log Sigmoid Tanh Erf Sin Cos Reciprocal Not IsNaN Gelu
        Softplus Softsign LeakyRelu Elu Selu HardSigmoid HardSwish Mish Identity"""
    return _one_of(d, b, names)(d.pick())


@move(14)
def binary(d, b):
    x = d.pick()
    names = "Add Add Add Sub Sub Mul Mul Mul Div Max Min Sum Mean Equal Less LessOrEqual Greater GreaterOrEqual"
    return _one_of(d, b, "And Or Xor" if x.dtype == BOOL else names)(*d.sample([x, d.partner(x)], 2))


@move(2)
def where(d, b):
    x = d.pick()
    condition = d.partner(x, BOOL) if d.chance(0.5) else b.Less(x, d.partner(x))
    return b.Where(condition, *d.sample([x, d.partner(x)], 2))


@move(3)
def cast(d, b):
    x, dtype = d.pick(), d.choice(DTYPES)
    if x.dtype.kind == "f" and dtype.kind in "iu":  # out of the integer's range, any result is right
        x = b.Where(b.Less(b.Abs(x), 100), b.Abs(x) if dtype.kind == "u" else x, 7)
    return b.Cast(x, to=dtype)


@move(2)
def with_parameters(d, b):
    x = d.pick()
    if d.chance(0.2):
        return b.PRelu(x, d.partner(x))
    if d.chance(0.5):
        return b.Pow(x, d.choice([-2, -1, -0.5, 0.5, 1, 2, 3, 4, 1.5]))
    return b.Clip(x, *(d.operand(x.dtype, []) if d.chance(0.7) else None for _ in range(2)))


@move(1)
def with_a_size(d, b):
    x = d.pick()
    size = b.Cast(b.Gather(b.Shape(d.pick(range(1, 6))), 0), to=x.dtype)
    filled = b.ConstantOfShape(b.Shape(x), value=d.array(x.dtype, [1]))
    return _one_of(d, b, "Add Mul")(x, d.choice([size, filled]))


@move(2)
def from_sizes(d, b):
    """Arithmetic on sizes, and the positions and masks that follow from it alone."""
    x = d.pick(range(1, 6))
    rows, columns = (b.Gather(b.Shape(x), axis) for axis in (d.axis(x), -1))
    size = _one_of(d, b, "Add Sub Mul Div Mod Min Max")(*d.sample([rows - d.randint(0, 3), d.randint(1, 4)], 2))
    positions, kind = b.Range(0, columns, 1), d.randrange(4)
    if kind == 0:
        return b.Slice(x, [0], b.Unsqueeze(size, [0]), [d.axis(x)])
    if kind == 1:
        return b.Where(b.Less(positions, size), x, d.partner(x))
    if kind == 2:
        return b.Mul(x, b.Trilu(b.ConstantOfShape(b.Shape(x), value=np.ones(1, x.dtype)), size))
    return x + b.Cast(b.CumSum(positions, 0) if d.chance(0.5) else positions * size, to=x.dtype)


@move(0.3)
def long_chain(d, b):
    """Longer than one kernel's formula may be."""
    values = [d.pick(floats=True)]
    for _ in range(d.randint(30, 80)):
        other = d.choice(values[-6:]) if d.chance(0.7) else d.uniform(-1, 1)
        values.append(_one_of(d, b, "Add Sub Max Min")(values[-1] * 0.5, other))
    return values[-1]


@move(3)
def on_numpy(d, b):
    """Operators that end a region."""
    x = d.pick(range(1, 6))
    return d.choice([b.Atan, lambda x: b.CumSum(x, d.axis(x)), lambda x: b.ArgMax(x, axis=d.axis(x))])(x)


# Reductions


@move(7)
def reduction(d, b):
    x = d.pick()
    names = "ReduceSum ReduceSum ReduceMean ReduceMean ReduceMax ReduceMin ReduceL2 ReduceSumSquare ReduceLogSumExp"
    y = _one_of(d, b, names)(x, d.axes(x) if d.chance(0.85) else None, keepdims=d.chance(0.6))
    return _one_of(d, b, "Sub Mul Add")(x, y) if y.rank == x.rank and d.chance(0.4) else y


@move(4)
def normalisation(d, b):
    x = d.pick(range(1, 6), floats=True)
    axis, kind = d.axis(x), d.randrange(7)
    if kind < 3:
        return _one_of(d, b, "Softmax Softmax LogSoftmax")(x, axis=axis)
    if kind == 3:
        name = "LayerNormalization RMSNormalization"
        return _one_of(d, b, name)(x, d.operand(x.dtype, x.dims[axis:]), axis=axis, epsilon=0.01)
    need(x.rank > 2)
    scale, bias, mean, deviation = (d.operand(x.dtype, x.dims[1:2], constant=0.9) for _ in range(4))
    if kind == 4:
        return b.BatchNormalization(x, scale, bias, mean, b.Abs(deviation), epsilon=0.01)
    if kind == 5:
        return b.InstanceNormalization(x, scale, bias, epsilon=0.01)
    return _one_of(d, b, "GlobalAveragePool GlobalMaxPool")(x)


# Movement


@move(6)
def transpose(d, b):
    x = d.pick(range(2, 6))
    return b.Transpose(x, perm=d.sample(range(x.rank), x.rank))


@move(6)
def reshape(d, b):
    x = d.pick()
    axis, kind = d.randint(0, x.rank), d.randrange(6)
    if kind == 0:
        return b.Flatten(x, axis=axis)
    if kind == 1:
        return b.Unsqueeze(x, [axis])
    if kind == 2:
        need(1 in x.dims)
        return b.Squeeze(x, [x.dims.index(1)])
    if kind == 3:
        return b.Reshape(x, b.Slice(b.Shape(x), [-1], [-_END], [0], [-1]))
    middle, replaced = ([-1], 2) if kind == 4 else (d.sample([-1, d.choice([2, 2, 3, 4])], 2), 1)
    before, after = b.Shape(x, end=axis), b.Shape(x, start=axis + replaced)
    return b.Reshape(x, b.Concat(before, middle, after, axis=0))


@move(2)
def expand(d, b):
    x = d.pick(range(5))
    if d.chance(0.3):
        return b.Tile(x, [d.randint(1, 2) for _ in x.dims])
    axis = d.randint(0, x.rank)
    wider = d.operand(x.dtype, [d.size(), *[1] * (x.rank - axis)], constant=0)
    return b.Expand(b.Unsqueeze(x, [axis]), b.Shape(wider))


@move(5)
def slices(d, b):
    x = d.pick(range(1, 6))
    axes = d.axes(x)[:2]
    steps = [d.choice([1, 1, 1, 2, 3, -1, -2]) for _ in axes]
    starts = [d.choice([0, 0, 1, 2, -2] if step > 0 else [-1, -1, -2, 3]) for step in steps]
    ends = [d.choice([_END, _END, -1, 4] if step > 0 else [-_END, -_END, 0]) for step in steps]
    return b.Slice(x, starts, ends, axes, steps)


@move(5)
def concat(d, b):
    x = d.pick(range(1, 6))
    axis = d.axis(x) % x.rank
    parts = [x]
    for _ in range(d.choice([1, 1, 2, 3])):
        for _ in range(d.randint(1, 2)):
            sizes = [*x.dims[:axis], d.choice([x.dims[axis], d.size()]), *x.dims[axis + 1 :]]
            parts.append(d.choice(parts) if d.chance(0.25) else d.operand(x.dtype, sizes))
        d.shuffle(parts)
        y = b.Concat(*parts, axis=axis)
        d.check_size(y.dims)
        d.values.append(y)
        parts = [b.Relu(y), y] if d.chance(0.3) else [y]
    return y


@move(2)
def split(d, b):
    x, count = d.pick(range(1, 6)), d.randint(2, 3)
    return b.Split(x, axis=d.axis(x), num_outputs=count, outputs=count)


@move(2)
def gather(d, b):
    x = d.pick(range(1, 6))
    axis = d.axis(x)
    indices = d.choice([0, -1, 1, [0], [1, 0, 0]])
    if d.chance(0.6):
        indices = d.input(I64, d.shape(d.randint(0, 2)), bound=x.dims[axis])
    return b.Gather(x, indices, axis=axis)


@move(1.5)
def scatter(d, b):
    x = d.pick(range(1, 6))
    indices = d.input(I64, [*d.shape(d.randint(0, 2)), 1], bound=x.dims[0])
    updates = d.input(x.dtype, [*indices.dims[:-1], *x.dims[1:]])
    return b.ScatterND(x, indices, updates, reduction=d.choice(["none", "add", "mul", "max", "min"]))


@move(3)
def pad(d, b):
    x, mode = d.pick(range(1, 6)), d.choice(["constant", "constant", "reflect", "edge", "wrap"])
    axes = d.choice([range(2, x.rank), range(1, x.rank - 1), d.axes(x)])
    pads = [d.choice([0, 1, 1, 2, -1]) * (axis in axes) for _ in range(2) for axis in range(x.rank)]
    if x.rank > 2 and d.chance(0.4):
        spatial = [d.choice([0, 1, 1, 2, -1]) for _ in range(2 * x.rank - 4)]
        return b.PadImage(x, pads=spatial, mode=mode, order=d.choice(["NCHW", "NHWC"]))
    return b.Pad(x, pads, d.operand(x.dtype, []) if d.chance(0.3) else None, mode=mode)


@move(1)
def unfold(d, b):
    x = d.pick(range(1, 5))
    return b.Unfold(x, dim=d.axis(x), size=d.randint(1, 3), step=d.randint(1, 3))


@move(1)
def data_dependent(d, b):
    x = d.pick(range(1, 6))
    axis = d.axis(x)
    if d.chance(0.3):
        return b.Cast(b.NonZero(x), to=d.float_dtype)
    if d.chance(0.5):
        return b.Slice(x, [0], d.input(I64, [1], bound=x.dims[axis]), [axis])
    return b.Compress(x, d.input(BOOL, [x.dims[axis]]), axis=axis)


# Products


@move(7)
def matmul(d, b):
    x = d.pick(range(1, 6), floats=True)
    batch = [1 if d.chance(0.3) else size for size in x.dims[:-2]][d.randint(0, 3) * d.chance(0.6) :]
    if d.chance(0.1):
        return b.MatMul(x, d.operand(x.dtype, x.dims[-1:]))
    if d.chance(0.25):
        return b.MatMul(d.operand(x.dtype, [*batch, d.size(), x.dims[-2:][0]]), x)
    return b.MatMul(x, d.operand(x.dtype, [*batch, x.dims[-1], d.size()]))


@move(2)
def gemm(d, b):
    x, columns, turn_a, turn_b = d.pick([2], floats=True), d.size(), d.chance(0.3), d.chance(0.5)
    w = d.operand(x.dtype, [x.dims[1 - turn_a], columns][:: -1 if turn_b else 1])
    bias = d.operand(x.dtype, d.choice([[], [columns], [x.dims[turn_a], 1]])) if d.chance(0.7) else None
    return b.Gemm(x, w, bias, transA=turn_a, transB=turn_b, alpha=d.choice([1, 0.5]), beta=d.choice([1, 1, 2, 0]))


@move(2)
def attention(d, b):
    q, length = d.pick(range(2, 5), floats=True), d.size()
    k, v = (d.operand(q.dtype, [*q.dims[:-2], length, width], constant=0.1) for width in (q.dims[-1], d.size()))
    if q.rank == 4 and d.chance(0.3):
        return b.Attention(q, k, v, is_causal=d.chance(0.5))
    scores = b.MatMul(q, b.Transpose(k, perm=[*range(q.rank - 2), q.rank - 1, q.rank - 2])) * 0.25
    d.check_size(scores.dims)
    weights = b.Softmax(scores + d.partner(scores) if d.chance(0.5) else scores)
    d.values += [scores, weights]
    return b.MatMul(weights, v)


@move(1.5)
def recurrence(d, b):
    x, hidden = d.pick([3], floats=True), d.choice([1, 3, 8, 16, 20])
    name, gates = d.choice([("RNN", 1), ("GRU", 3), ("LSTM", 4)])
    direction, count = d.choice([("forward", 1), ("reverse", 1), ("bidirectional", 2)])
    gain = 0.4 / hidden**0.5  # with more, rounding errors grow from step to step
    w, r = (d.operand(x.dtype, [count, gates * hidden, n], constant=0.9) * gain for n in (x.dims[2], hidden))
    bias = d.operand(x.dtype, [count, 2 * gates * hidden], constant=0.9) if d.chance(0.5) else None
    state = d.operand(x.dtype, [count, x.dims[1], hidden]) if d.chance(0.3) else None
    return getattr(b, name)(x, w, r, bias, None, state, hidden_size=hidden, direction=direction, outputs=2)


@move(2)
def quantised(d, b):
    x, (left, right) = d.pick(range(2, 5), floats=True), d.choices([np.dtype(np.uint8), np.dtype(np.int8)], k=2)
    scale, zero = np.array(1 / 16, x.dtype), d.operand(left, [], constant=0.8)
    codes = b.QuantizeLinear(b.Where(b.IsNaN(x), 0, x), scale, zero)
    name, window, outputs = "MatMul", {}, d.choice([1, 5, 32, 70])
    if x.rank == 4 and d.chance(0.6):
        name, window = "Conv", _window(d, 2)
    sizes = [outputs, x.dims[1], *window["kernel_shape"]] if window else [x.dims[-1], outputs]
    w, per_output = d.operand(right, sizes, constant=0.8), d.choice([[], [outputs]])
    w_zero = d.operand(right, per_output, constant=0.8) if d.chance(0.5) else None
    if d.chance(0.5):
        return b.Cast(getattr(b, f"{name}Integer")(codes, w, zero, w_zero, **window), to=x.dtype) / 256
    weights = b.DequantizeLinear(w, d.array(x.dtype, per_output) / x.dtype.type(8), w_zero, axis=0 if window else 1)
    return getattr(b, name)(b.DequantizeLinear(codes, scale, zero), weights, **window)


# Windows


def _image(d):
    """An image with a known number of channels, its order, and that number."""
    order = d.choice(["NCHW", "NCHW", "NHWC"])
    x = d.pick([3, 4, 4, 4, 5], floats=True)
    if not isinstance(x.dims[1 if order == "NCHW" else -1], int) or d.chance(0.1):
        channels, spatial = d.choice([1, 3, 4, 6, 16, 18, 32, 40, 64]), d.shape(x.rank - 2)
        batch = d.choice([1, 2, d.size()])
        x = d.input(x.dtype, [batch, channels, *spatial] if order == "NCHW" else [batch, *spatial, channels])
    return x, order, x.dims[1 if order == "NCHW" else -1]


def _window(d, rank):
    if d.chance(0.35):
        return {"kernel_shape": [3] * rank, "pads": [1] * 2 * rank, "strides": [d.choice([1, 1, 1, 2])] * rank}
    if d.chance(0.15):
        return {"kernel_shape": [1] * rank}
    window = {"kernel_shape": d.choices([1, 2, 2, 3, 3, 3, 4, 5, 9 if rank == 1 else 1], k=rank)}
    window["strides"] = d.choices([1, 1, 2, 2, 3], k=rank)
    window["dilations"] = d.choices([1, 2, 3] if d.chance(0.3) else [1], k=rank)
    if d.chance(0.25):
        return {**window, "auto_pad": d.choice(["SAME_UPPER", "SAME_LOWER", "VALID"])}
    return {**window, "pads": d.choices([0, 0, 1, 1, 2, 3], k=2 * rank)}


@move(10)
def convolution(d, b):
    x, order, channels = _image(d)
    window, transposed = _window(d, x.rank - 2), d.chance(0.25)
    groups = d.choice([1, 1, 1, channels, d.choice([n for n in range(1, 9) if channels % n == 0])])
    each = d.choice([1, 1, 1, 2] if groups == channels > 1 else [1, 2, 3, 8, 16, 17, 32, 48, 70])
    leading = [channels, each] if transposed else [groups * each, channels // max(groups, 1)]
    w = d.operand(x.dtype, [*leading, *window["kernel_shape"]], constant=0.7)
    bias = d.operand(x.dtype, [groups * each], constant=0.8) if d.chance(0.5) else None
    if transposed:
        window["output_padding"] = [d.randrange(stride) for stride in window.get("strides", [1] * (x.rank - 2))]
    elif d.chance(0.15):
        x = b.PadImage(x, pads=d.choices([0, 1, 2], k=2 * x.rank - 4), order=order)
    return (b.ConvTranspose if transposed else b.Conv)(x, w, bias, group=groups, order=order, **window)


@move(3)
def wide_block(d, b):
    """3 x 3 layers with channels enough for Winograd's form, depthwise or not, and what usually follows them."""
    x, order, _ = _image(d)
    need(x.rank == 4)
    channels, attributes = d.choice([16, 24, 32, 33]), {"order": order, "pads": d.choices([1, 1, 1, 0, 2], k=4)}
    sizes = [d.choice([1, 2]), *(d.choice([d.size(), d.randint(5, 13)]) for _ in range(2))]
    sizes.insert(1 if order == "NCHW" else 3, channels)
    y = x if x.dims[1 if order == "NCHW" else 3] == channels else d.input(x.dtype, sizes)
    for _ in range(d.randint(1, 2)):
        groups = d.choice([1, 1, channels])
        w, bias = (d.operand(x.dtype, sizes, 0.8) for sizes in ([channels, channels // groups, 3, 3], [channels]))
        z = b.Conv(y, w, bias, group=groups, **attributes)
        d.check_size(z.dims)
        y = b.Relu(z + y if z.dims == y.dims else z)
        d.values.append(z)
    return y


@move(5)
def pooling(d, b):
    x = d.pick([3, 4, 4, 4, 5], floats=True)
    window = {**_window(d, x.rank - 2), "order": d.choice(["NCHW", "NHWC"]), "ceil_mode": d.chance(0.3)}
    if d.chance(0.5):
        return b.MaxPool(x, **window)
    return b.AveragePool(x, count_include_pad=d.chance(0.5), divisor_override=d.choice([None] * 5 + [3]), **window)


@move(1.5)
def resize(d, b):
    x = d.pick([3, 4, 4, 5], floats=True)
    scales = [1.0, 1.0, *d.choices([2.0, 2.0, 0.5, 1.5, 1.0], k=x.rank - 2)]
    coordinates = d.choice(["half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel"])
    mode = d.choice(["nearest", "linear", "linear", "cubic"])
    y = b.Resize(x, None, np.array(scales, np.float32), mode=mode, coordinate_transformation_mode=coordinates)
    need(all(dims.depth(size) < 4 for size in y.dims))
    return y


# Control flow


@move(1)
def branch(d, b):
    x, then, otherwise = d.pick(floats=True), b.subgraph(), b.subgraph()
    branches = {
        "then_branch": then.build(then.Tanh(then.Mul(x, d.partner(x)))),
        "else_branch": otherwise.build(d.choice([x, otherwise.Neg(x)])),
    }
    return b.If(d.operand(BOOL, [], constant=0.3), **branches)


@move(1)
def loop(d, b):
    x, body = d.pick(range(1, 5), floats=True), b.subgraph()
    body.input("iteration", I64, [])
    condition, state = body.input("condition", BOOL, []), body.input("state", x.type)
    following = body.Tanh(body.MatMul(state, d.operand(x.dtype, [x.dims[-1]] * 2)) * 0.25 + x)
    return b.Loop(d.randint(1, 3), None, x, body=body.build(condition, following, body.Neg(state)))
