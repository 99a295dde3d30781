"""Giving every operator its newest meaning on import. Each module holds the rules of some families."""

from opruntime.formats.onnx.upgrades import arithmetic, control, images, layers, leniency, movement, retired  # noqa: F401
from opruntime.formats.onnx.upgrades.table import Call, is_translated

__all__ = ["Call", "is_translated"]
