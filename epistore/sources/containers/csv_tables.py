"""CSV files as people save them, as Arrow columns. This module imports pyarrow."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from epistore.core.errors import SourceError
from epistore.core.rows import BLOCK_BYTES
from epistore.io.file import File
from epistore.sources.containers.arrays import ColumnTest
from epistore.sources.containers.arrow import Block
from epistore.sources.containers.csv_layout import EMPTY, CsvLayout, layout_of
from epistore.sources.containers.lines import line_blocks
from epistore.sources.containers.text_cells import keeping_large_integers

# A quote that is never closed would otherwise draw the rest of the file into memory.
_MAX_QUOTED_BYTES = 2**27
_OPEN_QUOTE = rb'"[^"]*+(?:""[^"]*+)*+'


def csv_blocks(file: File, is_text: ColumnTest, is_number: ColumnTest) -> Iterator[Block]:
    """The file in blocks of rows, each with its own types. pyarrow's streaming reader would force
    the first block's types on all.

    Digits with leading zeros are text, as a serial number is, unless the column `is_number`.
    """
    layout = layout_of(file)
    names = (layout.names + [""] * layout.width)[: layout.width]
    are_text = [bool(name) and is_text(name) for name in names]
    may_be_codes = {str(at) for at, name in enumerate(names) if name and not is_number(name)}
    for number, text in _row_blocks(file, layout):
        columns = _columns(file, number, text, layout, are_text, may_be_codes)
        may_have_empty_row = all(each.null_count or each.type == pa.string() for each in columns)
        if may_have_empty_row and (tidy := _tidied(text, layout)) != text:
            columns = _columns(file, number, tidy + b"\n", layout, are_text, may_be_codes)
        block = []
        for at, (name, column) in enumerate(zip(names, columns, strict=True)):
            is_blank = not name and pa.types.is_null(column.type)
            if at >= len(layout.names) and not is_blank:
                raise SourceError(
                    f"{file}: its header names {len(layout.names)} columns, but its rows have "
                    f"{layout.width}. Give each column a name."
                )
            if name or (at and not is_blank):  # a first column without a name is pandas' index
                block.append((name or f"unnamed {at}", column))
        yield Block(len(columns[0]), block)


def _row_blocks(file: File, layout: CsvLayout) -> Iterator[tuple[int, bytes]]:
    """Blocks of whole rows, each after the number of its first line. A quoted cell may hold line
    breaks."""
    if layout.start is None:
        return
    ends = layout.delimiter.encode() + rb"\r\n"
    # A quote opens only at the start of a cell, and must close at the end of one.
    sound = re.compile(rb'(?:[^"]++|(?<=[^%b])"|%b" *?(?![^%b]))*+' % (ends, _OPEN_QUOTE, ends))
    number, text, end = layout.start.number, b"", 0
    for block in line_blocks(file, layout.start.offset, BLOCK_BYTES):
        text = _tidied(text + block, layout) if layout.is_padded else text + block
        end = found.end() if b'"' in text and (found := sound.match(text)) else len(text)
        if end == len(text):
            if text and not text.isspace():
                yield number, text
            number, text = number + text.count(b"\n"), b""
        elif len(text) > _MAX_QUOTED_BYTES or not re.fullmatch(_OPEN_QUOTE, text[end:]):
            break
    if text:
        number += text.count(b"\n", 0, end)
        raise SourceError(
            f"{file}, line {number}: the quote that opens {text[end : end + 20]!r} is not closed "
            'at the end of its cell. Close it, and write a quote within quotes as "".'
        )


def _tidied(text: bytes, layout: CsvLayout) -> bytes:
    """The text without padding, or the rows of bare delimiters that a spreadsheet leaves."""
    delimiter = layout.delimiter.encode()
    empty_row = rb'(?<![^\r\n])(?:"")?(?:[%b](?:""| +)?)++(?![^\r\n])' % delimiter
    cell_start = rb"(?<![^%b\r\n])" % delimiter
    padding = rb" *+" if layout.is_padded else b""
    return re.sub(rb'%b|%b%b(%b"?)?' % (empty_row, cell_start, padding, _OPEN_QUOTE), rb"\1", text)


def _columns(
    file: File,
    number: int,
    text: bytes,
    layout: CsvLayout,
    are_text: list[bool],
    may_be_codes: set[str],
) -> Any:
    """Parses a block that starts at line `number`. The columns `may_be_codes` stay text if a cell
    has a leading zero."""

    def on_bad_row(row: Any) -> str:
        if not row.text.strip(" ,;\t") or row.text.startswith("# "):
            return "skip"
        bad_rows.append(row)
        return "error"

    def read(types: dict[str, Any], only: list[str]) -> Any:
        return pyarrow.csv.read_csv(
            pa.BufferReader(text),
            pyarrow.csv.ReadOptions(
                use_threads=False, block_size=min(len(text) + 1, 2**31 - 1), column_names=keys
            ),
            pyarrow.csv.ParseOptions(
                delimiter=layout.delimiter,
                newlines_in_values=b'"' in text,
                invalid_row_handler=on_bad_row,
            ),
            pyarrow.csv.ConvertOptions(
                check_utf8=False,
                column_types=types,
                include_columns=only,
                null_values=EMPTY,
                decimal_point=layout.decimal_mark,
            ),
        )

    bad_rows: list[Any] = []
    keys = list(map(str, range(layout.width)))
    try:
        table = read({k: pa.string() for k, t in zip(keys, are_text, strict=True) if t}, keys)
    except pa.ArrowException as error:
        cause = str(error)[:200]
        for row in bad_rows:
            number += (b"\n" + text).partition(b"\n" + row.text.encode())[0].count(b"\n")
            cause = f"Expected {layout.width} columns, got {row.actual_columns}: {row.text!r:.60}"
        raise SourceError(f"{file}, line {number}: not valid CSV ({cause}). Mend it.") from error
    columns = dict(zip(keys, table.columns, strict=True))
    if altered := [key for key in keys if _may_be_altered(columns[key])]:
        written = read(dict.fromkeys(altered, pa.string()), altered)
        for key in altered:
            is_date = pa.types.is_temporal(columns[key].type)
            columns[key] = (
                written[key] if is_date else keeping_large_integers(columns[key], written[key])
            )
    whole = [key for key in may_be_codes if pa.types.is_integer(columns[key].type)]
    if whole and _has_leading_zero(text):
        written = read(dict.fromkeys(whole, pa.string()), whole)
        for key in whole:
            if pc.any(pc.match_substring_regex(written[key], r"^\s*0\d")).as_py():
                columns[key] = written[key]
    return list(columns.values())


def _has_leading_zero(text: bytes) -> bool:
    """Whether any number starts like `07`. This is many times as fast as a regular expression, and
    spares most blocks a second parse."""
    codes = np.frombuffer(b"\n" + text, np.uint8)
    is_digit = codes - np.uint8(ord("0")) < 10
    is_within = is_digit | (codes == ord(".")) | (codes == ord("-"))
    return bool((~is_within[:-2] & (codes[1:-1] == ord("0")) & is_digit[2:]).any())


def _may_be_altered(column: Any) -> bool:
    """Whether pyarrow may have changed what was written. It parses dates, and makes floats of whole
    numbers that do not fit int64."""
    if pa.types.is_floating(column.type):
        return any(
            (np.abs(each.to_numpy(zero_copy_only=False)) >= 2**63).any() for each in column.chunks
        )
    return bool(pa.types.is_temporal(column.type))
