"""ONNX's test data folders, as the model zoo and ONNX Runtime write them: test_data_set_0/input_0.pb, and so on."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from opruntime.errors import Error
from opruntime.formats import files
from opruntime.ir import Graph, Value
from opruntime.tools.tensor_files import read_proto, required_inputs


@dataclass(frozen=True)
class Case:
    name: str
    feeds: dict[str, Any]
    expected: dict[str, Any] = field(default_factory=dict)


def data_sets(folder: Path) -> list[Path]:
    """The data sets in the folder, or the folder itself if it is one."""
    if not folder.is_dir():
        raise Error(f"{files.describe(folder)} is not a folder")
    candidates = [folder, *sorted(path for path in folder.iterdir() if path.is_dir())]
    return [path for path in candidates if (path / "input_0.pb").exists() or (path / "output_0.pb").exists()]


def read_case(graph: Graph, folder: Path) -> Case:
    inputs = required_inputs(graph) + [value for value in graph.inputs if value.name in graph.defaults]
    feeds = _read_numbered(graph, folder, "input", inputs)
    return Case(folder.resolve().name, feeds, _read_numbered(graph, folder, "output", graph.outputs))


def _read_numbered(graph: Graph, folder: Path, stem: str, values: Sequence[Value]) -> dict[str, Any]:
    """A file is for the value whose name it holds or, failing that, for the one in its position."""
    found = {}
    paths = itertools.takewhile(Path.exists, (folder / f"{stem}_{position}.pb" for position in itertools.count()))
    for position, path in enumerate(paths):
        if not values:
            raise Error(f"the model has no {stem} for {files.describe(path)}")
        name, data = read_proto(path, values[min(position, len(values) - 1)].type)
        if name not in graph.values:
            if position >= len(values):
                raise Error(f"the model has no {stem} for {files.describe(path)}")
            name = values[position].name
        found[name] = data
    return found
