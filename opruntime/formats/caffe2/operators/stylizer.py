"""The style-transfer nets' conversions between BGRA pixels and float images."""

import numpy as np

from opruntime.errors import Error
from opruntime.formats.caffe2.table import STOPS, Call, translates
from opruntime.ir import Value, shapes
from opruntime.ir.types import FLOAT32
from opruntime.kernels import geometry, memory, random
from opruntime.ops.common import cast, shape_of


def _ranks(*_: object) -> list[int]:
    return [4, 1]


@translates(
    "PackedInt8BGRANHWCToNCHWCStylizerPreprocess",
    inputs=(2, 2),
    weighted=True,
    ranks=_ranks,
    dtypes={0: np.uint8},
    gradient=STOPS,
)
def _preprocess(call: Call, pixels: Value, mean: Value) -> Value:
    b, deviation, period = call.b, call.args.number("noise_std", 10), call.args.integer("noise_size", 491)
    if pixels.dtype != np.uint8 or pixels.rank != 4:
        raise Error(f"its input must be uint8 of shape [N, H, W, 4], but is {pixels.type}")
    shapes.same_size(pixels.dims[3], 4, "the pixels' channels and those of BGRA")
    colours, _ = b.Split(pixels, [3, 1], axis=3, outputs=2)
    image = cast(b, colours, FLOAT32) - b.Reshape(mean, [3])
    if deviation:
        if period < 1:
            raise Error(f"noise_size must be positive, not {period}")
        memory.check_size([period], FLOAT32)
        # Always the same table, so that a picture and an exported model give the same result each time.
        noise = random.generator(0).standard_normal(period, FLOAT32) * np.float32(deviation)
        places = b.Range(np.int64(0), b.Size(image), 1) % period
        image = image + b.Reshape(b.Gather(noise, places), shape_of(b, image), allowzero=1)
    return b.Transpose(image, perm=geometry.to_channels_first(4))


@translates("BRGNCHWCToPackedInt8BGRAStylizerDeprocess", inputs=(2, 2), weighted=True, ranks=_ranks, gradient=STOPS)
def _deprocess(call: Call, image: Value, mean: Value) -> Value:
    b = call.b
    colours = b.Transpose(image, perm=geometry.to_channels_last(4))
    shapes.same_size(colours.dims[3], 3, "the image's channels and those of BGR")
    return cast(b, b.Pad(b.Clip(colours + b.Reshape(mean, [3]), 0, 255), [0, 1], 255, [3]), np.uint8)
