"""The rows of a data file, and its columns as fields.

This module imports pyarrow, so import it where it is used.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import PurePosixPath
from typing import Any

import numpy as np
import pyarrow as pa

from epistore.core.errors import SourceError
from epistore.core.fields import Field
from epistore.core.rows import BLOCK_BYTES, Array, EncodedImages, Rows
from epistore.io.file import File
from epistore.sources.containers.arrow import column_rows, is_numeric, open_parquet
from epistore.sources.conventions.observations import classify
from epistore.sources.conventions.step_table import as_flags, squeezed
from epistore.sources.formats.lerobot.metadata import Feature
from epistore.sources.formats.lerobot.names import camera_names, observation_name, other_name
from epistore.sources.source import Request

_EPISODE = "episode_index"
_SCALARS = ("timestamp", "frame_index", "index", "task_index", "subtask_index", _EPISODE)
_MAX_BATCH_ROWS = 2**14


@dataclass(frozen=True)
class Survey:
    """What a data file holds, from its footer and one column."""

    episodes: list[tuple[int, range]]
    row_bytes: int
    group_bytes: int
    """Of its largest row group, which has to be read from its start."""


def survey(file: File) -> Survey:
    with open_parquet(file) as parquet:
        if _EPISODE not in parquet.schema_arrow.names:
            raise SourceError(f"{file}: it has no column {_EPISODE}. Fetch it again.")
        numbers = scalars(parquet.read([_EPISODE], use_threads=False), _EPISODE, str(file))
        sizes = [group.total_byte_size for group in _row_groups(parquet)]
    if numbers is None or not len(numbers):
        return Survey([], 0, 0)
    bounds = [0, *(np.flatnonzero(np.diff(numbers)) + 1).tolist(), len(numbers)]
    episodes = [(int(numbers[start]), range(start, stop)) for start, stop in pairwise(bounds)]
    return Survey(episodes, sum(sizes) // len(numbers), max(sizes))


def linked_images(file: File, files: Mapping[str, File]) -> dict[str, File]:
    """The dataset's image files that a data file names, by the path it has for them."""
    with open_parquet(file) as parquet:
        keys = [field.name for field in parquet.schema_arrow if _is_image_struct(field.type)]
        table = parquet.read([f"{key}.path" for key in keys], use_threads=False).flatten()
    linked = {}
    for path in {path for column in table.columns for path in column.to_pylist() if path}:
        # An absolute path is the recorder's, whose last parts lie within the dataset.
        parts = PurePosixPath(path.replace("\\", "/")).parts
        tails = ("/".join(parts[at:]) for at in range(len(parts) if path[0] == "/" else 1))
        if found := next((files[tail] for tail in tails if tail in files), None):
            linked[path] = found
    return linked


class Table:
    """An open data file, of which only wanted columns are read."""

    def __init__(self, parquet: Any, features: Mapping[str, Feature], request: Request) -> None:
        self._parquet = parquet
        self._features = features
        self._request = request
        types = {field.name: field.type for field in parquet.schema_arrow}
        undeclared = [k for k in types if k not in features and _is_image_struct(types[k])]
        self._cameras = camera_names(features, undeclared)
        self._keys = [key for key in types if key != _EPISODE and self._is_wanted(key, types)]
        self._read_keys = [key for key in types if key in self._keys or key in _SCALARS]
        for key, feature in features.items():
            if key not in types and feature.dtype != "video":
                request.note(f"{key} is declared but is not in the data files")

    def slices(self, ranges: Sequence[range | None]) -> Iterator[Any]:
        """A `pyarrow.Table` for each of these rising ranges of rows. None stands for all."""
        groups = _row_groups(self._parquet)
        starts = list(accumulate((group.num_rows for group in groups), initial=0))
        wanted = [range(starts[-1]) if rows is None else rows for rows in ranges]
        needed = [
            number
            for number, (start, stop) in enumerate(pairwise(starts))
            if start < wanted[-1].stop and stop > wanted[0].start
        ]
        row_bytes = sum(group.total_byte_size for group in groups) // max(1, starts[-1])
        batch_rows = min(max(1, BLOCK_BYTES // max(1, row_bytes)), _MAX_BATCH_ROWS)
        batches = self._parquet.iter_batches(batch_rows, needed, self._read_keys, use_threads=False)
        held = self._parquet.schema_arrow.empty_table().select(self._read_keys)
        end = starts[needed[0]] if needed else 0
        for rows in wanted:
            while end < rows.stop:
                batch = pa.Table.from_batches([next(batches)])
                held = pa.concat_tables([held, batch]) if end > rows.start else batch
                end += len(batch)
            yield held.slice(len(held) - (end - rows.start), len(rows))
            held = held.slice(len(held) - (end - rows.stop))

    def fields(self, table: Any, place: str, linked: Mapping[str, File]) -> dict[str, Rows]:
        fields: dict[str, Rows] = {}
        for key in self._keys:
            where = f"{place}, column {key}"
            rows: Rows
            if key in self._cameras:
                name, rows = self._cameras[key], _images(table[key], where, linked)
            else:
                name, rows = self._field(key, table[key], where)
            if name in fields:
                self._request.note(f"{key} is stored as extra/{key}, because {name} is taken")
            fields[f"extra/{key}" if name in fields else name] = rows
        return fields

    def _field(self, key: str, column: Any, where: str) -> tuple[str, Rows]:
        if column.null_count and _is_text_or_bytes(column.type):
            self._request.note(f"{key} has null values, which are stored as empty ones")
            column = column.fill_null("")
        rows = column_rows(column, where)
        name = other_name(key, self._read_keys)
        if name in ("terminated", "truncated"):
            return name, as_flags(rows, where)
        # One value per step is declared as [1], and written bare or as a list of one.
        if name in ("rewards", *_SCALARS) or self._features.get(key, Feature()).shape == [1]:
            rows = squeezed(rows)
        if (observed := observation_name(key)) is None:
            return name, rows
        target = classify(observed, rows, self._request.note)
        return target.name, target.rows(rows)

    def _is_wanted(self, key: str, types: Mapping[str, Any]) -> bool:
        feature = self._features.get(key, Feature())
        if feature.dtype == "video" and not _is_image_struct(types[key]):
            self._request.note(f"the column {key} only points at video, so it is left out")
            return False
        if key in self._cameras and is_numeric(types[key]):
            del self._cameras[key]  # plain pixels, which are told by their shape
        if key in self._cameras:
            return self._request.wants(self._cameras[key])
        if (observed := observation_name(key)) is None:
            return self._request.wants(other_name(key, types))
        # Whether a matrix is a picture shows only in its values; such a one is dropped later.
        is_vector = isinstance(feature.shape, list) and len(feature.shape) == 1
        name = classify(observed, Field(np.dtype(float)), self._request.note).name
        return not is_vector or self._request.wants(name)


def scalars(table: Any, key: str, place: str) -> Array | None:
    """A bookkeeping column, if the table has it as numbers."""
    if key not in table.column_names or not is_numeric(table[key].type):
        return None
    values = squeezed(column_rows(table[key], f"{place}, column {key}"))
    return values if values.ndim == 1 and values.dtype != object else None


def _images(column: Any, where: str, linked: Mapping[str, File]) -> EncodedImages:
    images = []
    for step, cell in enumerate(column.to_pylist()):
        data, path = (cell["bytes"], cell.get("path")) if isinstance(cell, dict) else (cell, None)
        if not data and path and path in linked:
            data = linked[path].read()
        if not data or not isinstance(data, bytes):
            raise SourceError(
                f"{where}: step {step} has no image, and the dataset has no file {path or data!r}. "
                "Fetch it, or take the episodes that are whole with --skip-bad."
            )
        images.append(data)
    return EncodedImages(images)


def _row_groups(parquet: Any) -> list[Any]:
    return [parquet.metadata.row_group(number) for number in range(parquet.num_row_groups)]


def _is_image_struct(type: Any) -> bool:
    return pa.types.is_struct(type) and {field.name for field in type} == {"bytes", "path"}


def _is_text_or_bytes(type: Any) -> bool:
    return type in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())
