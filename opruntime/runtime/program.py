"""A program: the plans for one problem, and the choice among them for each run.

The choice depends on the inputs alone, and plans are only ever added at the end of a list, so the same inputs always
take the same plan and give the same bits.
"""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from opruntime import interrupts
from opruntime.codegen import machine
from opruntime.codegen.executable_memory import DeniedError
from opruntime.codegen.lock import planning_lock
from opruntime.errors import Error
from opruntime.ir import Builder, Graph, Node, TensorType, collector
from opruntime.ir.dims import symbols_in
from opruntime.ir.graph import needed_nodes
from opruntime.ir.rewriting import expand_node
from opruntime.lazy import cached_property
from opruntime.runtime.executor import context
from opruntime.runtime.executor.context import BeyondKernelError, Chosen, PlanDoesNotApplyError, Resources, Watch
from opruntime.runtime.executor.executable import Executable
from opruntime.runtime.executor.python_steps import bound_kernel, concrete_inputs, is_shape_like
from opruntime.runtime.executor.sizes import Sizes
from opruntime.runtime.feeds import Intake
from opruntime.runtime.model import Model
from opruntime.runtime.plan.constants import Constants
from opruntime.runtime.plan.steps import Plan
from opruntime.runtime.problem import Problem, Variant, fixed_elements, length_name, survey

TINY = 8192
"""Elements in the largest tensor below which a problem is not worth compiling for."""
_MOST_PLANS = 8  # for one variant
_MOST_VARIANTS = 32
_MOST_EXPANSIONS = 16
_ORDINARY = Variant()
_TOO_MANY = "the feeds so far have related their sizes in too many different ways"


class Settings(NamedTuple):
    kernels: Literal["auto", "numpy", "generated"]
    resources: Resources


class Program:
    def __init__(self, model: Model, problem: Problem, settings: Settings, title: str = "") -> None:
        self.problem, self._model, self._settings, self._title = problem, model, settings, title
        self.intake = Intake(problem.inputs, problem.types).arrays
        self._reference: Executable | None = None
        self._optimised: dict[Variant, list[Executable | str]] = {}
        """The plans in the order to try them. Text stands for an attempt that failed, and says why."""
        tensors = {i: type_ for i, type_ in enumerate(problem.types) if isinstance(type_, TensorType)}
        self._open_ranks = [i for i, type_ in tensors.items() if type_.dims is None]
        self._tensors = list(tensors)
        self._open = [i for i, type_ in tensors.items() if type_.dims is None or symbols_in(type_.dims)]
        self._never = 'kernels="numpy"' if settings.kernels == "numpy" else None
        if problem.runs_once:
            self._never = self._never or "a node has an effect outside the run, so no plan may start again"
        self._is_large = settings.kernels == "generated" or problem.repeats or problem.most_elements >= TINY
        self._large_feeds = [(i, _large_feed(type_, problem.most_growing)) for i, type_ in tensors.items()]

    def prepare(self, may_grow: bool = False) -> list[Chosen]:
        """Plan now, as far as that is possible without seeing the inputs. It gives the plans that runs try first.

        With `may_grow`, a problem that only its feeds can make large is taken to be so.
        """
        reason = self._never or (None if self._is_large or (may_grow and self._open) else self._tiny)
        if reason is None and (self._open_ranks or len(self.problem.switches) > 1):
            waiting = "the optimised plan waits for feeds that show their ranks and choose the branches"
            return [Chosen(self._title, self._reference_plan().plan, {}, waiting)]
        if reason is not None:
            return [Chosen(self._title, self._fall_back(reason).plan, {}, reason)]
        chosen = []
        variants = [Variant(switches=((at, value),)) for at in self.problem.switches for value in (False, True)]
        for variant in variants or [_ORDINARY]:
            first = self._plans(variant)[0]
            choices = [f"{self.problem.inputs[at]!r} {value}" for at, value in variant.switches]
            title = " and ".join(filter(None, [self._title, *choices]))
            if isinstance(first, str):
                chosen.append(Chosen(title, self._fall_back(first).plan, {}, first))
            else:
                chosen.append(Chosen(title, first.plan, {}))
        return chosen

    def prepare_with_bodies(self) -> Iterator[Chosen]:
        """`prepare`, and likewise for the subgraphs that those plans run."""
        yield from self.prepare(may_grow=True)
        yield from self._prepare_bodies()

    def prepare_for(self, inputs: Sequence[Any]) -> None:
        """Make the plan that these inputs would try first, and those of its subgraphs."""
        if self._never or not self._is_large_for(inputs) or isinstance(self._plans(self._variant(inputs))[0], str):
            self._reference_plan()
        list(self._prepare_bodies())

    def _is_large_for(self, inputs: Sequence[Any]) -> bool:
        return self._is_large or any(inputs[i].size >= large for i, large in self._large_feeds)

    def _prepare_bodies(self) -> Iterator[Chosen]:
        firsts = [plans[0] for plans in self._optimised.values() if not isinstance(plans[0], str)]
        for executable in firsts or filter(None, [self._reference]):
            for kernel in executable.kernels:
                for body in getattr(kernel, "keywords", {}).values():
                    if isinstance(body, _Body):
                        with contextlib.suppress(Error):  # a branch may suit only other shapes
                            yield from body.program.prepare_with_bodies()

    def run(self, inputs: Sequence[Any], for_caller: bool = False) -> list[Any]:
        watch = context.watch.get()
        for_caller = for_caller and not self.problem.replaced  # its outputs are meant to be its inputs
        if watch is not None:
            watch.check_deadline()
        if self._never is not None:
            reason = self._never
        elif self._is_large or self._is_large_for(inputs):
            result = self._run_optimised(inputs, watch, for_caller)
            if not isinstance(result, str):
                return result
            reason = result
        else:
            reason = self._tiny
        reference = self._reference or self._reference_plan()
        if self._settings.kernels == "generated":
            reference.run(inputs, {}, watch, False)  # what is wrong with the feeds comes first
            self._fall_back(reason)
        return self._execute(reference, inputs, watch, for_caller, reason)

    @cached_property
    def _tiny(self) -> str:
        return f"every tensor has fewer than {TINY:,} elements, so compiling would cost more than it saves"

    def _execute(
        self, executable: Executable, inputs: Sequence[Any], watch: Watch | None, for_caller: bool, reason: str = ""
    ) -> list[Any]:
        sizes: Sizes = {}
        outputs = executable.run(inputs, sizes, watch, for_caller)
        if watch is not None and watch.plans is not None:
            watch.plans[id(executable)] = Chosen(self._title, executable.plan, sizes, reason)
        return outputs

    def _run_optimised(self, inputs: Sequence[Any], watch: Watch | None, for_caller: bool) -> list[Any] | str:
        """The outputs, or why no optimised plan can give them."""
        variant = self._variant(inputs) if self._open or self.problem.switches else _ORDINARY
        if (plans := self._optimised.get(variant)) is None:
            if len(self._optimised) >= _MOST_VARIANTS:
                return _TOO_MANY
            plans = self._plans(variant)
        if isinstance(first := plans[0], str):
            return first
        try:
            return self._execute(first, inputs, watch, for_caller) if watch else first.run(inputs, {}, None, for_caller)
        except BeyondKernelError as failure:
            return str(failure)
        except PlanDoesNotApplyError:
            pass
        for tried in range(1, _MOST_PLANS):
            if is_new := tried == len(plans):
                self._add_plan(variant, plans, inputs, watch)
            plan = plans[tried]
            try:
                if not isinstance(plan, str):
                    return self._execute(plan, inputs, watch, for_caller)
            except BeyondKernelError as failure:
                return str(failure)
            except PlanDoesNotApplyError:
                pass
            if is_new:
                return plan if isinstance(plan, str) else "the sizes of this run break the assumptions of every plan"
        return _TOO_MANY

    def _variant(self, inputs: Sequence[Any]) -> Variant:
        empty = []
        for at in self._open:
            if not inputs[at].size:
                empty.append(at)
        if not (empty or self._open_ranks or self.problem.switches):
            return _ORDINARY
        return Variant(
            tuple([(position, inputs[position].ndim) for position in self._open_ranks]),
            tuple([(position, inputs[position].item()) for position in self.problem.switches]),
            tuple([(at, axis) for at in empty for axis, size in enumerate(inputs[at].shape) if not size]),
        )

    def _fall_back(self, reason: str) -> Executable:
        reference = self._reference_plan()  # first, since it reports what is wrong with the model
        if self._settings.kernels == "generated":
            raise Error(f'kernels="generated" was asked for, but this would run on NumPy: {reason}')
        return reference

    def _reference_plan(self) -> Executable:
        if self._reference is None:
            with _planning():
                self._reference = self._reference or self._link(*self._plan(("reference",), self._make_reference), None)
        return self._reference

    def _plans(self, variant: Variant) -> list[Executable | str]:
        if variant not in self._optimised:
            with _planning():
                if variant not in self._optimised:
                    self._optimised[variant] = [self._optimise(variant, {})]
        return self._optimised[variant]

    def _add_plan(self, variant: Variant, plans: list[Any], inputs: Sequence[Any], watch: Watch | None) -> None:
        """Plan for sizes that broke every assumption so far. A reference run shows them, or says why they are wrong."""
        count, observer = len(plans), copy.copy(watch) or Watch()
        observer.timings, observer.plans = None, None
        observer.shapes = shapes = {self.problem.inputs[i]: inputs[i].shape for i in self._tensors}
        shapes |= {length_name(self.problem.inputs[i]): (inputs[i].item(),) for i in self.problem.lengths}
        self._reference_plan().run(inputs, {}, observer, False)
        with _planning():
            if len(plans) == count:
                plans.append(self._optimise(variant, shapes))

    def _optimise(self, variant: Variant, examples: dict[str, tuple[int, ...]]) -> Executable | str:
        with contextlib.ExitStack() as until_linked:
            return self._plan_and_link(variant, examples, until_linked)

    def _plan_and_link(
        self, variant: Variant, examples: dict[str, tuple[int, ...]], until_linked: contextlib.ExitStack
    ) -> Executable | str:
        host, however_small = machine.current(), self._settings.kernels == "generated"

        def make(constants: Constants) -> Plan:
            from opruntime.codegen.head_start import compiling_ahead

            has_products = any(node.op.flops for node in self._model.graph.nodes)
            until_linked.enter_context(compiling_ahead(host, self._settings.resources.threads, has_products))
            from opruntime.runtime.planner.optimised import optimised_plan

            return optimised_plan(self._model, self.problem, variant, examples, host, however_small, constants)

        if (reason := machine.why_unsupported(host)) is None:
            try:
                plan, constants = self._plan((variant, examples, host.identity, however_small), make)
            except (Error, OverflowError, MemoryError) as error:
                # Assumptions can contradict a model that is sound. If it is not, the reference plan says why.
                return f"no optimised plan could be made: {str(error) or 'there is not enough memory'}"
            if however_small and (step := next((step for step in plan.numpy_steps if step.is_fallback), None)):
                raise Error(
                    f'kernels="generated" was asked for, but {step.node.label} would run on NumPy: {step.reason}'
                )
            try:
                return self._link(plan, constants, host)
            except DeniedError as error:
                reason = str(error)
            except (BeyondKernelError, OverflowError, MemoryError) as error:
                return f"the optimised plan could not be linked: {str(error) or 'there is not enough memory'}"
        if not however_small:
            machine.warn_of_fallback(reason)
        return reason

    def _make_reference(self, constants: Constants) -> Plan:
        from opruntime.runtime.planner.reference import reference_plan

        return reference_plan(self._model, self.problem, constants)

    def _plan(self, key: tuple[Any, ...], make: Callable[[Constants], Plan]) -> tuple[Plan, Constants]:
        self._model.check_files()
        problem = self.problem
        return self._model.remembered((problem.inputs, problem.outputs, problem.replaced, problem.states, *key), make)

    def _link(self, plan: Plan, constants: Constants, host: machine.Machine | None) -> Executable:
        maker = functools.partial(kernel_for, settings=self._settings)
        return Executable(plan, constants, self._settings.resources, host, maker)


@contextlib.contextmanager
def _planning() -> Iterator[None]:
    with planning_lock, collector.paused(), interrupts.kept():
        yield


def _large_feed(type_: TensorType, growing: int) -> float:
    """The elements from which a feed makes some tensor large, if that has `growing` for each of the feed's rows."""
    if type_.dims is None or not symbols_in(type_.dims):
        return TINY
    return TINY * min(1, fixed_elements(type_.dims) / max(growing, 1))


def kernel_for(node: Node, constants: Sequence[Any], settings: Settings) -> Callable[..., Any]:
    """The node as a function of its input arrays."""
    if node.op.kernel is None:
        return _LateExpansion(node, settings)
    unplanned: list[Callable[[Sequence[Any]], None]] = []
    bodies = {name: _Body(node, name, constants, settings, unplanned) for name in node.subgraphs}
    if node.op.kind == "branch" and settings.kernels != "numpy":
        unplanned += [body.prepare_for for body in bodies.values()]
    return bound_kernel(node, bodies)


def _whole_program(graph: Graph, bound: dict[str, np.ndarray], settings: Settings, title: str) -> Program:
    inputs = [value for value in graph.inputs if value.name not in bound]
    problem = survey(needed_nodes(graph.nodes, graph.outputs), inputs, graph.outputs)
    return Program(Model(graph, bound), problem, settings, title)


class _Body:
    """A subgraph as a function. It is planned when first called, with the constants that it captures built in.

    The branches of an If share `unplanned`, so that the first call plans both and no later run stalls.
    """

    def __init__(
        self, node: Node, name: str, constants: Sequence[Any], settings: Settings, unplanned: list[Any]
    ) -> None:
        self._unplanned = unplanned
        self._graph, self._settings, self._title = node.attrs[name], settings, f"the {name} of {node.label}"
        inputs, count = self._graph.inputs, node.attrs.get("captures", 0)
        captured = zip(inputs[len(inputs) - count :], constants[len(constants) - count :])
        self._bound = {value.name: data for value, data in captured if data is not None}
        self._passed = [
            (position, value.dtype if isinstance(value.type, TensorType) else None)
            for position, value in enumerate(inputs)
            if value.name not in self._bound
        ]

    @cached_property
    def program(self) -> Program:
        return _whole_program(self._graph, self._bound, self._settings, self._title)

    def __call__(self, *inputs: Any) -> list[Any]:
        if self._unplanned:
            for prepare in list(self._unplanned):
                prepare(inputs)
            self._unplanned.clear()
        return self.program.run(self._own(inputs))

    def prepare_for(self, inputs: Sequence[Any]) -> None:
        with contextlib.suppress(Error):  # a branch may suit only other shapes
            self.program.prepare_for(self._own(inputs))

    def _own(self, inputs: Sequence[Any]) -> list[Any]:
        return [inputs[i] if to is None else np.asarray(inputs[i], to) for i, to in self._passed]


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
            found = _whole_program(graph, {}, self._settings, f"the parts of {self._node.label}"), passed
            self._programs = {**(self._programs if len(self._programs) < _MOST_EXPANSIONS else {}), key: found}
        return tuple(found[0].run([inputs[position] for position in found[1]]))
