"""The bytes of a Zarr array that is one file: its chunks end to end and in order, then their index.

Zarr calls such a file a shard. What the bytes mean is up to the kind of column.
"""

import os
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import pairwise
from typing import IO, Any, Protocol

import google_crc32c
import numpy as np

from epistore.core.fields import Field
from epistore.core.images import MAX_PIXELS
from epistore.core.rows import BLOCK_BYTES, Array
from epistore.format import nodes
from epistore.format.codecs import CODECS, JPEG, RAW, VIDEO, Codec
from epistore.format.disk import Bytes
from epistore.io.mapping import Region, may_map, may_reserve
from epistore.io.storage import ReadablePath

_ENTRY_BYTES = 16
_CRC_BYTES = 4


def crc32c(data: Bytes, before: int = 0) -> int:
    crc: int = google_crc32c.extend(before, data)
    return crc


def data_file_name(field: Field) -> str:
    return "c" + "/0" * (1 + len(field.shape))


def index_bytes(sizes: Array) -> bytes:
    entries = np.stack([np.cumsum(sizes) - sizes, sizes], axis=1).astype("<u8").tobytes()
    return entries + crc32c(entries).to_bytes(_CRC_BYTES, "little")


def index_size(chunks: int) -> int:
    return chunks * _ENTRY_BYTES + _CRC_BYTES


class RowBytes(Protocol):
    """Gives the bytes of a file's rows in place of the file itself, as a cache does."""

    end: int
    """Where the rows end. What follows them is still read from the file."""

    def read_into(self, offset: int, out: Array) -> None: ...

    def mapped(self, start: int, stop: int) -> memoryview | None:
        """These bytes without a copy, or None where `read_into` is the better way to get them."""


class ArrayFile:
    """An array's file. Making one checks its metadata and size, and keeps no descriptor open."""

    def __init__(self, folder: ReadablePath, field: Field, rows: int) -> None:
        self.field = field
        self.rows = rows
        self.path = folder / data_file_name(field)
        self.codec, self.chunks, self._chunk_rows = _read_layout(folder, field, rows)
        self.size = 0
        self.is_mapped = False
        self.row_bytes: RowBytes | None = None
        self._region: Region | None = None
        # A memoryview is indexed and sliced several times as fast as an array.
        self._mapped_bytes: memoryview | None = None
        self._index: memoryview | None = None
        self._sizes = np.zeros(0, np.int64)
        if self.chunks:
            with self._opened() as stream:
                self.size = stream.seek(0, os.SEEK_END)
        self._index_start = self.size - index_size(self.chunks)
        if self.chunks:
            self._check_size()

    def read_into(self, offset: int, out: Array) -> Array:
        """Fill an array of bytes."""
        if self.row_bytes is not None and offset + len(out) <= self.row_bytes.end:
            self.row_bytes.read_into(offset, out)
        elif len(out):
            with self._opened() as stream:
                stream.seek(offset)
                done = 0
                while done < len(out):
                    if not (count := stream.readinto(out[done:].data)):
                        cause = f"the file is cut off at {offset + done:,} bytes"
                        raise nodes.damaged(self.path, cause)
                    done += count
        return out

    def slices(self, edges: Sequence[int]) -> Iterator[Array]:
        """The bytes between each edge and the next. Small slices are read many at a time."""
        first = 0
        while first < len(edges) - 1:
            last = max(first + 1, bisect_right(edges, edges[first] + BLOCK_BYTES, first) - 1)
            block = self._read(edges[first], edges[last])
            for start, stop in pairwise(edges[first : last + 1]):
                yield block[start - edges[first] : stop - edges[first]]
            first = last

    def chunk_range(self, start: int, stop: int) -> tuple[int, int]:
        """Where the chunks `start:stop` lie in the file."""
        index = self._index or self._load_index()
        return index[2 * start], index[2 * stop - 2] + index[2 * stop - 1]

    def chunk_sizes(self, start: int, stop: int) -> Array:
        if self._index is None:
            self._load_index()
        return self._sizes[start:stop]

    def chunks_at(self, start: int, stop: int) -> memoryview:
        """The chunks `start:stop`, end to end."""
        return self.view(*self.chunk_range(start, stop))

    def view(self, start: int, stop: int) -> memoryview:
        """Some bytes. If the file is mapped, they are not copied."""
        if self._mapped_bytes is not None:
            return self._mapped_bytes[start:stop]
        if self.row_bytes is not None and start < stop <= self.row_bytes.end:
            return self.row_bytes.mapped(start, stop) or self._read(start, stop).data
        return self._read(start, stop).data

    def load_rows(self) -> None:
        """Keep the rows of a raw array in memory, for `view`."""
        if self._mapped_bytes is None:
            self._mapped_bytes = self._read(0, self.rows * self.field.step_bytes).data

    def map(self) -> None:
        """Map the whole file for `view`, if the process has room for that."""
        if self.chunks and not self.is_mapped and may_reserve(self.size):
            with suppress(OSError):
                if self.place(region := Region(self.size), 0, self.size):
                    self._region, self._mapped_bytes = region, region.bytes.data

    def place(self, region: Region, offset: int, size: int) -> bool:
        """Map the file's first bytes into a region. False if that cannot be done."""
        if not isinstance(self.path, os.PathLike) or not may_map():
            return False
        with self._opened() as stream:
            # Touching a mapped page that lies past the end of its file is a bus error.
            if stream.seek(0, os.SEEK_END) != self.size:
                raise nodes.damaged(self.path, "the file changed size while it was in use")
            try:
                region.place(offset, stream.fileno(), size)
            except OSError:
                return False
        self.is_mapped = True
        return True

    def will_need(self, start: int, stop: int) -> None:
        if self._region is not None:
            self._region.will_need(start, stop - start)

    def check_not_cut(self) -> None:
        """Raise if a mapped file has shrunk. Deleting it does no harm, but cutting it off does."""
        if self.is_mapped:
            with suppress(OSError):
                if os.stat(str(self.path)).st_size < self.size:
                    raise nodes.damaged(self.path, "the file was cut off while it was in use")

    def check(self) -> None:
        """Check the bytes that belong to no episode: the index and the last chunk's padding."""
        if self.chunks:
            self._check_index(self._read(self._index_start, self.size))
            end = self.rows * self.field.step_bytes if self.codec is RAW else self._index_start
            if self._read(end, self._index_start).any():
                raise nodes.damaged(self.path, "the padding after the last row is not zero")

    def _load_index(self) -> memoryview:
        """Read and check the chunk index.

        A mapped file's is not copied, so that all workers share that memory.
        """
        if self._region is None:
            stored = self._read(self._index_start, self.size)
        else:
            stored = self._region.bytes[self._index_start :]
        self._sizes = self._check_index(stored).view("<i8")
        self._index = stored[:-_CRC_BYTES].data.cast("q")
        return self._index

    def _check_index(self, stored: Array) -> Array:
        """Raise if the chunk index is damaged, and else return the size of each chunk."""
        sizes = stored[:-_CRC_BYTES].view("<u8")[1::2]
        whole = self.codec is not RAW or (sizes == self._chunk_rows * self.field.step_bytes).all()
        fits = sizes.max() <= self._index_start == sizes.sum()
        if not (whole and fits and stored.tobytes() == index_bytes(sizes)):
            raise nodes.damaged(self.path, "the file is cut off or its chunk index is corrupt")
        return sizes

    def _check_size(self) -> None:
        raw_bytes = self.chunks * self._chunk_rows * self.field.step_bytes
        if self.codec is RAW and self._index_start != raw_bytes:
            expected = self.size - self._index_start + raw_bytes
            raise nodes.damaged(self.path, f"the file has {self.size:,} bytes, not {expected:,}")
        if self._index_start <= 0:
            raise nodes.damaged(self.path, f"the file is cut off at {self.size:,} bytes")

    def _read(self, start: int, stop: int) -> Array:
        return self.read_into(start, np.empty(stop - start, np.uint8))

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        stream: IO[bytes]
        try:
            with self.path.open("rb", buffering=0) as stream:
                yield stream
        except OSError as error:
            raise nodes.unreadable(self.path, error) from error


def _read_layout(folder: ReadablePath, field: Field, rows: int) -> tuple[Codec, int, int]:
    """The codec, the chunks and the rows of each. All other metadata follows from the record."""
    document = nodes.read_document(folder)
    with suppress(LookupError, TypeError):
        inner = document["codecs"][0]["configuration"]
        if "clips" in inner and fits_video(field):
            is_count = type(clips := inner["clips"]) is int and 0 < clips <= rows
            if is_count and document == nodes.video_document(field, rows, clips):
                return VIDEO, clips + 1, 0
        names, chunk_rows = _names(inner["codecs"]), inner["chunk_shape"][0]
        codec = next((c for c in CODECS.values() if _names(c.zarr_codecs(1)) == names), None)
        if codec is None:
            raise nodes.newer(folder / nodes.METADATA, f"the codec {'+'.join(names)!r}")
        possible = codec is RAW or (chunk_rows == 1 and (codec is not JPEG or fits_jpeg(field)))
        is_count = type(chunk_rows) is int and chunk_rows > 0
        if (
            possible
            and is_count
            and document == nodes.array_document(field, rows, chunk_rows, codec)
        ):
            return codec, -(-rows // chunk_rows) if field.step_bytes else 0, chunk_rows
    raise nodes.damaged(folder / nodes.METADATA, f"it does not describe {rows} rows of {field}")


def _names(zarr_codecs: list[dict[str, Any]]) -> list[str]:
    return [codec["name"] for codec in zarr_codecs]


def fits_video(field: Field) -> bool:
    return field.shape[2:] in ((1,), (3,)) and 0 < field.shape[0] * field.shape[1] <= MAX_PIXELS


def fits_jpeg(field: Field) -> bool:
    return field.dtype == np.uint8 and field.shape[2:] in ((1,), (3,))
