"""What `grad`, `jvp`, `jacobian` and `hessian` share: reading their arguments, and naming their results."""

import dataclasses
import itertools
from collections.abc import Iterable, Mapping

from opruntime.autodiff.activity import carries_gradient
from opruntime.autodiff.stable_forms import stabilised
from opruntime.errors import Error
from opruntime.ir import Graph, TensorType, Value
from opruntime.ir.graph import needed_nodes
from opruntime.ir.rewriting import copy_nodes, copy_of, start_copy
from opruntime.ops.common import full_like

Names = str | Iterable[str]


class Transform:
    """A copy of a graph's forward pass, to which derivatives are added."""

    def __init__(self, name: str, graph: Graph, of: Names, wrt: Names) -> None:
        if not isinstance(graph, Graph):
            raise Error(f"{name} takes a Graph, not {type(graph).__name__}; use opruntime.load or Builder.build")
        of, wrt = _float_names(graph, of, "of"), _float_names(graph, wrt, "wrt")
        self._graph = graph = stabilised(graph, kept=set(wrt))
        self.b, copies = start_copy(graph)
        # What earlier transforms computed stays, to be fetched or differentiated by name.
        is_derived = any(node.is_gradient for node in graph.nodes)
        named = [graph.value(name) for name in (*of, *wrt)]
        copy_nodes(self.b, graph.nodes if is_derived else needed_nodes(graph.nodes, named), copies)
        self._copied = [node.output for node in self.b.nodes]
        self.targets = [copy_of(self.b, graph.value(name), copies) for name in dict.fromkeys(of)]
        self.sources = [copy_of(self.b, graph.value(name), copies) for name in wrt]
        self.nodes = needed_nodes(self.b.nodes, self.targets)
        self._results = list(self.targets)
        self._ranks: dict[str, TensorType] = {}
        self.b.makes_gradient = True

    def seed(self, like: Value, names: Names | Mapping[str, str]) -> Value:
        """Ones or, where `names` is a dict, the new input that it names for this value."""
        b = self.b
        if not isinstance(names, Mapping):
            return full_like(b, like, 1)
        name = names[like.name]
        if isinstance(name, str) and (name in self._graph.values or b.has_name(name)):
            raise Error(f"the seed of {like.name!r} needs a new name, and {name!r} is taken")
        # The input declares its sizes, yet only a run can compare those that are formulas or unknown.
        fed = {size for value in b.inputs if value.has_rank for size in value.dims}
        sizes = like.tensor_type.dims and [size if isinstance(size, int) or size in fed else None for size in like.dims]
        seed = b.input(name, TensorType(like.dtype, sizes))
        self._declare(seed, [like])
        return seed if like.has_rank and seed.dims == like.dims else b.CheckShape(seed, b.Shape(like))

    def add_result(self, value: Value, stem: str, *axes_of: Value) -> None:
        """An output with the axes of these values. If `stem` is taken it is called `stem_2`, and so on."""
        names = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))
        name = next(name for name in names if name not in self._graph.values and not self.b.has_name(name))
        self._results.append(self.b.rename(value, name))
        self._declare(self._results[-1], axes_of)

    def finish(self) -> Graph:
        b = self.b
        b.metadata = dataclasses.replace(b.metadata, declared={**b.metadata.declared, **self._ranks})
        return dataclasses.replace(b.finish([*self._results, *self._copied]), outputs=tuple(self._results))

    def _declare(self, value: Value, axes_of: Iterable[Value]) -> None:
        """A file must give each input and output a rank. Where inference lost one, the original file may have it."""
        owners = [x.type if x.has_rank else self._graph.metadata.declared.get(x.name) for x in axes_of]
        shapes = [type_.dims if isinstance(type_, TensorType) else None for type_ in owners]
        if all(shape is not None for shape in shapes):
            self._ranks[value.name] = TensorType(value.dtype, [None for shape in shapes for _ in shape or ()])


def check_float(value: Value, role: str) -> Value:
    if not isinstance(value.type, TensorType) or not carries_gradient(value):
        raise Error(f"`{role}` names {value.name!r}, which is {value.type}; only float tensors have gradients")
    return value


def _float_names(graph: Graph, names: Names, role: str) -> list[str]:
    listed = [names] if isinstance(names, str) or not isinstance(names, Iterable) else list(names)
    if not listed:
        raise Error(f"`{role}` names no value")
    return [check_float(graph.value(name), role).name for name in listed]
