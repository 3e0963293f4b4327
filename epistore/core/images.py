"""Encoded images to pixels.

simplejpeg is imported where it is used, since a robot that runs a policy need not have it.
"""

import io
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, UnidentifiedImageError

from epistore.core.errors import EpisodeError

# Eight 4K frames. A larger header is damage, and is refused before the allocation.
MAX_PIXELS = 2**26

_PNG = b"\x89PNG"
_FILE_TYPES = ("JPEG", "PNG", "BMP", "TIFF", "WEBP")
_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
_JPEG_CHANNELS = {"Gray": 1, "YCbCr": 3, "RGB": 3}
# libjpeg's words for lost pixels. Pillow paints these grey and says nothing.
_JPEG_LOSSES = ("premature end", "bad huffman", "bad arithmetic", "instead of rst")


def is_jpeg(data: bytes) -> bool:
    return data[:2] == b"\xff\xd8"


def is_image(data: bytes) -> bool:
    """Whether these are the first bytes of a JPEG or PNG file."""
    return is_jpeg(data) or data.startswith(_PNG)


def clean_jpeg_shape(data: bytes) -> tuple[int, int, int] | None:
    """The shape of a JPEG that the strict decoder reads without complaint, else None.

    A cut-off file passes a header check, so the data is decoded too, at the smallest scale.
    """
    import simplejpeg

    try:
        shape = jpeg_shape(data)
        if shape is not None:
            simplejpeg.decode_jpeg(data, colorspace="GRAY", min_height=1, min_width=1)
    except ValueError:
        return None
    return shape


def decode_image(data: bytes, channels: int | None = None) -> NDArray[Any]:
    """The pixels of an image file as (H, W, C), converted to `channels` if that is given."""
    import simplejpeg

    if not data:
        raise EpisodeError("the image is empty")
    try:
        shape = jpeg_shape(data)
        if shape is not None and channels in (None, shape[2]):
            colorspace = "RGB" if shape[2] == 3 else "GRAY"
            pixels: NDArray[Any] = simplejpeg.decode_jpeg(data, colorspace=colorspace)
            return pixels
    except ValueError as error:
        if any(loss in str(error).lower() for loss in _JPEG_LOSSES):
            raise EpisodeError(f"the JPEG image is cut off or corrupt ({error})") from error
    try:
        return _decode_with_pillow(data, channels)
    except UnidentifiedImageError as error:
        raise EpisodeError(f"not an image (it starts with {data[:24]!r})") from error
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise EpisodeError(f"the image is cut off or corrupt ({error})") from error


def jpeg_shape(data: bytes) -> tuple[int, int, int] | None:
    """The shape in an image's header. None unless it is a JPEG that the strict decoder takes."""
    import simplejpeg

    if not is_jpeg(data):
        return None
    try:
        height, width, colorspace, _ = simplejpeg.decode_jpeg_header(data)
    except (ValueError, KeyError):  # the latter for a subsampling that simplejpeg cannot name
        return None
    if colorspace not in _JPEG_CHANNELS or height * width > MAX_PIXELS:
        return None
    return height, width, _JPEG_CHANNELS[colorspace]


def _decode_with_pillow(data: bytes, channels: int | None) -> NDArray[Any]:
    if data.startswith(_PNG):
        with Image.open(io.BytesIO(data), formats=["PNG"]) as image:
            image.verify()  # decoding skips the checksums
    with Image.open(io.BytesIO(data), formats=_FILE_TYPES) as image:
        if image.height * image.width > MAX_PIXELS:
            raise ValueError(f"it claims {image.height}x{image.width} pixels")
        if image.mode == "F" or image.mode.startswith("I"):
            return np.asarray(image)[..., None]
        if image.format == "PNG" and data[24] == 16:
            raise ValueError("a 16-bit colour PNG would be cut to 8 bits")
        if channels is None:
            channels = len(image.getbands()) if image.mode in ("1", *_MODES.values()) else 3
        return np.atleast_3d(np.asarray(image.convert(_MODES[channels])))
