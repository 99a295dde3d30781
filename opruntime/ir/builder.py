"""The Builder: every operator as a method, checked and typed at the call."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, Self, TypeVar, cast

import numpy as np

from opruntime import limits, providers
from opruntime.errors import Error
from opruntime.ir import dims, inference, registry, types
from opruntime.ir.graph import Comparison, Graph, Metadata, Node, Value, needed_nodes
from opruntime.ir.operator_methods import OperatorMethods
from opruntime.ir.packed import PackedArray
from opruntime.ir.precedents import Inferred, Precedents
from opruntime.ir.real_sizes import RealSize, SymbolicNumber
from opruntime.ir.registry import Operator
from opruntime.ir.schema import INDICES, Parameter, frozen_array
from opruntime.ir.types import TensorType, Type

F = TypeVar("F", bound=Callable[..., Any])

KERNEL_FAULTS = (Error, ArithmeticError, LookupError, TypeError, ValueError, MemoryError)
"""What a rule or kernel raises for inputs that it cannot take; NumPy's own checks are among them."""

PER_AXIS = {"kernel_shape": 1, "strides": 1, "dilations": 1, "output_padding": 1, "pads": 2}
"""The window attributes, and how many entries each has for a spatial axis."""


class UnknownOperatorError(Error, AttributeError):
    """Also an AttributeError, so that `hasattr` works on a Builder."""


class _Method:
    # An operator as a Builder's method, with the operator's documentation as its own.
    __slots__ = ("_builder", "_op")

    def __init__(self, builder: Builder, op: Operator) -> None:
        self._builder, self._op = builder, op

    def __call__(self, /, *inputs: Any, **keywords: Any) -> Any:
        return self._builder._call(self._op, *inputs, **keywords)

    @property
    def __doc__(self) -> str:  # type: ignore[override]
        return self._op.documentation


class _Yielding:
    """A method whose name a program may give to a custom operator, which the name then means."""

    def __init__(self, method: Any) -> None:
        self._method = method

    def __get__(self, b: Builder | None, owner: type) -> Any:
        op = registry.custom(self._method.__name__)
        return self._method.__get__(b, owner) if b is None or op is None else _Method(b, op)


def _unless_custom(method: F) -> F:
    return cast(F, _Yielding(method))


class Builder(OperatorMethods):
    """Builds a graph. `b.Relu(x)` adds a node: inputs are positional, and attributes are keywords.

    An input may also be given by its name in the schema, as in `b.ReduceSum(x, axes=[1])`. `name=` names the output,
    and `outputs=` asks for that many, where an operator has optional ones.
    """

    def __init__(self, name: str = "graph") -> None:
        self.metadata = Metadata(name)
        self.inputs: list[Value] = []
        self.nodes: list[Node] = []
        self.defaults: dict[str, np.ndarray] = {}
        self.parent: Builder | None = None
        self.depth = 0
        self.makes_gradient = False
        """Whether new nodes are marked as part of a backward pass."""
        self.node_name = ""
        """The name for new nodes, so that messages about a rewritten node still name the one in the user's model."""
        self.captured: dict[Value, Value] = {}
        """For each value of the parent that this Builder reads, its stand-in here."""
        self.copied: dict[str, Value] = {}
        """The values of a copied graph, which `value` finds even if no node reads them yet."""
        self.shared_weights: dict[tuple[str, int], Value] = {}
        """The weights of the graphs that were copied or called, by their names there and the `id` of their data."""
        self._lent: dict[str, Value] = {}
        self._taken: set[str] = set()
        self._reserved: set[str] = set()
        self._serials = itertools.count(1)
        self._precedents = Precedents()

    @classmethod
    def from_graph(cls, graph: Graph) -> Self:
        """A Builder that holds a copy of the graph, so that nodes can be added. `value` finds its values."""
        if not isinstance(graph, Graph):
            raise Error(f"from_graph takes a Graph, not {type(graph).__name__}; use opruntime.load")
        b = cls()
        b.metadata, b.defaults = graph.metadata, dict(graph.defaults)
        b.reserve(graph.values)
        copies = {value: b.input(value.name, value.type) for value in graph.inputs}
        for value in graph.constants:
            copies[value] = b.constant(value.contents, value.name)
            b.shared_weights[value.name, id(value.contents)] = copies[value]
        for value, copy in copies.items():
            copy.contents, copy.is_weight = value.contents, value.is_weight
        for node in graph.nodes:
            b.node_name, b.makes_gradient = node.name, node.is_gradient
            outputs = b.add_node(node.op, [x and copies[x] for x in node.inputs], node.attrs, len(node.outputs))
            copies.update((old, b.rename(new, old.name)) for old, new in zip(node.outputs, outputs))
        b.node_name, b.makes_gradient = "", False
        b.copied = {name: copies[value] for name, value in graph.values.items()}
        return b

    def value(self, name: str) -> Value:
        """The input, weight or computed value of that name."""
        if isinstance(name, str) and name in self.copied:
            return self.copied[name]
        return Graph(tuple(self.inputs), (), tuple(self.nodes)).value(name)

    def input(self, name: str, dtype: Any, shape: Iterable[Any] | None = None, default: Any = None) -> Value:
        """Declare an input. A size is an int, a name or None, and no shape at all leaves the rank open."""
        try:
            if isinstance(shape, str | int):
                raise Error(f"a shape is a list of sizes, not {shape!r}")
            sizes = None if shape is None else [None if size in (-1, "?") else size for size in shape]
            type_ = inference.checked(dtype if isinstance(dtype, Type) else TensorType(dtype, sizes))
        except Error as error:
            raise Error(f"input {name!r}: {error}") from None
        value = self._new_value(type_, name)
        self.inputs.append(value)
        if default is not None:
            self.defaults[name] = frozen_array(default, value.dtype)
        return value

    def constant(self, data: Any, name: str | None = None, dtype: Any = None) -> Value:
        """A constant. One with a name is a weight, which `grad` and the Trainer can refer to."""
        try:
            array: Any = data if isinstance(data, PackedArray) and dtype is None else _constant_data(data, dtype)
        except (TypeError, ValueError, OverflowError) as error:
            raise Error(f"{data!r:.80} cannot be a constant: {error}") from error
        if array.dtype == types.STRING and not all(isinstance(item, str | bytes) for item in array.flat):
            raise Error(f"{data!r:.80} cannot be a constant: it holds neither numbers nor strings")
        type_ = self._precedents.shared(TensorType(array.dtype, array.shape))
        value = self._new_value(type_, name, array, stem="constant")
        value.is_constant, value.is_weight = True, name is not None
        return value

    def subgraph(self, name: str = "body") -> Self:
        """A Builder for a branch or loop body. It may use this one's values."""
        if self.depth >= limits.nesting_depth:
            raise Error(f"subgraphs nest more than {limits.nesting_depth} deep (opruntime.limits.nesting_depth)")
        child = type(self)(name)
        child.parent, child.depth, child.makes_gradient = self, self.depth + 1, self.makes_gradient
        child._precedents = self._precedents
        return child

    @_unless_custom
    def grad(self, of: Value | Sequence[Value], wrt: Value | Sequence[Value], seed: Any = None) -> Any:
        """The gradient of `of` with respect to `wrt`: a Value for a Value, and a list for a list.

        `seed` is the gradient that flows into `of`, or for a list one for each. It defaults to ones.
        """
        return providers.grad(self, of, wrt, seed)

    @_unless_custom
    def call(self, graph: Graph, /, *inputs: Any, **named_inputs: Any) -> Any:
        """Compute a graph on these values: its output, or a tuple if it has several. Calls share its weights."""
        return providers.call(self, graph, inputs, named_inputs)

    def build(self, /, *outputs: Value, **named_outputs: Value) -> Graph:
        """The graph that computes these values. A keyword gives its output that name."""
        if not outputs and not named_outputs:
            raise Error("a graph needs an output: call build(y=value)")
        values = [self.adopt(value) for value in outputs]
        values += [self.rename(self.adopt(value), name) for name, value in named_outputs.items()]
        return self.finish(values)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)
        try:
            op = registry.lookup(name)
        except Error as error:
            raise UnknownOperatorError(str(error)) from None
        return _Method(self, op)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *registry.method_names()]

    # The rest serves importers, passes and gradient makers.

    def finish(self, outputs: Sequence[Value], prune: bool = True) -> Graph:
        """The graph with these outputs. Without `prune` it keeps the nodes that none of them needs."""
        outputs = [self.adopt(value) for value in outputs]
        nodes = needed_nodes(self.nodes, outputs) if prune else tuple(self.nodes)
        for value in itertools.chain(outputs, *(node.inputs + node.outputs for node in nodes)):
            if value is not None:
                value.name_is_final = True
        captures = tuple(self.captured.items())
        return Graph(tuple(self.inputs), tuple(outputs), nodes, dict(self.defaults), self.metadata, captures)

    def apply(
        self, op: Operator, inputs: Sequence[Any], attributes: Mapping[str, Any], output_count: int | None = None
    ) -> tuple[Value, ...]:
        """Add a node from loose arguments: literals among the inputs, and only some of the attributes."""
        node = Node(op, tuple(value if isinstance(value, Value) else None for value in inputs), {}, self.node_name)
        try:
            values = self._as_values(op, inputs)
            node.inputs = tuple(values)
            attrs = op.schema.complete(attributes)
            if "captures" in attrs:
                values += self._close_subgraphs(attrs, len(values), op)
        except Error as error:
            raise node.error(error) from None
        return self.add_node(op, values, attrs, output_count)

    def add_node(
        self, op: Operator, inputs: Sequence[Value | None], attrs: Mapping[str, Any], output_count: int | None
    ) -> tuple[Value, ...]:
        """Add a node whose inputs are this Builder's values and whose attributes are complete."""
        node = Node(op, tuple(inputs), attrs, self.node_name, is_gradient=self.makes_gradient)
        key = self._precedents.key(node, output_count)
        inferred, contents = self._precedents.find(key) or self._infer(node, output_count, key)
        stem = op.op_type.lower()
        node.outputs = tuple([self._new_value(type_, None, known, stem) for type_, known in zip(inferred, contents)])
        for value in node.outputs:
            value.producer = node
        self.nodes.append(node)
        return node.outputs

    def all_outputs(self, node: Node) -> tuple[Value, ...]:
        """Every output of one of this Builder's nodes, adding the optional ones that were not asked for."""
        inferred = inference.output_types(self, node, len(node.op.schema.outputs))
        for type_ in inferred[len(node.outputs) :]:
            node.outputs += (self._new_value(type_, None, stem=node.op.op_type.lower()),)
            node.outputs[-1].producer = node
        return node.outputs

    def adopt(self, value: Any) -> Value:
        """The value as this Builder's own: a literal becomes a constant, and an outer value is captured."""
        if not isinstance(value, Value):
            return self.constant(value)
        if isinstance(value, Comparison):
            value = value.built()
        if value.builder is self:
            return value
        if self.parent is None:
            raise Error(f"{value.name!r} belongs to another Builder")
        outer = self.parent.adopt(value)
        if outer not in self.captured:
            self.captured[outer] = self._new_value(outer.type, self.unique_name(outer.name), outer.contents)
        return self.captured[outer]

    def rename(self, value: Value, name: str) -> Value:
        """The value under this name: itself if its name was made up, else a copy of it."""
        if value.name == name:
            value.name_is_final = True
            return value
        self._claim(name)
        if value.name_is_final:
            value = self.Identity(value)
        value.name, value.name_is_final = name, True
        return value

    def lend_name(self, value: Value, name: str) -> None:
        """Put a free name in place of a made-up one, until another value is given it."""
        if not value.name_is_final and not self.has_name(name):
            self._claim(name)
            value.name, self._lent[name] = name, value

    def reserve(self, names: Iterable[str]) -> None:
        """Keep made-up names clear of these, which will be given out later."""
        self._reserved.update(names)

    def has_name(self, name: str) -> bool:
        return name in self._taken

    def unique_name(self, stem: str) -> str:
        name = stem
        while name in self._taken or name in self._reserved:
            name = f"{stem}_{next(self._serials)}"
        return name

    def _infer(self, node: Node, count: int | None, key: Hashable | None) -> Inferred:
        op, serial = node.op, dims.next_serial()
        try:
            op.schema.check_inputs(node.inputs)
            if op.specialise is not None:
                node.attrs = {**node.attrs, **op.specialise(*node.inputs, **node.attrs)}
            types_ = list(map(self._precedents.shared, inference.output_types(self, node, count)))
            inferred = types_, inference.output_contents(node, types_)
        except KERNEL_FAULTS as error:
            raise node.error(error) from (None if isinstance(error, Error) else error)
        if key is not None and dims.next_serial() == serial + 1:
            self._precedents.add(key, node, inferred)
        return inferred

    def _claim(self, name: str) -> None:
        if not isinstance(name, str) or not name:
            raise Error(f"a value's name is a string that is not empty, not {name!r}")
        if name in self._taken:
            holder = self._lent.pop(name, None)
            if holder is None or (holder.name == name and holder.name_is_final):
                raise Error(f"the name {name!r} is given to two values")
            if holder.name == name:
                holder.name = self.unique_name(name)
                self._taken.add(holder.name)
        self._taken.add(name)

    def _new_value(self, type_: Type, name: str | None, contents: np.ndarray | None = None, stem: str = "") -> Value:
        if name is None:
            value = Value(self, self.unique_name(f"{stem}_{next(self._serials)}"), type_, contents)
            self._taken.add(value.name)
        else:
            value = Value(self, name, type_, contents)
            value.name_is_final = True
            self._claim(name)
        return value

    def _call(self, op: Operator, /, *inputs: Any, **keywords: Any) -> Any:
        schema, given = op.schema, list(inputs)
        if (
            len(given) == 1
            and isinstance(given[0], list | tuple)
            and any(p.arity == "variadic" for p in schema.inputs[:1])
        ):
            given = list(given[0]) if any(isinstance(x, Value) for x in given[0]) else given  # Concat([x, y], ...)
        name = None if "name" in schema.attributes else keywords.pop("name", None)
        count = keywords.pop("outputs", None)
        for position, parameter in enumerate(schema.inputs):
            if position >= len(inputs) and parameter.name in keywords and parameter.name not in schema.attributes:
                given += [None] * (position - len(given)) + [keywords.pop(parameter.name)]
        outputs = self.apply(op, given, _for_every_axis(op, given, keywords), count)
        if name is not None:
            names = [name] if isinstance(name, str) else list(name)
            outputs = (*map(self.rename, outputs, names), *outputs[len(names) :])
        return outputs[0] if len(outputs) == 1 else outputs

    def _as_values(self, op: Operator, inputs: Sequence[Any]) -> list[Value | None]:
        """Python numbers and lists take the dtype that the signature implies; arrays keep theirs, indices aside."""
        inputs = [_widened_indices(x, op, position) for position, x in enumerate(inputs)]
        values: list[Any] = [self.adopt(x) if isinstance(x, Value | np.ndarray) else x for x in inputs]
        while values and values[-1] is None:
            values.pop()
        for position, literal in enumerate(values):
            if literal is not None and not isinstance(literal, Value):
                parameter = op.schema.parameter(position)
                siblings = [
                    value.dtype
                    for index, value in enumerate(values)
                    if isinstance(value, Value)
                    and parameter.group
                    and op.schema.parameter(index).group == parameter.group
                ]
                if not siblings and op.broadcasts:  # such as Pow, whose inputs need not share a type
                    floats = [x for x in values if isinstance(x, Value) and types.is_float(x.dtype)]
                    siblings = [x.dtype for x in floats if x.type.onnx_name in (parameter.allowed or ())]
                if _holds_sizes(literal, parameter):
                    values[position] = self._from_sizes(literal, parameter, siblings, values)
                else:
                    values[position] = self.constant(literal, dtype=_literal_dtype(literal, parameter, siblings))
        return values

    def _from_sizes(self, sizes: Any, parameter: Parameter, siblings: Sequence[np.dtype], others: list[Any]) -> Value:
        value = providers.numpy().sizes_as_value(self, sizes, [x for x in others if isinstance(x, Value)])
        dtype = _literal_dtype(1.0 if isinstance(sizes, RealSize) else 1, parameter, siblings) or value.dtype
        if isinstance(sizes, RealSize) and not types.is_float(dtype):
            raise Error(f"input {parameter.name} is {dtype}, which cannot hold a fraction; divide sizes with //")
        return value if dtype == value.dtype else self.Cast(value, to=dtype)

    def _close_subgraphs(self, attrs: dict[str, Any], input_count: int, op: Operator) -> list[Value | None]:
        """Turn what the subgraphs capture into last inputs that they share, and give the node's new inputs."""
        bodies = {name: value for name, value in attrs.items() if isinstance(value, Graph)}
        outer = list(dict.fromkeys(value for body in bodies.values() for value, _ in body.captures))
        for name, body in bodies.items():
            inner = dict(body.captures)
            stand_ins = [inner.get(value) or _unused_input(body, value) for value in outer]
            attrs[name] = dataclasses.replace(body, inputs=(*body.inputs, *stand_ins), captures=())
        attrs["captures"] += len(outer)
        fixed = sum(parameter.arity != "variadic" for parameter in op.schema.inputs)
        return [None] * (fixed - input_count if outer else 0) + [self.adopt(value) for value in outer]


def own_operator(b: Builder, name: str) -> Callable[..., Any]:
    """The method for one of our own operators, where `b.Name` could be a program's custom operator of that name."""
    op = registry.built_in(name, registry.OWN_DOMAIN)
    assert op is not None
    return _Method(b, op)


def _constant_data(data: Any, dtype: Any) -> np.ndarray:
    if dtype is None and not isinstance(data, np.ndarray | np.generic) and np.asarray(data).dtype.kind == "f":
        dtype = types.FLOAT32
    return frozen_array(data, None if dtype is None else types.as_dtype(dtype))


def _unused_input(body: Graph, like: Value) -> Value:
    builder = body.outputs[0].builder
    return builder._new_value(like.type, builder.unique_name(like.name))


def _holds_sizes(literal: Any, parameter: Parameter) -> bool:
    """Whether this is a symbolic size, or a list with one. Where only a shape can be meant, so are names and Values."""
    symbolic = (SymbolicNumber, str, Value, type(None)) if parameter.allowed == INDICES else SymbolicNumber
    return any(isinstance(item, symbolic) for item in (literal if isinstance(literal, list | tuple) else [literal]))


def _for_every_axis(op: Operator, inputs: Sequence[Any], attributes: dict[str, Any]) -> dict[str, Any]:
    """The attributes, with each window attribute that is one number repeated for every spatial axis."""
    given = {name: attributes[name] for name in PER_AXIS if attributes.get(name) is not None}
    numbers = [name for name, value in given.items() if isinstance(value, int | np.integer)]
    if not numbers or op.custom or not all(name in op.schema.attributes for name in numbers):
        return attributes
    named = {parameter.name: x for parameter, x in zip(op.schema.inputs, inputs)}
    counts: list[Any] = [np.size(value) // PER_AXIS[name] for name, value in given.items() if name not in numbers]
    if (sizes := named.get("image_shape")) is not None:  # the input is columns, not an image
        counts.append(sizes.dims[0] if isinstance(sizes, Value) else len(sizes))
    ranks = [x.ndim for x in inputs if isinstance(x, np.ndarray)]
    ranks += [x.rank for x in inputs if isinstance(x, Value) and x.has_rank]
    if (count := counts[0] if counts else max(ranks, default=0) - 2) < 1:
        raise Error(
            f"{op.name}: its inputs do not show how many spatial axes there are, so give {numbers[0]} as a list"
        )
    return attributes | {name: [given[name]] * (count * PER_AXIS[name]) for name in numbers}


def _widened_indices(data: Any, op: Operator, position: int) -> Any:
    """NumPy's narrower integers serve for a shape or axes, which must be int64."""
    is_narrow = isinstance(data, np.ndarray | np.generic) and data.dtype.kind in "iu" and data.itemsize < 8
    return data.astype(types.INT64) if is_narrow and op.schema.parameter(position).allowed == INDICES else data


def _literal_dtype(literal: Any, parameter: Parameter, siblings: Sequence[np.dtype]) -> np.dtype | None:
    try:
        natural = np.asarray(literal)
    except ValueError:
        return None  # `constant` reports it
    if siblings:
        dtype = siblings[0]
    elif parameter.allowed is None or isinstance(literal, np.generic):
        return None
    else:
        preferred = {"f": ["float32", "int64"], "i": ["int64", "int32", "float32"]}.get(natural.dtype.kind, [])
        candidates = [np.dtype(name) for name in (["int64", "float32"] if natural.size == 0 else preferred)]
        allowed = [dtype for dtype in candidates if TensorType(dtype, None).onnx_name in parameter.allowed]
        if not allowed:
            return None
        dtype = allowed[0]
    if natural.dtype.kind == "f" and not types.is_float(dtype) and dtype.kind != "c" and np.any(natural % 1 != 0):
        raise Error(f"input {parameter.name} is {dtype}, which cannot hold {literal!r:.80}")
    return dtype
