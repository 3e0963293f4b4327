"""The video codec as zarr-python loads it, through the `zarr.codecs` entry point."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from zarr.abc.codec import ArrayBytesCodec, ArrayBytesCodecPartialDecodeMixin
from zarr.abc.store import ByteGetter, ByteRequest, RangeByteRequest, SuffixByteRequest
from zarr.core.array_spec import ArraySpec
from zarr.core.buffer import NDBuffer
from zarr.core.common import JSON

from epistore.core.clips import Clip
from epistore.core.fields import Field
from epistore.core.video import decode
from epistore.format.array_file import index_bytes, index_size
from epistore.format.codecs import VIDEO
from epistore.format.video import parse_directory


@dataclass(frozen=True)
class VideoCodec(ArrayBytesCodec, ArrayBytesCodecPartialDecodeMixin):
    """Reads a video array, which is one chunk, by fetching only the clips that are asked for."""

    clips: int
    is_fixed_size = False

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Self:
        return cls(**data["configuration"])

    def to_dict(self) -> dict[str, JSON]:
        return VIDEO.zarr_codecs(1)[0] | {"configuration": {"clips": self.clips}}

    def compute_encoded_size(self, input_byte_length: int, chunk_spec: ArraySpec) -> int:
        raise NotImplementedError("the size of a video depends on its content")

    async def _decode_partial_single(
        self, byte_getter: ByteGetter, selection: Any, chunk_spec: ArraySpec
    ) -> NDBuffer:
        async def fetch(request: ByteRequest) -> bytes:
            if (found := await byte_getter.get(chunk_spec.prototype, request)) is None:
                raise ValueError("the video's file is missing")
            return found.to_bytes()

        index = await fetch(SuffixByteRequest(index_size(self.clips + 1)))
        entries = np.frombuffer(index, "<u8", 2 * (self.clips + 1)).reshape(-1, 2)
        if index != index_bytes(entries[:, 1]):
            raise ValueError("the video's file is cut off or its index is corrupt")
        ranges = [RangeByteRequest(start, start + size) for start, size in entries.tolist()]
        lines = parse_directory(await fetch(ranges[-1]), chunk_spec.shape[0])
        first_rows = np.cumsum([0, *lines["steps"].tolist()])

        field = Field(chunk_spec.dtype.to_native_dtype(), chunk_spec.shape[1:])
        asked = np.arange(chunk_spec.shape[0])[selection[0]]
        rows = np.unique(asked)
        frames = np.empty((len(rows), *field.shape), field.dtype)
        clip_of = np.searchsorted(first_rows, rows, "right") - 1
        for number in np.unique(clip_of).tolist():
            places = np.flatnonzero(clip_of == number)
            place_of = dict(zip((rows[places] - first_rows[number]).tolist(), places, strict=True))
            for step, pixels in decode(Clip(await fetch(ranges[number])), place_of, field):
                frames[place_of[step]] = pixels
        at = slice(None) if isinstance(selection[0], slice) else np.searchsorted(rows, asked)
        return chunk_spec.prototype.nd_buffer.from_numpy_array(frames[at, *selection[1:]])
