"""The batches of Arrow tables, in any of the row layouts. Importing this imports pyarrow."""

import json
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import pyarrow as pa

from epistore.core.errors import SourceError
from epistore.core.rows import decode_text, object_rows
from epistore.io.file import File
from epistore.sources.containers.arrow import (
    column_rows,
    is_list,
    is_numeric,
    open_parquet,
    unpacked_bytes,
)
from epistore.sources.containers.pickles import unpickle
from epistore.sources.conventions.columns import is_core
from epistore.sources.conventions.tables.marks import find_marks
from epistore.sources.formats.rllib.batch import (
    BOUNDARY_COLUMNS,
    OWNER_KEYS,
    REMEDY,
    Batch,
    ReadState,
    batch_of_steps,
    batches_of_row,
    each_or_error,
)
from epistore.sources.formats.rllib.chunks import batches_of_chunk

_MAX_ROWS = 4096
_BATCH_BYTES = 2**20  # decoding takes many times as much
_SPACES = ("obs", "new_obs", "actions")
_MARKS = ("type", "new_obs", "dones", "terminateds", "truncateds", "eps_id")
_ALWAYS_READ = (*_SPACES, *BOUNDARY_COLUMNS, "rewards", "type", "seq_lens", "item")


def is_rllib_table(file: File) -> bool | None:
    """Whether a Parquet file holds RLlib's rows, or None if it cannot be read."""
    try:
        with open_parquet(file) as parquet:
            schema = parquet.schema_arrow
    except SourceError:
        return None
    names = set(schema.names)
    # Flags or ids under names that RLlib does not use would be passed over.
    is_marked_otherwise = bool(find_marks(names).keys() - {"counter", "environment"})
    has_keys = {"obs", "actions", "rewards"} <= names
    return is_unmistakable(schema) or (has_keys and not is_marked_otherwise)


def is_unmistakable(schema: Any) -> bool:
    """Whether these are RLlib's rows, and not episodes whose fields have some of its names."""
    names = set(schema.names)
    is_marked = {"obs", "actions", "rewards"} <= names and not names.isdisjoint(_MARKS)
    return is_marked or "policy_batches" in names or _holds_chunks(schema)


def batches_of_parquet(file: File, reading: ReadState) -> Iterator[Batch | SourceError]:
    with open_parquet(file) as parquet:
        rows = _rows_at_once(unpacked_bytes(parquet), parquet.metadata.num_rows)
        columns = [field.name for field in parquet.schema_arrow if _is_needed(field, reading)]
        tables = parquet.iter_batches(rows, columns=columns, use_threads=False)
        yield from batches_of_tables(file, tables, reading)


def batches_of_tables(
    file: File, tables: Iterable[Any], reading: ReadState
) -> Iterator[Batch | SourceError]:
    """The batches in some `pyarrow.RecordBatch`es, with an error in place of each bad row."""
    start = 0
    for table in tables:
        convert = partial(_batches, file, table, start, reading)
        if _holds_steps(table.schema):
            yield from each_or_error(convert, len(table))
        else:
            for at in range(len(table)):
                yield from each_or_error(convert, at + 1, start=at)
        start += len(table)


def in_small_tables(table: Any) -> list[Any]:
    """A `pyarrow.Table` as `RecordBatch`es of a size to decode at once."""
    return list(table.to_batches(_rows_at_once(table.nbytes, len(table))))


def only_row(table: Any, place: str) -> dict[str, Any]:
    """A table of one row, whose cells each hold many steps, with the dtypes kept."""
    columns = zip(table.schema, table.columns, strict=True)
    return {field.name: _cell(field, column, place) for field, column in columns}


def _is_needed(field: Any, reading: ReadState) -> bool:
    """Whether a column has to be decoded. A dropped one is not, since it may be damaged, unless it
    tells episodes apart."""
    is_group = pa.types.is_struct(field.type) or _extension(field)[0].endswith("pickled_object")
    return is_group or field.name in _ALWAYS_READ or reading.request.wants(field.name)


def _rows_at_once(size: int, rows: int) -> int:
    return max(1, min(_MAX_ROWS, _BATCH_BYTES * rows // max(1, size)))


def _holds_chunks(schema: Any) -> bool:
    return bool(schema.names == ["item"] and schema[0].type in (pa.binary(), pa.large_binary()))


def _holds_steps(schema: Any) -> bool:
    if "type" in schema.names or "rewards" not in schema.names:
        return False
    rewards = schema.field("rewards").type
    if isinstance(rewards, pa.ExtensionType):  # the same whether or not Ray has registered it
        rewards = rewards.storage_type
    return not (is_list(rewards) or pa.types.is_struct(rewards))


def _batches(
    file: File, table: Any, offset: int, reading: ReadState, start: int, stop: int
) -> list[Batch]:
    def place(step: int) -> str:
        return f"{file}, row {offset + start + step}"

    table = table.slice(start, stop - start)
    if _holds_chunks(table.schema):
        return batches_of_chunk(table["item"][0].as_py(), place(0), reading)
    if not _holds_steps(table.schema):
        return batches_of_row(only_row(table, place(0)), place(0), False, reading)
    cells = {
        field.name: _cells(field, column, f"{place(0)}, {field.name}", field.name in _SPACES)
        for field, column in zip(table.schema, table.columns, strict=True)
        if not pa.types.is_null(field.type)
    }
    return [batch_of_steps(cells, place, False, reading)]


def _cell(field: Any, column: Any, place: str) -> Any:
    """The one cell of a column whose cells each hold many steps."""
    if column.null_count:
        return None
    if _extension(field)[0]:
        return _cells(field, column, f"{place}, {field.name}", is_space=False)[0]
    if pa.types.is_struct(field.type):
        parts = zip(field.type, column.flatten(), strict=True)
        return {part.name: _cell(part, values, place) for part, values in parts}
    if is_list(field.type) and is_numeric(field.type) and field.name not in OWNER_KEYS:
        rows = column_rows(column.flatten(), f"{place}, {field.name}")
        # As lists, the parts of a Tuple space can be told from steps.
        return rows if rows.ndim == 1 and rows.dtype != object else list(rows)
    return column[0].as_py()


def _cells(field: Any, column: Any, place: str, is_space: bool) -> Any:
    """A column as an array or a list of cells, or a dict of those for a Dict space."""
    extension, metadata = _extension(field)
    if isinstance(field.type, pa.FixedShapeTensorType):
        return column_rows(column, place)
    if isinstance(column, pa.ExtensionArray):
        column = column.storage
    try:
        if extension in ("ray.data.arrow_tensor", "ray.data.arrow_tensor_v2"):
            # Ray 2.49 to 2.54 pickle the shape.
            shape = unpickle(metadata, place) if metadata[:1] == b"\x80" else json.loads(metadata)
            return column_rows(column, place).reshape(len(column), *shape)
        if extension == "ray.data.arrow_variable_shaped_tensor":
            values, shapes = (column_rows(part, place) for part in column.flatten())
            return object_rows([v.reshape(s) for v, s in zip(values, shapes, strict=True)])
        if extension == "ray.data.arrow_pickled_object":
            return [unpickle(cell, place) for cell in column.to_pylist()]
    except SourceError:
        raise
    except (ValueError, TypeError) as error:
        raise SourceError(f"{place}: not a valid {extension} ({error}). {REMEDY}") from error
    if is_space and pa.types.is_struct(column.type):
        parts = zip(column.type, column.flatten(), strict=True)
        return {part.name: _cells(part, values, place, is_space) for part, values in parts}
    if is_numeric(column.type) and (is_space or is_core(field.name) or not column.null_count):
        return column_rows(column, place)
    return column.to_pylist()


def _extension(field: Any) -> tuple[str, bytes]:
    """An extension type's name and metadata, whether or not Ray has registered it."""
    if isinstance(field.type, pa.ExtensionType):
        return field.type.extension_name, field.type.__arrow_ext_serialize__()
    if isinstance(field.type, pa.FixedShapeTensorType):
        return field.type.extension_name, b""
    metadata = field.metadata or {}
    name = decode_text(metadata.get(b"ARROW:extension:name", b""))
    return name, metadata.get(b"ARROW:extension:metadata", b"")
