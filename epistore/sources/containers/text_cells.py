"""Arrow columns from cells that have no declared type: printed vectors and JSON values.

This module imports pyarrow.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from epistore.core.errors import SourceError
from epistore.io.file import File
from epistore.sources.containers.arrays import ColumnTest
from epistore.sources.containers.arrow import INFOS, Block
from epistore.sources.containers.json_lines import MEND, json_text, objects_of, parse_line
from epistore.sources.containers.lines import Line, read_text

_BLOCK_BYTES = 2**20  # of JSON text, whose Python objects are several times as large
_BLOCK_FILES = 1000
# What Python, NumPy and torch print around a vector, and its replacement. They are applied in this
# order.
_WRAPPERS = (
    (r",\s*(dtype|device|grad_fn|requires_grad|shape)=(\([^)]*\)|[^,)]*)", ""),
    (r"\b(np\.\w+|[aA]rray|tensor)\(([^()]*)\)", r"\2"),
    (r"\bnp\.(True|False)_", r"\1"),
    (r"\(", "["),
    (r"\)", "]"),
)
_PRINTED = r"^\s*(\[|\(.*,|np\.|[aA]rray\(|tensor\()"
_NUMBERS = r"(?i)^([-+.,\s\d\[\]]|[\d.]e|inf(inity)?|nan|true|false)*$"


def printed_vectors(column: Any, place: str) -> Any:
    """Text such as "[1 2]" or "(np.float64(1.5), 2)" as lists of numbers. Other text stays."""
    if column.type not in (pa.string(), pa.large_string()):
        return column
    cells = pc.if_else(pc.equal(column, ""), None, column)
    if not pc.any(pc.match_substring_regex(cells.drop_null()[:1], _PRINTED)).as_py():
        return column
    for wrapper, replacement in _WRAPPERS:
        cells = pc.replace_substring_regex(cells, wrapper, replacement)
    are_numbers = pc.match_substring_regex(cells, _NUMBERS)
    if pc.mean(are_numbers).as_py() <= 0.5:
        return column
    if pc.any(pc.match_substring(cells, "...")).as_py():
        raise SourceError(
            f"{place}: its vectors were printed with '...' in place of most values. Save them "
            "whole, as with .tolist()."
        )
    try:
        words = pa.array([cell and _nested_words(cell) for cell in cells.to_pylist()])
        if pc.any(pc.match_substring_regex(cells, "(?i)true|false")).as_py():
            return words.cast(_with_item_type(words.type, pa.bool_()))
        return keeping_large_integers(words.cast(_with_item_type(words.type, pa.float64())), words)
    except (ValueError, IndexError, pa.ArrowException) as error:
        odd = column.filter(pc.invert(are_numbers))[:1].to_pylist() or [str(error)]
        raise SourceError(
            f"{place}: not all of its cells are vectors ({odd[0]!r:.60}). Mend that."
        ) from error


def keeping_large_integers(floats: Any, words: Any) -> Any:
    """`floats`, which were parsed from `words`, unless that rounded large whole numbers. Then
    integers, or the words if no integer type holds them."""
    flat = words
    while pa.types.is_list(flat.type):
        flat = flat.flatten()
    flat = pc.utf8_trim_whitespace(flat.cast(pa.string()))
    is_whole = pc.all(pc.match_substring_regex(flat, r"^-?\d*$")).as_py()
    if not is_whole or pc.max(pc.utf8_length(flat)).as_py() < 16:
        return floats
    for integer in (pa.int64(), pa.uint64()):
        with suppress(pa.ArrowInvalid):
            return words.cast(_with_item_type(words.type, integer))
    return words


def json_blocks(
    files: Sequence[File], is_text: ColumnTest, is_dropped: ColumnTest
) -> Iterator[Block]:
    """A row for each line, or for each of several JSON documents. Nested keys are joined by "/"."""

    def columns(prefix: str, rows: list[dict[str, Any]]) -> Iterator[tuple[str, Any]]:
        for key in dict.fromkeys(chain.from_iterable(rows)):
            name, cells = prefix + key, [row.get(key) for row in rows]
            if is_dropped(name):
                yield name, None
            elif is_text(name) or name in INFOS:
                yield name, _texts(cells)
            elif set(map(type, cells)) - {type(None)} == {dict}:
                yield from columns(f"{name}/", [cell or {} for cell in cells])
            else:
                yield name, _column(cells)

    blocks: Iterator[list[dict[str, Any]]]
    if files[1:] and files[0].suffix == ".json":
        runs = (files[at : at + _BLOCK_FILES] for at in range(0, len(files), _BLOCK_FILES))
        blocks = ([parse_line(f, Line(1, 0, read_text(f)), MEND) for f in run] for run in runs)
    else:
        blocks = (rows for file in files for rows in objects_of(file, _BLOCK_BYTES))
    return (Block(len(rows), list(columns("", rows))) for rows in blocks)


def _column(cells: list[Any]) -> Any:
    """JSON values as an Arrow array. Values of several types, and numbers that no type holds
    exactly, become JSON text."""
    with suppress(OverflowError, pa.ArrowException):
        try:
            return pa.array(cells)
        except OverflowError:  # pyarrow does not try uint64 by itself
            words = pa.array(_as_words(cells))
            return words.cast(_with_item_type(words.type, pa.uint64()))
    return _texts(cells)


def _texts(cells: list[Any]) -> Any:
    return pa.array([None if cell is None else json_text(cell) for cell in cells], pa.string())


def _as_words(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_as_words, value))
    return None if value is None else repr(value)


def _nested_words(text: str) -> Any:
    """["1", "2"] for "[1 2]", to any depth."""
    lists: list[list[Any]] = [[]]
    for part in re.split(r"([\[\]])", text):
        if part == "[":
            lists.append([])
        elif part == "]":
            closed = lists.pop()
            lists[-1].append(closed)
        else:
            lists[-1] += part.replace(",", " ").split()
    ((value,),) = lists
    return value


def _with_item_type(kind: Any, item: Any) -> Any:
    """The type of lists as deep as those of `kind`, with other items."""
    return pa.list_(_with_item_type(kind.value_type, item)) if pa.types.is_list(kind) else item
