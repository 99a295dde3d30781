"""Operators that steer gradients: stopping, diverting or delaying them, undoing a broadcast, and checking a seed."""

import numpy as np

from opruntime.ir import Attribute, Builder, NoGradient, Parameter, Schema, TensorType, Value, register, shapes
from opruntime.ir.schema import INDICES, NUMBERS
from opruntime.kernels.precision import widened
from opruntime.ops.axes import elementwise, to_a_shape
from opruntime.ops.batching import Batch, Operand, leading
from opruntime.ops.common import check_broadcasts, entries, pass_on, same_type, shape_of

register(
    "StopGradient",
    Schema("Passes X on, and lets no gradient back.", inputs=(Parameter("X"),), outputs=(Parameter("Y"),)),
    infer=same_type,
    kernel=lambda x: x,
    expand=lambda b, x: b.Identity(x),
    gradient=NoGradient("stopping the gradient is its purpose", zero=True),
    kind="reshape",
    axes=elementwise,
    simplify=pass_on,
)

register(
    "StraightThrough",
    Schema(
        "Gives `value`, which is X computed another way, and passes the gradient to X.",
        inputs=(Parameter("X", group="T"), Parameter("value", group="T")),
        outputs=(Parameter("Y"),),
    ),
    infer=same_type,
    expand=lambda b, x, value: b.Identity(value),
    gradient=lambda b, node, dy: (dy, None),
    batch=leading((0, 1)),
)

register(
    "After",
    Schema(
        "Passes X on once `event` has been computed. A plan neither merges what follows with X's other readers nor "
        "runs it sooner, which is what lets a backward pass compute values again instead of keeping them.",
        inputs=(Parameter("X"), Parameter("event")),
        outputs=(Parameter("Y"),),
    ),
    infer=same_type,
    kernel=lambda x, event: x,
    export=lambda b, x, event: b.Identity(x),
    gradient=lambda b, node, dy: (dy, None),
    batch=lambda batch: Operand(batch.apply({})[0], batch.mapped[0]),
)

register(
    "Deferred",
    Schema(
        "Gradients whose nodes depend on a rank that is not known yet. `recipe` builds them once it is.",
        inputs=(Parameter("inputs", arity="variadic"),),
        outputs=(Parameter("outputs", arity="variadic"),),
        attributes={"recipe": Attribute("object", required=True)},
    ),
    infer=lambda *inputs, recipe: recipe.types(*inputs),
    expand=lambda b, *inputs, recipe: recipe.build(b, *inputs),
)


def _infer_sum_to_shape(x: Value, shape: Value) -> TensorType:
    target = entries(shape)
    if target is not None and x.has_rank:
        check_broadcasts(target, x.dims)
    return TensorType(x.dtype, target)


@widened
def _sum_to_shape(x: np.ndarray, shape: np.ndarray) -> np.ndarray:
    target = tuple(shape.tolist())
    check_broadcasts(target, x.shape)
    aligned = (1,) * (x.ndim - len(target)) + target
    axes = tuple(axis for axis in range(x.ndim) if aligned[axis] != x.shape[axis])
    return (x.sum(axes, x.dtype, keepdims=True) if axes else x).reshape(target)


def _export_sum_to_shape(b: Builder, x: Value, shape: Value) -> Value:
    target = entries(shape)
    if target is not None and x.has_rank:
        aligned = (1,) * (x.rank - len(target)) + target
        changed = [axis for axis in range(x.rank) if aligned[axis] != x.dims[axis]]
        if all(isinstance(aligned[axis], int) for axis in changed):
            axes = [axis for axis in changed if aligned[axis] == 1]
            return b.Reshape(b.ReduceSum(x, axes) if axes else x, shape, allowzero=1)
    leading_ones = b.Expand(np.int64(1), b.Shape(b.Shape(x)) - b.Shape(shape))
    summed = b.Reshape(b.NonZero(b.Equal(b.Concat(leading_ones, shape, axis=0), 1)), [-1])
    return b.Reshape(b.ReduceSum(x, summed, noop_with_empty_axes=1), shape, allowzero=1)


def _batch_sum_to_shape(batch: Batch) -> Value | None:
    x, y, shape = batch.node.operands[0], batch.node.output, batch.inputs[1]
    if not batch.only(0) or not y.has_rank:
        return None
    (sums,) = batch.apply({1: batch.shape(*[1] * (x.rank - y.rank), shape)})
    return batch.b.Squeeze(sums, list(range(1, 1 + x.rank - y.rank))) if x.rank > y.rank else sums


register(
    "SumToShape",
    Schema(
        "The adjoint of broadcasting: sums X over the axes along which `shape` would be broadcast to X's.",
        inputs=(Parameter("X", NUMBERS), Parameter("shape", INDICES)),
        outputs=(Parameter("Y"),),
    ),
    infer=_infer_sum_to_shape,
    kernel=_sum_to_shape,
    export=_export_sum_to_shape,
    gradient=lambda b, node, dy: b.Expand(dy, shape_of(b, node.inputs[0])),
    axes=to_a_shape(),
    batch=_batch_sum_to_shape,
)


def _infer_check_shape(x: Value, shape: Value) -> TensorType:
    expected = entries(shape)
    if expected is not None and x.has_rank:
        shapes.same_shape(x.dims, expected, "its shape and the expected one")
    return TensorType(x.dtype, expected)


def _check_shape(x: np.ndarray, shape: np.ndarray) -> np.ndarray:
    shapes.same_shape(x.shape, shape.tolist(), "its shape and the expected one")
    return x


register(
    "CheckShape",
    Schema(
        "Passes X on if it has this shape, and is an error otherwise.",
        inputs=(Parameter("X"), Parameter("shape", INDICES)),
        outputs=(Parameter("Y"),),
    ),
    infer=_infer_check_shape,
    kernel=_check_shape,
    export=lambda b, x, shape: b.Reshape(x, shape, allowzero=1),
    gradient=lambda b, node, dy: dy,
    kind="reshape",
    axes=to_a_shape(),
)
