"""TFRecord files: checksummed records, one after another, perhaps inside one compressed stream."""

import gzip
import io
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

import google_crc32c

from epistore.core.errors import SourceError
from epistore.io.file import File
from epistore.io.limits import MAX_RECORD_BYTES, check_expansion

Compression = Literal["gzip", "zlib"]

_HEADER = struct.Struct("<8sI")  # the payload's length, and the checksum of that
_FOOTER = struct.Struct("<I")  # the payload's checksum


class TfRecord(NamedTuple):
    number: int
    """Counted from 0 at the start of the file."""
    payload: bytes | None
    """The record's bytes, or None if they fail their checksum. The next one can still be found."""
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


def read_records(file: File, start: int = 0, stop: int | None = None) -> Iterator[TfRecord]:
    """The records that begin within a range of bytes. Earlier ones are stepped over, not read."""
    for number, payload, footer, is_last in _framed(file, start, stop, with_payloads=True):
        is_sound = footer == _FOOTER.pack(masked_crc(payload))
        yield TfRecord(number, payload if is_sound else None, is_last)


def count_records(file: File, start: int = 0, stop: int | None = None) -> int:
    """How many records `read_records` gives. One whose framing is damaged is the last of them."""
    count = 0
    try:
        for _ in _framed(file, start, stop, with_payloads=False):
            count += 1
    except SourceError:
        return count + 1
    return count


def _framed(
    file: File, start: int, stop: int | None, with_payloads: bool
) -> Iterator[tuple[int, bytes, bytes, bool]]:
    """The number, payload and footer of each record in the range, and whether it is the last."""
    compression, number, offset = compression_of(file), 0, 0
    with _opened(file, compression) as stream:
        while (stop is None or offset < stop) and (header := stream.read(_HEADER.size)):
            place = f"{file}, record {number}"
            length = _length(header, place, offset)
            end = offset + _HEADER.size + length + _FOOTER.size
            if compression:
                check_expansion(place, file.size, end)
            elif end > file.size and offset >= start:
                raise _cut_off(place)
            payload = footer = b""
            if compression or (with_payloads and offset >= start):
                payload, footer = stream.read(length), stream.read(_FOOTER.size)
                if len(footer) < _FOOTER.size:
                    raise _cut_off(place)
            else:
                stream.seek(end)
            if offset >= start:
                yield number, payload, footer, with_payloads and not stream.peek(1)
            number, offset = number + 1, end


def _length(header: bytes, place: str, offset: int) -> int:
    if len(header) < _HEADER.size:
        raise _cut_off(place)
    if not _is_header(header):
        raise SourceError(
            f"{place}: the length at byte {offset:,} fails its checksum, so the file is corrupt or "
            "is not a TFRecord file. Fetch it again, or take the records before it with --skip-bad."
        )
    if (length := int.from_bytes(header[:8], "little")) > MAX_RECORD_BYTES:
        raise SourceError(
            f"{place}: it claims {length:,} bytes, past the limit of {MAX_RECORD_BYTES:,}. "
            "Fetch the file again."
        )
    return length


@contextmanager
def _opened(file: File, compression: Compression | None) -> Iterator[Any]:
    with file.open() as stream:
        if compression != "zlib":
            yield gzip.GzipFile(fileobj=stream) if compression else stream
            return
        import pyarrow as pa

        # The standard library has no zlib stream, and Arrow's "gzip" reads both. The buffer is
        # tiny so that reading ahead into damage does not cost the records before it.
        try:
            yield io.BufferedReader(pa.CompressedInputStream(stream, "gzip"), _HEADER.size)
        except OSError as error:
            raise OSError(f"the zlib stream is cut off or corrupt: {error}") from error


def _is_header(data: bytes) -> bool:
    return len(data) == _HEADER.size and _HEADER.unpack(data)[1] == masked_crc(data[:8])


def _cut_off(place: str) -> SourceError:
    return SourceError(
        f"{place}: the file is cut off within this record. Fetch it again, or take the "
        "records before it with --skip-bad."
    )
