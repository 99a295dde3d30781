"""Running a net on a workspace's blobs, through one Session that is kept from run to run."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from opruntime.errors import Error, did_you_mean
from opruntime.formats.caffe2.interface import needed_blobs, unread_results
from opruntime.formats.caffe2.messages import NetDef
from opruntime.formats.caffe2.translator import Translator
from opruntime.ir.schema import frozen_array
from opruntime.runtime import Session


@dataclass
class _Skipped:
    """The blobs that a run left out, so that its plan could fuse them away. The same feeds give them when asked."""

    session: Session
    feeds: dict[str, np.ndarray]
    value_names: dict[str, str]
    wanted: dict[str, None]
    """The net's own list of the blobs that each run computes. A blob that is asked for once joins it."""
    arrays: dict[str, np.ndarray] = field(default_factory=dict)

    def compute(self, blob: str) -> np.ndarray:
        self.wanted[blob] = None
        self.arrays = self.arrays or _results(self.session, self.feeds, self.value_names)
        return self.arrays[blob]


def _results(session: Session, feeds: Mapping[str, Any], value_names: Mapping[str, str]) -> dict[str, np.ndarray]:
    arrays = [np.asarray(array) for array in session.run(list(value_names.values()), feeds)]
    for array in arrays:
        array.flags.writeable = False
    return dict(zip(value_names, arrays))


class Blobs:
    """Arrays by name. None of them is ever written to, so plans may keep them."""

    def __init__(self) -> None:
        self.stored: dict[str, np.ndarray | _Skipped] = {}

    def feed(self, blob: str, data: Any) -> None:
        try:
            self.stored[blob] = frozen_array(np.array(data))
        except (Error, TypeError, ValueError) as error:
            raise Error(f"the blob {blob!r} cannot hold this {type(data).__name__}: {error}") from None

    def require(self, blobs: Iterable[str]) -> None:
        if missing := [blob for blob in blobs if blob not in self.stored]:
            others = f", nor {len(missing) - 1} more that are needed" * (len(missing) > 1)
            raise Error(f"the workspace has no blob {missing[0]!r}{others}.{did_you_mean(missing[0], self.stored)}")

    def fetch(self, blob: str) -> np.ndarray:
        self.require([blob])
        held = self.stored[blob]
        return held.compute(blob) if isinstance(held, _Skipped) else held


class Runner:
    """A net with its plan. The plan lasts until an input's rank or dtype changes, or a weight's shape does.

    Weights that the net only reads are planned as constants, and so are packed once, until one of them changes.
    """

    def __init__(self, net: Any, runs_once: bool = False) -> None:
        self.net = NetDef()
        self.net.CopyFrom(net)
        self.needed = needed_blobs(net)
        self._runs_once = runs_once
        self._written = dict.fromkeys(blob for op in net.op for blob in op.output)
        for blob in net.external_output:
            if blob not in self._written and blob not in net.external_input:
                raise Error(f"the net lists the output {blob!r}, which no operator writes")
        results = {*net.external_output, *unread_results(net), *self.needed}
        self._wanted = {blob: None for blob in self._written if runs_once or blob in results}
        self._fixed = {blob for blob, use in self.needed.items() if use.is_weight and blob not in self._written}
        self._constants: dict[str, np.ndarray] = {}
        self._signature: list[Any] | None = None

    def run(self, blobs: Blobs) -> None:
        blobs.require(self.needed)
        if not self._written:
            return
        arrays = {blob: blobs.fetch(blob) for blob in self.needed}
        if any(arrays[blob] is not constant for blob, constant in self._constants.items()):
            self._fixed, self._signature = set(), None
        signature = [(x.dtype, x.shape if self.needed[blob].is_weight else x.ndim) for blob, x in arrays.items()]
        if signature != self._signature:
            self._plan(arrays)
            self._signature = signature
        feeds = {blob: x for blob, x in arrays.items() if blob not in self._constants}
        results = _results(self._session, feeds, {blob: self._value_names[blob] for blob in self._wanted})
        rest = {blob: name for blob, name in self._value_names.items() if blob not in results}
        blobs.stored.update(dict.fromkeys(rest, _Skipped(self._session, feeds, rest, self._wanted)))
        blobs.stored.update(results)

    def _plan(self, arrays: Mapping[str, np.ndarray]) -> None:
        translator = Translator(self.net)
        b = translator.b
        for blob, x in arrays.items():
            if blob in self._fixed:
                translator.blobs[blob] = b.constant(x, blob)
            else:
                is_exact = self._runs_once or self.needed[blob].is_weight
                translator.blobs[blob] = b.input(blob, x.dtype, x.shape if is_exact else [None] * x.ndim)
        translator.translate()
        if any(node.is_random for node in b.nodes):  # a second run would draw other numbers
            self._wanted.update(self._written)
        graph = b.finish(translator.values(list(self._wanted)), prune=False)
        # Generating code costs more than it saves in a single run.
        self._session = Session(graph, kernels="numpy" if self._runs_once else "auto")
        self._constants = {blob: arrays[blob] for blob in self._fixed}
        self._value_names = {blob: translator.blobs[blob].name for blob in self._written}
