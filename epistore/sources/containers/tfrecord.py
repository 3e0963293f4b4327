"""TFRecord files: checksummed records, one after another, perhaps inside one compressed stream."""

import gzip
import io
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any, Literal, NamedTuple, cast

import google_crc32c

from epistore.core.errors import SourceError
from epistore.io.file import File
from epistore.io.limits import MAX_RECORD_BYTES, check_expansion

Compression = Literal["gzip", "zlib"]

_HEADER = struct.Struct("<8sI")  # the payload's length, and the checksum of that
_FOOTER = struct.Struct("<I")  # the payload's checksum


class Record(NamedTuple):
    number: int
    """Counted from 0 at the start of the file."""
    payload: bytes | None
    """None if it fails its checksum. The next record can still be found."""
    is_last: bool


def masked_crc(data: bytes) -> int:
    crc: int = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def compression_of(file: File) -> Compression | None:
    head = file.head(_HEADER.size)
    if _is_header(head) or len(head) < 2:  # a length may start like a compressed stream
        return None
    if head[:2] == b"\x1f\x8b":
        return "gzip"
    return "zlib" if head[0] == 0x78 and int.from_bytes(head[:2]) % 31 == 0 else None


def is_tfrecord(file: File) -> bool:
    """Whether the file starts with a record, whatever it is called."""
    try:
        with _opened(file, compression_of(file)) as stream:
            return _is_header(stream.read(_HEADER.size))
    except SourceError:
        return False


def read_records(file: File, start: int = 0, stop: int | None = None) -> Iterator[Record]:
    """The records that begin within a range of bytes. Earlier ones are stepped over, not read."""
    compression = compression_of(file)
    with _opened(file, compression) as stream:
        for number, length in _lengths(file, stream, compression, start, stop):
            payload, footer = stream.read(length), stream.read(_FOOTER.size)
            if len(footer) < _FOOTER.size:
                raise _cut_off(file, number)
            is_sound = _FOOTER.unpack(footer) == (masked_crc(payload),)
            yield Record(number, payload if is_sound else None, not stream.peek(1))


def count_records(file: File, start: int = 0, stop: int | None = None) -> int:
    """How many records `read_records` gives. One whose framing is damaged is the last of them."""
    compression, count = compression_of(file), 0
    try:
        with _opened(file, compression) as stream:
            for _ in _lengths(file, stream, compression, start, stop):
                count += 1
    except SourceError:
        return count + 1
    return count


def _lengths(
    file: File, stream: io.BufferedReader, compression: str | None, start: int, stop: int | None
) -> Iterator[tuple[int, int]]:
    """The number and length of each record in the range, with the stream at its payload."""
    number = offset = 0
    while (stop is None or offset < stop) and (header := stream.read(_HEADER.size)):
        if len(header) < _HEADER.size:
            raise _cut_off(file, number)
        if not _is_header(header):
            raise SourceError(
                f"{file}, record {number}: the length at byte {offset:,} fails its checksum, so "
                "the file is corrupt or is not a TFRecord file. Fetch it again, or take the "
                "records before it with --skip-bad."
            )
        length = int.from_bytes(header[:8], "little")
        end = offset + _HEADER.size + length + _FOOTER.size
        if length > MAX_RECORD_BYTES:
            raise SourceError(
                f"{file}, record {number}: it claims {length:,} bytes, past the limit of "
                f"{MAX_RECORD_BYTES:,}. Fetch the file again."
            )
        if compression:
            check_expansion(f"{file}, record {number}", file.size, end)
        elif end > file.size and offset >= start:
            raise _cut_off(file, number)
        if offset >= start:
            yield number, length
        stream.seek(end)
        number, offset = number + 1, end


@contextmanager
def _opened(file: File, compression: Compression | None) -> Iterator[io.BufferedReader]:
    with file.open() as stream:
        if compression == "gzip":
            yield cast(io.BufferedReader, gzip.GzipFile(fileobj=stream))
        elif compression == "zlib":
            yield io.BufferedReader(_Inflated(stream))
        else:
            yield cast(io.BufferedReader, stream)


class _Inflated(io.RawIOBase):
    """A zlib stream as a file that seeks forwards. The standard library has this only for gzip."""

    def __init__(self, packed: IO[bytes]) -> None:
        self._packed = packed
        self._inflater = zlib.decompressobj()
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        while self._position < offset and self.read(min(offset - self._position, 2**20)):
            pass
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = b""
        while not data and not self._inflater.eof:
            packed = self._inflater.unconsumed_tail or self._packed.read(2**16)
            data = self._inflater.decompress(packed, len(buffer))
            if not (data or packed):
                raise EOFError("the zlib stream is cut off")
        if not data and (self._inflater.unused_data or self._packed.read(1)):
            raise zlib.error("there are bytes after the end of the zlib stream")
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


def _is_header(data: bytes) -> bool:
    return len(data) == _HEADER.size and _HEADER.unpack(data)[1] == masked_crc(data[:8])


def _cut_off(file: File, number: int) -> SourceError:
    return SourceError(
        f"{file}, record {number}: the file is cut off within this record. Fetch it again, or "
        "take the records before it with --skip-bad."
    )
