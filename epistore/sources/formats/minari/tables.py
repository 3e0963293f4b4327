"""An episode that is stored as Arrow or Parquet. This module imports pyarrow."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from epistore.core.errors import SourceError
from epistore.core.rows import Array
from epistore.io.file import File
from epistore.sources.containers.arrow import column_rows, read_table
from epistore.sources.formats.minari.episode import PER_ACTION
from epistore.sources.formats.minari.metadata import Metadata
from epistore.sources.source import Request


def read_columns(parts: Sequence[File], metadata: Metadata, request: Request) -> dict[str, Array]:
    """Every leaf by its path, in its own shape and without the filler row."""
    table = pa.concat_tables(map(read_table, parts))
    columns = {}
    for field, column in zip(table.schema, table.columns, strict=True):
        values = column[:-1] if field.name in PER_ACTION else column
        for path, leaf_field, leaf in _leaves(field.name, field, values):
            if field.name == "infos" and not request.wants(path):
                continue  # it may hold nulls, which nothing else can
            rows = column_rows(leaf, f"{parts[0]}, {path}")
            shape = metadata.shapes.get(path, _noted_shape(leaf_field))
            if rows.ndim == 2 and shape is not None:
                if math.prod(shape) != rows.shape[1]:
                    raise SourceError(
                        f"{parts[0]}, {path}: a step has {rows.shape[1]} values, but the metadata "
                        f"gives it the shape {shape}. Fetch the dataset again."
                    )
                rows = rows.reshape(len(rows), *shape)
            elif rows.ndim == 2 and field.name in ("observations", "actions"):
                request.note(
                    f"the metadata has no space for {path}, so it stays flat, as it is stored"
                )
            columns[path] = rows
    return columns


def _leaves(path: str, field: Any, values: Any) -> Iterator[tuple[str, Any, Any]]:
    if not pa.types.is_struct(field.type):
        yield path, field, values
        return
    for inner, child in zip(field.type, values.flatten(), strict=True):
        yield from _leaves(f"{path}/{inner.name}", inner, child)


def _noted_shape(field: Any) -> tuple[int, ...] | None:
    """The shape that an array in `infos` carries with it, such as "2,2", or "" for a number."""
    text = (field.metadata or {}).get(b"shape")
    return None if text is None else tuple(int(size) for size in text.split(b",") if size)
