"""stable-worldmodel's HDF5 files: one table, with each episode's offset and length."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

import numpy as np

from epistore.core.errors import SourceError
from epistore.core.fields import is_frames
from epistore.core.rows import Array, to_array
from epistore.sources.containers.arrays import BadArray, SourceArray
from epistore.sources.containers.hdf5 import Hdf5Group
from epistore.sources.conventions.hdf5_episodes import CutEpisode, row_units
from epistore.sources.conventions.hdf5_format import Hdf5Format, Outline
from epistore.sources.conventions.series import Series, cut_episode, wanted
from epistore.sources.conventions.step_table import as_flags
from epistore.sources.source import Note, Request, SourceEpisode, Unit

_INDEX = ("ep_offset", "ep_len")
_OBSERVATIONS = {"observation": "", "pixels": "pixels", "proprio": "proprio", "state": "state"}
_FLAGS = ("terminated", "truncated")
_NAMES = {"action": "actions", "reward": "rewards"} | {flag: flag for flag in _FLAGS}
_OUTCOMES = ("reward", *_FLAGS)


@dataclass(frozen=True)
class StableWorldModel(Hdf5Format):
    name: ClassVar[str] = "stable_worldmodel"

    late_rewards: bool | None = None
    """Whether a row holds the reward of the action before it. By default the file decides."""

    @classmethod
    def recognises(cls, outline: Outline) -> bool:
        return outline.issuperset(_INDEX)

    def plan_file(self, root: Hdf5Group, request: Request) -> list[Unit]:
        starts, stops = _episode_rows(root)
        if not len(starts):
            return []
        arrays = _arrays(root, int(stops.max()), request.note)
        if not arrays:
            raise SourceError(f"{root.file}: it has episodes but no steps. Record it again.")
        if max(array.shape[0] for array in arrays.values()) > (stops - starts).sum():
            request.note("rows that ep_offset and ep_len put in no episode are left out")
        is_late = self.late_rewards
        if is_late is None:
            is_late = _has_late_rewards(arrays, int(starts[np.argmax(stops > starts)]))
        if "action" in arrays:
            request.note(
                "an episode's last row has no action of its own, so it is the final observation"
            )
            if not is_late:
                request.note(
                    "rewards stay on their rows, without the one in an episode's last row. If a "
                    "row holds the reward of the action before it, use -o late_rewards=true"
                )
            elif late := [key for key in _OUTCOMES if key in arrays]:
                request.note(
                    "moved one row earlier, to the action's row, and without the value in an "
                    f"episode's first row: {', '.join(late)}"
                )
        cutter = partial(_cutter, int(stops.max()), _OUTCOMES if is_late else ())
        return row_units(root, arrays.values(), starts, stops, cutter)


def _cutter(length: int, late: tuple[str, ...], root: Hdf5Group, request: Request) -> CutEpisode:
    arrays = _arrays(root, length, request.note)
    kept = wanted({key: _series(key, a, request.note) for key, a in arrays.items()}, request)

    def cut(place: str, rows: range) -> SourceEpisode:
        if "action" in arrays and rows:
            episode = cut_episode(place, kept, rows[:-1], late, with_final=kept.keys() - _NAMES)
        else:
            episode = cut_episode(place, kept, rows)
        for key in filter(kept.__contains__, _FLAGS):
            flags = as_flags(to_array(episode.fields[key]), f"{place}, {key}").copy()
            if rows:  # an ending on the last row counts, also where that row is no step
                flags[-1:] |= as_flags(kept[key][rows[-1] : rows.stop], f"{place}, {key}")
            episode.fields[key] = flags
        return episode

    return cut


def _has_late_rewards(arrays: dict[str, SourceArray], first: int) -> bool:
    """Whether the library's recorder wrote the file, going by the first row of an episode.

    It saves a reward with the observation that it came with. So the reset has a reward of NaN, or,
    where the reset is not recorded, the steps are counted from 1.
    """
    with suppress(SourceError):  # reading the field reports it
        if "step_idx" in arrays and np.all(arrays["step_idx"][first : first + 1] == 1):
            return True
    with suppress(SourceError):
        if "reward" in arrays:
            reward = arrays["reward"][first : first + 1]
            return reward.dtype.kind == "f" and bool(np.isnan(reward).any())
    return True


def _episode_rows(root: Hdf5Group) -> tuple[Array, Array]:
    arrays = [root.dataset(key) for key in _INDEX]
    for array in arrays:
        if len(array.shape) != 1 or array.shape != arrays[0].shape or array.dtype.kind not in "iu":
            raise SourceError(f"{array.place}: expected one integer per episode. Record it again.")
    starts, lengths = (array[:].astype(np.int64) for array in arrays)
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


def _arrays(root: Hdf5Group, rows: int, note: Note) -> dict[str, SourceArray]:
    """The arrays with a row per step. A recording that was stopped leaves extra rows in some."""
    per_episode = root.dataset("ep_len").shape[0]
    arrays: dict[str, SourceArray] = {}
    for key, array in root.arrays(skip=_INDEX).items():
        if isinstance(array, BadArray):
            arrays[key] = replace(array, shape=(rows,))
        elif array.holds_steps and array.shape[0] >= rows:
            arrays[key] = array
        elif array.holds_steps and array.shape[0] != per_episode:
            message = (
                f"{array.place}: it has {array.shape[0]} rows, but the episodes need {rows}. "
                "Fetch or record the file again."
            )
            arrays[key] = BadArray(message, (rows, *array.shape[1:]), array.dtype)
        else:
            note(f"{key} is left out, for not holding numbers or text per step")
    return arrays


def _series(key: str, array: SourceArray, note: Note) -> Series:
    if key in _NAMES:
        return Series(_NAMES[key], array)
    # The file does not say which other arrays are observations, so only pictures are taken as such.
    observed = Series.of_observation(_OBSERVATIONS.get(key, key), array, note)
    if key in _OBSERVATIONS or is_frames(observed.name):
        return observed
    return Series.under_own_name(key, array, note, ("actions", "rewards"))
