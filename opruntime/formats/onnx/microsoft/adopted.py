"""Operators that ONNX has since adopted. Exporters wrote these for the opsets before that."""

from typing import Any

from opruntime.formats.onnx.microsoft.signature import translation
from opruntime.formats.onnx.upgrades import Call
from opruntime.ir import Builder, Value
from opruntime.ir.types import INT64
from opruntime.ops.common import cast


@translation("GridSample", like="GridSample")
def _grid_sample(b: Builder, X: Value, Grid: Value, *, mode: str = "bilinear", **attributes: Any) -> tuple[Value, ...]:
    return Call("", "GridSample", 16, [X, Grid], {"mode": mode, **attributes}, 1).build(b)


@translation("Trilu")
def _trilu(b: Builder, X: Value, k: Value | None, *, upper: int = 1) -> Value:
    return b.Trilu(X, k, upper=upper)


@translation("GatherND")
def _gather_nd(b: Builder, data: Value, indices: Value) -> Value:
    return b.GatherND(data, cast(b, indices, INT64))
