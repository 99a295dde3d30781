"""Short ways to write a case of one operator."""

import opruntime
from tests.support import make_graph, run_graph


def call(name, **attributes):
    """The function that applies this operator to all of a case's inputs."""
    return lambda b, *inputs: getattr(b, name)(*inputs, **attributes)


def gradients(function, *arrays):
    """The gradient of the sum of the function's output, for each float array."""
    graph, feeds = make_graph(function, *arrays)
    wrt = [name for name, x in feeds.items() if x.dtype.kind == "f"]
    return run_graph(opruntime.grad(graph, of="y0", wrt=wrt), feeds)[1:]
