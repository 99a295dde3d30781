"""A model of each node's arithmetic.

A multiply-add counts two, moving data counts nothing, and other operators count one for each cell that they touch.
"""

import math
from collections.abc import Callable, Mapping, Sequence

from opruntime.errors import Error
from opruntime.ir import Builder, Node, TensorType, Value, types
from opruntime.ir.rewriting import expand_node

# fmt: off
_MOVEMENTS = frozenset({
    "BitCast", "Cast", "CastLike", "CenterCropPad", "CheckShape", "Compress", "Concat", "ConcatFromSequence",
    "Constant", "ConstantOfShape", "DepthToSpace", "Dropout", "Expand", "EyeLike", "Flatten", "Gather",
    "GatherElements", "GatherND", "Identity", "OneHot", "Pad", "PadImage", "Range", "Reshape", "ReverseSequence",
    "ScatterElements", "ScatterND", "Shape", "Size", "Slice", "SliceGradient", "SpaceToDepth", "Split", "Squeeze",
    "StopGradient", "TensorScatter", "Tile", "Transpose", "Trilu", "Unfold", "Unsqueeze", "Where",
})
# fmt: on
_COUNTED_BY_PARTS = frozenset({"Attend", "Attention", "Einsum", "FlexAttention", "LinearClassifier", "LinearRegressor"})


class _UnknownSizeError(Error):
    pass


class _Cells:
    """Counts the cells of a node's values, in whole or along some axes."""

    def __init__(self, node: Node, shapes: Mapping[str, Sequence[object]]) -> None:
        self._node, self._shapes = node, shapes

    def shape(self, value: Value) -> Sequence[object]:
        if not value.is_constant and value.name in self._shapes:
            return self._shapes[value.name]
        return value.dims

    def of(self, value: Value, start: int = 0, stop: int | None = None) -> int:
        sizes = self.shape(value)[start:stop]
        known = [size for size in sizes if isinstance(size, int)]
        if len(known) < len(sizes):
            raise _UnknownSizeError
        return math.prod(known)

    def input(self, name: str, start: int = 0, stop: int | None = None) -> int:
        """`name` is the input's in the operator's schema, in lower case."""
        names = [parameter.name.lower() for parameter in self._node.op.schema.inputs]
        value = self._node.inputs[names.index(name)]
        assert value is not None
        return self.of(value, start, stop)

    def output(self, start: int = 0) -> int:
        return self.of(self._node.output, start)


def _convolution(node: Node, cells: _Cells) -> int:
    return 2 * cells.output() * cells.input("w", 1)


def _product(node: Node, cells: _Cells) -> int:
    return 2 * cells.output() * (cells.input("a", 0, 1) if node.attrs.get("transA") else cells.input("a", -1))


def _pool(node: Node, cells: _Cells) -> int:
    windows = cells.input("dy") if node.op.name.endswith("Gradient") else cells.output()
    return windows * math.prod(node.attrs["kernel_shape"] or ())


def _recurrence(node: Node, cells: _Cells) -> int:
    return 2 * cells.input("x", 0, 2) * (cells.input("w") + cells.input("r"))


_RULES: dict[str, Callable[[Node, _Cells], int]] = {
    **dict.fromkeys(("Conv", "ConvInteger", "QLinearConv", "DeformConv"), _convolution),
    **dict.fromkeys(("MatMul", "Gemm", "MatMulInteger", "QLinearMatMul"), _product),
    **dict.fromkeys(("AveragePool", "MaxPool", "LpPool", "AveragePoolGradient", "MaxPoolGradient"), _pool),
    **dict.fromkeys(("RNN", "GRU", "LSTM"), _recurrence),
    "ConvTranspose": lambda node, cells: 2 * cells.input("x") * cells.input("w", 1),
    "ConvInputGradient": lambda node, cells: 2 * cells.input("dy") * cells.input("w", 1),
    "ConvWeightGradient": lambda node, cells: 2 * cells.input("dy") * cells.output(1),
}


def count(node: Node, shapes: Mapping[str, Sequence[object]] | None = None) -> int | None:
    """None where a size or a loop's length is unknown. `shapes` holds, by name, what a run has shown."""
    cells = _Cells(node, shapes or {})
    try:
        if node.subgraphs:
            branches = [_total(body.nodes) for body in node.subgraphs.values()] if node.op.name == "If" else [None]
            return None if None in branches else max(filter(None, branches), default=0)
        if node.op.name in _RULES:
            return _RULES[node.op.name](node, cells)
        if node.op.name in _COUNTED_BY_PARTS and node.op.expand is not None:
            return _count_parts(node, cells)
        ends = (*node.operands[:1], node.output)
        if node.op.name in _MOVEMENTS or not all(isinstance(value.type, TensorType) for value in ends):
            return 0
        return max(map(cells.of, ends)) if any(types.is_float(value.dtype) for value in ends) else 0
    except Error:
        return None


def _count_parts(node: Node, cells: _Cells) -> int | None:
    b = Builder()
    inputs = [x and b.input(f"input{i}", x.dtype, cells.shape(x)) for i, x in enumerate(node.inputs)]
    return None if expand_node(b, node, inputs) is None else _total(b.nodes)


def _total(nodes: Sequence[Node]) -> int | None:
    counts = [count(node) for node in nodes]
    return None if None in counts else sum(filter(None, counts))


def is_heavy(node: Node) -> bool:
    """Whether each cell takes many operations, as in a convolution, so that the node dominates any fused with it."""
    return node.op.name in _RULES
