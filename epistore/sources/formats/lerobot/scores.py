"""The files in `scores`: values that were computed later, for some or all steps of a dataset."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from epistore.core.errors import SourceError
from epistore.core.lerobot_keys import IS_SCORED, SCORE_FORMAT, SCORE_KEYS, SCORES
from epistore.core.rows import Array, field_of
from epistore.io.file import File
from epistore.sources.containers.arrow import column_rows, open_parquet
from epistore.sources.formats.lerobot.data_file import scalars
from epistore.sources.formats.lerobot.metadata import LeRobotMetadata
from epistore.sources.source import Request, SourceEpisode


@dataclass(frozen=True)
class EpisodeScore:
    """The rows that one file has for one episode."""

    file: File
    name: str
    about: dict[str, Any]
    steps: Array
    indices: Array
    """Each row's `index` in the dataset."""
    columns: dict[str, tuple[Array, Any]]
    """By field, the values and what a step without a row gets."""

    def fill(self, episode: SourceEpisode, table: Any) -> None:
        steps, indices = self.steps, scalars(table, "index")
        fits = ((steps >= 0) & (steps < len(table))).all() and (np.diff(steps) > 0).all()
        if not fits or (indices is not None and (indices[steps] != self.indices).any()):
            raise SourceError(
                f"{self.file}: its rows are not those of {episode.place}, as after episodes were "
                f"deleted. Score the dataset again, or pass --drop {SCORES}/{self.name}."
            )
        for name, (values, blank) in self.columns.items():
            episode.fields[name] = rows = np.empty((len(table), *values.shape[1:]), values.dtype)
            rows.fill(blank)
            rows[steps] = values
        episode.attrs[SCORES] = {**episode.attrs.get(SCORES, {}), self.name: self.about}


class Score:
    """One score file. It is read once and whole, since it has a row group for each episode and is
    slow to open."""

    def __init__(self, file: File, parquet: Any, request: Request) -> None:
        self._file, self._name = file, file.path.stem
        schema, group = parquet.schema_arrow, f"{SCORES}/{self._name}"
        self._about = _about(file, schema.metadata)
        keys = [key for key in schema.names if key not in SCORE_KEYS]
        keys = [key for key in keys if request.wants(f"{group}/{key}")]
        self.is_wanted = request.wants(f"{group}/{IS_SCORED}") or bool(keys)
        if not self.is_wanted:
            return
        table = parquet.read([*SCORE_KEYS, *keys], use_threads=False)
        indices, episodes, steps = (scalars(table, key) for key in SCORE_KEYS)
        if indices is None or episodes is None or steps is None:
            raise SourceError(
                f"{file}: it lacks a column of numbers among {', '.join(SCORE_KEYS)}. Score the "
                f"dataset again, or pass --drop {group}."
            )
        order = np.lexsort((steps, episodes))
        self._indices, self._episodes = indices[order], episodes[order]
        self._steps = steps[order].astype(np.int64)
        self._columns = {f"{group}/{IS_SCORED}": np.ones(len(table), bool)}
        for key in keys:
            column = table[key]
            if column.type in ("float16", "float32", "float64"):
                column = column.fill_null(np.nan)
            self._columns[f"{group}/{key}"] = column_rows(column, f"{file}, column {key}")[order]

    def of_episode(self, number: int) -> EpisodeScore:
        rows = slice(*self._episodes.searchsorted([number, number + 1]))
        columns = {name: (each[rows], _blank(each)) for name, each in self._columns.items()}
        steps, indices = self._steps[rows], self._indices[rows]
        return EpisodeScore(self._file, self._name, self._about, steps, indices, columns)


def scores_of(metadata: LeRobotMetadata, request: Request) -> Iterator[Score]:
    for file in metadata.matching(rf"{SCORES}/[^./][^/]*\.parquet"):
        with open_parquet(file) as parquet:
            marks = parquet.schema_arrow.metadata or {}
            if any(marks.get(key.encode()) != mark.encode() for key, mark in SCORE_FORMAT.items()):
                request.note(f"{file} is not a score file of a known version, so it is left out")
            elif parquet.metadata.num_rows and (score := Score(file, parquet, request)).is_wanted:
                yield score


def _about(file: File, marks: dict[bytes, bytes]) -> dict[str, Any]:
    """What an export needs to write the file again."""
    try:
        dataset, info = (
            json.loads(marks.get(b"lerobot.scores." + key, "{}")) for key in (b"dataset", b"info")
        )
        return {"repo_id": dataset.get("repo_id"), "info": info}
    except (ValueError, AttributeError) as error:
        raise SourceError(f"{file}: its metadata is damaged ({error}). Fetch it again.") from error


def _blank(values: Array) -> Any:
    if values.dtype == object:
        return field_of(values).padding
    return np.nan if values.dtype.kind == "f" else 0
