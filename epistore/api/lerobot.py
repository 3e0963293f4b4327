"""The public functions that give a store to LeRobot."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from epistore.api.opening import StorePath, open
from epistore.core.errors import UsageError
from epistore.core.machine import usable_cores
from epistore.core.progress import LISTENER
from epistore.format.record import looks_like_url
from epistore.integrations.lerobot.steps import ServedSteps
from epistore.reading.episodes import StoredEpisodes
from epistore.reading.view import episodes_of
from epistore.store import Store

if TYPE_CHECKING:
    from epistore.integrations.lerobot.dataset import LeRobotDataset


def lerobot_dataset(
    store: StorePath | Store,
    *,
    episodes: Iterable[int] | None = None,
    image_transforms: Callable[[Any], Any] | None = None,
    delta_timestamps: Mapping[str, Sequence[float]] | None = None,
    return_uint8: bool = False,
    depth_output_unit: str = "mm",
    fps: float | None = None,
) -> "LeRobotDataset":
    """A store or view as a torch dataset with the items and the `meta` of a `LeRobotDataset`.

    The arguments are LeRobot's. `fps` is for a store whose attrs do not have it.
    """
    from epistore.integrations.lerobot.dataset import LeRobotDataset  # imports torch

    steps = served_steps(store, fps)
    return LeRobotDataset(
        steps, episodes, image_transforms, delta_timestamps, return_uint8, depth_output_unit
    )


def export(
    store: StorePath | Store,
    path: StorePath,
    *,
    format: str = "lerobot",
    version: str = "3.0",
    fps: float | None = None,
    videos: bool = True,
    workers: int | None = None,
    repo_id: str | None = None,
) -> Path:
    """Write a store or view to a new folder as a LeRobot dataset, of `version` "3.0" or "2.1".

    Stored video is copied, and other RGB frames are encoded with loss. With `videos=False` all
    frames are PNG files within the tables. The folder appears only when it is whole. `repo_id` is
    the name under which LeRobot will open it, which its score files must state.
    """
    from epistore.integrations.lerobot.export.folder import (
        export_lerobot,  # imports PyAV and pyarrow
    )

    version = str(version).removeprefix("v")
    if format != "lerobot":
        raise UsageError(f'the only format to export is "lerobot", not {format!r}.')
    if version not in ("3.0", "2.1"):
        raise UsageError(f'version takes "3.0" or "2.1", not {version!r}.')
    if workers is not None and workers < 1:
        raise UsageError(f"workers takes a number from 1, not {workers}.")
    if looks_like_url(path):
        raise UsageError("an export cannot be at a URL. Give a local folder, and upload that.")
    target = Path(os.path.expanduser(path)).resolve()
    workers = workers or usable_cores()
    export_lerobot(_episodes(store), target, version, fps, videos, workers, repo_id, LISTENER.get())
    return target


def served_steps(store: StorePath | Store, fps: float | None) -> ServedSteps:
    steps = ServedSteps(_episodes(store), fps)
    for name in steps.left_out:
        field = steps.episodes.fields[name]
        LISTENER.get().note(f"{name} is left out: LeRobot has no type for {field}")
    return steps


def _episodes(store: StorePath | Store) -> StoredEpisodes:
    return episodes_of(open(store) if isinstance(store, str | os.PathLike) else store)
