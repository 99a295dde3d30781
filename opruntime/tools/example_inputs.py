"""Made-up inputs. An input's name and its readers tell what it means, so that a real model accepts them."""

import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from opruntime.errors import Error
from opruntime.ir import Graph, MapType, OptionalType, SequenceType, Type, Value, types
from opruntime.kernels import memory
from opruntime.tools.sizes import guessed_shapes
from opruntime.tools.tensor_files import required_inputs

_MOST_IDS = 100
_WORDS = ("the", "quick", "brown", "fox", "jumps", "over", "a", "lazy", "dog")


def make_feeds(graph: Graph, named_sizes: Mapping[str, int], seed: int = 0) -> dict[str, Any]:
    """A feed for each input that has no default. The same seed gives the same feeds."""
    maker = _Maker(graph, guessed_shapes(graph, named_sizes), seed)
    return {value.name: maker.feed(value, value.type) for value in required_inputs(graph)}


class _Maker:
    def __init__(self, graph: Graph, shapes: Mapping[str, tuple[int, ...]], seed: int) -> None:
        self._shapes, self._random, self._table_sizes = shapes, np.random.default_rng(seed), _table_sizes(graph)

    def feed(self, value: Value, type_: Type) -> Any:
        if isinstance(type_, OptionalType):
            return self.feed(value, type_.element) if value.name in self._shapes else None
        if isinstance(type_, MapType):
            return {}
        if isinstance(type_, SequenceType):
            return [self.feed(value, type_.element) for _ in range(2)]
        if value.name not in self._shapes:
            raise Error(f"the shape of input {value.name!r} is not declared; give it with --shape, or feed it a file")
        shape = self._shapes[value.name]
        try:
            memory.check_size(shape, type_.dtype)
        except Error as error:
            raise Error(f"input {value.name!r}: {error}") from None
        return np.broadcast_to(self._cells(value, type_.dtype, shape), shape).astype(type_.dtype, order="C")

    def _cells(self, value: Value, dtype: np.dtype, shape: tuple[int, ...]) -> Any:
        name, is_single = value.name.lower(), math.prod(shape) == 1
        if dtype == types.STRING:
            return self._random.choice(_WORDS, shape)
        if "mask" in name:
            return "padding" not in name
        if dtype == types.BOOL:
            return "cache" not in name if is_single else self._random.random(shape) < 0.5
        if types.is_integer(dtype):
            return self._integers(value, dtype, shape)
        if len(shape) <= 1 and (is_single or re.search("scale|speed|temperature", name)):
            return 1
        spread = 0.1 if re.search("style|speaker|voice", name) else 1  # these scale every layer, so they compound
        return spread * self._random.standard_normal(shape, np.float32)

    def _integers(self, value: Value, dtype: np.dtype, shape: tuple[int, ...]) -> Any:
        name = value.name.lower()
        if re.search("token_type|segment", name):
            return 0
        if "position" in name and shape:
            return np.arange(shape[-1])
        if re.search(r"length|(\b|_)lens?\b", name):
            return next((other[1] for other in self._shapes.values() if len(other) > 1), 1)
        if re.search(r"^sr$|sampl.*rate", name):
            return 16000
        if value in self._table_sizes:
            return self._random.integers(0, min(self._table_sizes[value], _MOST_IDS), shape)
        if len(shape) <= 1 and not re.search("label|target", name):
            return 1  # likely a count or a size
        return self._random.integers(0, 256 if dtype == np.uint8 else 2, shape)


def _table_sizes(graph: Graph) -> dict[Value, int]:
    """For each value that serves as indices, the length of the shortest table that it looks into."""
    sizes: dict[Value, int] = {}
    for node in reversed(graph.nodes):
        size: object = None
        if node.op.name == "Gather" and node.operands[0].has_rank:
            indices, size = node.operands[1], node.operands[0].dims[node.attrs["axis"]]
        elif node.op.kind in ("reshape", "cast", "move") and node.operands:
            indices, size = node.operands[0], sizes.get(node.output)
        if isinstance(size, int) and size > 0:
            sizes[indices] = min(size, sizes.get(indices, size))
    return sizes
