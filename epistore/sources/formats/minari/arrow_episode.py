"""An episode that is stored as Arrow or Parquet. This module imports pyarrow."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from epistore.core.errors import SourceError
from epistore.core.rows import Array
from epistore.io.file import File
from epistore.sources.containers.arrow import check_column, column_rows, open_parquet, read_table
from epistore.sources.formats.minari.metadata import PER_ACTION, MinariMetadata
from epistore.sources.source import Request


def read_arrays(
    parts: Sequence[File], metadata: MinariMetadata, request: Request
) -> dict[str, Array]:
    """Every leaf by its path. Actions and rewards lose the last row, which only fills the table."""
    table = pa.concat_tables(
        read_table(p, _needed(p, metadata, request), checked=False) for p in parts
    )
    arrays = {}
    for field, column in zip(table.schema, table.columns, strict=True):
        values = column[:-1] if field.name in PER_ACTION else column
        for path, leaf_field, leaf in _leaves(field.name, field, values):
            shape = metadata.spaces[path].shape if path in metadata.spaces else _shape(leaf_field)
            try:
                if parts[0].suffix != ".parquet":
                    check_column(leaf, f"{parts[0]}, {path}")
                arrays[path] = rows = _shaped(leaf, shape, f"{parts[0]}, {path}")
            except SourceError:
                if request.wants(metadata.expected_name(path)):
                    raise
                continue
            if shape is None and rows.ndim == 2 and field.name in ("observations", "actions"):
                request.note(
                    f"the metadata has no space for {path}, so it stays flat, as it is stored"
                )
    return arrays


def _needed(part: File, metadata: MinariMetadata, request: Request) -> list[str] | None:
    """The columns of a Parquet file without the dropped ones, whose pages may be damaged."""
    if part.suffix != ".parquet":
        return None
    with open_parquet(part) as parquet:
        empty = pa.Table.from_batches([], parquet.schema_arrow)
    needed = []
    for field in empty.schema:
        paths, dotted = (_leaves(field.name, field, empty[field.name], mark) for mark in "/.")
        for (path, _, _), (column, _, _) in zip(paths, dotted, strict=True):
            is_named = path in metadata.spaces or field.name in (*PER_ACTION, "infos")
            if not is_named or request.wants(metadata.expected_name(path)):
                needed.append(column)
    # The infos alone do not tell the number of steps.
    return needed if any(not column.startswith("infos") for column in needed) else None


def _shaped(column: Any, shape: tuple[int, ...] | None, place: str) -> Array:
    rows = column_rows(column, place)
    if rows.ndim != 2 or shape is None:
        return rows
    if math.prod(shape) != rows.shape[1]:
        raise SourceError(
            f"{place}: a step has {rows.shape[1]} values, but the metadata gives it the shape "
            f"{shape}. Fetch the dataset again."
        )
    return rows.reshape(len(rows), *shape)


def _leaves(path: str, field: Any, values: Any, mark: str = "/") -> Iterator[tuple[str, Any, Any]]:
    if not pa.types.is_struct(field.type):
        yield path, field, values
        return
    for inner, child in zip(field.type, values.flatten(), strict=True):
        yield from _leaves(f"{path}{mark}{inner.name}", inner, child, mark)


def _shape(field: Any) -> tuple[int, ...] | None:
    """The shape that an array in `infos` carries with it, such as "2,2", or "" for a number."""
    text = (field.metadata or {}).get(b"shape")
    return None if text is None else tuple(int(size) for size in text.split(b",") if size)
