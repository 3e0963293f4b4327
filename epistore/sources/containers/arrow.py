"""Parquet and Arrow files, and their columns as NumPy rows.

This module imports pyarrow, so import it where it is used.
"""

import json
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from epistore.core.errors import SourceError
from epistore.core.rows import Array, decode_text, object_rows
from epistore.io.file import File
from epistore.io.limits import check_expansion

INFOS = ("info", "infos")
"""Columns whose keys vary from step to step, so that they stay JSON text."""


class Block(NamedTuple):
    """Some rows of a table. A column that was not read is None."""

    length: int
    columns: list[tuple[str, Any]]


@contextmanager
def open_parquet(file: File) -> Iterator[Any]:
    """A `pyarrow.parquet.ParquetFile`. What pyarrow raises in the block names the file."""
    with (
        file.seekable() as content,
        _reporting_damage(file),
        content.open("rb") if isinstance(content, Path) else nullcontext(content) as stream,
        # Without a buffer size, a row group is read whole, and a file may be one row group.
        pq.ParquetFile(
            stream, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True
        ) as parquet,
    ):
        check_expansion(file, file.size, unpacked_bytes(parquet))
        yield parquet


def unpacked_bytes(parquet: Any) -> int:
    """Roughly a Parquet file's size once decoded. Each value counts as a byte at least, since the
    stated sizes do not show run-length coding."""
    total = 0
    for group in map(parquet.metadata.row_group, range(parquet.num_row_groups)):
        values = sum(group.column(at).num_values for at in range(group.num_columns))
        total += max(group.total_byte_size, group.num_rows, values)
    return total


def read_table(file: File, columns: Sequence[str] | None = None, checked: bool = True) -> Any:
    """A Parquet file, or an Arrow file or stream, as a `pyarrow.Table`.

    Unless it is `checked`, call `check_column` before using the values of a column.
    """
    if file.suffix == ".parquet" or file.head(4) == b"PAR1":
        with open_parquet(file) as parquet:
            return parquet.read(columns, use_threads=False)
    data = file.read()
    with _reporting_damage(file):
        open_ipc = pa.ipc.open_file if data.startswith(b"ARROW1") else pa.ipc.open_stream
        table = open_ipc(data).read_all()
        table.validate(full=checked)
        return table if columns is None else table.select(columns)


def check_column(column: Any, place: object) -> None:
    with _reporting_damage(place):
        column.validate(full=True)


def column_rows(column: Any, place: object) -> Array:
    """An Arrow array, chunked or not, as one row per cell. `place` names file and column.

    Numbers and lists of one shape give a plain array; lists that vary give an object array of
    arrays; text and bytes give one of `str` or `bytes`; all else gives one of JSON text.
    """
    if isinstance(column, pa.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    if isinstance(column.type, pa.FixedShapeTensorType) and len(column) and not column.null_count:
        tensors: Array = column.to_numpy_ndarray()
        return tensors
    if isinstance(column, pa.ExtensionArray):
        column = column.storage
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if is_numeric(column.type):
        return _numbers(column, place)
    cells = python_values(column)
    if not column.null_count and all(isinstance(cell, str | bytes) for cell in cells):
        return object_rows(cells)
    return object_rows([json.dumps(cell, default=str, ensure_ascii=False) for cell in cells])


def python_values(column: Any) -> list[Any]:
    """`to_pylist`, for columns whose text need not be UTF-8."""
    try:
        return list(column.to_pylist())
    except UnicodeDecodeError:
        return [_python_value(cell) for cell in column]


def _python_value(cell: Any) -> Any:
    if cell.is_valid and isinstance(cell, pa.StringScalar):
        return decode_text(cell.as_buffer().to_pybytes())
    if cell.is_valid and isinstance(cell, pa.StructScalar):
        return {key: _python_value(value) for key, value in cell.items()}
    return python_values(cell.values) if cell.is_valid and is_list(cell.type) else cell.as_py()


def is_list(type: Any) -> bool:
    return isinstance(type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def is_numeric(type: Any) -> bool:
    """Whether an Arrow type is a number or a bool, or lists of them to any depth."""
    while is_list(type):
        type = type.value_type
    return bool(
        pa.types.is_integer(type) or pa.types.is_floating(type) or pa.types.is_boolean(type)
    )


def _numbers(column: Any, place: object) -> Array:
    """Numbers or nested lists of them as one array, or as an array of arrays if the lists vary in
    length."""
    shape, values = [len(column)], column
    while True:
        if values.null_count:
            raise SourceError(f"{place}: some values are null. Fill them in, or --drop the field.")
        if not is_list(values.type):
            numbers: Array = values.to_numpy(zero_copy_only=False)
            return numbers.reshape(shape)
        lengths = values.value_lengths().to_numpy()
        if (lengths != lengths[:1]).any():
            return object_rows([_cell(cell.values, place) for cell in column])
        shape.append(int(lengths[0]) if math.prod(shape) else 0)
        values = values.flatten()


def _cell(values: Any, place: object) -> Array:
    cell = _numbers(values, place)
    if cell.dtype == np.dtype(object):
        raise SourceError(f"{place}: a cell's lists differ in length. Pad them, or --drop it.")
    return cell


@contextmanager
def _reporting_damage(file: object) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeError) as error:
        cause = " ".join(str(error).split())[:200]
        raise SourceError(
            f"{file}: the table is cut off or corrupt ({cause}). Fetch it again."
        ) from error
