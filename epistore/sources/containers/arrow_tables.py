"""Parquet, Arrow, CSV and JSON Lines files as named arrays. This module imports pyarrow.

A file is decoded once, a block at a time, into a scratch file. So memory does not grow with the
file, and a column gets one dtype even if its first fraction is in the last line.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import pyarrow as pa

from epistore.core.errors import SourceError
from epistore.core.rows import BLOCK_BYTES
from epistore.io.file import File
from epistore.sources.containers.arrays import ColumnTest, SourceArray
from epistore.sources.containers.arrow import INFOS, Block, open_parquet, read_table, unpacked_bytes
from epistore.sources.containers.csv_layout import CSV_SUFFIXES
from epistore.sources.containers.csv_tables import csv_blocks
from epistore.sources.containers.lines import unpacked_suffix
from epistore.sources.containers.scratch import Scratch
from epistore.sources.containers.spooled_column import SpooledColumn
from epistore.sources.containers.text_cells import json_blocks, printed_vectors

_STEPS = ("steps", "transitions", "trajectory")


def table_arrays(
    files: Sequence[File],
    place: str,
    scratch: Scratch,
    is_dropped: ColumnTest,
    is_number: ColumnTest = lambda name: False,
) -> dict[str, SourceArray]:
    """The columns of files that make one table together. The members of a struct become
    `<column>/<member>`."""
    texts: set[str] = set()
    while True:
        columns: dict[str, SpooledColumn] = {}
        starts = [0]
        for block in _blocks(files, texts.__contains__, is_dropped, is_number):
            for name, cells in _leaves(block.columns) if block.length else ():
                if name not in columns:
                    columns[name] = SpooledColumn(place, name, scratch, starts)
                try:
                    if is_dropped(name):
                        raise SourceError(f"{place}, {name}: it is needed, so do not --drop it.")
                    if name not in texts:
                        cells = printed_vectors(cells, f"{place}, {name}")
                    columns[name].add(cells)
                except SourceError as error:
                    columns[name].fault = columns[name].fault or str(error)
            starts += [starts[-1] + block.length] if block.length else []
        # A column that turns out to be text may have been parsed as numbers in some blocks. Then
        # the files are read again, to get those cells as they were written.
        if not (mixed := {name for name, column in columns.items() if column.is_mixed} - texts):
            return {name: column.array() for name, column in columns.items()}
        texts |= mixed


def _blocks(
    files: Sequence[File], is_text: ColumnTest, is_dropped: ColumnTest, is_number: ColumnTest
) -> Iterator[Block]:
    file, suffix = files[0], unpacked_suffix(files[0])
    if suffix == ".parquet":
        yield from _parquet_blocks(file, is_dropped)
    elif suffix in (".arrow", ".feather"):
        table = read_table(file)
        yield Block(len(table), list(zip(table.column_names, table.columns, strict=True)))
    elif suffix in CSV_SUFFIXES:
        yield from csv_blocks(file, lambda name: is_text(name) or is_dropped(name), is_number)
    else:
        yield from json_blocks(files, is_text, is_dropped)


def _parquet_blocks(file: File, is_dropped: ColumnTest) -> Iterator[Block]:
    with open_parquet(file) as parquet:
        rows = BLOCK_BYTES * parquet.metadata.num_rows // max(1, unpacked_bytes(parquet))
        names = parquet.schema_arrow.names
        unread = dict.fromkeys(filter(is_dropped, names))
        kept = [name for name in names if name not in unread] if unread else None
        for batch in parquet.iter_batches(max(1, min(rows, 2**16)), None, kept, use_threads=False):
            columns = zip(batch.column_names, batch.columns, strict=True)
            yield Block(len(batch), [*columns, *unread.items()])


def _leaves(columns: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """The columns, with each struct replaced by its members. A column that was not read is None."""
    for name, column in columns:
        if isinstance(column, pa.ChunkedArray):
            column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
        if column is None or name in INFOS:
            yield name, column
        elif name in _STEPS and _is_list_of_structs(column):  # each row is an episode
            keys = (part.name for part in column.type.value_type)
            lists = (pa.ListArray.from_arrays(column.offsets, v) for v in column.values.flatten())
            yield from zip(keys, lists, strict=True)
        elif pa.types.is_struct(column.type):
            parts = dict(zip((part.name for part in column.type), column.flatten(), strict=True))
            if parts.keys() == {"bytes", "path"}:  # an image, as Hugging Face saves it
                yield name, parts["bytes"]
            else:
                yield from _leaves((f"{name}/{key}", part) for key, part in parts.items())
        else:
            yield name, column


def _is_list_of_structs(column: Any) -> bool:
    is_list = pa.types.is_list(column.type) and not column.null_count
    return bool(is_list and pa.types.is_struct(column.type.value_type))
