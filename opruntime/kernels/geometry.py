"""Window geometry, shared by padding, pooling, convolution and unfolding, in shape rules and in both kernel tiers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from opruntime.errors import Error
from opruntime.ir import assumptions, dims, shapes


@dataclass(frozen=True)
class Window:
    """A window sliding along one axis. Output o reads the cells o * stride - begin + j * dilation, for j < size.

    Sizes are ints in a kernel and may be symbolic in a shape rule or a plan.
    """

    length: Any
    size: Any
    stride: int
    dilation: int
    begin: Any
    end: Any
    count: Any
    """The output's length. With `ceil_mode` or `overhang`, the last window may run past `end`."""

    @property
    def span(self) -> Any:
        return (self.size - 1) * self.dilation + 1

    @property
    def reach(self) -> Any:
        """How far the last window runs past the input; negative where it leaves a tail uncovered."""
        return (self.count - 1) * self.stride + self.span - self.begin - self.length


def spatial_axes(rank: int, spatial_rank: int, order: str) -> tuple[int, ...]:
    """Where the spatial axes lie in an image, which may lack its batch axis."""
    if spatial_rank < 1 or rank - spatial_rank not in (1, 2):
        raise Error(f"an image with {spatial_rank} spatial axes has rank {spatial_rank + 2}, not {rank}")
    first = rank - spatial_rank - (order == "NHWC")
    return tuple(range(first, first + spatial_rank))


def channel_axis(rank: int, order: str) -> int:
    """Where the channel axis lies in a batch of images."""
    return rank - 1 if order == "NHWC" else 1


def with_lengths(shape: Sequence[Any], axes: Sequence[int], lengths: Sequence[Any]) -> tuple[Any, ...]:
    """The shape with new lengths on these neighbouring axes."""
    return (*shape[: axes[0]], *lengths, *shape[axes[-1] + 1 :])


def to_channels_first(rank: int) -> tuple[int, ...]:
    """The permutation from NHWC to NCHW."""
    return (0, rank - 1, *range(1, rank - 1))


def to_channels_last(rank: int) -> tuple[int, ...]:
    """The permutation from NCHW to NHWC."""
    return (0, *range(2, rank), 1)


def per_axis(
    name: str, values: Sequence[Any] | None, count: int, default: int, least: int | None = None
) -> Sequence[Any]:
    """A window attribute with its default filled in and its length and range checked."""
    if values is None or len(values) == 0:
        return (default,) * count
    if len(values) != count:
        raise Error(f"{name} needs {count} entries, not {list(values)}")
    if least is not None and any(dims.below(value, least) for value in values):
        raise Error(f"{name} must be at least {least}, not {list(values)}")
    return values


def ceil_mode_end(span: int, stride: int, end: int) -> int:
    """The end pad under which rounding down gives as many windows as `ceil_mode` does, whatever the axis's length.

    `ceil_mode` rounds up, which is worth stride - 1 more cells, then drops one window if it starts past the input.
    """
    return max(end - 1, min(end + stride - 1, span - 1))


def _sliding(rank: int, kernel_shape: Any, strides: Any, dilations: Any) -> list[tuple[Any, ...]]:
    """Each axis's kernel size, stride and dilation."""
    attributes = {"kernel_shape": kernel_shape, "strides": strides, "dilations": dilations}
    return list(zip(*(per_axis(name, values, rank, 1, least=1) for name, values in attributes.items())))


def _pad_pairs(rank: int, pads: Sequence[int] | None, auto_pad: str) -> list[tuple[Any, Any]]:
    """Each axis's begin and end, unless SAME decides them."""
    if auto_pad not in ("NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER"):
        raise Error(f"auto_pad must be NOTSET, VALID, SAME_UPPER or SAME_LOWER, not {auto_pad!r}")
    pads = per_axis("pads", pads, 2 * rank, 0, least=0)
    return [(0, 0)] * rank if auto_pad == "VALID" else list(zip(pads, pads[rank:]))


def windows(
    lengths: Sequence[Any],
    kernel_shape: Sequence[Any],
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    overhang: int = 0,
    **_: Any,
) -> tuple[Window, ...]:
    """One window for each spatial axis, from ONNX's attributes."""
    rank = len(lengths)
    sliding, pad_pairs = _sliding(rank, kernel_shape, strides, dilations), _pad_pairs(rank, pads, auto_pad)
    result = []
    for axis, (length, (size, stride, dilation)) in enumerate(zip(lengths, sliding)):
        span = (size - 1) * dilation + 1
        begin, end = pad_pairs[axis]
        if auto_pad.startswith("SAME"):
            count = dims.ceil_divide(length, stride)
            total = dims.maximum(0, (count - 1) * stride + span - length)
            begin = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
            end = total - begin
        elif ceil_mode and auto_pad != "VALID":
            count = (length + begin + ceil_mode_end(span, stride, end) - span) // stride + 1
        elif overhang and stride > 1:
            count = _count_with_overhang(length + begin + end - span, stride)
        else:
            count = (length + begin + end - span) // stride + 1
        if dims.below(count, 1):
            raise Error(
                f"a window of {span} cells does not fit spatial axis {axis}, "
                f"which has {length} cells and pads of {begin} and {end}"
            )
        result.append(Window(length, size, stride, dilation, begin, end, count))
    return tuple(result)


def _count_with_overhang(room: Any, stride: int) -> Any:
    """ONNX Runtime divides toward zero, so a window that overhangs by less than a stride gives one output."""
    assumed = assumptions.current.get()
    if assumed is not None and assumed.at_least(room, 0):
        return room // stride + 1
    count = dims.maximum(room, 0) // stride + 1
    if assumed is None and not dims.below(room, 0):  # a graph's types describe only runs that succeed
        return count
    return dims.minimum(count, dims.ceil_divide(room, stride) + 1)


def may_overhang(
    lengths: Sequence[Any],
    kernel_shape: Sequence[int],
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    **_: Any,
) -> bool:
    """Whether a pool's `overhang` can make a difference, for an image that has cells."""
    if auto_pad.startswith("SAME") or (ceil_mode and auto_pad != "VALID"):
        return False
    rank = len(lengths)
    axes = zip(lengths, _sliding(rank, kernel_shape, strides, dilations), _pad_pairs(rank, pads, auto_pad))
    return any(
        stride > 1 and not dims.at_least(dims.maximum(length, 1) + begin + end, (size - 1) * dilation + 1)
        for length, (size, stride, dilation), (begin, end) in axes
    )


def transposed_windows(
    lengths: Sequence[Any],
    kernel_shape: Sequence[Any],
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    auto_pad: str = "NOTSET",
    output_padding: Sequence[int] | None = None,
    output_shape: Sequence[int] | None = None,
    **_: Any,
) -> tuple[Window, ...]:
    """The windows of the convolution whose adjoint a ConvTranspose is, from that ConvTranspose's input lengths.

    So `length` is its output's length and `count` its input's. `end` is negative where the output has a tail that no
    window covers, and always equals `reach`.
    """
    rank = len(lengths)
    sliding, pad_pairs = _sliding(rank, kernel_shape, strides, dilations), _pad_pairs(rank, pads, auto_pad)
    output_padding = per_axis("output_padding", output_padding, rank, 0, least=0)
    if output_shape:  # some exporters put the batch and channel sizes first
        output_shape = per_axis("output_shape", output_shape[2 * (len(output_shape) == rank + 2) :], rank, 0, least=1)
    result = []
    for axis, (count, (size, stride, dilation)) in enumerate(zip(lengths, sliding)):
        covered = (count - 1) * stride + (size - 1) * dilation + 1
        if output_shape or auto_pad.startswith("SAME"):
            length = output_shape[axis] if output_shape else count * stride
            total = dims.maximum(0, covered + output_padding[axis] - length)
            begin = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
        else:
            begin, end = pad_pairs[axis]
            length = covered + output_padding[axis] - begin - end
        if dims.below(count, 1) or dims.below(length, 1):
            raise Error(f"spatial axis {axis} has {count} cells and would get {length}; both must be at least 1")
        result.append(Window(length, size, stride, dilation, begin, covered - begin - length, count))
    return tuple(result)


def pooling_windows(
    shape: Sequence[Any], *, kernel_shape: Sequence[int], order: str, **attributes: Any
) -> tuple[tuple[int, ...], tuple[Window, ...]]:
    """The spatial axes of a pool's input, and the window on each."""
    axes = spatial_axes(len(shape), len(kernel_shape), order)
    return axes, windows([shape[axis] for axis in axes], kernel_shape, **attributes)


def pooled_shape(shape: Sequence[Any], **attributes: Any) -> tuple[Any, ...]:
    axes, found = pooling_windows(shape, **attributes)
    return with_lengths(shape, axes, [window.count for window in found])


def unfold_window(shape: Sequence[Any], dim: int, size: int, step: int) -> tuple[int, Window]:
    """The axis that Unfold slides along, and its window. A 0-d tensor acts as one cell."""
    axis = shapes.axis_index(dim, max(len(shape), 1))
    length = shape[axis] if shape else 1
    if step < 1:
        raise Error(f"step must be at least 1, not {step}")
    if size < 0 or dims.below(length, size):
        raise Error(f"size must be between 0 and the {length} cells of axis {axis}, not {size}")
    return axis, Window(length, size, step, 1, 0, 0, (length - size) // step + 1)


def unfolded_shape(shape: Sequence[Any], dim: int, size: int, step: int) -> tuple[Any, ...]:
    axis, window = unfold_window(shape, dim, size, step)
    return (*with_lengths(shape, [axis], [window.count]), size) if shape else (size,)
