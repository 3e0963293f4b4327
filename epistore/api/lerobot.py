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

    The arguments, except `store` and `fps`, are LeRobot's. The `lerobot` package is not needed.

    Args:
        store: A store, a view, or a store's path or URL.
        episodes: Serve only the episodes with these numbers.
        image_transforms: A function that is applied to each camera's frames.
        delta_timestamps: For each of LeRobot's keys, the times to serve, in seconds from the step.
        return_uint8: Serve frames as uint8, and not as floats from 0 to 1.
        depth_output_unit: "mm" or "m", for depth whose unit is known.
        fps: The steps a second, for a store whose attrs lack them.

    Examples:
        >>> dataset = epistore.lerobot_dataset(store, delta_timestamps={"action": [0, 0.1, 0.2]})
        >>> dataset[0]["action"].shape, dataset[0]["observation.images.image"].shape
        (torch.Size([3, 2]), torch.Size([3, 64, 64]))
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
    """Write a store or view to a new folder as a LeRobot dataset.

    Stored video is copied, and other RGB frames are encoded with loss. The folder appears only
    when it is whole.

    Args:
        store: A store, a view, or a store's path or URL.
        path: The new folder, on a local disk.
        format: "lerobot", the only one.
        version: LeRobot's format, "3.0" or "2.1".
        fps: The steps a second, for a store whose attrs lack them.
        videos: If false, frames are written without loss, as image files within the tables.
        workers: How many episodes are worked on at once. By default one per core.
        repo_id: The name under which LeRobot will open it, which its score files must state.

    Returns:
        The folder's full path.

    Examples:
        >>> folder = epistore.export(store.select([0, 1]), "two_demos", videos=False)
        >>> (folder / "meta" / "info.json").exists()
        True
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
