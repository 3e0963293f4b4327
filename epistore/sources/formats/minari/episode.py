"""One Minari episode from its arrays, whichever way they were stored."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from epistore.core.errors import EpisodeError, SourceError
from epistore.core.rows import Array, to_array
from epistore.sources.containers.hdf5 import Column
from epistore.sources.conventions.hdf5_series import Series, as_attrs, below
from epistore.sources.conventions.step_table import Note, as_flags
from epistore.sources.formats.minari.metadata import Metadata
from epistore.sources.source import Request, SourceEpisode

_FLAGS = {"terminations": "terminated", "truncations": "truncated"}
PER_ACTION = ("actions", "rewards", *_FLAGS)


def make_episode(
    place: str,
    columns: Mapping[str, Column | Array],
    attrs: Mapping[str, Any],
    metadata: Metadata,
    request: Request,
) -> SourceEpisode:
    """`columns` are by path: T rows for those in `PER_ACTION`, T + 1 for observations."""
    groups = {path.split("/")[0] for path in columns}
    if missing := [key for key in ("observations", *PER_ACTION) if key not in groups]:
        raise SourceError(f"{place}: {missing[0]} is missing. Go on without it with --skip-bad.")
    length = columns["rewards"].shape[0]
    episode = SourceEpisode(place, {})
    others = {}
    for path in dict.fromkeys([*filter(columns.__contains__, metadata.shapes), *columns]):
        group, column = path.split("/")[0], columns[path]
        extra_rows = column.shape[0] - length if _holds_steps(column) else None
        if group in ("observations", *PER_ACTION):
            if extra_rows != (group == "observations"):
                raise SourceError(
                    f"{place}: {path} has the shape {column.shape}, which does not fit {length} "
                    "rewards. Go on without the episode with --skip-bad."
                )
        elif extra_rows not in (0, 1):
            others[path] = column
            continue
        series = _series(path, column, metadata, request.note)
        if not request.wants(series.name):
            continue
        if path in _FLAGS:
            episode.fields[series.name] = as_flags(column[:], f"{place}, {path}")
        elif series.is_encoded and group == "actions":
            episode.fields[series.name] = _decoded(series, metadata.shapes[path], place)
        else:
            episode.fields[series.name] = series.rows(0, length)
        if extra_rows:
            episode.final[series.name] = series.step(length)
    episode.attrs = metadata.attrs | as_attrs({**attrs, **others}, request.note)
    return episode


def _holds_steps(column: Column | Array) -> bool:
    return isinstance(column, np.ndarray) or column.holds_steps


def _series(path: str, column: Column | Array, metadata: Metadata, note: Note) -> Series:
    # The flag `jpeg_encoding` is younger than JPEG frames, so the stored shape has to tell.
    declared = metadata.shapes.get(path, ())
    is_bytes = column.dtype in (np.dtype(object), np.dtype(np.uint8))
    is_encoded = is_bytes and len(declared) >= 2 and len(column.shape) <= 2
    if path.split("/")[0] in PER_ACTION:
        return Series(_FLAGS.get(path, path), column, is_encoded=is_encoded)
    if (name := below(path, "observations")) is None:
        return Series.own(path, column, note)
    if is_encoded:
        return Series(f"frames/{name or 'image'}", column, is_encoded=True)
    return Series.observed(name, column, note)


def _decoded(series: Series, shape: tuple[int, ...], place: str) -> Array:
    """An action that Minari took for an image. It is no camera, so it gets its own shape back."""
    try:
        return to_array(series.rows(0, series.column.shape[0])).reshape(-1, *shape)
    except EpisodeError as error:
        raise SourceError(f"{place}, {series.name}: {error}") from error
