"""Building nets, as `caffe2.python.core` does."""

import contextlib
import contextvars
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from opruntime.caffe2 import _host
from opruntime.caffe2._backward import backward_pass
from opruntime.caffe2._errors import NetError, as_runtime_errors
from opruntime.errors import Error
from opruntime.formats.caffe2 import messages, operators
from opruntime.formats.caffe2.arguments import make_argument
from opruntime.formats.caffe2.operators.fillers import filler_for
from opruntime.formats.caffe2.reading import read_net
from opruntime.ir.builder import UnknownOperatorError

__all__ = [
    "BlobReference",
    "CreateOperator",
    "DataType",
    "DeviceOption",
    "DeviceScope",
    "GlobalInit",
    "NameScope",
    "Net",
    "Plan",
    "ScopedBlobReference",
    "ScopedName",
    "to_execution_step",
]

DataType = messages.TensorProto.DataType

_scope = contextvars.ContextVar("name_scope", default="")
_net_names: set[str] = set()


class BlobReference(str):
    """A blob's full name, which no NameScope changes. `blob.Relu([], "y")` adds an operator that reads it first."""

    _net: "Net | None"

    def __new__(cls, name: str, net: "Net | None" = None) -> "BlobReference":
        reference = super().__new__(cls, name)
        reference._net = net
        return reference

    def __repr__(self) -> str:
        return f"BlobReference({str(self)!r})"

    def __add__(self, suffix: str) -> "BlobReference":
        return BlobReference(str(self) + suffix, self._net)

    def Net(self) -> "Net | None":
        return self._net

    def __getattr__(self, type_: str) -> Callable[..., Any]:
        _check_operator(type_)
        if self._net is None:
            raise NetError(f"the blob {str(self)!r} belongs to no net; write net.{type_}(blob, ...)")
        add = getattr(self._net, type_)
        return lambda inputs=(), *rest, **arguments: add([self, *_names(inputs)], *rest, **arguments)


@contextlib.contextmanager
def NameScope(prefix: str, reset: bool = False) -> Iterator[None]:
    """Inside it, blob names that are given as plain strings get `prefix/` in front."""
    token = _scope.set(("" if reset else _scope.get()) + (prefix and f"{prefix}/"))
    try:
        yield
    finally:
        _scope.reset(token)


def ScopedName(name: str) -> str:
    return _scope.get() + name


def ScopedBlobReference(name: str, net: "Net | None" = None) -> BlobReference:
    return BlobReference(_full_names(name)[0], net)


def GlobalInit(flags: Iterable[str] = ()) -> bool:
    """Caffe2's flags have no meaning here."""
    return True


def DeviceScope(scope: Any) -> contextlib.AbstractContextManager[None]:
    """Everything runs on the CPU, so it has no effect."""
    return contextlib.nullcontext()


def net_def(net: Any) -> Any:
    return net.Proto() if isinstance(net, Net) else read_net(net)


def DeviceOption(device_type: int = 0, device_id: int = 0, random_seed: int | None = None) -> Any:
    """Everything runs on the CPU, so only `random_seed` has an effect."""
    return messages.DeviceOption(device_type=device_type, device_id=device_id, random_seed=random_seed)


def _names(blobs: Any) -> list[Any]:
    return [blobs] if isinstance(blobs, str | bytes) or not isinstance(blobs, Iterable) else list(blobs)


def _full_names(blobs: Any) -> list[str]:
    names = [name.decode() if isinstance(name, bytes) else name for name in _names(blobs)]
    for name in names:
        if not isinstance(name, str):
            raise NetError(f"a blob is named by a string or a BlobReference, not by {type(name).__name__}")
    return [str(name) if isinstance(name, BlobReference) else ScopedName(name) for name in names]


def _check_operator(type_: str) -> None:
    if type_.startswith("_"):
        raise AttributeError(type_)
    try:
        operators.lookup(type_)
    except Error as error:
        raise UnknownOperatorError(str(error)) from None


def _unused(stem: str, is_taken: Callable[[str], bool], first: int, suffix: str = "") -> str:
    names = itertools.chain([stem + suffix], (f"{stem}_{number}{suffix}" for number in itertools.count(first)))
    return next(name for name in names if not is_taken(name))


@as_runtime_errors()
def CreateOperator(
    operator_type: str,
    inputs: Any,
    outputs: Any,
    name: str = "",
    control_input: Any = (),
    device_option: Any = None,
    arg: Iterable[Any] = (),
    engine: str | None = None,
    **arguments: Any,
) -> Any:
    """An OperatorDef. A keyword whose value is None is left out."""
    op = messages.OperatorDef(
        type=operator_type,
        name=name,
        input=_full_names(inputs),
        output=_full_names(outputs),
        control_input=_full_names(control_input or ()),
        device_option=device_option,
        engine=engine,
        arg=arg,
    )
    if (seed := arguments.pop("random_seed", None)) is not None:
        op.device_option.random_seed = seed
    op.arg.extend(make_argument(key, value) for key, value in arguments.items() if value is not None)
    return op


class Net:
    """A NetDef being built. Every operator is a method: `net.Relu(inputs, outputs, **arguments)`."""

    @as_runtime_errors()
    def __init__(self, name_or_proto: Any) -> None:
        self._proto = messages.NetDef()
        if isinstance(name_or_proto, str):
            self._proto.name = name_or_proto
        else:
            self._proto.CopyFrom(read_net(name_or_proto))
        self._proto.name = _unused(self._proto.name or "net", _net_names.__contains__, first=1)
        _net_names.add(self._proto.name)
        self._defined: set[str] | None = None

    def Proto(self) -> Any:
        """The net's own NetDef, not a copy."""
        self._defined = None  # the caller may edit it
        return self._proto

    def Name(self) -> str:
        return self._proto.name

    def __str__(self) -> str:
        return self.Name()

    @property
    def external_inputs(self) -> list[BlobReference]:
        return [BlobReference(blob, self) for blob in self._proto.external_input]

    @property
    def external_outputs(self) -> list[BlobReference]:
        return [BlobReference(blob, self) for blob in self._proto.external_output]

    def BlobIsDefined(self, blob: str) -> bool:
        return blob in self._defined_blobs()

    def NextName(self, prefix: str) -> str:
        """A blob name that the net does not use yet."""
        return _unused(f"{self.Name()}/{prefix}", lambda name: self.BlobIsDefined(ScopedName(name)), 2)

    def AppendNet(self, net: "Net") -> "Net":
        other = net_def(net)
        for op in list(other.op):
            self._append(op)
        self._proto.external_output.extend(
            [blob for blob in other.external_output if blob not in self._proto.external_output]
        )
        return self

    @as_runtime_errors()
    def Const(self, array: Any, blob_out: str | None = None, dtype: Any = None) -> BlobReference:
        """A blob filled with this data. Python's floats are float32, and its ints int32."""
        if dtype is None and not isinstance(array, np.ndarray):
            dtype = {"f": np.float32, "i": np.int32, "U": object}.get(np.asarray(array).dtype.kind)
        type_, arguments = filler_for(np.asarray(array, dtype))
        return self._add_operator(type_, [], blob_out, **arguments)

    def Python(
        self,
        f: Callable[..., Any],
        grad_f: Callable[..., Any] | None = None,
        python_func_type: None = None,
        pass_workspace: bool = False,
        grad_output_indices: Iterable[int] | None = None,
        grad_input_indices: Iterable[int] | None = None,
    ) -> Callable[..., Any]:
        """A method that adds `f(inputs, outputs)` as an operator, as `net.Relu` adds a Relu.

        `grad_f` reads the inputs, the outputs and the outputs' gradients, and writes the inputs' gradients.
        """
        if not callable(f):
            raise NetError("net.Python takes a function and gives a method: net.Python(f)(inputs, outputs)")
        token = _unused(getattr(f, "__name__", "function"), _host.functions.__contains__, first=1)
        _host.functions[token] = _host.PythonFunctions(f, grad_f, pass_workspace)
        indices = {"grad_output_indices": grad_output_indices, "grad_input_indices": grad_input_indices}
        return functools.partial(self._add_operator, "Python", token=token, has_gradient=grad_f is not None, **indices)

    def AddExternalInput(self, *blobs: str) -> Any:
        self._declare(blobs)
        return self._references(blobs)

    def AddExternalOutput(self, *blobs: str) -> None:
        for blob in blobs:
            if not self.BlobIsDefined(blob):
                raise NetError(f"the net {self.Name()!r} has no blob {str(blob)!r} to give as an output")
            if blob not in self._proto.external_output:
                self._proto.external_output.append(blob)

    @as_runtime_errors()
    def AddGradientOperators(self, ys: Any, skip: int = 0) -> dict[BlobReference, BlobReference]:
        """Append the backward pass of the operators after the first `skip`, and give each blob's gradient blob.

        `ys` is a list of blobs, each seeded with ones, or a dict from blob to the blob that holds its gradient.
        """
        seeds = ys if isinstance(ys, Mapping) else dict.fromkeys(_names(ys))
        ops, gradients = backward_pass(self._proto.op, {str(y): dy and str(dy) for y, dy in seeds.items()}, skip)
        for op in ops:
            self._append(op)
        return {BlobReference(blob, self): BlobReference(gradient, self) for blob, gradient in gradients.items()}

    def __getattr__(self, type_: str) -> Callable[..., Any]:
        _check_operator(type_)
        return functools.partial(self._add_operator, type_)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *operators.translations()]

    def _add_operator(self, type_: str, /, inputs: Any = (), outputs: Any = None, **arguments: Any) -> Any:
        if outputs is None or isinstance(outputs, int):
            suffixes = [""] if outputs is None else [f":{index}" for index in range(outputs)]
            stem = ScopedName(f"{self.Name()}/{type_}")
            outputs = [BlobReference(_unused(stem, self.BlobIsDefined, 2, suffix)) for suffix in suffixes]
        op = CreateOperator(type_, inputs, outputs, **arguments)
        self._append(op)
        return self._references(op.output)

    def _append(self, op: Any) -> None:
        self._declare(op.input)
        self._proto.op.append(op)
        self._defined_blobs().update(op.output)

    def _declare(self, blobs: Iterable[str]) -> None:
        for blob in blobs:
            if not self.BlobIsDefined(blob):
                self._proto.external_input.append(blob)
                self._defined_blobs().add(blob)

    def _defined_blobs(self) -> set[str]:
        if self._defined is None:
            self._defined = {*self._proto.external_input, *(blob for op in self._proto.op for blob in op.output)}
        return self._defined

    def _references(self, blobs: Iterable[str]) -> Any:
        references = tuple(BlobReference(blob, self) for blob in blobs)
        return references[0] if len(references) == 1 else references


def to_execution_step(nets: Any) -> list[Net]:
    """A step is the nets that it runs, once each: those of a NetBuilder, a list, or one net."""
    return [nets] if isinstance(nets, Net) else list(nets if isinstance(nets, Iterable) else nets.get())


class Plan:
    def __init__(self, name: str) -> None:
        self.name = name
        self.nets: list[Net] = []

    def AddStep(self, step: Any) -> None:
        self.nets += to_execution_step(step)
