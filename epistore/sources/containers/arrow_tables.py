"""Parquet, Arrow, CSV and JSON Lines files as named arrays. This module imports pyarrow.

A file is decoded once, a block at a time, into a scratch file. Memory then stays flat, and a column
has one type although a file of text may show its first fraction in the last line.
"""

import pickle
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import accumulate
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.json

from epistore.core.errors import SourceError
from epistore.core.rows import BLOCK_BYTES, Array, object_rows
from epistore.io.file import File
from epistore.io.limits import MAX_RECORD_BYTES
from epistore.sources.containers.arrays import BadArray, SourceArray
from epistore.sources.containers.arrow import column_rows, open_parquet, read_table, unpacked_bytes
from epistore.sources.containers.chunked import ChunkedArray
from epistore.sources.containers.csv_tables import csv_tables, vectors_in
from epistore.sources.containers.json_lines import lines_of, parse_line

_STEPS = ("steps", "transitions", "trajectory")


class _Piece(NamedTuple):
    """Some rows of one array in the scratch file."""

    offset: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]


def table_arrays(
    file: File, scratch: IO[bytes], note: Callable[[str], None]
) -> dict[str, SourceArray]:
    """The columns by name, with those of a struct below it. They are read from `scratch`."""
    pieces: dict[str, list[_Piece]] = {}
    faults: dict[str, str] = {}
    total = 0
    for table in filter(len, _tables(file)):
        for name, column in _leaves(zip(table.column_names, table.columns, strict=True)):
            pieces.setdefault(name, [])
            try:
                rows = _rows(column, f"{file}, {name}", note)
            except SourceError as error:
                faults[name] = str(error)
                continue
            pieces[name].append(_Piece(scratch.tell(), rows.dtype, rows.shape))
            pickle.dump(rows, scratch, protocol=5)
        total += len(table)
    return {
        name: BadArray(faults[name], (total,))
        if name in faults
        else _array(each, total, scratch, f"{file}, {name}")
        for name, each in pieces.items()
    }


def _tables(file: File) -> Iterator[Any]:
    if file.suffix == ".parquet":
        with open_parquet(file) as parquet:
            rows = BLOCK_BYTES * parquet.metadata.num_rows // max(1, unpacked_bytes(parquet))
            yield from parquet.iter_batches(max(1, min(rows, 2**16)), use_threads=False)
    elif file.suffix in (".arrow", ".feather"):
        yield read_table(file)
    elif file.suffix in (".csv", ".tsv"):
        yield from csv_tables(file)
    else:
        yield from _json_tables(file)


def _json_tables(file: File) -> Iterator[Any]:
    with file.open() as stream:
        while block := stream.read(BLOCK_BYTES) + stream.readline(MAX_RECORD_BYTES):
            options = pyarrow.json.ReadOptions(use_threads=False, block_size=len(block) + 1)
            try:
                yield pyarrow.json.read_json(pa.BufferReader(block), options)
            except pa.ArrowException as error:
                for line in lines_of(file):  # pyarrow does not tell the line
                    parse_line(file, line, "Mend it.")
                raise SourceError(
                    f"{file}: its lines are not one table ({str(error)[:200]}). Give each key "
                    "values of one type."
                ) from error


def _leaves(columns: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    for name, column in columns:
        if isinstance(column, pa.ChunkedArray):
            column = column.combine_chunks()
        if name in _STEPS and _is_list_of_structs(column):  # each row is an episode
            keys = (part.name for part in column.type.value_type)
            lists = (pa.ListArray.from_arrays(column.offsets, v) for v in column.values.flatten())
            yield from zip(keys, lists, strict=True)
            continue
        if not pa.types.is_struct(column.type) or name in ("info", "infos"):
            yield name, column
            continue
        parts = dict(zip((part.name for part in column.type), column.flatten(), strict=True))
        if parts.keys() == {"bytes", "path"}:  # an image, as Hugging Face saves it
            yield name, parts["bytes"]
        else:
            yield from _leaves((f"{name}/{key}", part) for key, part in parts.items())


def _is_list_of_structs(column: Any) -> bool:
    is_list = pa.types.is_list(column.type) and not column.null_count
    return bool(is_list and pa.types.is_struct(column.type.value_type))


def _rows(column: Any, place: str, note: Callable[[str], None]) -> Array:
    kind = column.type
    if column.null_count and (pa.types.is_floating(kind) or pa.types.is_null(kind)):
        note(f"empty cells of {place.rpartition(', ')[2]} are stored as NaN")
        column = column.cast(pa.float64()) if pa.types.is_null(kind) else column
        column = column.fill_null(np.nan)
    elif pa.types.is_temporal(kind):
        column = column.cast(pa.string())
    rows = column_rows(column, place)
    if rows.dtype == object and isinstance(rows[0], str) and rows[0].startswith("["):
        with suppress(ValueError):  # then it is text after all
            return vectors_in(rows)
    return rows


def _array(pieces: list[_Piece], total: int, scratch: IO[bytes], place: str) -> SourceArray:
    *starts, length = accumulate((piece.shape[0] for piece in pieces), initial=0)
    if length != total:
        return BadArray(f"{place}: some rows lack it, or it is there twice. Mend that.", (total,))
    forms = {(piece.dtype.hasobject, piece.shape[1:]) for piece in pieces}
    is_ragged = len(forms) > 1
    if is_ragged and (False, ()) in forms:
        return BadArray(f"{place}: it is a number in only some rows. Mend the others.", (total,))
    dtype = np.result_type(*{piece.dtype for piece in pieces}, *[object] * is_ragged)

    def decode(number: int) -> Array:
        scratch.seek(pieces[number].offset)
        rows: Array = pickle.load(scratch)  # written above, so it is no dataset's pickle
        return object_rows(list(rows)) if is_ragged else rows.astype(dtype, copy=False)

    shape = (total,) if is_ragged else (total, *pieces[0].shape[1:])
    return ChunkedArray(dtype, shape, starts, decode)
