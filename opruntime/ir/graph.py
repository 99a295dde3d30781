"""The immutable SSA graph: values, the nodes that compute them, and the graph that lists both."""

from __future__ import annotations

import functools
from collections.abc import Callable, ItemsView, Iterable, Iterator, Mapping, Sequence, ValuesView
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from opruntime import providers
from opruntime.errors import Error, UsageError, did_you_mean
from opruntime.ir import dims, text
from opruntime.ir.array_methods import ArrayMethods
from opruntime.ir.dims import Dim
from opruntime.ir.packed import PackedArray, stored
from opruntime.ir.types import HALVES, STRING, TensorType, Type
from opruntime.lazy import cached_property

if TYPE_CHECKING:
    from opruntime.ir.builder import Builder
    from opruntime.ir.registry import Operator


class UnknownRankError(Error):
    """A rule needed sizes of a value that has no known rank. The Builder then infers what it can without them."""


class Value(ArrayMethods):
    """A graph input, a constant or a node's output."""

    __slots__ = (
        "builder",
        "contents",
        "is_constant",
        "is_weight",
        "name",
        "name_is_final",
        "producer",
        "type",
    )

    def __init__(self, builder: Builder, name: str, type_: Type, contents: np.ndarray | None = None) -> None:
        self.builder, self.name, self.type = builder, name, type_
        self.contents = contents
        """A constant's data, or what is known of a small tensor: for a shape vector, an object array of sizes.

        That of a large weight of 2 or 4 bits may be a `PackedArray`.
        """
        self.producer: Node | None = None
        self.is_constant = self.is_weight = self.name_is_final = False

    @property
    def tensor_type(self) -> TensorType:
        if not isinstance(self.type, TensorType):
            raise Error(f"{self.name!r} must be a tensor, but is {self.type}")
        return self.type

    @property
    def dtype(self) -> np.dtype:
        return self.tensor_type.dtype

    @property
    def shape(self) -> tuple[int | str | None, ...] | None:
        """Each size as a number, a name or None; None altogether when the rank is unknown."""
        sizes = self.tensor_type.dims
        return None if sizes is None else tuple(map(dims.in_shape, sizes))

    @property
    def dims(self) -> tuple[Dim, ...]:
        """The sizes, ready for arithmetic."""
        if (sizes := self.tensor_type.dims) is None:
            raise UnknownRankError(f"the rank of {self.name!r} is unknown; declare the shapes of the graph's inputs")
        return sizes

    @property
    def rank(self) -> int:
        return len(self.dims)

    @property
    def has_rank(self) -> bool:
        return isinstance(self.type, TensorType) and self.type.dims is not None

    @property
    def const(self) -> np.ndarray | None:
        """The data, where all of it is known before the graph runs. Only a plan unpacks a packed weight."""
        if not isinstance(self.contents, np.ndarray) or (self.contents.dtype == STRING and self.dtype != STRING):
            return None
        return self.contents

    @property
    def items(self) -> tuple[Dim, ...] | None:
        """The entries of a small integer tensor, flattened. They may be symbolic."""
        return tuple(self.contents.ravel().tolist()) if isinstance(self.contents, np.ndarray) else None

    def _comparison(self, build: Callable[[], Value], truth: bool) -> Value:
        return Comparison(self.builder, build, truth)

    def __repr__(self) -> str:
        return f"<Value {self.name!r}: {self.type}>"


class Comparison(Value):
    """What `value == data` and `value != data` give: a stand-in for a value whose nodes are added when it is used.

    To Python a Value never equals data, so that `size == 0` and `x in (0, None)` work whatever they are given.
    """

    __slots__ = ("_truth", "built")
    _is_comparison = True

    def __init__(self, builder: Builder, build: Callable[[], Value], truth: bool) -> None:
        self.builder, self._truth, self.built = builder, truth, functools.cache(build)

    def __bool__(self) -> bool:
        return self._truth

    def __repr__(self) -> str:
        return "<Value: a comparison with data>"

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            return getattr(self.built(), name) if name in Value.__slots__ else object.__getattribute__(self, name)


@dataclass(eq=False, slots=True, repr=False)
class Node:
    """One use of an operator. `attrs` holds every attribute of the schema.

    A subgraph is closed: the outer values that it reads are its last inputs, and the node's last inputs too. The
    node's `captures` attribute says how many they are.
    """

    op: Operator
    inputs: tuple[Value | None, ...]
    attrs: Mapping[str, Any]
    name: str = ""
    outputs: tuple[Value, ...] = ()
    is_gradient: bool = False
    origin: Node | None = None
    """In a plan: the user's node that this one stands for or is a part of, which messages name."""

    def input(self, position: int) -> Value | None:
        """An optional input, or None where it was left out."""
        return self.inputs[position] if position < len(self.inputs) else None

    @property
    def operands(self) -> tuple[Value, ...]:
        """The inputs that are present."""
        return tuple([value for value in self.inputs if value is not None])

    @property
    def output(self) -> Value:
        return self.outputs[0]

    @property
    def subgraphs(self) -> dict[str, Graph]:
        return {name: value for name, value in self.attrs.items() if isinstance(value, Graph)} if self.attrs else {}

    @property
    def is_random(self) -> bool:
        random = self.op.random
        if random(*self.inputs, **self.attrs) if callable(random) else random:
            return True
        bodies = self.subgraphs
        return bool(bodies) and any(node.is_random for graph in bodies.values() for node in graph.nodes)

    def copy_is_gradient(self, in_backward_pass: bool) -> bool:
        """The mark of a copy. A Cast to 16 bits keeps its own, since a plan rounds only at a forward one."""
        rounds = in_backward_pass and self.op.kind == "cast" and self.output.dtype in HALVES
        return self.is_gradient or (in_backward_pass and not rounds)

    @property
    def label(self) -> str:
        """How messages name the node."""
        if self.origin is not None:
            return self.origin.label + (f", in its {self.op.name}" if self.op is not self.origin.op else "")
        if self.name:
            return f"node {self.name!r} ({self.op.name})"
        return f"the {self.op.name} node of {self.output.name!r}" if self.outputs else self.op.name

    def error(self, rule: object, received: Iterable[object] | None = None) -> Error:
        """An error that names this node, the rule that was broken, and the inputs' types or what stood for them."""
        types = [None if value is None else value.type for value in self.inputs] if received is None else received
        inputs = [f"{value.name!r} {type_}" for value, type_ in zip(self.inputs, types) if value is not None]
        listed = ", ".join(inputs[:12]) + ", ..." * (len(inputs) > 12)
        sentence = str(rule) if str(rule).endswith((".", "?")) else f"{rule}."
        return Error(f"{self.label}: {sentence}" + (f" It received {listed}." if inputs else ""))

    def __repr__(self) -> str:
        return f"<Node {text.node_line(self)}>"


@dataclass(frozen=True)
class Metadata:
    """What a model file says besides its computation, kept so that saving loses none of it."""

    name: str = "graph"
    fields: Mapping[str, Any] = field(default_factory=dict)
    """The file format's own descriptive fields, such as the producer and the doc string."""
    declared: Mapping[str, Type] = field(default_factory=dict)
    """Declared types, by name. They can be wrong, so they only stand in for what inference left open."""


class _Weights(dict[str, np.ndarray]):
    """A dict that refuses changes, which would not reach the graph. Its copies are plain dicts.

    A packed weight is unpacked when it is looked up, so that reading one weight does not enlarge all the others.
    """

    def __getitem__(self, name: str) -> np.ndarray:
        data = super().__getitem__(name)
        return np.asarray(data) if isinstance(data, PackedArray) else data

    def __iter__(self) -> Iterator[str]:  # with its own, Python copies it by way of __getitem__
        return super().__iter__()

    def items(self) -> Any:
        return ItemsView(self)

    def values(self) -> Any:
        return ValuesView(self)

    def __repr__(self) -> str:
        return repr(dict(self))

    get = Mapping.get  # type: ignore[assignment]

    def _refuse(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise UsageError(
            "a Graph never changes, so its weights cannot be written; use graph.with_weights({name: array}) for a "
            "new graph, or dict(graph.weights) for a copy"
        )

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


@dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """A computation, with its nodes in an order that can run. It never changes; passes make new graphs."""

    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    nodes: tuple[Node, ...]
    defaults: Mapping[str, np.ndarray] = field(default_factory=dict)
    """Data for the inputs that need not be fed."""
    metadata: Metadata = field(default_factory=Metadata)
    captures: tuple[tuple[Value, Value], ...] = ()
    """For a subgraph that no node holds yet: each outer value that it reads, with its stand-in here."""

    @cached_property
    def constants(self) -> tuple[Value, ...]:
        used = [value for node in self.nodes for value in node.operands] + list(self.outputs)
        return tuple(dict.fromkeys(value for value in used if value.is_constant))

    @property
    def weights(self) -> dict[str, np.ndarray]:
        """The named constants and the inputs' defaults: what an ONNX file calls initializers."""
        providers.check_arrays(*self.arrays)
        return _Weights(self.stored_weights)

    @property
    def stored_weights(self) -> dict[str, Any]:
        """The same, with those that are packed left so. Each has a dtype, a shape, a size and `nbytes`."""
        return {**{value.name: value.contents for value in self.constants if value.is_weight}, **self.defaults}

    def with_weights(self, weights: Mapping[str, Any]) -> Graph:
        """The graph with new data in the named weights. Each array has the old one's dtype and shape."""
        return providers.with_weights(self, weights)

    @cached_property
    def arrays(self) -> Sequence[np.ndarray]:
        """The data of all constants and defaults, those of subgraphs too, in a fixed order."""
        own = [*(stored(x.contents) for x in self.constants if x.contents is not None), *self.defaults.values()]
        bodies = (body for node in self.nodes if node.attrs for body in node.subgraphs.values())
        return own + [array for body in bodies for array in body.arrays]

    @property
    def digest(self) -> str | None:
        """For a graph just as `load` gave it: what tells its files from all others."""
        return vars(self).get("_digest")

    def identified_by(self, digest: str) -> Graph:
        vars(self)["_digest"] = digest
        return self

    @property
    def has_custom_operators(self) -> bool:
        inner = (body.has_custom_operators for node in self.nodes if node.attrs for body in node.subgraphs.values())
        return any(node.op.custom for node in self.nodes) or any(inner)

    @staticmethod
    def deferred(arrays: Sequence[np.ndarray], build: Callable[[], Graph], **known: Any) -> Graph:
        """The graph that `build` gives, which is called when anything but `arrays` and the `known` fields is needed."""
        graph = object.__new__(Graph)
        vars(graph).update(known, arrays=arrays, _build=build)
        return graph

    if not TYPE_CHECKING:  # which would take this for leave to use any name

        def __getattr__(self, name: str) -> Any:
            own = vars(self)
            if name in self.__dataclass_fields__ and "_build" in own:
                built = own.setdefault("_built", own["_build"]())  # of several threads, the first decides
                own.update({field: getattr(built, field) for field in self.__dataclass_fields__})
            return object.__getattribute__(self, name)

    @cached_property
    def values(self) -> Mapping[str, Value]:
        computed = (value for node in self.nodes for value in node.outputs)
        return {value.name: value for value in (*self.inputs, *self.constants, *computed)}

    def value(self, name: str) -> Value:
        if not isinstance(name, str) or name not in self.values:
            raise Error(f"the graph has no value named {name!r}.{did_you_mean(name, self.values)}")
        return self.values[name]

    def __str__(self) -> str:
        return text.graph_text(self)

    def _repr_mimebundle_(self, include: object = None, exclude: object = None) -> dict[str, str]:
        """How a notebook shows the graph."""
        from opruntime.ir import dot

        return dot.notebook_views(self)

    def __repr__(self) -> str:
        inputs, outputs = [v.name for v in self.inputs if v.name not in self.defaults], [v.name for v in self.outputs]
        return f"<Graph {self.metadata.name!r}: {inputs} -> {outputs}, {len(self.nodes)} nodes>"


def needed_nodes(nodes: Sequence[Node], outputs: Iterable[Value], given: Iterable[Value] = ()) -> tuple[Node, ...]:
    """The nodes that the outputs depend on, in order, when the `given` values need no computing."""
    stops = set(given)
    live, kept = set(outputs) - stops, []
    for node in reversed(nodes):
        if not live.isdisjoint(node.outputs):
            kept.append(node)
            live.update([value for value in node.inputs if value is not None and value not in stops])
    return tuple(reversed(kept))
