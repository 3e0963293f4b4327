"""The rows of a data file, and its columns as fields."""

from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from itertools import accumulate, pairwise
from pathlib import PurePosixPath
from typing import Any

import numpy as np
import pyarrow as pa

from epistore.core.errors import SourceError
from epistore.core.fields import Field, is_frames
from epistore.core.lerobot_keys import IS_MASKS
from epistore.core.lerobot_language import PERSISTENT
from epistore.core.rows import BLOCK_BYTES, Array, EncodedImages, Rows, field_of
from epistore.io.file import File
from epistore.sources.containers.arrow import column_rows, is_numeric, open_parquet, python_values
from epistore.sources.conventions.observations import classify
from epistore.sources.conventions.step_table import as_flags, squeezed
from epistore.sources.formats.lerobot.metadata import Feature
from epistore.sources.formats.lerobot.names import (
    camera_names,
    declared_name,
    observation_name,
    other_name,
    remember_key,
)
from epistore.sources.source import Request, SourceEpisode

EPISODE = "episode_index"
_SCALARS = ("timestamp", "frame_index", "index", "task_index", "subtask_index", EPISODE)
_MAX_BATCH_ROWS = 2**14


def episodes_in(parquet: Any, file: File) -> list[tuple[int, range]]:
    """The number and the rows of each episode in a data file."""
    names = [EPISODE] if EPISODE in parquet.schema_arrow.names else []
    if (numbers := scalars(parquet.read(names, use_threads=False), EPISODE)) is None:
        raise SourceError(f"{file}: it has no column {EPISODE} of numbers. Fetch it again.")
    bounds = np.union1d(np.flatnonzero(np.diff(numbers)) + 1, [0, len(numbers)]).tolist()
    return [(int(numbers[start]), range(start, stop)) for start, stop in pairwise(bounds)]


def linked_images(file: File, files: Mapping[str, File]) -> dict[str, File]:
    """The dataset's image files that a data file names, by the path it has for them."""
    with open_parquet(file) as parquet:
        keys = [field.name for field in parquet.schema_arrow if _is_image_struct(field.type)]
        table = parquet.read([f"{key}.path" for key in keys], use_threads=False).flatten()
    linked = {}
    for path in {path for column in table.columns for path in python_values(column) if path}:
        # An absolute path is the recorder's, whose last parts lie within the dataset.
        parts = PurePosixPath(path.replace("\\", "/")).parts
        tails = ("/".join(parts[at:]) for at in range(len(parts) if path[0] == "/" else 1))
        if found := next((files[tail] for tail in tails if tail in files), None):
            linked[path] = found
    return linked


class ParquetSteps:
    """An open data file, of which only the columns that are needed are read."""

    def __init__(self, parquet: Any, features: Mapping[str, Feature], request: Request) -> None:
        self._parquet = parquet
        self._features = features
        self._request = request
        self._types = types = {field.name: field.type for field in parquet.schema_arrow}
        # Hugging Face keeps sound in the same struct as it does images.
        pictures = [k for k in types if _is_image_struct(types[k]) and self._dtype(k) != "audio"]
        cameras = camera_names(features, pictures).items()
        self._cameras = {k: name for k, name in cameras if k in types and not is_numeric(types[k])}
        for key, feature in features.items():
            if key not in types and feature.dtype != "video":
                request.note(f"{key} is declared but is not in the data files")
        self._masks = [k for k, f in features.items() if k in types and f.settings.get(IS_MASKS)]
        self._keys = []
        self._optional = []
        """Dropped columns that are still read if they are sound. They order the steps or name the
        tasks, or may turn out to be pictures, whose field has another name and is not dropped."""
        for key in (key for key in types if key not in (EPISODE, *self._masks)):
            if self._dtype(key) == "video" and key not in pictures:
                request.note(f"the column {key} only points at video, so it is left out")
            elif request.wants(name := self._expected_name(key)):
                self._keys.append(key)
            elif key in (*_SCALARS, PERSISTENT) or self._may_be_picture(key, name):
                self._optional.append(key)

    def slices(self, ranges: Sequence[range | None]) -> Iterator[Any]:
        """A `pyarrow.Table` for each of these rising ranges of rows. None stands for all."""
        groups = row_groups(self._parquet)
        starts = list(accumulate((group.num_rows for group in groups), initial=0))
        wanted = [range(starts[-1]) if rows is None else rows for rows in ranges]
        needed = range(
            bisect_right(starts, wanted[0].start) - 1, bisect_left(starts, wanted[-1].stop)
        )
        row_bytes = sum(group.total_byte_size for group in groups) // max(1, starts[-1])
        batch_rows = min(max(1, BLOCK_BYTES // max(1, row_bytes)), _MAX_BATCH_ROWS)
        read = partial(self._parquet.iter_batches, batch_rows, list(needed), use_threads=False)
        keys = {EPISODE, *self._masks, *self._keys}
        for key in self._optional:
            with suppress(pa.ArrowException, OSError):
                deque(read([key]), maxlen=0)
                keys.add(key)
        ordered = [key for key in self._types if key in keys]
        batches = read(ordered)
        held = pa.Table.from_batches([], self._parquet.schema_arrow).select(ordered)
        end = starts[needed.start]
        for rows in wanted:
            while end < rows.stop:
                batch = pa.Table.from_batches([next(batches)])
                held = pa.concat_tables([held, batch]) if end > rows.start else batch
                end += len(batch)
            yield held.slice(len(held) - (end - rows.start), len(rows))
            held = held.slice(len(held) - (end - rows.stop))

    def fill(self, episode: SourceEpisode, table: Any, linked: Mapping[str, File]) -> None:
        """Give the episode the table's columns as fields, and the names of their dimensions."""
        if not len(table):
            episode.fields["frame_index"] = np.empty(0)  # it is left out later, as it has no steps
            return
        for key in self._masks:
            episode.masks = column_rows(table[key], f"{episode.place}, column {key}")
        fields: dict[str, Rows] = {}
        for key in table.column_names:
            if key not in self._keys and observation_name(key) is None:
                continue
            with nullcontext() if key in self._keys else suppress(SourceError):
                name, rows = self._field(key, table[key], f"{episode.place}, column {key}", linked)
                if name in fields:
                    self._request.note(f"{key} is stored as extra/{key}, because {name} is taken")
                    name = f"extra/{key}"
                fields[name] = rows
                remember_key(episode.attrs, name, key)
                if not is_frames(name) and (names := self._dimensions(key, field_of(rows))):
                    episode.names[name] = names
        episode.fields |= fields

    def _dimensions(self, key: str, field: Field) -> tuple[str, ...]:
        names = self._features.get(key, Feature()).dimensions
        if field.takes_names(len(names)):
            return names
        if len(names) > 1:  # a single name is that of the axis, as in ["state"]
            self._request.note(f"{key} is {field}, so its {len(names)} names are left out")
        return ()

    def _field(
        self, key: str, column: Any, where: str, linked: Mapping[str, File]
    ) -> tuple[str, Rows]:
        if key in self._cameras:
            return self._cameras[key], _images(column, where, linked)
        if column.null_count and _is_text_or_bytes(column.type):
            self._request.note(f"{key} has null values, which are stored as empty ones")
            column = column.fill_null("")
        rows = column_rows(column, where)
        name = other_name(key, self._types)
        if name in ("terminated", "truncated"):
            return name, as_flags(rows, where)
        # One value per step is declared as [1], and written bare or as a list of one.
        if name in ("rewards", *_SCALARS) or self._shape(key) == (1,):
            rows = squeezed(rows)
        if (observed := observation_name(key)) is None:
            return name, rows
        target = classify(observed, rows, self._request.note)
        return target.name, target.rows(rows)

    def _expected_name(self, key: str) -> str:
        """The column's field, if it has the shape and dtype that are declared."""
        dtype = np.uint8 if "uint8" in str(self._types[key]) else np.float64
        field = Field(np.dtype(dtype), self._shape(key))
        return self._cameras.get(key) or declared_name(key, field, self._types)

    def _may_be_picture(self, key: str, name: str) -> bool:
        return name.startswith("observations") and len(self._shape(key)) != 1

    def _dtype(self, key: str) -> str:
        return self._features.get(key, Feature()).dtype

    def _shape(self, key: str) -> tuple[int, ...]:
        return self._features.get(key, Feature()).sides


def scalars(table: Any, key: str) -> Array | None:
    """A bookkeeping column, if the table has it as one number in every row."""
    if key in table.column_names and is_numeric(table[key].type):
        with suppress(SourceError):
            values = squeezed(column_rows(table[key], key))
            return values if values.ndim == 1 and values.dtype != object else None
    return None


def _images(column: Any, where: str, linked: Mapping[str, File]) -> EncodedImages:
    images = []
    for step, cell in enumerate(python_values(column)):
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


def row_groups(parquet: Any) -> list[Any]:
    return [parquet.metadata.row_group(number) for number in range(parquet.num_row_groups)]


def _is_image_struct(type: Any) -> bool:
    return pa.types.is_struct(type) and {field.name for field in type} == {"bytes", "path"}


def _is_text_or_bytes(type: Any) -> bool:
    return type in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())
