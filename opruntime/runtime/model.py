"""A graph as plans know it: its weights by number, and the cache of what has been worked out from it."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import io
import pickle
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np

from opruntime import cache, limits
from opruntime.ir import Graph, Value, types
from opruntime.ir.dims import Atom
from opruntime.ir.pickling import FOR_THIS_VERSION
from opruntime.kernels import digests, mapped_files, memory, references
from opruntime.lazy import cached_property
from opruntime.runtime.plan.constants import Constants

T = TypeVar("T")

_FEWEST_NODES = 16  # a smaller graph that is already in memory is planned as quickly as its plan is read
_FEW_BYTES = 1024  # are written down more quickly than their digest
_MOST_FOLDED_BYTES = 1 << 26  # in an entry; reading more would take about as long as folding again


class Model:
    """`bound` gives data to some of the graph's inputs, as a subgraph gets the constants that it captures."""

    def __init__(self, graph: Graph, bound: Mapping[str, np.ndarray] | None = None) -> None:
        self.graph, self._bound = graph, bound or {}

    @property
    def defaults(self) -> Mapping[str, np.ndarray]:
        return {**self.graph.defaults, **self._bound}

    @cached_property
    def weights(self) -> list[np.ndarray]:
        return [*self.graph.arrays, *self._bound.values()]

    def check_files(self) -> None:
        """An Error if a file that holds weights has been overwritten."""
        for file in self._files:
            file.check()

    @cached_property
    def _files(self) -> list[mapped_files.MappedFile]:
        return mapped_files.mapped_under(self.weights)

    def remembered(self, key: tuple[Any, ...], make: Callable[[Constants], T]) -> tuple[T, Constants]:
        """What `make` gives for this graph and key, from the cache if it is there, and the constants that it names."""
        name = self._entry_name(key)
        if name is not None and (entry := cache.read(name, "plans")) is not None:
            with contextlib.suppress(Exception):  # whatever is wrong with it, it can be made again
                folded, pickled = pickle.loads(entry)
                constants = Constants(self.weights, folded)
                return references.loads(pickled, constants.array), constants
        constants = Constants(self.weights)
        made = make(constants)
        if name is not None:
            _store(name, made, constants)
        return made, constants

    def derived(self, key: tuple[Any, ...], build: Callable[[], Graph]) -> Graph:
        """The graph that `build` makes from this one and the key alone. With its plans cached, it is never built."""
        if (name := self._entry_name(key)) is None:
            return build()
        once = functools.cache(build)
        arrays, _ = self.remembered(key, lambda _: list(once().arrays))
        return (once() if once.cache_info().currsize else Graph.deferred(arrays, once)).identified_by(name)

    def _entry_name(self, key: tuple[Any, ...]) -> str | None:
        if not cache.KEEPS_PLANS or self._fingerprint is None:
            return None
        settings = limits.tensor_bytes, limits.folded_bytes, limits.nesting_depth
        return "p" + hashlib.sha256(repr((cache.version(), self._fingerprint, settings, key)).encode()).hexdigest()

    @cached_property
    def _fingerprint(self) -> str | None:
        """Equal only for graphs that compute the same, under the same names. None if plans are not to be cached."""
        if self.graph.digest is not None and not self._bound:
            return self.graph.digest
        if len(self.graph.nodes) < _FEWEST_NODES or self.graph.has_custom_operators:  # whose functions may change
            return None
        stream = io.BytesIO()
        _Fingerprinter(stream).dump((self.graph, self._bound))
        return hashlib.sha256(stream.getbuffer()).hexdigest()


class _Fingerprinter(pickle.Pickler):
    """Writes down what decides a graph's plans, with digests in place of arrays. Nothing ever reads it back."""

    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream)
        self.fast = True  # pickle's memo would tell equal objects from identical ones, which decides nothing
        self._seen: dict[int, tuple[Any, Any]] = {}
        """By `id`: an array, kept so that no other takes that number, and its digest."""
        self._unknowns: dict[Atom, int] = {}

    def reducer_override(self, item: Any) -> Any:
        if isinstance(item, np.ndarray):
            if id(item) not in self._seen:
                self._seen[id(item)] = (
                    item,
                    item.tolist() if item.dtype.hasobject else digests.of_bytes(memory.of(item)),
                )
            return tuple, ((item.dtype, item.shape, item.strides, self._seen[id(item)][1]),)
        if isinstance(item, np.dtype):
            return str, (types.onnx_name(item),)
        if isinstance(item, Atom) and item.name is None and not item.function:
            return int, (self._unknowns.setdefault(item, len(self._unknowns)),)
        return (tuple, (_outline(item),)) if isinstance(item, Graph) else NotImplemented


def _outline(graph: Graph) -> tuple[Any, ...]:
    """The other values' types follow from these, and a name stands for one value."""

    def names(values: tuple[Value | None, ...]) -> list[str | None]:
        return [None if value is None else value.name for value in values]

    def described(value: Value) -> tuple[Any, ...]:
        data = value.contents
        if value.is_constant and type(data) is np.ndarray and data.nbytes <= _FEW_BYTES and not data.dtype.hasobject:
            return value.name, types.onnx_name(data.dtype), data.shape, data.strides, data.tobytes()
        return value.name, value.type, data

    given = list(map(described, (*graph.inputs, *graph.constants)))
    nodes = [(n.op.name, names(n.inputs), n.attrs, n.name, names(n.outputs), n.is_gradient) for n in graph.nodes]
    properties = graph.metadata.fields.get("metadata_props")  # they say which products may round
    return len(graph.inputs), given, nodes, names(graph.outputs), graph.defaults, properties


def _store(name: str, made: object, constants: Constants) -> None:
    if sum(folded.size for folded in constants.folded.values()) <= _MOST_FOLDED_BYTES:
        pickled = references.dumps(made, constants.describe, FOR_THIS_VERSION)  # attributes and subgraphs hold arrays
        cache.write(name, pickle.dumps((constants.folded, pickled)), "plans")
