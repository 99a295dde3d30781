"""The operators that work on a workspace's blobs and are no part of a graph: Python functions, and logging."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from opruntime.caffe2._blobs import Blobs
from opruntime.errors import Error
from opruntime.formats.caffe2.arguments import Arguments, dtype_of
from opruntime.ir.shapes import printable

LOG_FILE = "blobs.log"


@dataclass(frozen=True)
class PythonFunctions:
    forward: Callable[..., Any]
    gradient: Callable[..., Any] | None
    takes_workspace: bool


functions: dict[str, PythonFunctions] = {}
"""By the token that their operators carry."""


class Tensor:
    """What a Python operator's function gets for each input and output."""

    def __init__(self, array: np.ndarray | None = None) -> None:
        self.array = array

    @property
    def data(self) -> np.ndarray:
        if self.array is None:
            raise Error("an output has no data until `reshape`, `init` or `feed` gives it some")
        return self.array

    @property
    def shape(self) -> tuple[int, ...]:
        return self.data.shape

    def fetch(self) -> np.ndarray:
        return self.data.copy()

    def feed(self, array: Any) -> None:
        self.array = np.array(array)

    def init(self, dims: Sequence[int], data_type: int) -> None:
        self.array = np.zeros(dims, dtype_of(data_type))

    def reshape(self, dims: Sequence[int]) -> None:
        self.array = np.zeros(dims, np.float32) if self.array is None else np.resize(self.array, dims)


class WorkspaceView:
    """What `pass_workspace` passes: `blobs[name].fetch()` and `.feed(array)`."""

    @dataclass
    class Blob:
        blobs: Blobs
        name: str

        def fetch(self) -> np.ndarray:
            return self.blobs.fetch(self.name).copy()

        def feed(self, array: Any) -> None:
            self.blobs.feed(self.name, array)

    def __init__(self, blobs: Blobs) -> None:
        self._blobs = blobs

    @property
    def blobs(self) -> dict[str, Blob]:
        return {name: self.Blob(self._blobs, name) for name in self._blobs.stored}

    def create_blob(self, name: str) -> Blob:
        return self.Blob(self._blobs, str(name))


def _python(op: Any, blobs: Blobs, runs: int) -> None:
    registered = functions.get(Arguments(op.arg).text("token"))
    function = None if registered is None else registered.forward if op.type == "Python" else registered.gradient
    if registered is None or function is None:
        raise Error("its function is not in this process; add the operator with net.Python")
    tensors = {blob: Tensor(blobs.fetch(blob).copy()) for blob in op.input}
    inputs, outputs = [tensors[blob] for blob in op.input], [tensors.get(blob, Tensor()) for blob in op.output]
    try:
        function(inputs, outputs, *[WorkspaceView(blobs)] * registered.takes_workspace)
    except Exception as error:
        raise Error(f"its function raised {type(error).__name__}: {error}") from error
    for blob, tensor in zip(op.output, outputs):
        if tensor.array is None:
            raise Error(f"its function did not fill the output {blob!r}")
        blobs.feed(blob, tensor.array)


def _log(op: Any, blobs: Blobs, numbers: np.ndarray) -> None:
    """Every blob goes to the one file, since a net's names never become paths."""
    line = printable(f"{op.type} {op.input[0]}: {' '.join(map(str, numbers))}")
    if not Arguments(op.arg).integer("to_file", 0):
        print(line, file=sys.stderr)
        return
    try:
        with (blobs.folder / LOG_FILE).open("a", encoding="utf-8") as log:
            print(line, file=log)
    except OSError as error:
        raise Error(f"it cannot write its log: {error}") from None


def _print(op: Any, blobs: Blobs, runs: int) -> None:
    args = Arguments(op.arg)
    if runs % max(args.integer("every_n", 1), 1) == 0:
        _log(op, blobs, blobs.fetch(op.input[0]).ravel()[: args.integer("limit", 0) or 1000])


def _summarize(op: Any, blobs: Blobs, runs: int) -> None:
    x = blobs.fetch(op.input[0])
    summary = np.array([x.min(), x.max(), x.mean(), x.std(ddof=1) if x.size > 1 else 0], np.float32)
    if Arguments(op.arg).integer("to_file", 0):
        _log(op, blobs, summary)
    for blob in op.output:
        blobs.feed(blob, summary)


OPERATORS: dict[str, Callable[[Any, Blobs, int], None]] = {
    "Python": _python,
    "PythonGradient": _python,
    "Print": _print,
    "Summarize": _summarize,
}
"""Each takes the OperatorDef, the blobs, and how many times its net has run."""
