"""Window geometry, shared by padding, pooling, convolution and unfolding, in shape rules and in both kernel tiers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from opruntime.errors import Error
from opruntime.ir import dims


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
    """The output's length. With `ceil_mode` the last window may overhang `end`."""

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


def windows(
    lengths: Sequence[Any],
    kernel_shape: Sequence[Any],
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    **_: Any,
) -> tuple[Window, ...]:
    """One window for each spatial axis, from ONNX's attributes."""
    rank = len(lengths)
    kernel_shape = per_axis("kernel_shape", kernel_shape, rank, 1, least=1)
    strides = per_axis("strides", strides, rank, 1, least=1)
    dilations = per_axis("dilations", dilations, rank, 1, least=1)
    pads = per_axis("pads", pads, 2 * rank, 0, least=0)
    if auto_pad not in ("NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER"):
        raise Error(f"auto_pad must be NOTSET, VALID, SAME_UPPER or SAME_LOWER, not {auto_pad!r}")
    result = []
    for axis, (length, size, stride, dilation) in enumerate(zip(lengths, kernel_shape, strides, dilations)):
        span = (size - 1) * dilation + 1
        begin, end = (0, 0) if auto_pad == "VALID" else (pads[axis], pads[rank + axis])
        if auto_pad.startswith("SAME"):
            count = dims.ceil_divide(length, stride)
            total = dims.maximum(0, (count - 1) * stride + span - length)
            begin = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
            end = total - begin
        elif ceil_mode and auto_pad != "VALID":
            # Round up, then drop the last window if it starts past the input, in the end padding.
            count = dims.ceil_divide(length + begin + end - span, stride) + 1
            if not dims.at_least(span - end, stride):
                count = dims.maximum(count - 1, dims.minimum(count, dims.ceil_divide(length + begin, stride)))
        else:
            count = (length + begin + end - span) // stride + 1
        if dims.below(count, 1):
            raise Error(
                f"a window of {span} cells does not fit spatial axis {axis}, "
                f"which has {length} cells and pads of {begin} and {end}"
            )
        result.append(Window(length, size, stride, dilation, begin, end, count))
    return tuple(result)
