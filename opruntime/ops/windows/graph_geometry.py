"""What the gradients and exports of window operators share: window geometry as values of a graph."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from opruntime.ir import Attribute, Builder, Dim, Value, dims
from opruntime.kernels import geometry
from opruntime.kernels.geometry import Window
from opruntime.ops.common import ORDER, computed_size, entries, int_vector, size_of

Amount = int | Value
"""A size: an int where it is known, else an int64 vector of one entry."""

TO_THE_END = np.iinfo(np.int64).max

SLIDING = {
    "strides": Attribute("ints"),
    "dilations": Attribute("ints"),
    "pads": Attribute("ints"),
    "auto_pad": Attribute("string", "NOTSET"),
    "order": ORDER,
}
OVERHANG = {"overhang": Attribute("int", 0)}
POOLING = {"kernel_shape": Attribute("ints", required=True), **SLIDING, "ceil_mode": Attribute("int", 0), **OVERHANG}


def _axes_from_back(count: int, order: str) -> range:
    """The `count` spatial axes, as negative numbers."""
    return range(-count - 1, -1) if order == "NHWC" else range(-count, 0)


def last_sizes(b: Builder, x: Value, count: int, order: str = "NCHW") -> list[Amount]:
    """The lengths of x's `count` spatial axes. They are counted from the back, so x's rank may be unknown."""
    axes = _axes_from_back(count, order)
    return [size_of(b, x, axis) if x.has_rank else b.Gather(b.Shape(x), [axis]) for axis in axes]


def last_entries(b: Builder, shape: Value, count: int, order: str = "NCHW") -> list[Amount]:
    """`last_sizes` of a tensor whose shape this vector holds."""
    known = entries(shape)
    sizes: list[Amount] = []
    for axis in _axes_from_back(count, order):
        size = known[axis] if known else None
        sizes.append(size if isinstance(size, int) else b.Gather(shape, [axis]))
    return sizes


def run_time_windows(
    b: Builder,
    lengths: Sequence[Amount],
    sizes: Sequence[Amount],
    attributes: Mapping[str, Any],
    rule: Callable[..., Sequence[Window]] = geometry.windows,
) -> list[Window]:
    """The windows that `rule` gives, with each field that only a run can tell as a value that computes it."""
    values: dict[Dim, Value] = {}

    def symbolic(amount: Amount) -> Dim:
        if not isinstance(amount, Value):
            return amount
        size = dims.unknown()
        values[size] = amount
        return size

    compute = functools.cache(lambda size: computed_size(b, size, values.get))
    found = rule(list(map(symbolic, lengths)), **{**attributes, "kernel_shape": list(map(symbolic, sizes))})
    fields = [field.name for field in dataclasses.fields(Window)]
    return [Window(*(compute(getattr(window, name)) for name in fields)) for window in found]  # type: ignore[arg-type]


def pool_windows(b: Builder, x: Value, attributes: Mapping[str, Any]) -> list[Window]:
    sizes = attributes["kernel_shape"]
    lengths = last_sizes(b, x, len(sizes), attributes["order"])
    return run_time_windows(b, lengths, sizes, attributes)


def shape_with(b: Builder, x: Value, axis: int, length: Amount) -> Value:
    """x's shape with another length on an axis that is counted from the back."""
    after = [b.Shape(x, start=axis + 1)] if axis < -1 else []
    return int_vector(b, [b.Shape(x, end=axis), length, *after])


def all_known(*sizes: Amount) -> bool:
    return not any(isinstance(size, Value) for size in sizes)


def slice_axis(b: Builder, x: Value, axis: int, start: Amount, stop: Amount = TO_THE_END, step: int = 1) -> Value:
    if (start, stop, step) == (0, TO_THE_END, 1):
        return x
    return b.Slice(x, int_vector(b, [start]), int_vector(b, [stop]), [axis], [step])


def pad_last_axes(
    b: Builder, x: Value, begins: Sequence[Amount], ends: Sequence[Amount], fill: Any = None, order: str = "NCHW"
) -> Value:
    """x with constant padding on its spatial axes."""
    if all(amount == 0 for amount in (*begins, *ends)):
        return x
    axes = list(_axes_from_back(len(begins), order))
    return b.Pad(x, int_vector(b, [*begins, *ends]), None if fill is None else np.array(fill, x.dtype), axes)


def covering_ends(windows: Sequence[Window], attributes: Mapping[str, Any]) -> list[Amount]:
    """End pads under which unpadded windows that round down are exactly these windows."""
    if not attributes.get("ceil_mode") or attributes["auto_pad"] not in ("NOTSET", ""):
        return [_end_with_overhang(window) if attributes.get("overhang") else window.end for window in windows]
    return [
        max(window.reach, 0)
        if all_known(window.length)
        else geometry.ceil_mode_end(window.span, window.stride, window.end)
        for window in windows
    ]


def _end_with_overhang(window: Window) -> Amount:
    reach = window.reach
    return reach.builder.Max(reach, window.end) if isinstance(reach, Value) else max(reach, window.end)


def counting(b: Builder, count: Amount) -> Value:
    """0, 1, ... up to `count`."""
    return b.Range(np.int64(0), b.Squeeze(count, [0]) if isinstance(count, Value) else count, 1)


def tap_cells(b: Builder, window: Window) -> Value:
    """[tap, output]: the cell of the padded axis that each tap of each window reads."""
    return b.Unsqueeze(counting(b, window.size) * window.dilation, [1]) + counting(b, window.count) * window.stride


def patches(b: Builder, x: Value, windows: Sequence[Window], fill: Any = None) -> Value:
    """What the windows read of NCHW images, as [image, channel, *taps, *outputs]."""
    rank = len(windows)
    x = pad_last_axes(b, x, [w.begin for w in windows], [w.end + w.stride - 1 for w in windows], fill)
    for axis, window in reversed(list(enumerate(windows, start=2))):
        x = b.Gather(x, tap_cells(b, window), axis=axis)
    return b.Transpose(x, perm=[0, 1, *range(2, 2 * rank + 2, 2), *range(3, 2 * rank + 2, 2)])


def flat(b: Builder, x: Value) -> Value:
    return b.Reshape(x, b.Unsqueeze(b.Size(x), [0]), allowzero=1)


def _is_unbatched(x: Value, spatial_rank: int) -> bool:
    return x.has_rank and x.rank == spatial_rank + 1


def to_standard_layout(b: Builder, x: Value, spatial_rank: int, order: str) -> Value:
    """x as the batch of NCHW images that ONNX's operators take."""
    if _is_unbatched(x, spatial_rank):
        x = b.Unsqueeze(x, [0])
    return b.Transpose(x, perm=geometry.to_channels_first(spatial_rank + 2)) if order == "NHWC" else x


def from_standard_layout(b: Builder, y: Value, like: Value, spatial_rank: int, order: str) -> Value:
    """Undo on y what `to_standard_layout` did to `like`."""
    if order == "NHWC":
        y = b.Transpose(y, perm=geometry.to_channels_last(spatial_rank + 2))
    return b.Squeeze(y, [0]) if _is_unbatched(like, spatial_rank) else y


def portable_padding(windows: Sequence[Window], attributes: Mapping[str, Any]) -> dict[str, Any] | None:
    """`auto_pad` and `pads` that every runtime reads as these windows, or None if only a Pad node can say it.

    Runtimes disagree about SAME where there are dilations, or where the windows leave gaps.
    """
    auto_pad = attributes["auto_pad"]
    if auto_pad in ("NOTSET", ""):
        return {"auto_pad": "NOTSET", "pads": attributes["pads"] or None}
    if auto_pad == "VALID" or all(w.dilation == 1 and all_known(w.size) and w.size >= w.stride for w in windows):
        return {"auto_pad": auto_pad, "pads": None}
    pads = (*(window.begin for window in windows), *(window.end for window in windows))
    return {"auto_pad": "NOTSET", "pads": pads} if all_known(*pads) else None


def portable_pooling(windows: Sequence[Window], attributes: Mapping[str, Any]) -> dict[str, Any] | None:
    """The window attributes of an NCHW pool that every runtime reads as these windows, if there are any.

    ONNX Runtime refuses a pad as wide as the kernel. Before opset 22, ONNX's shape inference keeps the window that
    `ceil_mode` drops, so where one may be dropped the rounding is written as padding. So is an overhang that is known.
    One that only a run can tell is left to the runtime, as it was in the file that the pool came from.
    """
    padding = portable_padding(windows, attributes)
    if padding is None:
        return None
    ceil_mode = rounds_up = int(bool(attributes["ceil_mode"]) and attributes["auto_pad"] in ("NOTSET", ""))
    if ceil_mode and any(window.end + window.stride > window.span for window in windows):
        ceil_mode, padding["pads"] = 0, (*(window.begin for window in windows), *covering_ends(windows, attributes))
    if attributes["overhang"] and not rounds_up and not padding["auto_pad"].startswith("SAME"):
        ends = [_end_with_overhang(window) if all_known(window.length) else window.end for window in windows]
        if ends != [window.end for window in windows]:
            padding = {"auto_pad": "NOTSET", "pads": (*(window.begin for window in windows), *ends)}
    if any(pad >= window.size for pad, window in zip(padding["pads"] or (), [*windows, *windows])):
        return None
    return {
        **{name: attributes[name] for name in POOLING},
        **padding,
        "ceil_mode": ceil_mode,
        "overhang": 0,
        "order": "NCHW",
    }


def unchanged(portable: Mapping[str, Any], attributes: Mapping[str, Any]) -> bool:
    return all(attributes[name] == value for name, value in portable.items())
