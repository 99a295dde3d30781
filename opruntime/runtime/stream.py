"""A stream: runs of a Session that carry state from each to the next."""

from __future__ import annotations

import copy
import threading
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from opruntime.errors import Error
from opruntime.ir import Graph, OptionalType, Type
from opruntime.runtime.executor import cache_steps
from opruntime.runtime.executor.context import Watch, watch_for
from opruntime.runtime.feeds import USAGE

if TYPE_CHECKING:
    from opruntime.runtime.session import Session


class Stream:
    """Each run gives what feeding the last one's state outputs back by hand would. `Session.stream` makes one.

    The stream owns its state, so a cache grows in place. A run that fails or is interrupted leaves the state as it was.
    """

    def __init__(self, session: Session, states: Mapping[str, str]) -> None:
        self._session, self._states = session, dict(states)
        self._pairs = tuple(self._states.items())
        self._held: tuple[dict[str, Any], cache_steps.Buffers | None] = {}, None
        """The state by input name, and the buffers under it. They change together."""
        self._lock = threading.RLock()

    @property
    def state(self) -> dict[str, Any]:
        """A copy of each state that has been fed or computed, by input name."""
        with self._lock:
            return {name: _copied(data) for name, data in self._held[0].items()}

    def copy(self) -> Stream:
        """A stream with the same state, which goes on independently."""
        return _with_state(self._session, self._states, self.state)

    def __reduce__(self) -> tuple[Any, ...]:
        return _with_state, (self._session, self._states, self.state)

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], *, timeout: float | None = None
    ) -> list[Any]:
        """As `Session.run`. A state input needs a feed on the first run; a later one replaces that state."""
        return self._run(output_names, input_feed, None if timeout is None else watch_for(timeout))

    def _run(
        self, output_names: Sequence[str] | None, feeds: Mapping[str, Any], watch: Watch | None, lent: bool = False
    ) -> list[Any]:
        """With `lent`, a state's feed becomes the state itself, and may be written to."""
        if not isinstance(feeds, (dict, Mapping)):
            raise Error(USAGE)
        session, states = self._session, self._states
        with self._lock:
            state, buffers = before = self._held
            given = {**state, **feeds}
            program = session._program(output_names, given, states=self._pairs)
            arrays = program.intake(given)
            for name in () if lent else states.keys() & feeds.keys():
                position = program.problem.inputs.index(name)
                arrays[position] = _copied(arrays[position])
            journal = cache_steps.Journal(buffers)
            token = cache_steps.journal.set(journal)
            try:
                results = session._run_program(program, arrays, watch)
                count = len(results) - len(states)
                outputs, self._held = results[:count], (dict(zip(states, results[count:])), journal.buffers)
                return outputs
            except BaseException:
                self._held = before
                journal.roll_back()
                raise
            finally:
                cache_steps.journal.reset(token)


def check_states(graph: Graph, states: Mapping[str, str]) -> None:
    for name, output in states.items():
        taken, given = (_held_type(graph.value(each).type) for each in (name, output))
        ranks = {len(sizes) for type_ in (taken, given) if (sizes := getattr(type_, "dims", None)) is not None}
        if taken.onnx_name != given.onnx_name or len(ranks) > 1:
            raise Error(f"the state {name!r} is {taken}, so it cannot be fed {output!r}, which is {given}")
        if graph.value(name).producer is not None and graph.value(output) in graph.inputs:
            raise Error(f"stream takes a dict from input to output, and {name!r}: {output!r} is the other way round")


def _held_type(type_: Type) -> Type:
    return type_.element if isinstance(type_, OptionalType) else type_


def _copied(data: Any) -> Any:
    return np.array(data, order="C") if isinstance(data, np.ndarray) else copy.deepcopy(data)


def _with_state(session: Session, states: Mapping[str, str], state: dict[str, Any]) -> Stream:
    stream = Stream(session, states)
    stream._held = state, None
    return stream
