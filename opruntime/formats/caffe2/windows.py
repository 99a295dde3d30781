"""The window arguments that Conv, the pools and PadImage share, in all their spellings."""

import enum
import re
from dataclasses import dataclass
from typing import Any

from opruntime.errors import Error
from opruntime.formats.caffe2.arguments import Arguments
from opruntime.ir import Builder, Value
from opruntime.kernels import geometry
from opruntime.ops.windows.graph_geometry import last_sizes, slice_axis


class LegacyPad(enum.IntEnum):
    NOTSET = 0
    VALID = 1
    SAME = 2
    CAFFE_LEGACY_POOLING = 3


def spatial_rank(type_: str, args: Arguments) -> int:
    if kernels := args.integers("kernels", None):
        return len(kernels)
    alias = re.search(r"([123])D", type_)
    return int(alias[1]) if alias else len(args.integers("pads", [])) // 2 or 2


def image_ranks(type_: str, args: Arguments) -> list[int]:
    return [spatial_rank(type_, args) + 2]


def per_axis(args: Arguments, name: str, count: int, default: int, sides: str = "hw") -> list[int]:
    """A list such as `strides` beats the scalar `stride`, which beats `stride_h` and `stride_w`."""
    if listed := args.integers(f"{name}s", None):
        return list(geometry.per_axis(f"{name}s", listed, count, default))
    if name in args:
        return [args.integer(name)] * count
    if not any(f"{name}_{side}" in args for side in sides):
        return [default] * count
    if count != len(sides):
        raise Error(f"{name}_{sides[0]} and its like are for two spatial axes; use the list {name}s")
    return [args.integer(f"{name}_{side}", default) for side in sides]


@dataclass(frozen=True)
class Windows:
    kernel: list[int]
    strides: list[int]
    dilations: list[int]
    pads: list[int]
    legacy_pad: LegacyPad
    order: str

    @classmethod
    def read(cls, type_: str, args: Arguments) -> "Windows":
        rank, legacy_pad = spatial_rank(type_, args), args.integer("legacy_pad", 0)
        if legacy_pad not in list(LegacyPad):
            raise Error(f"legacy_pad must be 0, 1, 2 or 3, not {legacy_pad}")
        strides, dilations = per_axis(args, "stride", rank, 1), per_axis(args, "dilation", rank, 1)
        if min(*strides, *dilations) < 1:
            raise Error(f"strides and dilations must be at least 1, but are {strides} and {dilations}")
        pads = per_axis(args, "pad", 2 * rank, 0, sides="tlbr")
        if legacy_pad in (LegacyPad.VALID, LegacyPad.SAME) and any(pads):
            raise Error(f"legacy_pad={legacy_pad} decides the padding, so it cannot have the pads {pads} too")
        return cls(per_axis(args, "kernel", rank, 0), strides, dilations, pads, LegacyPad(legacy_pad), args.order)

    @property
    def rank(self) -> int:
        return len(self.kernel)

    @property
    def is_dense(self) -> bool:
        return max(*self.strides, *self.dilations) == 1

    def check_image(self, x: Value) -> None:
        if x.has_rank and x.rank != self.rank + 2:
            raise Error(f"its arguments are for images of rank {self.rank + 2}, but {x.name!r} is {x.type}")

    def check_kernel(self) -> None:
        if min(self.kernel) < 1:
            raise Error(f"it needs `kernel`, `kernel_h` and `kernel_w`, or `kernels`, all positive, not {self.kernel}")

    def sliding(self, b: Builder, x: Value) -> tuple[Value, dict[str, Any]]:
        """The image after any cropping, and our attributes for these windows on it, leaving rounding to the caller."""
        self.check_image(x)
        self.check_kernel()
        attributes: dict[str, Any] = {"kernel_shape": self.kernel, "strides": self.strides, "order": self.order}
        if self.legacy_pad == LegacyPad.SAME:
            if max(self.dilations) > 1:
                raise Error("legacy_pad=2 cannot be combined with a dilation")
            return self._centred(b, x), {**attributes, "auto_pad": "SAME_UPPER"}
        pads = self.pads
        if self.legacy_pad == LegacyPad.CAFFE_LEGACY_POOLING:
            pads = pads[: self.rank] * 2
            if min(pads) < 0:
                raise Error(f"legacy_pad=3 cannot be combined with the negative pads {self.pads}")
        if min(pads) < 0:
            x = b.PadImage(x, pads=[min(pad, 0) for pad in pads], order=self.order)
        return x, {**attributes, "pads": [max(pad, 0) for pad in pads]}

    def _centred(self, b: Builder, x: Value) -> Value:
        """Where windows leave cells over, Caffe2's SAME skips half of those at the head, and ONNX's skips none."""
        first_axis = 1 if self.order == "NHWC" else 2
        for index, (size, stride) in enumerate(zip(self.kernel, self.strides)):
            if stride - size >= 2:
                spare = (last_sizes(b, x, self.rank, self.order)[index] - 1) % stride + 1 - size
                spare = b.Max(spare, 0) if isinstance(spare, Value) else max(spare, 0)
                x = slice_axis(b, x, first_axis + index, spare // 2)
        return x
