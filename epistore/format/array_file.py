"""A Zarr array stored as one shard: its chunks end to end and in order, then their index."""

import os
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path

import google_crc32c
import numpy as np

from epistore.core.fields import Field
from epistore.core.rows import BLOCK_BYTES, Array, as_bytes
from epistore.format import disk, nodes
from epistore.format.codecs import CODECS, JPEG, RAW, Codec
from epistore.format.disk import Bytes

_CHUNK_BYTES = 2**14
_ENTRY_BYTES = 16
_CRC_BYTES = 4


def crc32c(data: Bytes, before: int = 0) -> int:
    crc: int = google_crc32c.extend(before, data)
    return crc


def _shard_path(folder: Path, field: Field) -> Path:
    return folder.joinpath("c", *"0" * (1 + len(field.shape)))


class ArrayWriter:
    """A piece is any whole number of rows if the codec is raw, and otherwise one encoded row."""

    def __init__(self, folder: Path, field: Field, codec: Codec = RAW) -> None:
        self.field = field
        self.codec = codec
        self._folder = folder
        self._sizes = array("Q")
        path = _shard_path(folder, field)
        disk.make_folder(path.parent)
        self._file = disk.NewFile(path)

    def write(self, piece: Bytes, crc: int = 0) -> int:
        """Append a piece, and return the checksum continued over it."""
        self._file.write(piece)
        if self.codec is not RAW:
            self._sizes.append(len(piece))
        return crc32c(piece, crc)

    @property
    def size(self) -> int:
        return self._file.size

    def truncate(self, rows: int) -> None:
        del self._sizes[rows:]
        self._file.truncate(rows * self.field.step_bytes if self.codec is RAW else sum(self._sizes))

    def finish(self, rows: int) -> None:
        chunk_rows = 1
        sizes = np.array(self._sizes, np.uint64)
        if self.codec is RAW and self.size:
            if len(self.field.shape) < 3:  # an image is a chunk of its own, however small
                chunk_rows = max(1, min(rows, _CHUNK_BYTES // self.field.step_bytes))
            self._file.write(bytes(-rows % chunk_rows * self.field.step_bytes))
            sizes = np.full(-(-rows // chunk_rows), chunk_rows * self.field.step_bytes, np.uint64)
        if len(sizes):
            self._file.write(_index_bytes(sizes))
        self._file.finish()
        if not len(sizes):
            disk.remove(self._folder / "c")  # an array without values has no chunks
        document = nodes.array_document(self.field, rows, chunk_rows, self.codec)
        disk.write_file(self._folder / nodes.METADATA, nodes.encode(document))

    def abandon(self) -> None:
        self._file.abandon()


def write_array(folder: Path, values: Array) -> None:
    writer = ArrayWriter(folder, Field(values.dtype, values.shape[1:]))
    try:
        writer.write(as_bytes(values))
        writer.finish(len(values))
    finally:
        writer.abandon()


def _index_bytes(sizes: Array) -> bytes:
    entries = np.stack([np.cumsum(sizes) - sizes, sizes], axis=1).astype("<u8").tobytes()
    return entries + crc32c(entries).to_bytes(_CRC_BYTES, "little")


class ArrayFile:
    """An array whose metadata and file size are as the commit record says they must be."""

    def __init__(self, folder: Path, field: Field, rows: int) -> None:
        self.field = field
        self.rows = rows
        self.path = _shard_path(folder, field)
        self.codec, self._chunk_rows = _read_layout(folder, field, rows)
        self.chunks = -(-rows // self._chunk_rows) if field.step_bytes else 0
        self.size = 0
        self._ends: Array | None = None
        if self.chunks:
            try:
                self.size = self.path.stat().st_size
            except OSError as error:
                raise nodes.unreadable(self.path, error) from error
            self._check_size()

    @property
    def index_start(self) -> int:
        return self.size - _CRC_BYTES - self.chunks * _ENTRY_BYTES

    @contextmanager
    def open(self) -> Iterator[int]:
        """A descriptor of the file, whose size is checked again: a short map is a bus error."""
        try:
            fd = os.open(self.path, os.O_RDONLY)
        except OSError as error:
            raise nodes.unreadable(self.path, error) from error
        try:
            if os.fstat(fd).st_size != self.size:
                raise nodes.damaged(self.path, "the file changed size while it was in use")
            yield fd
        finally:
            os.close(fd)

    def check_not_cut(self) -> None:
        """For a file that is mapped. Its being deleted does no harm, but its being cut does."""
        try:
            is_cut = os.stat(self.path).st_size < self.size
        except OSError:
            is_cut = False
        if is_cut:
            raise nodes.damaged(self.path, "the file was cut off while it was in use")

    def read_into(self, start: int, out: Array) -> None:
        """Fill an array with the rows from `start` on."""
        if not out.flags.c_contiguous:
            out[...] = self.read(start, start + len(out))
        elif self.codec is not RAW:
            for at, piece in enumerate(self.pieces(start, start + len(out))):
                self.decode_into(piece, start + at, out[at])
        elif out.size:
            with self.open() as fd:
                self._fill(fd, start * self.field.step_bytes, as_bytes(out))

    def read(self, start: int = 0, stop: int | None = None) -> Array:
        count = (self.rows if stop is None else stop) - start
        out = np.empty((count, *self.field.shape), self.field.dtype)
        self.read_into(start, out)
        return out

    def pieces(self, start: int, stop: int) -> Iterator[Bytes]:
        """The stored bytes of some rows, as `ArrayWriter` takes them."""
        if not self.chunks:
            return
        step_bytes = self.field.step_bytes
        if self.codec is RAW:
            stride = max(1, BLOCK_BYTES // step_bytes)
            bounds = [row * step_bytes for row in (*range(start, stop, stride), stop)]
        else:
            if self._ends is None:
                self._ends = np.concatenate([[0], np.cumsum(self.check_index()).astype(np.int64)])
            bounds = self._ends[start : stop + 1].tolist()
        with self.open() as fd:
            for first, last in pairwise(bounds):
                yield self._fill(fd, first, np.empty(last - first, np.uint8))

    @staticmethod
    def checksum(piece: Bytes, crc: int) -> int:
        return crc32c(piece, crc)

    def decode_into(self, piece: Bytes, row: int, frame: Array) -> None:
        try:
            self.codec.decode_into(piece, frame)
        except (ValueError, RuntimeError, KeyError) as error:
            raise nodes.damaged(self.path, f"row {row} does not decode ({error})") from error

    def check_index(self) -> Array:
        """The size of each chunk, once the index is known to be intact and in order."""
        stored = self._read_bytes(self.index_start, self.size)
        sizes = stored[:-_CRC_BYTES].view("<u8")[1::2]
        whole = self.codec is not RAW or (sizes == self._chunk_rows * self.field.step_bytes).all()
        fits = sizes.max() <= self.index_start == sizes.sum()
        if not (whole and fits and stored.tobytes() == _index_bytes(sizes)):
            raise nodes.damaged(self.path, "the file is cut off or its chunk index is corrupt")
        return sizes

    def check(self) -> None:
        """Check the bytes that belong to no episode: the index and the last chunk's padding."""
        if self.chunks:
            self.check_index()
            end = self.rows * self.field.step_bytes if self.codec is RAW else self.index_start
            if self._read_bytes(end, self.index_start).any():
                raise nodes.damaged(self.path, "the padding after the last row is not zero")

    def _check_size(self) -> None:
        raw_bytes = self.chunks * self._chunk_rows * self.field.step_bytes
        if self.codec is RAW and self.index_start != raw_bytes:
            expected = self.size - self.index_start + raw_bytes
            raise nodes.damaged(self.path, f"the file has {self.size:,} bytes, not {expected:,}")
        if self.index_start <= 0:
            raise nodes.damaged(self.path, f"the file is cut off at {self.size:,} bytes")

    def _read_bytes(self, start: int, stop: int) -> Array:
        with self.open() as fd:
            return self._fill(fd, start, np.empty(stop - start, np.uint8))

    def _fill(self, fd: int, offset: int, out: Array) -> Array:
        done = 0
        while done < len(out):
            try:
                count = os.preadv(fd, [out[done:].data], offset + done)
            except OSError as error:
                raise nodes.unreadable(self.path, error) from error
            if not count:
                raise nodes.damaged(self.path, f"the file is cut off at {offset + done:,} bytes")
            done += count
        return out


def _read_layout(folder: Path, field: Field, rows: int) -> tuple[Codec, int]:
    """The codec and rows per chunk. All else in the metadata follows from the record."""
    document = nodes.read_document(folder)
    try:
        chunk_rows = document["codecs"][0]["configuration"]["chunk_shape"][0]
    except (LookupError, TypeError):
        chunk_rows = None
    if type(chunk_rows) is int and chunk_rows > 0:
        for codec in CODECS.values():
            possible = codec is RAW or (chunk_rows == 1 and (codec is not JPEG or fits_jpeg(field)))
            if possible and document == nodes.array_document(field, rows, chunk_rows, codec):
                return codec, chunk_rows
    raise nodes.damaged(folder / nodes.METADATA, f"it does not describe {rows} rows of {field}")


def fits_jpeg(field: Field) -> bool:
    return field.dtype == np.uint8 and field.shape[2:] in ((1,), (3,))
