"""The cameras of a real robot, which lie beside its buffer as `videos/<episode>/<camera>.mp4`."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import PurePosixPath

import numpy as np

from epistore.core.errors import SourceError
from epistore.core.rows import Array, Rows
from epistore.io.file import File
from epistore.sources.containers.video import Video
from epistore.sources.source import Request


def videos_folder(root: PurePosixPath) -> PurePosixPath | None:
    """The folder of a buffer's videos. Only the recorder's own buffer has one: a cache beside it
    holds the frames already."""
    return root.parent / "videos" if root.name.lower().startswith("replay_buffer") else None


def is_episode_video(file: File, folder: PurePosixPath | None) -> bool:
    episode = file.path.parent
    return file.suffix == ".mp4" and episode.parent == folder and episode.name.isdecimal()


def cameras_in(
    folder: PurePosixPath, files: Iterable[File], episodes: int
) -> dict[str, list[File | str]]:
    """By field, each episode's video, or the path that it would have if it is missing."""
    found: dict[str, dict[int, File]] = defaultdict(dict)
    for file in files:
        if is_episode_video(file, folder):
            found[file.path.stem][int(file.path.parent.name)] = file
    return {
        # Diffusion Policy calls the camera of 0.mp4 "camera_0".
        f"frames/{'camera_' * stem.isdecimal()}{stem}": [
            videos.get(number) or f"{folder}/{number}/{stem}.mp4" for number in range(episodes)
        ]
        for stem, videos in found.items()
    }


def open_video(file: File | str) -> Video:
    if isinstance(file, str):
        raise SourceError(
            f"{file}: the video is missing. Fetch it, or take the episodes that are whole with "
            "--skip-bad."
        )
    return Video(file)


def frames_of(video: Video, length: int, clock: Callable[[], Array], request: Request) -> Rows:
    """One frame per step. A camera may record faster than the robot acts, from the first step on.

    `clock` gives the steps' timestamps. They are read only for such a camera.
    """
    if len(video) <= length:
        return video.rows(range(length))
    if (timestamps := clock()).shape != (length,) or not (np.diff(timestamps) > 0).all():
        raise SourceError(
            f"{video.file}: it has {len(video)} frames for {length} steps, and the buffer has no "
            "rising `timestamp` to match them by. Add one, or --drop the camera."
        )
    request.note("the videos have more frames than steps; each step takes the one nearest in time")
    return video.rows(video.nearest(timestamps - timestamps[:1]).tolist())
