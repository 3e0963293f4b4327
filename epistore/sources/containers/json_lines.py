"""JSON and JSON Lines, as any tool saves them, with errors that name the line."""

import codecs
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

import jiter
import numpy as np

from epistore.core.errors import SourceError
from epistore.core.rows import decode_text
from epistore.io.file import File
from epistore.io.limits import MAX_NESTING
from epistore.sources.containers.lines import Line, line_blocks, lines_in, lines_of, read_text

MEND = "Mend it, or remove it."
_FETCH = "Mend it, or fetch it again."
_SKIP = "Mend it, or go on without it with --skip-bad."
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))
_LEVEL_CHANGE = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int8)


def read_json(file: File) -> Any:
    """The value of a file that is one JSON document."""
    data = read_text(file)
    try:
        return parse_json(data.decode(json.detect_encoding(data)).encode(), file)
    except UnicodeError:
        raise SourceError(f"{file}: not valid JSON (it is not UTF-8). {_FETCH}") from None


def is_json_lines(file: File) -> bool:
    """Whether the first two lines each hold an object, as they cannot in one JSON document."""
    starts = [line.data.strip() for line in islice(lines_of(file), 2)]
    return [(line[:1], line[-1:]) for line in starts] == [(b"{", b"}")] * 2


def is_cut_in_first_line(head: bytes) -> bool:
    """Whether the start of a file looks like JSON Lines that were cut off within the first line."""
    text = head.removeprefix(codecs.BOM_UTF8).strip()
    return text.startswith(b"{") and b"\n" not in text and text.count(b"{") > text.count(b"}")


def objects_of(file: File, size: int) -> Iterator[list[dict[str, Any]]]:
    """The object on each line, for about `size` bytes of lines at a time."""
    offset, number = 0, 1
    for block in line_blocks(file, 0, size):
        lines, rows = block.splitlines(), []
        with suppress(ValueError):
            rows = list(map(jiter.from_json, lines))
        if set(map(type, rows)) != {dict} or _is_too_deep(block):
            # Line by line takes three times as long, but knows blank lines and names a bad one.
            rows = [parse_line(file, each, MEND) for each in lines_in(block, offset, number)]
        yield rows
        offset, number = offset + len(block), number + len(lines)


def parse_line(file: File, line: Line, remedy: str = _SKIP) -> dict[str, Any]:
    place = f"{file}, line {line.number}"
    data = line.data.removeprefix(codecs.BOM_UTF8)  # concatenated files have several
    if not data.lstrip().startswith(b"{"):
        raise SourceError(
            f"{place}: not a JSON object (it starts with {line.data[:20]!r}). Write one object on "
            f"each line, with no array around them. {remedy}"
        )
    row: dict[str, Any] = parse_json(data.rstrip(), place, remedy)
    return row


def parse_json(data: bytes, place: object, remedy: str = _FETCH) -> Any:
    """The value of JSON text, which may hold `NaN` and `Infinity` as Python writes them."""
    if _is_too_deep(data):
        raise SourceError(f"{place}: nested over {MAX_NESTING} levels deep. {remedy}")
    try:
        return jiter.from_json(data)
    except ValueError as error:
        cause = re.sub("^EOF.*", "it is cut off at its end", str(error))
        cause = cause.replace("invalid unicode code point", "it is not UTF-8")
        cause = cause if b"\n" in data else cause.replace("line 1 ", "")
        raise SourceError(f"{place}: not valid JSON ({cause}). {remedy}") from None


def json_text(value: object) -> str:
    """A value as JSON text. A string stays as it is, without quotes, so that it reads the same
    whatever the other steps hold."""
    if isinstance(value, dict) and not value:  # most of RLlib's infos
        return "{}"
    return (
        value if isinstance(value, str) else json.dumps(json_compatible(value), ensure_ascii=False)
    )


def json_compatible(value: Any) -> Any:
    """A value in JSON's own types."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(json_compatible(key)): json_compatible(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [json_compatible(item) for item in value]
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
