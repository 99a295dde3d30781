"""ImageDecoder, through Pillow."""

import io

import numpy as np

from opruntime.errors import Error
from opruntime.ir import Attribute, NoGradient, TensorType, register
from opruntime.kernels import memory

_CHANNELS = {"RGB": 3, "BGR": 3, "Grayscale": 1}
_FORMATS = (
    "BMP",
    "JPEG",
    "JPEG2000",
    "TIFF",
    "PNG",
    "WEBP",
    "PPM",
)  # ONNX's list; some of Pillow's others run programs


def _decode(stream: np.ndarray, *, pixel_format: str) -> np.ndarray:
    try:
        from PIL import Image
    except ImportError:
        raise Error("decoding images needs Pillow: pip install 'opruntime[image]'") from None
    channels = _CHANNELS[pixel_format]
    try:
        with Image.open(io.BytesIO(stream.tobytes()), formats=_FORMATS) as image:
            memory.check_size([image.height, image.width, channels], np.uint8)
            pixels = np.atleast_3d(np.array(image.convert("L" if channels == 1 else "RGB")))
    except Image.DecompressionBombError as error:
        raise Error(str(error)) from None
    except (OSError, SyntaxError, ValueError):
        return np.zeros((0, 0, channels), np.uint8)  # what ONNX specifies for a stream that cannot be decoded
    return pixels[..., ::-1] if pixel_format == "BGR" else pixels


register(
    "ImageDecoder",
    attributes={"pixel_format": Attribute("string", "RGB", choices=tuple(_CHANNELS))},
    infer=lambda stream, *, pixel_format: TensorType(np.uint8, [None, None, _CHANNELS[pixel_format]]),
    kernel=_decode,
    gradient=NoGradient("it works on bytes", zero=True),
)
