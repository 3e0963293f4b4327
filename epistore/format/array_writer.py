"""Writing a Zarr array as one file: its chunks end to end and in order, then their index."""

from array import array
from pathlib import Path

import numpy as np

from epistore.core.fields import Field
from epistore.core.rows import Array, as_bytes
from epistore.format import disk, nodes
from epistore.format.array_file import crc32c, data_file_name, index_bytes
from epistore.format.codecs import RAW, Codec
from epistore.format.disk import Bytes

_CHUNK_BYTES = 2**14


class ArrayWriter:
    """Writes an array.

    A piece is any whole number of rows if the codec is raw, and otherwise one encoded row.
    """

    def __init__(self, folder: Path, field: Field, codec: Codec = RAW) -> None:
        self.field = field
        self.codec = codec
        self._folder = folder
        self._sizes = array("Q")
        path = folder / data_file_name(field)
        disk.make_folder(path.parent)
        self._file = disk.NewFile(path)

    def write(self, piece: Bytes, crc: int = 0) -> int:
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
            self._file.write(index_bytes(sizes))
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
