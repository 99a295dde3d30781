"""Checking `jvp`, `jacobian`, `hessian` and `vmap` against `grad`, at a cost that does not grow with a Jacobian's size.

The graph is restricted to a plane through its feeds, and its outputs are summed under seeds. What is left is a function
from two numbers to two, whose derivatives still pass through every node.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from opruntime import autodiff
from opruntime.errors import Error
from opruntime.ir import Builder, Graph, Node, Value
from opruntime.ir.rewriting import copy_nodes, copy_of, start_copy
from opruntime.ops.common import cast, shape_of
from opruntime.runtime import Session

_FACTORS = np.array([1.0, -3.0])  # the two outputs, as multiples of the seeded sum
_ORIGIN = np.zeros(2)

Pairs = list[tuple[np.ndarray, np.ndarray]]  # what a transform gives, and what it should


@dataclass(frozen=True)
class Plane:
    graph: Graph
    feeds: Mapping[str, Any]
    slopes: np.ndarray
    """The gradient of the seeded sum at the origin."""

    @staticmethod
    def through(
        graph: Graph,
        feeds: Mapping[str, Any],
        seeds: Mapping[str, np.ndarray],
        gradients: Mapping[str, np.ndarray],
        directions: Mapping[str, np.ndarray],
    ) -> "Plane":
        """`directions` holds a pair for each value in `gradients`, and `seeds` an array for each that is summed."""
        b, copies = start_copy(graph)
        place = b.input(b.unique_name("place"), np.float64, [2])

        def moved(old: Value, new: Value) -> Value:
            if old.name not in directions:
                return new
            step = b.Reshape(place @ directions[old.name].reshape(2, -1), shape_of(b, new), allowzero=1)
            return new + cast(b, step, new.dtype)

        def copy(b: Builder, node: Node, inputs: Sequence[Value | None]) -> list[Value]:
            return list(map(moved, node.outputs, b.add_node(node.op, inputs, node.attrs, len(node.outputs))))

        for value in (*graph.inputs, *graph.constants):
            copies[value] = moved(value, copy_of(b, value, copies))
        copy_nodes(b, graph.nodes, copies, copy)
        outputs = [cast(b, copies[graph.value(name)], np.float64) for name in seeds]
        # A mask's infinities do not move, and would make the sum NaN.
        terms = [
            b.ReduceSum(b.Where(abs(y) < np.inf, y, 0) * seed, keepdims=0) for y, seed in zip(outputs, seeds.values())
        ]
        slopes = sum(directions[name].reshape(2, -1) @ gradient.ravel() for name, gradient in gradients.items())
        return Plane(b.finish([b.Sum(*terms) * _FACTORS]), feeds, np.asarray(slopes))

    @property
    def names(self) -> tuple[str, str]:
        """`of` and `wrt`."""
        return self.graph.outputs[0].name, self.graph.inputs[-1].name

    def derivative(self, graph: Graph, *places: np.ndarray) -> np.ndarray:
        """A transformed graph's last output at the origin, or stacked for these places."""
        session = Session(graph, kernels="numpy")
        found = [session.run(None, {**self.feeds, self.names[1]: x})[-1] for x in places or [_ORIGIN]]
        return np.stack(found) if len(places) > 1 else found[0]


def _jvp(plane: Plane) -> Pairs:
    return [(plane.derivative(autodiff.jvp(plane.graph, *plane.names)), _FACTORS * plane.slopes.sum())]


def _jacobian(plane: Plane) -> Pairs:
    forward, reverse = (autodiff.jacobian(plane.graph, *plane.names, mode=mode) for mode in ("forward", "reverse"))
    return [(plane.derivative(graph), np.outer(_FACTORS, plane.slopes)) for graph in (forward, reverse)]


def _hessian(plane: Plane) -> Pairs:
    first = autodiff.grad(plane.graph, *plane.names)
    second = autodiff.grad(first, first.outputs[1].name, plane.names[1])
    return [(plane.derivative(autodiff.hessian(plane.graph, *plane.names)).sum(0), plane.derivative(second))]


def _vmap(plane: Plane) -> Pairs:
    if any(node.is_random for node in plane.graph.nodes):  # each example would draw its own numbers
        return []
    backward, places = autodiff.grad(plane.graph, *plane.names), np.array([_ORIGIN, [1e-3, -2e-3]])
    return [(plane.derivative(autodiff.vmap(backward, [plane.names[1]]), places), plane.derivative(backward, *places))]


CHECKS: dict[str, Callable[[Plane], Pairs]] = {"jvp": _jvp, "jacobian": _jacobian, "hessian": _hessian, "vmap": _vmap}


def check_transform(name: str, plane: Plane, tolerance: float) -> None:
    for found, expected in CHECKS[name](plane):
        error = np.abs(found - expected).max() / max(np.abs(expected).max(), 1e-6)
        if not error <= tolerance:
            raise Error(
                f"{name} disagrees with grad: along random directions it gives {found.ravel()} for {expected.ravel()}, "
                f"a relative error of {error:.1e} where {tolerance:.1e} is allowed"
            )
