"""Running a net on a workspace's blobs, through Sessions that are kept from run to run."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from opruntime.caffe2 import _host
from opruntime.caffe2._blobs import Blobs, Skipped, run_for_blobs
from opruntime.errors import Error
from opruntime.formats.caffe2.interface import needed_blobs, unread_results
from opruntime.formats.caffe2.messages import NetDef
from opruntime.formats.caffe2.translator import Translator, blaming
from opruntime.runtime import Session


class Runner:
    """A net as its steps: graphs and, between them, the operators that no graph can hold."""

    def __init__(self, net: Any, runs_once: bool = False) -> None:
        self.net = NetDef()
        self.net.CopyFrom(net)
        self.needed = needed_blobs(net)
        written = {blob for op in net.op for blob in op.output}
        for blob in net.external_output:
            if blob not in written and blob not in net.external_input:
                raise Error(f"the net lists the output {blob!r}, which no operator writes")
        self._runs = 0
        self._steps: list[_Part | int] = []
        """An int is the position of a host operator."""
        for is_host, group in itertools.groupby(range(len(net.op)), lambda i: net.op[i].type in _host.OPERATORS):
            positions = list(group)
            self._steps += positions if is_host else [_Part(self.net, positions[0], positions[-1] + 1, runs_once)]

    def run(self, blobs: Blobs) -> None:
        blobs.require(self.needed)
        for step in self._steps:
            if isinstance(step, _Part):
                step.run(blobs)
            else:
                with blaming(step, op := self.net.op[step]):
                    _host.OPERATORS[op.type](op, blobs, self._runs)
        self._runs += 1


class _Part:
    """Some of a net's operators with their plan. It lasts until an input changes rank or dtype, or a weight shape.

    Weights that they only read are planned as constants, and so are packed once, until one of them changes.
    """

    def __init__(self, whole: Any, start: int, stop: int, runs_once: bool) -> None:
        net = whole
        if stop - start < len(whole.op):
            net = NetDef(name=whole.name, op=whole.op[start:stop], device_option=whole.device_option)
            net.external_output.extend([*whole.external_output, *(blob for op in whole.op[stop:] for blob in op.input)])
        self.net, self.needed, self._start, self._runs_once = net, needed_blobs(net), start, runs_once
        self._written = dict.fromkeys(blob for op in net.op for blob in op.output)
        results = {*net.external_output, *unread_results(net), *self.needed}
        self._wanted = {blob: None for blob in self._written if runs_once or blob in results}
        self._fixed = {blob for blob, use in self.needed.items() if use.is_weight and blob not in self._written}
        self._constants: dict[str, np.ndarray] = {}
        self._signature: list[Any] | None = None

    def run(self, blobs: Blobs) -> None:
        arrays = {blob: blobs.fetch(blob) for blob in self.needed}
        if any(arrays[blob] is not constant for blob, constant in self._constants.items()):
            self._fixed, self._signature = set(), None
        signature = [(x.dtype, x.shape if self.needed[blob].is_weight else x.ndim) for blob, x in arrays.items()]
        if signature != self._signature:
            self._plan(arrays)
            self._signature = signature
        feeds = {blob: x for blob, x in arrays.items() if blob not in self._constants}
        results = run_for_blobs(self._session, feeds, {blob: self._value_names[blob] for blob in self._wanted})
        rest = {blob: name for blob, name in self._value_names.items() if blob not in results}
        blobs.stored.update(dict.fromkeys(rest, Skipped(self._session, feeds, rest, self._wanted)))
        blobs.stored.update(results)

    def _plan(self, arrays: Mapping[str, np.ndarray]) -> None:
        translator = Translator(self.net, self._start)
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
