"""What a LeRobot dataset says of itself, under the names of `LeRobotDatasetMetadata`."""

from collections.abc import Iterator
from typing import Any

from epistore.core.caching import cached_property
from epistore.loading.lerobot.statistics import Stats, feature_stats
from epistore.loading.lerobot.steps import Steps


class EpisodeTable:
    """`table[3]` is an episode's row, and `table["length"]` a column."""

    def __init__(self, steps: Steps) -> None:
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
            "tasks": self._steps.tasks.of_episode(episode),
            "length": len(indices),
            "dataset_from_index": indices.start,
            "dataset_to_index": indices.stop,
        }


class Metadata:
    """Of the whole store or view, whichever of its episodes a dataset serves."""

    def __init__(self, steps: Steps) -> None:
        self._steps = steps
        self.fps = int(steps.fps) if steps.fps == int(steps.fps) else steps.fps
        self.robot_type = steps.robot_type
        self.features = {key: feature.declaration() for key, feature in steps.features.items()}
        self.names = {key: feature["names"] for key, feature in self.features.items()}
        self.shapes = {key: feature["shape"] for key, feature in self.features.items()}
        self.camera_keys = [key for key, feature in steps.features.items() if feature.is_camera]
        self.video_keys = [k for k in self.camera_keys if steps.features[k].dtype == "video"]
        self.image_keys = [key for key in self.camera_keys if key not in self.video_keys]
        self.depth_keys = [key for key in self.camera_keys if steps.features[key].is_depth]
        self.tasks = steps.tasks.texts
        self.episodes = EpisodeTable(steps)
        self.total_episodes = len(steps.episodes)
        self.total_frames = len(steps)
        self.total_tasks = len(self.tasks)

    @cached_property
    def stats(self) -> dict[str, Stats]:
        """Computed on first use, which reads every field but the frames."""
        keys = [key for key, feature in self.features.items() if feature["dtype"] != "string"]
        return {key: feature_stats(self._steps, key, range(self.total_frames)) for key in keys}

    @property
    def info(self) -> dict[str, Any]:
        """The part of `info.json` that does not depend on how files are laid out."""
        names = ("robot_type", "total_episodes", "total_frames", "total_tasks", "fps", "features")
        return {"codebase_version": "v3.0"} | {name: getattr(self, name) for name in names}

    def get_task_index(self, task: str) -> int | None:
        return next((number for number, text in self.tasks.items() if text == task), None)
