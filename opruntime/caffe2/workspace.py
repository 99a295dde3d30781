"""Holding blobs and running nets, as `caffe2.python.workspace` does."""

import os
import types
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from opruntime.caffe2 import _blobs, _host, _running, core
from opruntime.caffe2._errors import as_runtime_errors
from opruntime.caffe2.core import GlobalInit
from opruntime.errors import Error, did_you_mean
from opruntime.formats.caffe2.arguments import DTYPES, dtype_of
from opruntime.formats.caffe2.importer import check_roles, data_blobs
from opruntime.formats.caffe2.interface import needed_blobs, unread_results
from opruntime.formats.caffe2.messages import NetDef, OperatorDef
from opruntime.formats.caffe2.translator import Translator
from opruntime.ir import TensorType

__all__ = [
    "Blobs",
    "C",
    "CreateNet",
    "CurrentWorkspace",
    "FeedBlob",
    "FetchBlob",
    "FetchBlobs",
    "GlobalInit",
    "HasBlob",
    "InferShapesAndTypes",
    "Predictor",
    "ResetWorkspace",
    "RunNet",
    "RunNetOnce",
    "RunOperatorOnce",
    "RunOperatorsOnce",
    "RunPlan",
    "SwitchWorkspace",
    "blobs",
    "has_gpu_support",
]


@dataclass
class _Workspace:
    blobs: _blobs.Blobs = field(default_factory=_blobs.Blobs)
    nets: dict[str, _running.Runner] = field(default_factory=dict)


_workspaces = {"default": _Workspace()}
_current = "default"


class _BlobDict(MutableMapping[str, np.ndarray]):
    """The current workspace as a dict."""

    def __getitem__(self, name: str) -> np.ndarray:
        return FetchBlob(name)

    def __setitem__(self, name: str, array: Any) -> None:
        FeedBlob(name, array)

    def __delitem__(self, name: str) -> None:
        del _workspaces[_current].blobs.stored[name]

    def __contains__(self, name: Any) -> bool:
        return HasBlob(name)

    def __iter__(self) -> Iterator[str]:
        return iter(Blobs())

    def __len__(self) -> int:
        return len(Blobs())


blobs = _BlobDict()
has_gpu_support = False


def CurrentWorkspace() -> str:
    return _current


@as_runtime_errors()
def SwitchWorkspace(name: str, create_if_missing: bool = False) -> None:
    global _current
    if name not in _workspaces and not create_if_missing:
        raise Error(f"there is no workspace {name!r}; pass create_if_missing=True to make it")
    _workspaces.setdefault(name, _Workspace())
    _current = name


def ResetWorkspace(root_folder: str | os.PathLike[str] | None = None) -> bool:
    """Drop the current workspace's blobs and nets. `root_folder` is where Print and Summarize log from now on."""
    folder = _workspaces[_current].blobs.folder if root_folder is None else Path(root_folder)
    if root_folder is not None:
        folder.mkdir(parents=True, exist_ok=True)
    _workspaces[_current] = _Workspace(_blobs.Blobs(folder))
    return True


def Blobs() -> list[str]:
    return sorted(_workspaces[_current].blobs.stored)


def HasBlob(name: str) -> bool:
    return name in _workspaces[_current].blobs.stored


@as_runtime_errors()
def FeedBlob(name: str, arr: Any, device_option: Any = None) -> bool:
    """Store a copy of the array, in its own dtype."""
    _workspaces[_current].blobs.feed(str(name), arr)
    return True


@as_runtime_errors()
def FetchBlob(name: str) -> np.ndarray:
    """A copy of the blob."""
    return _workspaces[_current].blobs.fetch(str(name)).copy()


def FetchBlobs(names: Iterable[str]) -> list[np.ndarray]:
    return [FetchBlob(name) for name in names]


def RunOperatorOnce(operator: Any) -> bool:
    return RunOperatorsOnce([operator])


@as_runtime_errors()
def RunOperatorsOnce(operators: Iterable[Any]) -> bool:
    operators = list(operators)
    if not all(isinstance(op, OperatorDef) for op in operators):
        raise Error("an operator is an OperatorDef, such as core.CreateOperator returns")
    return RunNetOnce(NetDef(op=operators))


@as_runtime_errors()
def RunNetOnce(net: Any) -> bool:
    _running.Runner(core.net_def(net), runs_once=True).run(_workspaces[_current].blobs)
    return True


@as_runtime_errors()
def CreateNet(net: Any, overwrite: bool = False) -> bool:
    """Keep the net as it is now, for RunNet. The blobs that it reads must exist."""
    workspace, proto = _workspaces[_current], core.net_def(net)
    if proto.name in workspace.nets and not overwrite:
        raise Error(f"the workspace already has a net {proto.name!r}; pass overwrite=True to replace it")
    runner = _running.Runner(proto)
    workspace.blobs.require(runner.needed)
    workspace.nets[proto.name] = runner
    return True


@as_runtime_errors()
def RunNet(name: Any, num_iter: int = 1) -> bool:
    """Run a created net, given itself or its name."""
    workspace = _workspaces[_current]
    name = name.name if isinstance(name, NetDef) else str(name)
    if name not in workspace.nets:
        raise Error(f"the workspace has no net {name!r}; call CreateNet first.{did_you_mean(name, workspace.nets)}")
    for _ in range(num_iter):
        workspace.nets[name].run(workspace.blobs)
    return True


def RunPlan(plan: core.Plan) -> bool:
    return all(map(RunNetOnce, plan.nets))


class _OwnWorkspace(_host.WorkspaceView):
    """A workspace apart from the named ones."""

    def __init__(self) -> None:
        super().__init__(_blobs.Blobs())

    @as_runtime_errors()
    def run(self, plan_or_net: Any) -> None:
        for net in plan_or_net.nets if isinstance(plan_or_net, core.Plan) else [plan_or_net]:
            _running.Runner(core.net_def(net), runs_once=True).run(self._blobs)


C = types.SimpleNamespace(Workspace=_OwnWorkspace)


class Predictor:
    """A predict net and its weights, in a workspace of their own. Each net is bytes, a NetDef, a Net or a path."""

    @as_runtime_errors()
    def __init__(self, init_net: Any, predict_net: Any) -> None:
        init, net = core.net_def(init_net), core.net_def(predict_net)
        check_roles(net, init)
        self._blobs, self._runner = _blobs.Blobs(), _running.Runner(net)
        _running.Runner(init, runs_once=True).run(self._blobs)
        filled = {blob: self._blobs.fetch(blob) for blob in self._blobs.stored}
        self._data = data_blobs(net, self._runner.needed, filled, {})
        self._outputs = list(net.external_output) or unread_results(net)

    @as_runtime_errors()
    def run(self, inputs: Sequence[Any] | Mapping[str, Any]) -> list[np.ndarray]:
        """The external outputs. A list binds to the data inputs, wherever the net lists them."""
        if not isinstance(inputs, Mapping):
            if isinstance(inputs, np.ndarray) or len(inputs) != len(self._data):
                raise Error(f"run takes a dict, or a list with one array for each of {self._data}")
            inputs = dict(zip(self._data, inputs))
        for blob, data in inputs.items():
            if blob not in self._runner.needed and blob not in self._runner.net.external_input:
                raise Error(f"the net has no input {blob!r}; its data inputs are {self._data}")
            self._blobs.feed(blob, data)
        self._runner.run(self._blobs)
        return [self._blobs.fetch(blob).copy() for blob in self._outputs]


@as_runtime_errors()
def InferShapesAndTypes(
    nets: Iterable[Any],
    blob_dimensions: Mapping[str, Sequence[int]] | None = None,
    blob_types: Mapping[str, int] | None = None,
) -> tuple[dict[str, list[int]], dict[str, int]]:
    """Each blob's sizes and DataType after the nets, leaving out those that cannot be told.

    Without `blob_dimensions`, it starts from the blobs in the workspace.
    """
    net = NetDef(op=[op for net in nets for op in core.net_def(net).op])
    translator, uses, held = Translator(net), needed_blobs(net), _workspaces[_current].blobs
    if blob_dimensions is None:
        given = {blob: TensorType(held.fetch(blob).dtype, held.fetch(blob).shape) for blob in held.stored}
    else:
        dtypes = {blob: use.dtype for blob, use in uses.items()}
        dtypes.update((blob, dtype_of(data_type)) for blob, data_type in (blob_types or {}).items())
        given = {str(blob): TensorType(dtypes.get(blob, np.float32), sizes) for blob, sizes in blob_dimensions.items()}
    translator.blobs.update((blob, translator.b.input(blob, type_)) for blob, type_ in given.items())
    for position, op in enumerate(net.op):
        try:
            translator.translate_operator(position)
        except Error:
            for blob in op.output:
                translator.blobs.pop(blob, None)

    data_types = {dtype: number for number, dtype in DTYPES.items()}
    shapes: dict[str, Any] = {
        blob: list(value.dims)
        for blob, value in translator.blobs.items()
        if value.has_rank and value.dtype in data_types and all(isinstance(size, int) for size in value.dims)
    }
    return shapes, {blob: data_types[translator.blobs[blob].dtype] for blob in shapes}
