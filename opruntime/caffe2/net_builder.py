"""Branches and loops as `with` blocks, as `caffe2.python.net_builder` has them. A NetBuilder always makes one net."""

import contextlib
import contextvars
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

from opruntime.caffe2 import _control, core
from opruntime.caffe2._errors import NetError

__all__ = ["NetBuilder", "ops"]

_open = contextvars.ContextVar[tuple["NetBuilder", ...]]("net_builders", default=())


class NetBuilder:
    """Inside it, `ops.Relu(...)` adds to its net. `initial_scope` names the blobs that exist before the net runs."""

    def __init__(self, name: str = "net", initial_scope: Iterable[str] = (), _use_control_ops: bool = True) -> None:
        self._net, self._given = core.Net(name), set(map(str, initial_scope))
        self._condition: core.Net | None = None
        self._last_if: tuple[int, int, str, Any] | None = None
        """Where the newest If's operators start and end, its condition and its branch, for an Else that follows."""

    def __enter__(self) -> Self:
        self._token = _open.set((*_open.get(), self))
        return self

    def __exit__(self, *error: object) -> None:
        _open.reset(self._token)

    def get(self) -> list[core.Net]:
        return [self._net]


def _current() -> NetBuilder:
    if not _open.get():
        raise NetError("`ops` works only inside `with NetBuilder():`")
    return _open.get()[-1]


def _visible() -> set[str]:
    """The blobs of the enclosing blocks. Any other that a block writes is its own."""
    written = {blob for builder in _open.get() for op in builder._net.Proto().op for blob in op.output}
    return written.union(*(builder._given for builder in _open.get()))


class _Operations:
    def __getattr__(self, type_: str) -> Callable[..., Any]:
        if type_.startswith("_"):
            raise AttributeError(type_)
        return getattr(_current()._net, type_)

    @contextlib.contextmanager
    def IfNet(self, cond: str) -> Iterator[None]:
        outer, condition = _current(), core.ScopedBlobReference(cond)
        with NetBuilder("then") as block:
            yield
        start = len(outer._net.Proto().op)
        _control.add_if(outer._net, condition, _visible(), block._net.Proto(), None)
        outer._last_if = start, len(outer._net.Proto().op), condition, block._net.Proto()

    @contextlib.contextmanager
    def Else(self) -> Iterator[None]:
        outer = _current()
        if outer._last_if is None or outer._last_if[1] != len(outer._net.Proto().op):
            raise NetError("ops.Else must come right after an ops.IfNet")
        (start, _, condition, then_net), outer._last_if = outer._last_if, None
        del outer._net.Proto().op[start:]
        with NetBuilder("else") as block:
            yield
        _control.add_if(outer._net, condition, _visible(), then_net, block._net.Proto())

    @contextlib.contextmanager
    def WhileNet(self) -> Iterator[None]:
        with NetBuilder("loop") as block:
            yield
        if block._condition is None or not (test := block._condition.Proto()).op:
            raise NetError("ops.WhileNet must start with an ops.Condition, whose last operator gives a bool")
        _control.add_while(_current()._net, test.op[-1].output[0], _visible(), block._net.Proto(), test)

    @contextlib.contextmanager
    def Condition(self) -> Iterator[None]:
        with NetBuilder("condition") as block:
            yield
        _current()._condition = block._net


ops = _Operations()
