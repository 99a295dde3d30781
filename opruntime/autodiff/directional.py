"""`grad` and `jvp`: a graph's Jacobian times a vector, from the left and from the right."""

from collections.abc import Mapping

from opruntime.autodiff.sweep import backpropagate
from opruntime.autodiff.tangents import push_forward
from opruntime.autodiff.transform import Names, Transform
from opruntime.ir import Graph
from opruntime.ops.common import zeros_like


def grad(graph: Graph, of: Names | Mapping[str, str], wrt: Names) -> Graph:
    """A new graph whose outputs are the `of` values, then `<name>_grad` for each of `wrt`.

    `of` is a name, a list of names, each seeded with ones, or a dict from name to the new input that carries its seed.
    `wrt` names inputs, weights or intermediate values.
    """
    t = Transform("grad", graph, of, wrt)
    gradients = backpropagate(t.b, t.nodes, [(y, t.seed(y, of)) for y in t.targets], t.sources)
    for x, gradient in zip(t.sources, gradients):
        t.add_result(gradient or zeros_like(t.b, x), f"{x.name}_grad", x)
    return t.finish()


def jvp(graph: Graph, of: Names, wrt: Names | Mapping[str, str]) -> Graph:
    """A new graph whose outputs are the `of` values, then `<name>_tangent` for each: how fast it moves with `wrt`.

    `wrt` is a dict from an input, weight or intermediate value to the new input that carries its tangent. A name or a
    list of names gives each a tangent of ones.
    """
    t = Transform("jvp", graph, of, wrt)
    tangents = push_forward(t.b, t.nodes, {x: t.seed(x, wrt) for x in dict.fromkeys(t.sources)}, t.targets)
    for y, tangent in zip(t.targets, tangents):
        t.add_result(tangent or zeros_like(t.b, y), f"{y.name}_tangent", y)
    return t.finish()
