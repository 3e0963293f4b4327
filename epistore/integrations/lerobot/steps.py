"""The steps of a store as the rows of one LeRobot dataset: numbered, named and timed as there."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from epistore.core.episode import checked_fps
from epistore.core.errors import UsageError, some_of
from epistore.core.fields import COUNT, FLAG, MASKS, TEXT
from epistore.core.lerobot_keys import DEPTH_UNITS, SOURCE_KEYS, usual_depth_unit
from epistore.core.rows import Array
from epistore.core.slots import Read, Slots
from epistore.integrations.lerobot.features import BOOKKEEPING, ServedFeature, features_of
from epistore.integrations.lerobot.tasks import TextTable
from epistore.reading.episodes import StoredEpisodes
from epistore.sampling.plan import Allocate, fresh

TOLERANCE_SECONDS = 1e-4
"""How far from a frame's time LeRobot lets a timestamp be."""

_BLOCK_BYTES = 2**22


class ServedSteps:
    """Episodes count from 0 within the view, and `index` counts the steps of all of them.

    With `for_files` it also meets what LeRobot demands of a folder: tasks are numbered without
    gaps, and `timestamp` is the step divided by the fps, since that is how it finds a frame.
    """

    def __init__(
        self, episodes: StoredEpisodes, fps: float | None = None, for_files: bool = False
    ) -> None:
        if not len(episodes):
            raise UsageError("a LeRobot dataset needs an episode, and this view has none.")
        attrs = list(episodes.all_attrs())
        self.episodes = episodes
        self.fps = _fps(attrs, episodes) if fps is None else checked_fps(fps)
        self.bounds: Array = np.concatenate([[0], np.cumsum(episodes.lengths)])
        """The `index` of each episode's first step, and the end of the last."""
        robots = {str(each.get("robot_type") or "") for each in attrs}
        self.robot_type = (robots.pop() or None) if len(robots) == 1 else None

        is_from_lerobot = "episode_index" in attrs[0]
        own = self._lerobots_own_columns() if is_from_lerobot else []
        self.tables = {"task": self._table("task", own, for_files)}
        """The tasks, and the subtasks if there are any."""
        if any((subtasks := self._table("subtask", own, for_files)).texts.values()):
            self.tables["subtask"] = subtasks
        elif "subtask_index" in own:
            own.remove("subtask_index")
        own += [name for name in self.tables if episodes.fields.get(name) == TEXT]
        has_times = "timestamp" in own
        if has_times and (for_files or fps is not None) and not self._is_on_time():
            has_times = False
            own.remove("timestamp")
        fields = {name: field for name, field in episodes.fields.items() if name not in own}
        if episodes.has_masked_steps:
            fields[MASKS] = FLAG
        source_keys = attrs[0].get(SOURCE_KEYS)
        self.features = features_of(fields, source_keys if isinstance(source_keys, dict) else {})
        if has_times:
            self.features["timestamp"] = ServedFeature(
                "timestamp", BOOKKEEPING["timestamp"], "float32"
            )
        if "subtask" in self.tables:
            self.features.setdefault("subtask_index", ServedFeature(None, COUNT, "int64"))
        self.depth_units = _depth_units(self.features, attrs, is_from_lerobot)
        """By key, "m" or "mm" for each depth camera whose unit is known."""
        served = {feature.name for feature in self.features.values()}
        self.left_out = [name for name in fields if name not in served]
        """The fields that LeRobot has no type for."""

    def __len__(self) -> int:
        return int(self.bounds[-1])

    def locate(self, indices: Array) -> tuple[Array, Array]:
        """The episode of each index, and its step as a row of one."""
        episodes = np.searchsorted(self.bounds, indices, side="right") - 1
        return episodes, (indices - self.bounds[episodes])[:, None]

    def read(self, key: str, episodes: Array, steps: Array, allocate: Allocate = fresh) -> Array:
        """A feature at a row of steps of each episode. The steps must exist."""
        name, field, _ = self.features[key]
        if name is not None:
            values = self._stored(name, episodes, steps, allocate)
            return values.astype(field.array_dtype, copy=False)
        if key == "timestamp":
            values = steps / self.fps
        elif key == "frame_index":
            values = steps
        elif key == "episode_index":
            values = episodes[:, None]
        else:
            values = self.bounds[episodes, None] + steps
            if key != "index":
                values = self.tables[key.removesuffix("_index")].numbers(values)
        return np.broadcast_to(values, steps.shape).astype(field.dtype, order="C")

    def is_valid(self, episodes: Array, steps: Array) -> Array:
        if self.episodes.has_masked_steps:
            return self._stored(MASKS, episodes, steps)
        return np.ones(steps.shape, bool)

    def blocks(self, indices: range, step_bytes: int) -> Iterator[tuple[Array, Array]]:
        """The places of consecutive steps, so many at a time that they take a few megabytes."""
        size = max(1, _BLOCK_BYTES // max(32, step_bytes))
        for start in range(indices.start, indices.stop, size):
            yield self.locate(np.arange(start, min(start + size, indices.stop)))

    def indices_of(self, episode: int) -> range:
        return range(*self.bounds[episode : episode + 2].tolist())

    def source_times(self, episode: int) -> Array:
        """The steps' times as the source had them, which a trim does not change."""
        place, own = self.locate(np.array(self.indices_of(episode))), self._lerobots_own_columns()
        if "timestamp" in own:
            return self._stored("timestamp", *place)[:, 0]
        steps = self._stored("frame_index", *place) if "frame_index" in own else place[1]
        return steps[:, 0] / self.fps

    def _table(self, name: str, own: list[str], for_files: bool) -> TextTable:
        numbers = partial(self._at_indices, f"{name}_index") if f"{name}_index" in own else None
        return TextTable(self.episodes, name, numbers, without_gaps=for_files)

    def _at_indices(self, name: str, indices: Array) -> Array:
        return self._stored(name, *self.locate(indices))[:, 0]

    def _stored(
        self, name: str, episodes: Array, steps: Array, allocate: Allocate = fresh
    ) -> Array:
        reader = self.episodes.values(name)
        parts, first_rows = self.episodes.locations(episodes)
        reader.open(parts)  # damaged metadata must not get as far as an allocation
        out = allocate(name, steps.shape + reader.field.array_shape, reader.field.array_dtype)
        reader.gather(Read(Slots(parts, first_rows[:, None] + steps), out))
        return out

    def _lerobots_own_columns(self) -> list[str]:
        return [
            name
            for name, field in self.episodes.fields.items()
            if name in (*BOOKKEEPING, "subtask_index")
            and field.shape == ()
            and field.dtype.kind in "iuf"
        ]

    def _is_on_time(self) -> bool:
        for episodes, steps in self.blocks(range(len(self)), 8):
            due = (steps / self.fps).astype(np.float32)
            if not (abs(self._stored("timestamp", episodes, steps) - due) < 1e-5).all():
                return False
        return True


def _depth_units(
    features: dict[str, ServedFeature], attrs: list[dict[str, Any]], is_from_lerobot: bool
) -> dict[str, str]:
    given = [own if isinstance(own := each.get(DEPTH_UNITS), dict) else {} for each in attrs]
    units = {}
    for key, camera in ((key, each) for key, each in features.items() if each.is_depth):
        usual = usual_depth_unit(camera.field) if is_from_lerobot else None
        found = {str(each.get(camera.name, usual)) for each in given} & {"m", "mm"}
        if len(found) > 1:
            raise UsageError(
                f"LeRobot has one unit for a depth camera, and {camera.name} is in metres in some "
                f"episodes and in millimetres in others (attrs[{DEPTH_UNITS!r}]). Select one kind."
            )
        if found:
            units[key] = found.pop()
    return units


def _fps(attrs: list[dict[str, Any]], episodes: StoredEpisodes) -> float:
    found = {each["fps"] if isinstance(each.get("fps"), int | float) else None for each in attrs}
    if None in found:
        raise UsageError(
            f"{episodes.snapshot.root}: LeRobot needs the steps per second, and not every episode "
            "has attrs['fps']. Give it here, as fps=N or --fps N."
        )
    if len(found) > 1:
        raise UsageError(
            f"{episodes.snapshot.root}: a LeRobot dataset has one fps, and these episodes have "
            f"{some_of(found)}. Choose some with store.select(fps=N)."
        )
    return checked_fps(found.pop())
