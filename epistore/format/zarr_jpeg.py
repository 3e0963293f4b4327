"""The JPEG codec as zarr-python loads it, through the `zarr.codecs` entry point.

Other people's arrays use the same codec name. So this class only reads the chunks that epistore
writes, and hands everything else to whichever class would have had the name without epistore.
"""

from dataclasses import dataclass
from typing import Any, cast

import zarr
from zarr.abc.codec import ArrayBytesCodec
from zarr.core.array_spec import ArraySpec
from zarr.core.buffer import Buffer, NDBuffer
from zarr.core.common import JSON

from epistore.core.images import decode_image

_NAME = "imagecodecs_jpeg"


@dataclass(frozen=True)
class JpegCodec(ArrayBytesCodec):
    """One JPEG file per chunk of shape (1, H, W, C), with no configuration."""

    is_fixed_size = False

    @classmethod
    def from_dict(cls, data: dict[str, JSON]) -> Any:
        return _other_codec(data) if "configuration" in data else cls()

    def to_dict(self) -> dict[str, JSON]:
        return {"name": _NAME}

    def compute_encoded_size(self, input_byte_length: int, chunk_spec: ArraySpec) -> int:
        raise NotImplementedError("the size of a JPEG depends on its content")

    async def _decode_single(self, chunk_data: Buffer, chunk_spec: ArraySpec) -> NDBuffer:
        shape, dtype = chunk_spec.shape, chunk_spec.dtype.to_native_dtype()
        if len(shape) != 4 or shape[0] != 1 or shape[3] not in (1, 3) or dtype != "uint8":
            [pixels] = await _other_codec(self.to_dict()).decode([(chunk_data, chunk_spec)])
            return cast(NDBuffer, pixels)
        frame = decode_image(chunk_data.to_bytes(), shape[3])
        return chunk_spec.prototype.nd_buffer.from_numpy_array(frame.reshape(shape))

    async def _encode_single(self, chunk_data: NDBuffer, chunk_spec: ArraySpec) -> Buffer:
        [chunk] = await _other_codec(self.to_dict()).encode([(chunk_data, chunk_spec)])
        return cast(Buffer, chunk)


def _other_codec(data: dict[str, JSON]) -> Any:
    # zarr has no public way to list the classes that share a name.
    registered = vars(zarr.registry)["__codec_registries"][_NAME].values()
    others = [each for each in registered if each is not JpegCodec]
    if not others:
        raise zarr.errors.UnknownCodecError(f"Unknown codec: {_NAME!r}")
    return others[-1].from_dict(data)


# Between two classes of one name zarr would pick either, with a warning. A user's choice wins.
zarr.config.update_defaults({"codecs": {_NAME: f"{__name__}.{JpegCodec.__name__}"}})
