"""stable-worldmodel's HDF5 files: one table, with each episode's offset and length."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from epistore.core.errors import SourceError
from epistore.core.fields import is_frames
from epistore.core.rows import Array, to_array
from epistore.sources.containers.hdf5 import Column, Group
from epistore.sources.conventions.hdf5_format import Hdf5Format, Outline
from epistore.sources.conventions.hdf5_series import Series, wanted
from epistore.sources.conventions.hdf5_table import Cut, TableUnit
from epistore.sources.conventions.step_table import Note, as_flags
from epistore.sources.source import Request, SourceEpisode, Unit

_INDEX = ("ep_offset", "ep_len")
_OBSERVATIONS = {"observation": "", "pixels": "pixels", "proprio": "proprio", "state": "state"}
_FLAGS = ("terminated", "truncated")
_NAMES = {"action": "actions", "reward": "rewards"} | {flag: flag for flag in _FLAGS}
# For each field about the action: how many rows after that action the file has it.
_LAGS = {"actions": 0, "rewards": 1, "terminated": 1, "truncated": 1}


@dataclass(frozen=True)
class StableWorldModel(Hdf5Format):
    name: ClassVar[str] = "stable_worldmodel"

    @classmethod
    def recognises(cls, outline: Outline) -> bool:
        return outline.issuperset(_INDEX)

    def plan_file(self, root: Group, request: Request) -> list[Unit]:
        starts, stops = _episode_rows(root)
        if not len(starts):
            return []
        columns = _columns(root, int(stops.max()), request.note)
        if not columns:
            raise SourceError(f"{root.file}: it has episodes but no steps. Record it again.")
        if max(column.shape[0] for column in columns.values()) > (stops - starts).sum():
            request.note("rows that ep_offset and ep_len put in no episode are left out")
        if "action" in columns:
            request.note(
                "an episode's last row has no action of its own, so it is the final observation"
            )
            if late := [key for key in ("reward", *_FLAGS) if key in columns]:
                request.note(
                    "moved one row earlier, to the action's row, and without the value in an "
                    f"episode's first row: {', '.join(late)}"
                )
        return _Episodes.covering(root, columns.values(), starts, stops, rows=int(stops.max()))


@dataclass(frozen=True, kw_only=True)
class _Episodes(TableUnit):
    rows: int

    def cutter(self, root: Group, request: Request) -> Cut:
        columns = _columns(root, self.rows, request.note)
        kept = wanted((_series(*item, request.note) for item in columns.items()), request)
        has_final = "action" in columns

        def cut(episode: SourceEpisode, start: int, stop: int) -> None:
            last = max(start, stop - has_final)
            for each in kept:
                lag = _LAGS.get(each.name, 0) if last < stop else 0
                rows = each.rows(start + lag, last + lag)
                if each.name in _FLAGS:
                    rows = as_flags(to_array(rows), f"{episode.place}, {each.name}")
                episode.fields[each.name] = rows
                if last < stop and each.name not in _LAGS:
                    episode.final[each.name] = each.step(last)

        return cut


def _episode_rows(root: Group) -> tuple[Array, Array]:
    columns = [root.column(key) for key in _INDEX]
    for column in columns:
        if (
            len(column.shape) != 1
            or column.shape != columns[0].shape
            or column.dtype.kind not in "iu"
        ):
            raise SourceError(f"{column.place}: expected one integer per episode. Record it again.")
    starts, lengths = (column[:].astype(np.int64) for column in columns)
    stops = starts + lengths
    order = np.lexsort((stops, starts))
    if (
        (starts < 0).any()
        or (stops < starts).any()
        or (starts[order][1:] < stops[order][:-1]).any()
    ):
        raise SourceError(
            f"{root.file}: ep_offset and ep_len are negative or give episodes that overlap. "
            "Record it again."
        )
    return starts, stops


def _columns(root: Group, rows: int, note: Note) -> dict[str, Column]:
    """The arrays with a row per step. A recording that was stopped leaves extra rows in some."""
    per_episode = root.column("ep_len").shape[0]
    columns = {}
    for key, column in root.columns(skip=_INDEX).items():
        if column.holds_steps and column.shape[0] >= rows:
            columns[key] = column
        elif column.holds_steps and column.shape[0] != per_episode:
            raise SourceError(
                f"{column.place}: it has {column.shape[0]} rows, but the episodes need {rows}. "
                "Fetch or record the file again."
            )
        else:
            note(f"{key} is left out, for not holding numbers or text per step")
    return columns


def _series(key: str, column: Column, note: Note) -> Series:
    if key in _NAMES:
        return Series(_NAMES[key], column)
    # Observations and all other infos are columns alike, so only pictures can be told by sight.
    observed = Series.observed(_OBSERVATIONS.get(key, key), column, note)
    if key in _OBSERVATIONS or is_frames(observed.name):
        return observed
    return Series.own(key, column, note, ("actions", "rewards"))
