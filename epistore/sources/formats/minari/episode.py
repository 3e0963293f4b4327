"""One Minari episode from its arrays, whichever way they were stored."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from epistore.core.errors import EpisodeError, SourceError
from epistore.core.fields import in_group
from epistore.core.rows import Array, to_array
from epistore.sources.containers.arrays import BadArray, SourceArray
from epistore.sources.containers.hdf5 import Hdf5Array
from epistore.sources.conventions.series import Series, as_attrs, path_in_group
from epistore.sources.conventions.step_table import as_flags, unless_dropped
from epistore.sources.formats.minari.metadata import FLAGS, PER_ACTION, MinariMetadata
from epistore.sources.source import Note, Request, SourceEpisode

_REQUIRED = (*PER_ACTION, "observations")


def make_episode(
    place: str,
    arrays: Mapping[str, SourceArray],
    attrs: Mapping[str, Any],
    metadata: MinariMetadata,
    request: Request,
) -> SourceEpisode:
    """An episode from its arrays by path. Those in `PER_ACTION` have T rows, and observations T +
    1."""

    def is_kept(path: str) -> bool:
        return request.wants(metadata.expected_name(path))

    groups = {path.split("/")[0] for path in arrays}
    for group in (group for group in _REQUIRED if group not in groups):
        if any(
            map(is_kept, [path for path in metadata.spaces if in_group(path, group)] or [group])
        ):
            raise SourceError(f"{place}: {group} is missing. Go on without it with --skip-bad.")
    # A dropped array may be wrong, so it gives the number of steps only if no other does.
    lengths = {
        path: array.shape[0] - (group == "observations")
        for group in _REQUIRED
        for path, array in arrays.items()
        if in_group(path, group) and array.shape and not isinstance(array, BadArray)
    }
    length = lengths.get(next(filter(is_kept, lengths), ""), next(iter(lengths.values()), 0))
    episode, others = SourceEpisode(place, {}), {}
    for path in dict.fromkeys([*filter(arrays.__contains__, metadata.spaces), *arrays]):
        group, array = path.split("/")[0], arrays[path]
        if isinstance(array, BadArray):
            with unless_dropped(metadata.expected_name(path), request.wants):
                raise SourceError(array.message)
            continue
        extra_rows = array.shape[0] - length if _holds_steps(array) else None
        if group not in _REQUIRED and extra_rows not in (0, 1):
            others[path] = array
            continue
        try:
            if group in _REQUIRED and extra_rows != (group == "observations"):
                raise SourceError(
                    f"{place}: {path} has the shape {array.shape}, which does not fit {length} "
                    "rewards. Go on without the episode with --skip-bad."
                )
            series = _series(path, array, metadata, request.note)
        except SourceError:
            if is_kept(path):
                raise
            continue
        if not request.wants(series.name):
            continue
        if path in FLAGS:
            episode.fields[series.name] = as_flags(array[:], f"{place}, {path}")
        elif series.is_encoded and group == "actions":
            episode.fields[series.name] = _decoded(series, metadata.spaces[path].shape, place)
        else:
            episode.fields[series.name] = series.rows(0, length)
        if extra_rows:
            episode.final[series.name] = series.step(length)
    episode.attrs = metadata.attrs | as_attrs({**attrs, **others}, request.note)
    return episode


def _holds_steps(column: SourceArray) -> bool:
    return not isinstance(column, Hdf5Array) or column.holds_steps


def _series(path: str, column: SourceArray, metadata: MinariMetadata, note: Note) -> Series:
    # Minari wrote JPEG frames before it had the flag `jpeg_encoding`, so the shapes decide.
    declared = metadata.spaces[path].shape if path in metadata.spaces else ()
    is_bytes = column.dtype in (np.dtype(object), np.dtype(np.uint8))
    is_encoded = is_bytes and len(declared) >= 2 and len(column.shape) <= 2
    if path.split("/")[0] in PER_ACTION:
        return Series(FLAGS.get(path, path), column, is_encoded=is_encoded)
    if (name := path_in_group(path, "observations")) is None:
        return Series.under_own_name(path, column, note)
    if is_encoded:
        return Series(f"frames/{name or 'image'}", column, is_encoded=True)
    return Series.of_observation(name, column, note)


def _decoded(series: Series, shape: tuple[int, ...], place: str) -> Array:
    """An action that Minari saved as JPEG because it is shaped like an image."""
    try:
        return to_array(series.rows(0, series.array.shape[0])).reshape(-1, *shape)
    except EpisodeError as error:
        raise SourceError(f"{place}, {series.name}: {error}") from error
