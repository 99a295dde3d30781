"""A program: the plans for one problem, and the choice among them for each run.

The choice depends on the inputs alone, and plans are only ever added at the end of the list, so the same inputs always
take the same plan and give the same bits.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opruntime.codegen.lock import planning_lock
from opruntime.errors import Error
from opruntime.ir import Builder, Graph, Node, TensorType, Value, collector
from opruntime.ir.graph import needed_nodes
from opruntime.ir.rewriting import expand_node
from opruntime.runtime import context
from opruntime.runtime.context import PlanDoesNotApplyError, Settings, Watch
from opruntime.runtime.numpy_step import bound_kernel, concrete_inputs, is_shape_like
from opruntime.runtime.plan import Plan
from opruntime.runtime.planner import Problem, plain_plan
from opruntime.runtime.sizes import symbols_in

TINY = 8192
"""Elements in the largest tensor below which a problem is not worth compiling for."""
_MOST_PLANS = 8
_MOST_EXPANSIONS = 16


class Program:
    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._plain: Plan | None = None
        self._tuned: dict[tuple[int, ...], list[Plan | None]] = {}
        """For each set of the open ranks, the plans in the order to try them. None is an attempt that failed."""
        self._tensors = [i for i, value in enumerate(problem.inputs) if isinstance(value.type, TensorType)]
        self._open_ranks = [i for i in self._tensors if not problem.inputs[i].has_rank]
        nodes = needed_nodes(problem.graph.nodes, problem.outputs, problem.inputs)
        self._may_tune = problem.settings.generates and not _must_run_once(nodes)
        values = [value for node in nodes for value in (*node.operands, *node.outputs) if value.has_rank]
        self._is_large = any(_fixed_elements(value) >= TINY for value in values)
        # What has symbolic sizes grows in step with the feeds that have them, such as a batch.
        growing = max((_fixed_elements(v) for v in values if symbols_in(v.dims)), default=1)
        self._large_feeds = [(i, _large_feed(problem.inputs[i], growing)) for i in self._tensors]

    def prepare(self) -> None:
        """Plan now, as far as that is possible without seeing the inputs."""
        if not (self._may_tune and self._is_large and not self._open_ranks and self._plans((), [])):
            self._plain_plan()

    def run(self, inputs: Sequence[Any], for_caller: bool = False) -> list[Any]:
        watch = context.watch.get()
        for_caller = for_caller and not self._problem.replaces  # its outputs are meant to be its inputs
        if watch is not None:
            watch.check_deadline()
        if self._may_tune and (self._is_large or any(inputs[i].size >= large for i, large in self._large_feeds)):
            outputs = self._run_tuned(inputs, watch, for_caller)
            if outputs is not None:
                return outputs
        return self._plain_plan().run(inputs, watch, for_caller)

    def _run_tuned(self, inputs: Sequence[Any], watch: Watch | None, for_caller: bool) -> list[Any] | None:
        plans = self._plans(tuple(inputs[i].ndim for i in self._open_ranks) if self._open_ranks else (), inputs)
        for tried in range(_MOST_PLANS if plans else 0):
            if is_new := tried == len(plans):
                self._add_plan(plans, tried, inputs, watch)
            try:
                if (plan := plans[tried]) is not None:
                    return plan.run(inputs, watch, for_caller)
            except PlanDoesNotApplyError as failure:
                if failure.because_of_data:
                    break
            if is_new:
                break
        return None

    def _plain_plan(self) -> Plan:
        if self._plain is None:
            with planning_lock:
                self._plain = self._plain or plain_plan(self._problem, kernel_for)
        return self._plain

    def _plans(self, open_ranks: tuple[int, ...], inputs: Sequence[Any]) -> list[Plan | None]:
        if open_ranks not in self._tuned:
            with planning_lock:
                if open_ranks not in self._tuned:
                    first = self._tune(inputs, {})
                    self._tuned[open_ranks] = [first] if first else []
        return self._tuned[open_ranks]

    def _add_plan(self, plans: list[Plan | None], count: int, inputs: Sequence[Any], watch: Watch | None) -> None:
        """Plan for sizes that broke every bet so far. A plain run shows them all, or reports why they are wrong."""
        shapes = {self._problem.inputs[i].name: inputs[i].shape for i in self._tensors}
        self._plain_plan().run(inputs, dataclasses.replace(watch or Watch(), shapes=shapes, timings=None), False)
        with planning_lock:
            if len(plans) == count:
                plans.append(self._tune(inputs, shapes))

    @collector.paused()
    def _tune(self, inputs: Sequence[Any], examples: dict[str, tuple[int, ...]]) -> Plan | None:
        from opruntime.codegen import executable_memory, machine
        from opruntime.runtime.tuning import tuned_plan

        host = machine.current()
        if reason := machine.why_unsupported(host):
            machine.warn_of_fallback(reason)
            return None
        ranks = [value.rank if value.has_rank else None for value in self._problem.inputs]
        for position in self._open_ranks:
            ranks[position] = inputs[position].ndim
        try:
            return tuned_plan(self._problem, kernel_for, host, ranks, examples)
        except executable_memory.DeniedError as error:
            machine.warn_of_fallback(str(error))
            return None
        except (Error, PlanDoesNotApplyError, OverflowError, MemoryError):
            return None  # bets can contradict a model that is sound; if it is not, the plain plan says why


def _must_run_once(nodes: Sequence[Node]) -> bool:
    return any(node.op.runs_once or any(_must_run_once(g.nodes) for g in node.subgraphs.values()) for node in nodes)


def _fixed_elements(value: Value) -> int:
    return math.prod(size for size in value.dims if isinstance(size, int))


def _large_feed(value: Value, growing: int) -> float:
    """The elements from which a feed makes some tensor large, if that has `growing` for each of the feed's rows."""
    if not value.has_rank or not symbols_in(value.dims):
        return TINY
    return TINY * min(1, _fixed_elements(value) / max(growing, 1))


def kernel_for(node: Node, settings: Settings) -> Callable[..., Any]:
    """The node as a function of its input arrays."""
    if node.op.kernel is None:
        return _LateExpansion(node, settings)
    return bound_kernel(node, {name: _Body(node, body, settings) for name, body in node.subgraphs.items()})


class _Body:
    """A subgraph as a function. It is planned when first called, with the constants that it captures built in."""

    def __init__(self, node: Node, graph: Graph, settings: Settings) -> None:
        count = node.attrs.get("captures", 0)
        captured = zip(graph.inputs[len(graph.inputs) - count :], node.inputs[len(node.inputs) - count :])
        constants = {inner: outer.const for inner, outer in captured if outer is not None and outer.const is not None}
        self._passed = [position for position, value in enumerate(graph.inputs) if value not in constants]
        self._dtypes = [value.dtype if isinstance(value.type, TensorType) else None for value in graph.inputs]
        self._problem = Problem(graph, [graph.inputs[i] for i in self._passed], graph.outputs, settings, constants)

    @functools.cached_property
    def _program(self) -> Program:
        return Program(self._problem)

    def __call__(self, *inputs: Any) -> list[Any]:
        dtypes = self._dtypes
        return self._program.run(
            [inputs[i] if dtypes[i] is None else np.asarray(inputs[i], dtypes[i]) for i in self._passed]
        )


class _LateExpansion:
    """The kernel of a composite whose expansion needs ranks or values that only a run has."""

    def __init__(self, node: Node, settings: Settings) -> None:
        self._node, self._settings = node, settings
        self._programs: dict[Any, tuple[Program, list[int]]] = {}

    def __call__(self, *inputs: Any) -> tuple[Any, ...]:
        key = tuple((x.shape, x.tobytes()) if is_shape_like(x) else getattr(x, "shape", None) for x in inputs)
        found = self._programs.get(key)
        if found is None:
            b = Builder()
            values = concrete_inputs(b, self._node, inputs)
            outputs = expand_node(b, self._node, values)
            if outputs is None:
                raise Error("it has neither a kernel nor an expansion for these inputs")
            graph = b.finish(outputs)
            passed = [position for position, value in enumerate(values) if value in graph.inputs]
            found = Program(Problem(graph, graph.inputs, graph.outputs, self._settings)), passed
            self._programs = {**(self._programs if len(self._programs) < _MOST_EXPANSIONS else {}), key: found}
        return tuple(found[0].run([inputs[position] for position in found[1]]))
