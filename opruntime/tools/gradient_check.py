"""`check_gradients`: a graph's gradients against central differences in float64."""

import dataclasses
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from opruntime.autodiff import grad
from opruntime.errors import Error
from opruntime.ir import Builder, Graph, Node, SequenceType, TensorType, Value, types
from opruntime.ir.rewriting import rewrite
from opruntime.passes.precision import to_float64, widen_array
from opruntime.passes.weights import parameters
from opruntime.runtime import Session
from opruntime.tools.transform_check import CHECKS, Plane, check_transform

# Shares of a value's typical entry, tried in turn. A shorter step crosses fewer kinks, a longer one outgrows rounding.
_STEPS = (1e-6, 1e-8, 1e-4, 1e-3)
_NUDGE = 1e-3  # how far to move off a kink, as such a share
# A slope counts as no less than this share of the outputs that moved, or this much outright: the rest is rounding.
_SMALLEST_SHARE, _SMALLEST_SLOPE = 1e-3, 1e-6


@dataclasses.dataclass(frozen=True)
class GradientReport:
    errors: dict[str, float]
    """For each of `wrt`, the largest relative error at any order."""
    kinks: list[str]
    """The values that lay on a kink, where no derivative exists, and were checked just beside it."""

    def __str__(self) -> str:
        return "\n".join(
            f"{name!r}: relative error {error:.1e}" + " (beside a kink)" * (name in self.kinks)
            for name, error in self.errors.items()
        )


def check_gradients(
    graph: Graph,
    feeds: Mapping[str, Any],
    of: str | Iterable[str] | None = None,
    wrt: str | Iterable[str] | None = None,
    order: int = 1,
    *,
    tolerance: float = 1e-5,
    seed: int = 0,
    transforms: str | Iterable[str] = (),
) -> GradientReport:
    """Compare gradients up to `order` with finite differences along random directions, and raise if one is wrong.

    `of` defaults to the float outputs, and `wrt` to the float feeds and the weights that a Trainer would tune.
    `transforms` names any of "jvp", "jacobian", "hessian" and "vmap", which must then agree with the gradients.
    """
    if not isinstance(graph, Graph) or not isinstance(feeds, Mapping):
        raise Error("check_gradients takes a Graph, and a dict from input name to array")
    if not isinstance(order, int) or order < 1:
        raise Error(f"order must be a positive integer, not {order!r}")
    transforms = _names(transforms, [])
    if unknown := [name for name in transforms if name not in CHECKS]:
        raise Error(f"transforms are among {list(CHECKS)}, and {unknown[0]!r} is not")
    feeds = {name: _wide_feed(graph.value(name), data) for name, data in feeds.items()}
    targets = _names(of, _floats(graph.outputs))
    sources = _names(wrt, [*_floats(map(graph.value, feeds)), *parameters(graph)])
    graph = rewrite(to_float64(graph), _fix_draws, prune=False)

    rng, report = np.random.default_rng(seed), GradientReport(dict.fromkeys(sources, 0.0), [])
    for level in range(1, order + 1):
        check = _Check(graph, feeds, targets, sources, rng, tolerance)
        for name in sources:
            slopes, on_kink = check.compare(name)
            if not slopes.error <= tolerance:
                raise Error(_complaint(name, level, slopes, tolerance, graph))
            if name in report.errors:
                report.errors[name] = max(report.errors[name], slopes.error)
            if on_kink and name not in report.kinks:
                report.kinks.append(name)
        if level == 1 and transforms:
            plane = check.plane(graph)
            for name in transforms:
                check_transform(name, plane, tolerance)
        graph, feeds = check.backward, {**feeds, **check.seeds}
        targets, sources = [value.name for value in graph.outputs], [*sources, *check.seeds]
    return report


def _names(given: str | Iterable[str] | None, default: list[str]) -> list[str]:
    return list(dict.fromkeys(default if given is None else [given] if isinstance(given, str) else given))


def _floats(values: Iterable[Value]) -> list[str]:
    return [value.name for value in values if isinstance(value.type, TensorType) and types.is_float(value.dtype)]


def _wide_feed(value: Value, data: Any) -> Any:
    if data is None or isinstance(data, Mapping) or not types.is_float(types.innermost(value.type).dtype):
        return data
    if isinstance(value.type, SequenceType):
        return [widen_array(item) for item in data]
    return data if isinstance(data, list | tuple | int) else widen_array(data)


def _fix_draws(b: Builder, node: Node, inputs: Sequence[Value | None]) -> Any:
    """Differences mean nothing unless every run draws the same random numbers."""
    if not node.is_random:
        return None
    attrs = {**node.attrs, **{name: rewrite(body, _fix_draws) for name, body in node.subgraphs.items()}}
    if attrs.get("seed", 0) is None:
        attrs["seed"] = len(b.nodes)
    return b.add_node(node.op, inputs, attrs, len(node.outputs))


@dataclasses.dataclass(frozen=True)
class _Slopes:
    """How fast the seeded sum of the outputs changes along a direction: by the gradient, and by a step each way."""

    exact: float
    ahead: float
    behind: float
    smallest: float

    @property
    def estimate(self) -> float:
        return (self.ahead + self.behind) / 2

    @property
    def error(self) -> float:
        error = abs(self.exact - self.estimate) / max(abs(self.estimate), self.smallest)
        return np.inf if np.isnan(error) else error

    @property
    def suggests_kink(self) -> bool:
        """Whether the two sides disagree enough to explain the error. Where all is smooth they nearly agree."""
        return abs(self.ahead - self.behind) > abs(self.exact - self.estimate) / 100


class _Check:
    """One order: a graph and its gradient graph, under random seeds."""

    def __init__(
        self,
        graph: Graph,
        feeds: Mapping[str, Any],
        of: list[str],
        wrt: list[str],
        rng: np.random.Generator,
        tolerance: float,
    ) -> None:
        self._feeds, self._of, self._rng, self._tolerance = feeds, of, rng, tolerance
        free_names = (name for number in itertools.count() if (name := f"seed_{number}") not in graph.values)
        seed_names = dict(zip(of, free_names))
        self.backward = grad(graph, seed_names, wrt)
        self._forward, self._backward = (Session(each, kernels="numpy") for each in (graph, self.backward))
        self._outputs = self._forward.run(of, feeds)
        self.seeds = {name: rng.standard_normal(y.shape) for name, y in zip(seed_names.values(), self._outputs)}
        self._points = dict(zip(wrt, self._forward.run(wrt, feeds)))
        self._gradient_names = {name: value.name for name, value in zip(wrt, self.backward.outputs[len(of) :])}
        self._gradients = dict(zip(wrt, self._backward.run(None, {**feeds, **self.seeds})[len(of) :]))

    def compare(self, name: str) -> tuple[_Slopes, bool]:
        """The best agreement found for this value, and whether that took a move off a kink."""
        x, gradient = self._points[name], self._gradients[name]
        if (gradient.shape, gradient.dtype) != (x.shape, x.dtype):
            found, wanted = (f"{array.dtype}{list(array.shape)}" for array in (gradient, x))
            raise Error(f"the gradient of {name!r} is {found}, but the value is {wanted}")
        tried = self._try_steps(name, x, gradient, self._outputs)
        on_kink = tried[-1].error > self._tolerance and tried[0].suggests_kink
        if on_kink:
            x = np.asarray(x + _NUDGE * self._direction(x))
            feeds = {**self._feeds, **self.seeds, name: x}
            (gradient,) = self._backward.run([self._gradient_names[name]], feeds)
            tried = self._try_steps(name, x, gradient, self._run(name, x))
        return min(tried, key=lambda slopes: slopes.error), on_kink

    def plane(self, graph: Graph) -> Plane:
        rng = np.random.default_rng(0)  # its own, so that asking for transforms does not change the other checks
        directions = {name: rng.standard_normal((2, *x.shape)) for name, x in self._points.items()}
        return Plane.through(graph, self._feeds, dict(zip(self._of, self.seeds.values())), self._gradients, directions)

    def _try_steps(self, name: str, x: np.ndarray, gradient: np.ndarray, here: list[np.ndarray]) -> list[_Slopes]:
        direction, tried = self._direction(x), []
        with np.errstate(all="ignore"):
            exact = float(np.sum(gradient * direction))
            for step in _STEPS:
                ahead, size = self._change(here, self._run(name, x + step * direction))
                behind, _ = self._change(here, self._run(name, x - step * direction))
                tried.append(_Slopes(exact, ahead / step, -behind / step, max(_SMALLEST_SHARE * size, _SMALLEST_SLOPE)))
                if tried[-1].error <= self._tolerance:
                    break
        return tried

    def _direction(self, x: np.ndarray) -> np.ndarray:
        """A random direction whose entries are about as large as x's own."""
        sizes = np.abs(x[np.isfinite(x) & (np.abs(x) > 1e-12)])
        return self._rng.standard_normal(x.shape) * (np.median(sizes) if sizes.size else 1.0)

    def _run(self, name: str, x: np.ndarray) -> list[np.ndarray]:
        return self._forward.run(self._of, {**self._feeds, name: np.asarray(x)})

    def _change(self, before: list[np.ndarray], after: list[np.ndarray]) -> tuple[float, float]:
        """The change in the seeded sum, and the norm of the entries that moved. A mask's infinities do not move."""
        change = squares = 0.0
        for old, new, seed in zip(before, after, self.seeds.values()):
            if old.shape != new.shape:
                return np.nan, 0.0
            moved = old != new
            change += float(np.sum((new[moved] - old[moved]) * seed[moved]))
            squares += float(np.sum(old[moved] ** 2))
        return change, squares**0.5


def _complaint(name: str, order: int, slopes: _Slopes, tolerance: float, graph: Graph) -> str:
    subject = f"the gradient of {name!r}" + f" at order {order}" * (order > 1)
    if not np.isfinite(slopes.estimate):
        return f"{subject} cannot be checked: near these feeds the outputs are not finite, or change their shapes"
    message = (
        f"{subject} is wrong: along a random direction it gives {slopes.exact:.8g} and finite differences give "
        f"{slopes.estimate:.8g}, a relative error of {slopes.error:.1e} where {tolerance:.1e} is allowed"
    )
    for node in graph.nodes:
        if node.op.quantised or (node.op.kind == "reshape" and not callable(node.op.gradient)):
            return f"{message}. Note that {node.label} departs from the true derivative on purpose"
        if any(types.innermost(value.type).dtype == types.FLOAT32 for value in node.outputs):
            return f"{message}. Note that {node.label} computes only in float32, which may need a larger tolerance"
    return message
