"""The JPEG codec as zarr-python loads it, through the `zarr.codecs` entry point."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from zarr.abc.codec import ArrayBytesCodec
from zarr.core.array_spec import ArraySpec
from zarr.core.buffer import Buffer, NDBuffer
from zarr.core.common import JSON

from epistore.format.codecs import JPEG


@dataclass(frozen=True)
class JpegCodec(ArrayBytesCodec):
    """One JPEG file per chunk of shape (1, H, W, C)."""

    is_fixed_size = False

    @classmethod
    def from_dict(cls, data: dict[str, JSON]) -> Self:
        return cls()

    def to_dict(self) -> dict[str, JSON]:
        return {"name": "imagecodecs_jpeg"}

    def compute_encoded_size(self, input_byte_length: int, chunk_spec: ArraySpec) -> int:
        raise NotImplementedError("the size of a JPEG depends on its content")

    async def _decode_single(self, chunk_data: Buffer, chunk_spec: ArraySpec) -> NDBuffer:
        frame = np.empty(chunk_spec.shape[-3:], np.uint8)
        JPEG.decode_into(chunk_data.to_bytes(), frame)
        return chunk_spec.prototype.nd_buffer.from_numpy_array(frame.reshape(chunk_spec.shape))

    async def _encode_single(self, chunk_data: NDBuffer, chunk_spec: ArraySpec) -> Buffer:
        frame = chunk_data.as_numpy_array().reshape(chunk_spec.shape[-3:])
        return chunk_spec.prototype.buffer.from_bytes(bytes(JPEG.encode(frame)))
