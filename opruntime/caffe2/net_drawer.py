"""Pictures of nets, as `caffe2.python.net_drawer` draws them. Images need Graphviz's `dot` program, but not pydot."""

import collections
import functools
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from opruntime.caffe2 import core
from opruntime.caffe2._errors import NetValueError
from opruntime.ir import dot

__all__ = ["GetPydotGraph", "GetPydotGraphMinimal"]

_OPERATOR = 'shape=box style=filled fillcolor="#cfe8d5"'


class Drawing:
    """The part of `pydot.Dot` that gives pictures: `to_string`, `create_png`, `write_svg` and so on for any format."""

    def __init__(self, name: str | None, rankdir: str, lines: Iterable[str]) -> None:
        if rankdir not in ("LR", "RL", "TB", "BT"):
            raise NetValueError(f"rankdir must be LR, RL, TB or BT, not {rankdir!r}")
        body = "".join(f"  {line};\n" for line in (f"rankdir={rankdir}", *lines))
        self._source = f"digraph {dot.label([name or 'net'])} {{\n{body}}}\n"

    def to_string(self) -> str:
        return self._source

    def create(self, format: str = "png") -> bytes:
        return self._source.encode() if format == "raw" else dot.render_source(self._source, format)

    def write(self, path: str | os.PathLike[str], format: str = "raw") -> None:
        Path(path).write_bytes(self.create(format))

    def __getattr__(self, name: str) -> Callable[..., Any]:
        verb, _, image_format = name.partition("_")
        if verb not in ("create", "write") or not image_format:
            raise AttributeError(name)
        return functools.partial(getattr(self, verb), format=image_format)


def _operators(operators_or_net: Any) -> list[Any]:
    return list(operators_or_net if isinstance(operators_or_net, Iterable) else core.net_def(operators_or_net).op)


def _box(position: int, op: Any) -> str:
    return f"op{position} [label={dot.label([op.name, f'{op.type} (op#{position})'])} {_OPERATOR}]"


def GetPydotGraph(operators_or_net: Any, name: str | None = None, rankdir: str = "LR") -> Drawing:
    """Operators and blobs, with a vertex for each time that a blob is written."""
    lines, newest = list[str](), dict[str, str]()

    def add_blob(blob: str) -> str:
        newest[blob] = f"blob{len(lines)}"
        lines.append(f"{newest[blob]} [label={dot.label([blob])} shape=octagon]")
        return newest[blob]

    for position, op in enumerate(_operators(operators_or_net)):
        lines.append(_box(position, op))
        lines.extend([f"{newest.get(blob) or add_blob(blob)} -> op{position}" for blob in op.input])
        lines.extend([f"op{position} -> {add_blob(blob)}" for blob in op.output])
    return Drawing(name, rankdir, lines)


def GetPydotGraphMinimal(
    operators_or_net: Any, name: str | None = None, rankdir: str = "LR", minimal_dependency: bool = False
) -> Drawing:
    """Operators alone. `minimal_dependency` leaves out each edge that a longer path implies."""
    lines, writers, ancestors = [], dict[str, int](), collections.defaultdict[int, set[int]](set)
    for position, op in enumerate(_operators(operators_or_net)):
        parents = {writers[blob] for blob in op.input if blob in writers}
        implied = set[int]().union(*(ancestors[parent] for parent in parents)) if minimal_dependency else set()
        lines += [_box(position, op), *(f"op{parent} -> op{position}" for parent in sorted(parents - implied))]
        ancestors[position] = parents | implied
        writers.update(dict.fromkeys(op.output, position))
    return Drawing(name, rankdir, lines)
