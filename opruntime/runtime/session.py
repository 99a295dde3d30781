"""The Session: a graph, ready to run."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from opruntime.codegen.structs import Struct
from opruntime.errors import Error
from opruntime.ir import Graph, OptionalType, TensorType, Value, dims
from opruntime.kernels import pool
from opruntime.runtime import reclaiming
from opruntime.runtime.executor import context
from opruntime.runtime.executor.context import Chosen, Resources, Timing, Watch, watch_for
from opruntime.runtime.executor.weights import WeightStore
from opruntime.runtime.feeds import USAGE, check_shared_sizes
from opruntime.runtime.model import Model
from opruntime.runtime.problem import Problem, Request, pose, required_inputs
from opruntime.runtime.program import Program, Settings

if TYPE_CHECKING:
    from opruntime.runtime.stream import Stream

_MOST_PROGRAMS = 16  # sets of fed and fetched names whose plans are kept

T = TypeVar("T")


class ValueInfo(Struct):
    """An input or output, as ONNX Runtime describes one: `type` is such as "tensor(float)"."""

    name: str
    type: str
    shape: list[int | str | None]


class _Interface(NamedTuple):
    inputs: list[ValueInfo]
    outputs: list[ValueInfo]


class Session:
    """Plans a graph and runs it. Any number of threads may share one, and it pickles.

    `threads` defaults to the CPUs that the process may use. With `kernels="numpy"` no code is generated, and with
    `kernels="generated"` it is an Error to compute a tensor in NumPy.
    """

    def __init__(self, graph: Graph, threads: int | None = None, kernels: str = "auto") -> None:
        self._set_up(graph, threads, kernels)
        self._plan_ahead(None, [info.name for info in self._interface.inputs])

    def _set_up(self, graph: Graph, threads: int | None, kernels: str) -> None:
        if not isinstance(graph, Graph):
            raise Error(f"Session takes a Graph, not {type(graph).__name__}; use opruntime.load or Builder.build")
        if threads is not None and (not isinstance(threads, int | np.integer) or threads < 1):
            raise Error(f"threads must be a positive integer or None, not {threads!r}")
        if kernels not in ("auto", "numpy", "generated"):
            raise Error(f'kernels must be "auto", "numpy" or "generated", not {kernels!r}')
        reclaiming.collect_if_due()
        self._model, self._arguments = Model(graph), (threads, kernels)
        self._threads = int(threads or pool.default_threads())
        self._settings = Settings(kernels, Resources(self._threads, WeightStore()))  # type: ignore[arg-type]
        self._calls: dict[tuple[Any, ...], Program] = {}
        self._programs: dict[Problem, Program] = {}
        """Calls that differ only in the order of their feeds share a program."""
        self._interface, _ = self._model.remembered(("interface",), lambda _: _interface(graph))
        reclaiming.watch(self, self._model.weights)

    def __reduce__(self) -> tuple[Any, ...]:
        return Session, (self._model.graph, *self._arguments)

    def get_inputs(self) -> list[ValueInfo]:
        """The inputs that have no default."""
        return [ValueInfo(info.name, info.type, list(info.shape)) for info in self._interface.inputs]

    def get_outputs(self) -> list[ValueInfo]:
        return [ValueInfo(info.name, info.type, list(info.shape)) for info in self._interface.outputs]

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], *, timeout: float | None = None
    ) -> list[Any]:
        """Compute the named values, or with None every output. Any value may be fetched or fed, and only what is
        needed runs. `timeout` is in seconds, and is checked between kernels.
        """
        return self._run(output_names, input_feed, None if timeout is None else watch_for(timeout))

    def stream(self, states: Mapping[str, str]) -> Stream:
        """Runs that carry state: `states` maps each input to the output that the next run feeds to it."""
        from opruntime.runtime.stream import check_states

        if not isinstance(states, Mapping) or not all(
            isinstance(name, str) for pair in states.items() for name in pair
        ):
            raise Error("stream takes a dict from the name of each state input to that of its output")
        self._model.remembered(("states", *states.items()), lambda _: check_states(self._model.graph, states))
        return self._stream(states)

    def explain(self, feeds: Mapping[str, Any] | None = None, outputs: Sequence[str] | None = None) -> str:
        """The plan as text: stages, launches, layouts, memory, assumptions, and why each NumPy step is one.

        With `feeds` it makes a run, and shows the plans that this took. Without, it shows those that runs try first.
        """
        from opruntime.runtime.plan.text import plan_text

        texts = []
        for title, plan, sizes, reason in self._plans(feeds, outputs):
            texts.append(f"For {title}:\n" * bool(title) + plan_text(plan, sizes, reason))
        return "\n\n".join(texts)

    # The next methods are internal, and are all that the rest of the package uses besides the public ones.

    @classmethod
    def _unplanned(cls, graph: Graph, threads: int | None, kernels: str) -> Session:
        """A Session that plans only what it is asked to run."""
        session = cls.__new__(cls)
        session._set_up(graph, threads, kernels)
        return session

    def _beside(self, graph: Graph) -> Session:
        """An unplanned Session of another graph, which shares this one's packed weights and working memory."""
        session = self._unplanned(graph, *self._arguments)
        session._settings = self._settings
        return session

    def _working_bytes(self, feeds: Mapping[str, Any]) -> int:
        """The memory that a run would work in, beyond its inputs, outputs and weights."""
        from opruntime.runtime.footprint import working_bytes

        program = self._program(None, feeds)
        with pool.using(self._threads):
            return working_bytes(program, program.intake(feeds))

    def _plans(self, feeds: Mapping[str, Any] | None = None, outputs: Sequence[str] | None = None) -> list[Chosen]:
        """The plans that `explain` shows, the whole graph's first."""
        if feeds is None:
            with pool.using(self._threads):
                program = self._program(outputs, [info.name for info in self._interface.inputs])
                return list(program.prepare_with_bodies())
        watch = Watch()
        watch.plans = {}
        self._run(outputs, feeds, watch)
        *inner, whole = watch.plans.values()
        return [whole, *inner]

    def _trace(
        self,
        output_names: Sequence[str] | None,
        feeds: Mapping[str, Any],
        shapes: dict[str, tuple[int, ...]] | None = None,
    ) -> list[Timing]:
        """Run once, timing each step. `shapes` receives those that NumPy steps produce, by name."""
        watch = Watch()
        watch.timings, watch.shapes = [], shapes
        self._run(output_names, feeds, watch)
        return watch.timings

    def _stream(self, states: Mapping[str, str]) -> Stream:
        from opruntime.runtime.stream import Stream

        return Stream(self, states)

    def _plan_ahead(
        self, output_names: Sequence[str] | None, fed_names: Sequence[str], replaced: Sequence[str] = ()
    ) -> None:
        """Do now the planning that the first `run` or `_update` with these names would."""
        with pool.using(self._threads):
            self._program(output_names, fed_names, tuple(replaced)).prepare()

    def _update(self, replaces: Mapping[str, str], feeds: Mapping[str, Any]) -> list[Any]:
        """Compute the keys, each in the memory of the feed that it names, where that is writable and safe."""
        return self._run(list(replaces), feeds, None, tuple(replaces.values()))

    # The rest is private to this package.

    def _run(
        self,
        output_names: Sequence[str] | None,
        feeds: Mapping[str, Any],
        watch: Watch | None,
        replaced: tuple[str, ...] = (),
    ) -> list[Any]:
        if not isinstance(feeds, (dict, Mapping)):
            raise Error(USAGE)
        program = self._program(output_names, feeds, replaced)
        return self._run_program(program, program.intake(feeds), watch)

    def _run_program(self, program: Program, arrays: Sequence[Any], watch: Watch | None) -> list[Any]:
        if program.problem.shared_sizes:
            check_shared_sizes(program.problem.inputs, arrays, program.problem.shared_sizes)
        threads = pool.threads.set(self._threads)
        watching = None if watch is context.watch.get() else context.watch.set(watch)
        try:
            return program.run(arrays, True)
        finally:
            if watching is not None:
                context.watch.reset(watching)
            pool.threads.reset(threads)

    def _program(
        self,
        outputs: Sequence[str] | None,
        fed: Iterable[str],
        replaced: tuple[str, ...] = (),
        states: tuple[tuple[str, str], ...] = (),
    ) -> Program:
        if isinstance(outputs, str):
            raise Error(USAGE)
        try:
            key = (() if outputs is None else tuple(outputs), tuple(fed), replaced, states)
            program = self._calls.get(key)
        except TypeError:
            raise Error(USAGE) from None
        if program is None:
            problem = self._pose(Request(*key))
            program = self._programs.get(problem) or Program(self._model, problem, self._settings)
            self._programs = _with_entry(self._programs, problem, program)
            self._calls = _with_entry(self._calls, key, program)
        return program

    def _pose(self, request: Request) -> Problem:
        """The order of the feeds, and whether the outputs were named, do not make another entry in the cache."""
        outputs = request.outputs or tuple(info.name for info in self._interface.outputs)
        request = request._replace(outputs=outputs, fed=tuple(sorted(request.fed, key=repr)))
        return self._model.remembered(request, lambda _: pose(self._model.graph, request))[0]


def _interface(graph: Graph) -> _Interface:
    return _Interface(
        *([_describe(graph, value) for value in side] for side in (required_inputs(graph), graph.outputs))
    )


def _describe(graph: Graph, value: Value) -> ValueInfo:
    held = value.type.element if isinstance(value.type, OptionalType) else value.type
    shape = [dims.public(size) for size in held.dims or ()] if isinstance(held, TensorType) else []
    declared = graph.metadata.declared.get(value.name)
    if isinstance(value.type, TensorType) and isinstance(declared, TensorType) and declared.dims is not None:
        named = [dims.public(size) for size in declared.dims]
        if not value.has_rank:
            shape = named
        elif len(named) == len(shape):  # declared sizes can be wrong, so they only name what inference left open
            shape = [
                own if isinstance(own, int) or not isinstance(name, str) else name for own, name in zip(shape, named)
            ]
    return ValueInfo(value.name, value.type.onnx_name, shape)


def _with_entry(cache: dict[Any, T], key: Any, entry: T) -> dict[Any, T]:
    """A copy with the entry and without the oldest ones. Other threads may be reading the original."""
    return {**dict(list(cache.items())[-_MOST_PROGRAMS:]), key: entry}
