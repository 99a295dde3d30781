"""NumPy's rules for the dtypes of operands, and for axes and shapes given as arguments."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from opruntime.errors import Error
from opruntime.ir import Builder, Operator, TensorType, Value, shapes, types
from opruntime.ir.real_sizes import RealSize, SymbolicNumber
from opruntime.numpy_api.dispatch import values_in
from opruntime.numpy_api.sizes import sizes_as_value
from opruntime.ops.common import cast


def promotes_as(x: Any) -> Any:
    """A dtype or, for a number or size, which takes the dtype of the other operands, its Python type."""
    if isinstance(x, Value | np.ndarray):
        return x.dtype
    if isinstance(x, SymbolicNumber):
        return float if isinstance(x, RealSize) else int
    if values := list(values_in(x)):
        return np.result_type(*(value.dtype for value in values))
    kind = np.asarray(x).dtype.kind
    if kind in "OUS":
        raise Error(f"{x!r:.80} is neither a Value, a number nor an array")
    return {"b": types.BOOL, "i": int, "u": int, "c": complex}.get(kind, float)


def as_value(b: Builder, x: Any, dtype: Any = None) -> Value:
    if isinstance(x, SymbolicNumber):
        x = sizes_as_value(b, x)
    elif isinstance(x, list | tuple) and any(values_in(x)):
        x = b.Concat(*(b.Unsqueeze(part, [0]) for part in promoted(b, x)), axis=0)
    if not isinstance(x, Value):
        return b.constant(x, dtype=dtype)
    return b.adopt(x) if dtype is None else cast(b, b.adopt(x), types.as_dtype(dtype))


def promoted(b: Builder, operands: Sequence[Any], dtype: Any = None) -> list[Value]:
    """The operands in their common dtype. Python floats alone are float32, as the Builder's constants are."""
    if dtype is None:
        kinds = list(map(promotes_as, operands))
        dtype = np.result_type(*(kind if isinstance(kind, np.dtype) else kind() for kind in kinds))
        if dtype == types.FLOAT64 and not any(isinstance(kind, np.dtype) for kind in kinds):
            dtype = types.FLOAT32
    return [as_value(b, x, dtype) for x in operands]


def apply(b: Builder, op: Operator, data: Sequence[Value], *rest: Any, **attributes: Any) -> Value:
    """The operator's result. Integers and bools that it does not take go through a wider dtype that it does."""
    dtype, allowed = data[0].dtype, op.schema.inputs[0].allowed
    wider = (types.INT64, types.FLOAT64) if dtype.kind in "biu" else ()
    usable = (d for d in (dtype, *wider) if allowed is None or TensorType(d, None).onnx_name in allowed)
    used = next(usable, dtype)
    result = b.apply(op, [*(cast(b, x, used) for x in data), *rest], attributes)[0]
    keeps_dtype = op.schema.outputs[0].group == op.schema.inputs[0].group
    return cast(b, result, dtype) if keeps_dtype else result


def listed(items: Any) -> list[Any]:
    """An argument that is one item or several."""
    if isinstance(items, np.ndarray):
        return items.ravel().tolist()
    return list(items) if isinstance(items, list | tuple | range) else [items]


def axis_list(axis: Any, rank: int) -> list[int]:
    """Counted from the front. None is all of them."""
    return list(range(rank) if axis is None else shapes.axis_indices(map(operator.index, listed(axis)), rank))


def shape_vector(b: Builder, shape: Any, *near: Value) -> Value:
    if isinstance(shape, Value) and shape.rank == 1:
        return cast(b, shape, types.INT64)
    return sizes_as_value(b, listed(shape), near)


def flat(b: Builder, x: Value) -> Value:
    return x if x.has_rank and x.rank == 1 else b.Reshape(x, b.Unsqueeze(b.Size(x), [0]), allowzero=1)


def along(b: Builder, x: Any, axis: int | None) -> tuple[Value, int]:
    """For the functions that flatten their operand when they are given no axis."""
    x = as_value(b, x)
    return (flat(b, x), 0) if axis is None else (x, shapes.axis_index(operator.index(axis), x.rank))
