"""How a standard node is written in a given opset, if that opset can say what the node means."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from opruntime.errors import Error
from opruntime.formats.onnx import opsets
from opruntime.formats.onnx.upgrades.arithmetic import AXES_BECAME_AN_INPUT_IN_18, FIRST_HAMMING_COEFFICIENTS
from opruntime.ir import Builder, Node, Value, dims, shapes, types


@dataclass
class WrittenNode:
    """A node's inputs and attributes as a file has them."""

    inputs: list[Any]
    attrs: dict[str, Any]

    def input(self, position: int) -> Any:
        return self.inputs[position] if position < len(self.inputs) else None

    def take_constant(self, position: int, what: str) -> np.ndarray | None:
        """Remove an optional input that is to become an attribute, and give its data."""
        if (value := self.input(position)) is None:
            return None
        _require(value.const is not None, f"{what} that only a run can tell")
        self.inputs[position] = None
        return value.const


Downgrade: TypeAlias = Callable[[WrittenNode], None]
_rules: dict[str, list[tuple[int, Downgrade]]] = {}
# ONNX's checker fails to fill in these defaults, the second in its older releases.
_ALWAYS_WRITTEN = {("MeanVarianceNormalization", "axes"), ("STFT", "onesided")}


def write(node: Node, opset: int, inputs: Sequence[Value | None] | None = None) -> WrittenNode:
    """The node in that opset of its domain. If it cannot be written there, an Error says what the opset lacks."""
    version = opsets.version(node.op.domain, node.op.name, opset)
    if version is None or version.deprecated:
        raise Error("has no such operator")
    written = as_it_is(node, inputs)
    for before, rule in _rules.get(node.op.name, ()):
        if opset < before:
            rule(written)
    while len(written.inputs) > version.schema.min_inputs and written.inputs[-1] is None:
        written.inputs.pop()
    for name, value in list(written.attrs.items()):
        known = name in version.attribute_types
        default = version.defaults.get(name) if known else node.op.schema.attributes[name].default
        if not isinstance(value, np.ndarray) and value == default and (node.op.name, name) not in _ALWAYS_WRITTEN:
            del written.attrs[name]
        else:
            _require(known, f"attribute {name}")
    _check_types(version, written.inputs, node.outputs)
    return written


def fits(node: Node, opset: int, inputs: Sequence[Value | None] | None = None) -> bool:
    try:
        write(node, opset, inputs)
    except Error:
        return False
    return True


def as_it_is(node: Node, inputs: Sequence[Value | None] | None = None) -> WrittenNode:
    """The node less what no file holds: its subgraphs' captures, and what was derived from them."""
    given, formal = list(node.inputs if inputs is None else inputs), node.op.schema.attributes
    attrs = {name: value for name, value in node.attrs.items() if value is not None and formal[name].kind != "object"}
    captures = attrs.pop("captures", 0) if node.subgraphs else 0
    return WrittenNode(given[: len(given) - captures], attrs)


def _check_types(version: opsets.Version, inputs: Sequence[Value | None], outputs: Sequence[Value]) -> None:
    try:
        version.schema.check_inputs(inputs)
    except Error as error:
        raise Error(f"does not take these inputs: {error}") from None
    formal = version.schema.outputs
    _require(len(outputs) <= len(formal) or version.has_variadic_outputs, f"output {len(outputs) - 1}")
    for position, value in enumerate(outputs):
        allowed = formal[min(position, len(formal) - 1)].allowed
        _require(allowed is None or value.type.onnx_name in allowed, f"output of type {value.type.onnx_name}")


def _require(condition: object, feature: str) -> None:
    if not condition:
        raise Error(f"has no {feature}")


def _downgrade(*names: str, before: int) -> Callable[[Downgrade], Downgrade]:
    """Register a rule for the opsets before the given one. Changes that the signature shows need none."""

    def add(rule: Downgrade) -> Downgrade:
        for name in names:
            _rules.setdefault(name, []).append((before, rule))
        return rule

    return add


@_downgrade(*AXES_BECAME_AN_INPUT_IN_18, "ReduceSum", "Squeeze", "Unsqueeze", "TopK", before=opsets.NEWEST[""] + 1)
def _one_number_as_a_list(node: WrittenNode) -> None:
    """The Builder takes a bare number for the axes or for K, which no opset does."""
    if (value := node.input(1)) is not None and value.const is not None and value.const.ndim == 0:
        node.inputs[1] = Builder().constant(value.const.reshape(1))


# Inputs that were attributes


@_downgrade(*AXES_BECAME_AN_INPUT_IN_18, before=18)
@_downgrade("ReduceSum", before=13)
def _reduction_axes(node: WrittenNode) -> None:
    if (axes := node.take_constant(1, "axes")) is not None and axes.size:
        node.attrs.update(axes=axes.ravel().tolist(), noop_with_empty_axes=0)


@_downgrade("Squeeze", "Unsqueeze", before=13)
def _unit_axes(node: WrittenNode) -> None:
    if (axes := node.take_constant(1, "axes")) is not None:
        _require(axes.size, "empty list of axes")
        node.attrs["axes"] = axes.ravel().tolist()


@_downgrade("Split", before=13)
def _split_lengths(node: WrittenNode) -> None:
    if (lengths := node.take_constant(1, "lengths")) is not None:
        node.attrs["split"] = lengths.tolist()


@_downgrade("DFT", before=20)
def _transform_axis(node: WrittenNode) -> None:
    axis = node.take_constant(2, "axis")
    node.attrs["axis"] = shapes.axis_index(-2 if axis is None else axis.item(), node.inputs[0].rank)


@_downgrade("Dropout", before=12)
def _dropout_ratio(node: WrittenNode) -> None:
    _require(not node.take_constant(2, "training mode"), "training mode")
    node.attrs.pop("seed", None)
    del node.inputs[1:]


@_downgrade("Resize", before=13)
def _required_but_empty(node: WrittenNode) -> None:
    node.inputs[1:3] = [node.input(i) or Builder().constant(np.zeros(0, np.float32)) for i in (1, 2)]


# Attributes that came later, where they change nothing


@_downgrade("Split", before=18)
def _equal_parts(node: WrittenNode) -> None:
    if (parts := node.attrs.pop("num_outputs", None)) is not None:
        x = node.inputs[0]
        _require(x.dims[node.attrs["axis"]] % parts == 0, "split into parts that may be unequal")


@_downgrade("Reshape", before=14)
def _zeros_in_the_shape(node: WrittenNode) -> None:
    sizes = node.inputs[1].items
    if sizes is not None and all(dims.differ(size, 0) for size in sizes):
        node.attrs["allowzero"] = 0


@_downgrade("AveragePool", before=19)
@_downgrade("LpPool", before=18)
def _no_dilation(node: WrittenNode) -> None:
    if set(node.attrs.get("dilations", ())) == {1}:
        del node.attrs["dilations"]


# Changes of meaning


@_downgrade("Softmax", "LogSoftmax", "Hardmax", before=13)
def _last_axis_only(node: WrittenNode) -> None:
    axis = node.attrs["axis"]
    _require(axis == -1 or axis == node.inputs[0].rank - 1, "form along one axis that is not the last")


@_downgrade("GridSample", before=20)
def _interpolation_names(node: WrittenNode) -> None:
    _require(node.inputs[0].rank == 4, "sampling in other than two dimensions")
    if node.attrs["mode"] != "nearest":
        node.attrs["mode"] = f"bi{node.attrs['mode']}"


@_downgrade("RoiAlign", before=16)
def _unshifted_regions(node: WrittenNode) -> None:
    _require(node.attrs.pop("coordinate_transformation_mode") == "output_half_pixel", "half_pixel mode")


@_downgrade("HammingWindow", before=29)
def _fixed_coefficients(node: WrittenNode) -> None:
    for name, fixed in FIRST_HAMMING_COEFFICIENTS.items():
        _require(math.isclose(node.attrs.pop(name), fixed, rel_tol=1e-7), f"attribute {name}")


@_downgrade("Pad", before=19)
def _no_wrapping(node: WrittenNode) -> None:
    _require(node.attrs["mode"] != "wrap", "wrap mode")


@_downgrade("Resize", before=19)
def _no_symmetric_mode(node: WrittenNode) -> None:
    _require(node.attrs["coordinate_transformation_mode"] != "half_pixel_symmetric", "half_pixel_symmetric mode")


@_downgrade("ScatterElements", "ScatterND", before=18)
def _no_extremes(node: WrittenNode) -> None:
    _require(node.attrs["reduction"] not in ("max", "min"), f"reduction {node.attrs['reduction']!r}")


@_downgrade("ScatterElements", "ScatterND", before=29)
def _earlier_reductions(node: WrittenNode) -> None:
    reduction = node.attrs["reduction"]
    _require(reduction in ("none", "add", "mul", "max", "min"), f"reduction {reduction!r}")


@_downgrade("Mod", before=28)
def _floats_truncate(node: WrittenNode) -> None:
    _require(node.attrs["fmod"] or not types.is_float(node.inputs[0].dtype), "floored remainder of floats")


@_downgrade("Gemm", before=29)
def _matrices_only(node: WrittenNode) -> None:
    _require(node.inputs[0].rank == 2, "form for an A that is not a matrix")


@_downgrade("QuantizeLinear", "DequantizeLinear", before=13)
def _one_scale(node: WrittenNode) -> None:
    _require(dims.product(node.inputs[1].dims) == 1, "scale for each channel")
    del node.attrs["axis"]


@_downgrade("Attention", before=24)
def _full_masks_only(node: WrittenNode) -> None:
    _require(node.input(3) is None, "padding of a mask that is shorter than the keys")
