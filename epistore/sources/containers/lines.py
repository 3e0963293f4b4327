"""The lines of a text file, which may be compressed. A long one is measured before it is read."""

import bz2
import gzip
import lzma
import os
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any, NamedTuple

from epistore.core.errors import SourceError
from epistore.core.rows import BLOCK_BYTES
from epistore.io.file import File
from epistore.io.limits import MAX_RECORD_BYTES, check_expansion

_UNPACKERS: dict[str, Callable[[Any], Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_LONG_LINE_BYTES = 2**25
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"


class Line(NamedTuple):
    """A line that is not blank."""

    number: int
    offset: int
    data: bytes


def unpacked_suffix(file: File) -> str:
    """A file's suffix without that of its compression: ".csv" for `steps.csv.gz`."""
    name, suffix = os.path.splitext(file.name)
    return os.path.splitext(name)[1] if suffix in _UNPACKERS else suffix


def read_text(file: File) -> bytes:
    """All of a file that has to be parsed in one piece."""
    if file.suffix not in _UNPACKERS:
        _check_length(file, file.size)
        return file.read()
    _check_length(file, sum(map(len, _chunks(file))))
    return b"".join(_chunks(file))


def lines_of(file: File, offset: int = 0, number: int = 1) -> Iterator[Line]:
    """The lines that are not blank. To start at a line that was seen before, give its offset and
    number."""
    for block in line_blocks(file, offset, 2**16):
        yield from lines_in(block, offset, number)
        offset, number = offset + len(block), number + len(block.splitlines())


def lines_in(block: bytes, offset: int, number: int) -> Iterator[Line]:
    """The lines of a block that starts at this offset and line number of its file."""
    for line in block.splitlines(keepends=True):
        data = line if offset else line.removeprefix(_BYTE_ORDER_MARK)
        if data and not data.isspace():
            yield Line(number, offset + len(line) - len(data), data)
        number, offset = number + 1, offset + len(line)


def line_blocks(file: File, offset: int, size: int) -> Iterator[bytes]:
    """Whole lines, about `size` bytes of them at a time."""
    unfinished: list[bytes] = []
    is_measured = False
    for chunk in _chunks(file, offset, size):
        if end := _after_last_line(chunk):
            yield b"".join([*unfinished, memoryview(chunk)[:end]])
            unfinished.clear()
        unfinished.append(chunk[end:])
        if len(unfinished) * size > _LONG_LINE_BYTES and not is_measured:
            _measure_lines(file)
            is_measured = True
    if rest := b"".join(unfinished):
        yield rest


def _chunks(file: File, offset: int = 0, size: int = BLOCK_BYTES) -> Iterator[bytes]:
    with file.open() as packed, _UNPACKERS.get(file.suffix, nullcontext)(packed) as stream:
        stream.seek(offset)
        while chunk := stream.read(size):
            check_expansion(file, file.size, stream.tell())
            yield chunk


def _after_last_line(chunk: bytes) -> int:
    """The offset after a chunk's last line break, or 0. A carriage return at the very end does not
    count, since a line feed may follow."""
    return chunk.rfind(b"\n") + 1 or chunk.rfind(b"\r", 0, -1) + 1


def _measure_lines(file: File) -> None:
    """Raises if a line is too long to be held in memory, without holding it."""
    number, length = 1, 0
    for chunk in _chunks(file):
        first_end = chunk.find(b"\n") + 1 or chunk.find(b"\r") + 1
        length += first_end or len(chunk)
        _check_length(f"{file}, line {number}", length)
        if first_end:
            number, length = number + chunk.count(b"\n"), len(chunk) - _after_last_line(chunk)


def _check_length(place: object, length: int) -> None:
    if length > MAX_RECORD_BYTES:
        raise SourceError(
            f"{place}: over {MAX_RECORD_BYTES:,} bytes of text in one piece. Save it with one step "
            "on each line."
        )
