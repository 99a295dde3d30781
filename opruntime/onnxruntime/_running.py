"""What a run needs of the Session's internals: stopping on request, and telling bad feeds from failed kernels."""

from collections.abc import Mapping
from typing import Any

from opruntime.errors import Error
from opruntime.ir import Graph, OptionalType
from opruntime.onnxruntime import _errors
from opruntime.onnxruntime._options import RunOptions
from opruntime.runtime.executor.context import Watch
from opruntime.runtime.feeds import convert


class Terminable(Watch):
    def __init__(self, options: RunOptions) -> None:
        super().__init__()
        self._options = options

    def check_deadline(self) -> None:
        if self._options.terminate:
            raise _errors.Fail("the run was stopped, because its RunOptions have the terminate flag set")


def exception_for(graph: Graph, names: Any, feeds: Any, options: RunOptions | None) -> type[Error]:
    """The class that ONNX Runtime raises for a run that failed here."""
    if options is not None and options.terminate:
        return _errors.Fail
    if not isinstance(feeds, Mapping) or isinstance(names, str):
        return _errors.ArgumentTypeError
    inputs = {value.name: value.type for value in graph.inputs}
    if any(not isinstance(inputs[name], OptionalType) for name in inputs.keys() - {*feeds, *graph.defaults}):
        return _errors.MissingInputError
    try:
        for name in names or ():
            graph.value(name)
        for name, feed in feeds.items():
            convert(name, feed, graph.value(name).type)
    except Error:
        return _errors.InvalidArgument
    return _errors.KernelError
