"""JSON and JSON Lines, as any tool saves them, with errors that name the line."""

import codecs
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec
import numpy as np

from epistore.core.errors import SourceError
from epistore.core.rows import decode_text
from epistore.io.file import File
from epistore.io.limits import MAX_NESTING, MAX_RECORD_BYTES

_FETCH = "Mend it, or fetch it again."
_SKIP = "Mend it, or go on without it with --skip-bad."
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))
_LEVEL_CHANGE = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int8)


class Line(NamedTuple):
    """A line that is not blank."""

    number: int
    offset: int
    data: bytes


def read_json(file: File) -> Any:
    """The value of a file that is one JSON document."""
    if file.size > MAX_RECORD_BYTES:
        raise _too_long(file)
    return parse_json(file.read(), file)


def lines_of(file: File, offset: int = 0, number: int = 1) -> Iterator[Line]:
    """The lines, unparsed. They may start from the offset and number of one seen before."""
    with file.open() as stream:
        stream.seek(offset)
        while data := stream.readline(MAX_RECORD_BYTES + 1):
            if len(data) > MAX_RECORD_BYTES:
                raise _too_long(f"{file}, line {number}")
            for line in data.splitlines(keepends=True) if b"\r" in data else (data,):
                if line.removeprefix(codecs.BOM_UTF8).strip():
                    yield Line(number, offset, line)
                number, offset = number + 1, offset + len(line)


def is_cut_in_first_line(head: bytes) -> bool:
    """Whether the start of a file is all that is left of a line that holds an object."""
    text = head.removeprefix(codecs.BOM_UTF8).strip()
    return text.startswith(b"{") and b"\n" not in text and text.count(b"{") > text.count(b"}")


def parse_line(file: File, line: Line, remedy: str = _SKIP) -> dict[str, Any]:
    place = f"{file}, line {line.number}"
    if line.data.removeprefix(codecs.BOM_UTF8).lstrip()[:1] != b"{":
        raise SourceError(
            f"{place}: not a JSON object (it starts with {line.data[:20]!r}). Write one object on "
            f"each line, with no array around them. {remedy}"
        )
    row: dict[str, Any] = parse_json(line.data, place, remedy)
    return row


def parse_json(data: bytes, place: object, remedy: str = _FETCH) -> Any:
    """The value of JSON text, which may hold `NaN` and `Infinity` as Python writes them."""
    if _is_too_deep(data):
        raise SourceError(f"{place}: nested over {MAX_NESTING} levels deep. {remedy}")
    try:
        try:
            return msgspec.json.decode(data)  # six times as fast as json on lists of floats
        except msgspec.DecodeError:
            return json.loads(data)  # knows NaN, a byte-order mark and UTF-16
    except json.JSONDecodeError as error:
        at = f"line {error.lineno}, " * (b"\n" in data.rstrip()) + f"column {error.colno}"
        at = "its end" if error.pos >= len(error.doc.rstrip()) else at
        cause = f"{error.msg.removesuffix(' at')} at {at}"
    except (ValueError, RecursionError) as error:
        cause = "it is not UTF-8" if isinstance(error, UnicodeError) else str(error)
    raise SourceError(f"{place}: not valid JSON ({cause}). {remedy}")


def plain(value: Any) -> Any:
    """A value in JSON's own types."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(plain(key)): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, bytes):
        return decode_text(value)
    return value if isinstance(value, str | int | float | None) else str(value)


def _is_too_deep(data: bytes) -> bool:
    if len(data) <= MAX_NESTING:
        return False
    unescaped = re.sub(rb"\\.", b"", data) if b"\\" in data else data
    structure = unescaped.translate(None, _NOT_STRUCTURE)
    if structure.count(b"[") + structure.count(b"{") <= MAX_NESTING:
        return False
    brackets = np.frombuffer(b"".join(structure.split(b'"')[::2]), np.uint8)
    return bool(_LEVEL_CHANGE[brackets].cumsum(dtype=np.int32).max(initial=0) > MAX_NESTING)


def _too_long(place: object) -> SourceError:
    return SourceError(
        f"{place}: over {MAX_RECORD_BYTES:,} bytes of JSON in one piece. Split it into lines."
    )
