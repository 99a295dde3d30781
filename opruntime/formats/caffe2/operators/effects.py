"""Operators that call Python or write a log. A workspace runs them between graphs, and a graph cannot hold them."""

from typing import Any

from opruntime.errors import Error
from opruntime.formats.caffe2.arguments import Arguments
from opruntime.formats.caffe2.table import MANY, STOPS, Call, Gradient, translates
from opruntime.ir import Value


def _python_signature(op: Any) -> Gradient:
    args = Arguments(op.arg)
    if not args.integer("has_gradient", 0):
        raise Error("it has no gradient; give net.Python a second function")
    inputs, outputs = range(len(op.input)), range(len(op.output))
    seeded = args.integers("grad_output_indices", None) or outputs
    reads = [f"{kind}{index}" for kind, indices in (("x", inputs), ("y", outputs), ("dy", seeded)) for index in indices]
    return Gradient("PythonGradient", " ".join(reads), args.integers("grad_input_indices", None) or inputs)


@translates("Python", inputs=(0, MANY), outputs=(0, MANY), gradient=_python_signature)
@translates("PythonGradient", inputs=(0, MANY), outputs=(0, MANY))
def _python(call: Call, *inputs: Value) -> Value:
    raise Error("it runs only in a workspace; to put a function into a graph, use opruntime.custom_operator")


@translates("Print", outputs=(0, 0), gradient=STOPS)
@translates("Summarize", outputs=(0, 1), gradient=STOPS)
def _log(call: Call, x: Value) -> tuple[()]:
    """A loaded graph logs nothing."""
    if call.output_count:
        raise Error("with an output it runs only in a workspace")
    return ()
