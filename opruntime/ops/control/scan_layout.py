"""How a Scan node arranges its inputs, and walks along them and its outputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from opruntime.errors import Error
from opruntime.ir import TensorType, Value, shapes
from opruntime.ops.control.bodies import split_at, split_captures


@dataclass(frozen=True)
class Walk:
    """How one scan input is read, or one scan output written."""

    axis: int = 0
    backwards: bool = False

    def reversed(self) -> "Walk":
        return Walk(self.axis, not self.backwards)


def read_walks(attributes: Mapping[str, Any], side: str, count: int) -> list[Walk]:
    axes, directions = (attributes[f"scan_{side}_{name}"] or (0,) * count for name in ("axes", "directions"))
    if len(axes) != count or len(directions) != count:
        raise Error(f"scan_{side}_axes and scan_{side}_directions need an entry for each of {count} scan {side}s")
    if not set(directions) <= {0, 1}:
        raise Error(f"scan_{side}_directions must hold 0 or 1, not {list(directions)}")
    return [Walk(axis, bool(direction)) for axis, direction in zip(axes, directions)]


def walk_attributes(side: str, walks: Sequence[Walk]) -> dict[str, Any]:
    return {
        f"scan_{side}_axes": [walk.axis for walk in walks] or None,
        f"scan_{side}_directions": [int(walk.backwards) for walk in walks] or None,
    }


def split_inputs(inputs: Sequence[Any], attributes: Mapping[str, Any]) -> tuple[Sequence[Any], ...]:
    """The states, the scanned tensors and the captures."""
    own, captured = split_captures(inputs, attributes["captures"])
    if not 1 <= attributes["num_scan_inputs"] <= len(own):
        raise Error(f"num_scan_inputs must be from 1 to {len(own)}, not {attributes['num_scan_inputs']}")
    return *split_at(own, len(own) - attributes["num_scan_inputs"]), captured


def row_type(x: Value, axis: int) -> TensorType:
    if not x.has_rank:
        return x.tensor_type
    axis = shapes.axis_index(axis, x.rank)
    return TensorType(x.dtype, x.dims[:axis] + x.dims[axis + 1 :])
