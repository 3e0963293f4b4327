"""CSV files as people save them, as Arrow tables. This module imports pyarrow."""

import csv
import re
from collections.abc import Iterator
from statistics import mode
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from epistore.core.errors import SourceError
from epistore.core.rows import BLOCK_BYTES, Array
from epistore.io.file import File
from epistore.io.limits import MAX_RECORD_BYTES

_SAMPLE_BYTES = 2**18
_DELIMITERS = "\t;|,"  # the comma comes last, because it may be the decimal mark
_NUMBER = re.compile(r"\s*[-+]?[0-9]*([.,]?)[0-9]+([eE][-+]?[0-9]+)?\s*")
# pyarrow's own list also has "NaN" and "None", which are a number and a word.
_EMPTY = ["", "NA", "N/A", "#N/A", "NULL", "null"]


class _Dialect(NamedTuple):
    delimiter: str
    decimal_point: str
    names: list[str]
    start: int
    """The byte at which the first row of values starts."""


def csv_tables(file: File) -> Iterator[Any]:
    """A table for each block of rows. pyarrow's own stream would fix the types by the first."""
    with file.open() as stream:
        dialect = _dialect(file, _block(stream, _SAMPLE_BYTES))
        stream.seek(dialect.start)
        while block := _block(stream, BLOCK_BYTES):
            if block.strip():
                yield _table(file, block, dialect)


def vectors_in(cells: Array) -> Array:
    """Cells such as "[1, 2]" or "[1 2]", as lists and arrays are printed. Raises ValueError."""
    if not all(isinstance(cell, str) and cell.count("[") == 1 for cell in cells):
        raise ValueError
    return np.array([cell.strip("[]").replace(",", " ").split() for cell in cells], np.float64)


def _block(stream: IO[bytes], size: int) -> bytes:
    """Whole rows: a line break within quotes does not end one."""
    lines = [stream.read(size), stream.readline(MAX_RECORD_BYTES)]
    quotes = lines[0].count(b'"') + lines[1].count(b'"')
    while quotes % 2 and lines[-1]:
        lines.append(stream.readline(MAX_RECORD_BYTES))
        quotes += lines[-1].count(b'"')
    return b"".join(lines)


def _dialect(file: File, sample: bytes) -> _Dialect:
    """The header is the first row that is as wide as most and has names for its cells.

    `csv.Sniffer` does not do: a title or decimal commas make it choose the wrong delimiter.
    """
    if b"\0" in sample:
        raise SourceError(f"{file}: it is UTF-16 or not text at all. Save it as CSV in UTF-8.")
    lines = sample.splitlines(keepends=True)
    texts = [line.decode("utf-8-sig", "replace") for line in lines]
    for delimiter in _DELIMITERS:
        reader = csv.reader(texts, delimiter=delimiter, skipinitialspace=True)
        rows = [(row, reader.line_num) for row in reader if any(row)]
        if rows and (width := mode(len(row) for row, _ in reversed(rows))) > 1:
            break
    else:
        raise SourceError(f"{file}: it has no columns. Separate them by commas or semicolons.")
    # pandas leaves the name of its index empty, and a spreadsheet pads a title with empty cells.
    rows = [(row, line) for row, line in rows if len(row) == width]
    filled = mode(sum(map(bool, row)) for row, _ in reversed(rows))
    at = next(n for n, (row, _) in enumerate(rows) if sum(map(bool, row)) >= max(2, filled - 1))
    header, end = rows[at]
    if any(map(_NUMBER.fullmatch, header)) and header[-1] != str(width - 1 - (not header[0])):
        at, end, header = at - 1, end - 1, [str(number) for number in range(width)]
    cells = (cell for row, _ in rows[at + 1 :] for cell in row) if delimiter != "," else ()
    marks = {number[1] for number in map(_NUMBER.fullmatch, cells) if number}
    if marks >= {",", "."}:
        raise SourceError(
            f"{file}: some numbers have a comma and some a point, so either may be the decimal "
            "mark. Save them with one, and without separators for thousands."
        )
    names = [name.strip() or f"unnamed {number}" for number, name in enumerate(header)]
    return _Dialect(delimiter, "," if "," in marks else ".", names, sum(map(len, lines[:end])))


def _table(file: File, block: bytes, dialect: _Dialect) -> Any:
    def read(text_columns: list[str]) -> Any:
        return pyarrow.csv.read_csv(
            pa.BufferReader(block),
            pyarrow.csv.ReadOptions(
                use_threads=False, block_size=len(block) + 1, column_names=dialect.names
            ),
            pyarrow.csv.ParseOptions(
                delimiter=dialect.delimiter,
                newlines_in_values=True,
                invalid_row_handler=lambda row: "error" if row.text.strip(" ,;\t") else "skip",
            ),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(text_columns, pa.string()),
                null_values=_EMPTY,
                decimal_point=dialect.decimal_point,
            ),
        )

    try:
        table = read([])
        # Dates stay as they are written, whichever of their spellings pyarrow knows.
        if dates := [field.name for field in table.schema if pa.types.is_temporal(field.type)]:
            table = read(dates)
    except pa.ArrowException as error:
        raise SourceError(f"{file}: not a valid CSV ({str(error)[:200]}). Mend it.") from error
    # A spreadsheet writes an empty row as delimiters alone, and may add empty columns.
    if any(column.null_count for column in table.columns):
        is_empty = (
            pc.equal(c, "") if c.type == pa.string() else c.is_null() for c in table.columns
        )
        table = table.filter(~np.logical_and.reduce([each.to_numpy() for each in is_empty]))
    return table.select([n for n, name in enumerate(dialect.names) if name[:8] != "unnamed "])
