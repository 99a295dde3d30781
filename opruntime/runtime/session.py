"""The Session: a graph, ready to run."""

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from opruntime.errors import Error, did_you_mean
from opruntime.ir import Graph, OptionalType, TensorType, Value, dims
from opruntime.ir.graph import needed_nodes
from opruntime.kernels import pool
from opruntime.runtime import context, reclaiming
from opruntime.runtime.context import Settings, Timing, Watch
from opruntime.runtime.feeds import SharedSize, check_shared_sizes, convert, shared_sizes
from opruntime.runtime.planner import Problem
from opruntime.runtime.program import Program

_MOST_PROGRAMS = 16  # sets of fed and fetched names whose plans are kept
_USAGE = "run takes a list of output names or None, and a dict from input name to array"

T = TypeVar("T")


@dataclass(frozen=True)
class ValueInfo:
    """An input or output, as ONNX Runtime describes one: `type` is such as "tensor(float)"."""

    name: str
    type: str
    shape: list[int | str | None]


@dataclass(frozen=True)
class _Call:
    """All that is worked out once for a set of fed and fetched names."""

    program: Program
    inputs: list[Value]
    shared_sizes: list[SharedSize]


class Session:
    """Plans a graph and runs it. Any number of threads may share one, and it pickles.

    `threads` defaults to the CPUs that the process may use. With `kernels="numpy"` no code is generated.
    """

    def __init__(self, graph: Graph, threads: int | None = None, kernels: str = "auto") -> None:
        if not isinstance(graph, Graph):
            raise Error(f"Session takes a Graph, not {type(graph).__name__}; use opruntime.load or Builder.build")
        if threads is not None and (not isinstance(threads, int | np.integer) or threads < 1):
            raise Error(f"threads must be a positive integer or None, not {threads!r}")
        if kernels not in ("auto", "numpy"):
            raise Error(f'kernels must be "auto" or "numpy", not {kernels!r}')
        self._graph, self._arguments = graph, (threads, kernels)
        self._settings = Settings(int(threads or pool.default_threads()), generates=kernels == "auto")
        self._calls: dict[tuple[Any, ...], _Call] = {}
        self._programs: dict[tuple[Any, ...], Program] = {}
        """Calls that differ only in the order of their feeds share a program."""
        self._plan_ahead(None, [info.name for info in self.get_inputs()])

    def __del__(self) -> None:
        if "_settings" in vars(self):  # not so if the arguments were refused
            held = self._settings.constant_bytes + sum(block.nbytes for block, _ in list(self._settings.workspaces))
            vars(self).clear()
            reclaiming.note_garbage(held)

    def __reduce__(self) -> tuple[Any, ...]:
        return Session, (self._graph, *self._arguments)

    def get_inputs(self) -> list[ValueInfo]:
        """The inputs that have no default."""
        return [self._describe(value) for value in self._graph.inputs if value.name not in self._graph.defaults]

    def get_outputs(self) -> list[ValueInfo]:
        return [self._describe(value) for value in self._graph.outputs]

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], *, timeout: float | None = None
    ) -> list[Any]:
        """Compute the named values, or with None every output. Any value may be fetched or fed, and only what is
        needed runs. `timeout` is in seconds, and is checked between kernels.
        """
        if timeout is not None and not (isinstance(timeout, numbers.Real) and timeout >= 0):
            raise Error(f"timeout must be a number of seconds or None, not {timeout!r}")
        return self._run(output_names, input_feed, None if timeout is None else Watch(timeout))

    # The next three methods are internal, and are all that `tools` and `training` use besides the public ones.

    def _trace(
        self,
        output_names: Sequence[str] | None,
        feeds: Mapping[str, Any],
        shapes: dict[str, tuple[int, ...]] | None = None,
    ) -> list[Timing]:
        """Run once, timing each step. `shapes` receives those that NumPy steps produce, by name."""
        timings: list[Timing] = []
        self._run(output_names, feeds, Watch(timings=timings, shapes=shapes))
        return timings

    def _plan_ahead(
        self, output_names: Sequence[str] | None, fed_names: Sequence[str], replaced: Sequence[str] = ()
    ) -> None:
        """Do now the planning that the first `run` or `_update` with these names would."""
        token = pool.threads.set(self._settings.threads)
        try:
            self._prepare(output_names, fed_names, replaced).program.prepare()
        finally:
            pool.threads.reset(token)

    def _update(self, replaces: Mapping[str, str], feeds: Mapping[str, Any]) -> list[Any]:
        """Compute the keys, each in the memory of the feed that it names, where that is writable and safe."""
        return self._run(list(replaces), feeds, None, tuple(replaces.values()))

    # The rest is private to this class.

    def _run(
        self,
        output_names: Sequence[str] | None,
        feeds: Mapping[str, Any],
        watch: Watch | None,
        replaced: tuple[str, ...] = (),
    ) -> list[Any]:
        if isinstance(output_names, str) or not isinstance(feeds, (dict, Mapping)):
            raise Error(_USAGE)
        try:
            key = (() if output_names is None else tuple(output_names), replaced, *feeds)
            call = self._calls.get(key)
        except TypeError:
            raise Error(_USAGE) from None
        if call is None:
            call = self._prepare(key[0], list(feeds), replaced)
            self._calls = _with_entry(self._calls, key, call)
        arrays = [convert(value.name, feeds.get(value.name), value.type) for value in call.inputs]
        if call.shared_sizes:
            check_shared_sizes(call.inputs, arrays, call.shared_sizes)
        threads, watching = pool.threads.set(self._settings.threads), context.watch.set(watch)
        try:
            return call.program.run(arrays, for_caller=True)
        finally:
            context.watch.reset(watching)
            pool.threads.reset(threads)

    def _prepare(
        self, output_names: Sequence[str] | None, fed_names: Sequence[str], replaced: Sequence[str] = ()
    ) -> _Call:
        graph = self._graph
        for name in fed_names:
            if name not in graph.values:
                wanted = [info.name for info in self.get_inputs()]
                hint = did_you_mean(name, wanted) or f" Its inputs are {wanted}."
                raise Error(f"the graph has no input or value named {name!r}.{hint}")
        outputs = [graph.value(name) for name in output_names] if output_names else list(graph.outputs)
        fed = {graph.value(name) for name in fed_names}
        nodes = needed_nodes(graph.nodes, outputs, fed)
        used = {*outputs, *(value for node in nodes for value in node.operands)}
        unfed = [value for value in graph.inputs if value in used and value not in fed]
        defaults = {value: graph.defaults[value.name] for value in unfed if value.name in graph.defaults}
        missing = [value for value in unfed if value not in defaults]
        if needed := [value.name for value in missing if not isinstance(value.type, OptionalType)]:
            raise Error(f"no feed was given for the input{'s' * (len(needed) > 1)} {', '.join(map(repr, needed))}")
        inputs = [value for value in graph.values.values() if value in fed or value in missing]
        key, replaces = (tuple(inputs), tuple(outputs), *replaced), dict(zip(outputs, map(graph.value, replaced)))
        program = self._programs.get(key) or Program(
            Problem(graph, inputs, outputs, self._settings, defaults, replaces)
        )
        self._programs = _with_entry(self._programs, key, program)
        # Exporters reuse size names loosely, and a forward pass does not mind. A gradient was derived from them.
        strict = any(node.is_gradient for node in nodes)
        return _Call(program, inputs, shared_sizes(inputs) if strict else [])

    def _describe(self, value: Value) -> ValueInfo:
        held = value.type.element if isinstance(value.type, OptionalType) else value.type
        shape = [dims.public(size) for size in held.dims or ()] if isinstance(held, TensorType) else []
        declared = self._graph.metadata.declared.get(value.name)
        if isinstance(value.type, TensorType) and isinstance(declared, TensorType) and declared.dims is not None:
            named = [dims.public(size) for size in declared.dims]
            if not value.has_rank:
                shape = named
            elif len(named) == len(shape):  # declared sizes can be wrong, so they only name what inference left open
                shape = [
                    own if isinstance(own, int) or not isinstance(name, str) else name
                    for own, name in zip(shape, named)
                ]
        return ValueInfo(value.name, value.type.onnx_name, shape)


def _with_entry(cache: dict[Any, T], key: Any, entry: T) -> dict[Any, T]:
    """A copy with the entry and without the oldest ones. Other threads may be reading the original."""
    return {**dict(list(cache.items())[-_MOST_PROGRAMS:]), key: entry}
