"""What a LeRobot dataset says of itself, under the names of `LeRobotDatasetMetadata`."""

from collections.abc import Iterator
from typing import Any

from epistore.core.caching import cached_property
from epistore.core.errors import UsageError
from epistore.integrations.lerobot.statistics import Stats, feature_stats
from epistore.integrations.lerobot.steps import ServedSteps

_MILLIMETRES = {"mm": 1, "m": 1000}


class EpisodeTable:
    """`table[3]` is an episode's row, and `table["length"]` a column."""

    def __init__(self, steps: ServedSteps) -> None:
        self._steps = steps

    def __len__(self) -> int:
        return len(self._steps.episodes)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return map(self._row, range(len(self)))

    def __getitem__(self, at: int | str) -> Any:
        return [row[at] for row in self] if isinstance(at, str) else self._row(range(len(self))[at])

    def _row(self, episode: int) -> dict[str, Any]:
        indices = self._steps.indices_of(episode)
        return {
            "episode_index": episode,
            "tasks": self._steps.tables["task"].of_episode(episode),
            "length": len(indices),
            "dataset_from_index": indices.start,
            "dataset_to_index": indices.stop,
        }


class ServedMetadata:
    """A dataset's `meta`.

    It describes the whole store or view, whichever of its episodes the dataset serves.
    """

    def __init__(self, steps: ServedSteps, depth_output_unit: str | None = None) -> None:
        """Without a unit, the statistics of depth are in the unit that it is stored in."""
        if depth_output_unit not in (None, *_MILLIMETRES):
            raise UsageError(f'depth_output_unit takes "mm" or "m", not {depth_output_unit!r}.')
        self._steps = steps
        self.depth_scales = {
            key: _MILLIMETRES[unit] / _MILLIMETRES[depth_output_unit or unit]
            for key, unit in steps.depth_units.items()
        }
        self.fps = int(steps.fps) if steps.fps == int(steps.fps) else steps.fps
        self.robot_type = steps.robot_type
        self.features = {
            key: feature.declaration(steps.depth_units.get(key))
            for key, feature in steps.features.items()
        }
        self.names = {key: feature["names"] for key, feature in self.features.items()}
        self.shapes = {key: feature["shape"] for key, feature in self.features.items()}
        self.camera_keys = [key for key, feature in steps.features.items() if feature.is_camera]
        self.video_keys = [k for k in self.camera_keys if steps.features[k].dtype == "video"]
        self.image_keys = [key for key in self.camera_keys if key not in self.video_keys]
        self.depth_keys = [key for key in self.camera_keys if steps.features[key].is_depth]
        self.tasks = steps.tables["task"].texts
        self.subtasks = steps.tables["subtask"].texts if "subtask" in steps.tables else None
        self.episodes = EpisodeTable(steps)
        self.total_episodes = len(steps.episodes)
        self.total_frames = len(steps)
        self.total_tasks = len(self.tasks)

    @cached_property
    def stats(self) -> dict[str, Stats]:
        """Each feature's statistics.

        They are computed on first use, which reads every field and a sample of the frames.
        """
        keys = [key for key, feature in self._steps.features.items() if feature.has_statistics]
        stats = {key: feature_stats(self._steps, key, range(self.total_frames)) for key in keys}
        for key, scale in self.depth_scales.items():
            stats[key] |= {name: v * scale for name, v in stats[key].items() if name != "count"}
        return stats

    @property
    def info(self) -> dict[str, Any]:
        """The part of `info.json` that does not depend on how files are laid out."""
        names = ("robot_type", "total_episodes", "total_frames", "total_tasks", "fps", "features")
        return {"codebase_version": "v3.0"} | {name: getattr(self, name) for name in names}

    def get_task_index(self, task: str) -> int | None:
        return next((number for number, text in self.tasks.items() if text == task), None)
