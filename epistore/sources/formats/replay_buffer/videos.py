"""The cameras of a real robot, which lie beside its buffer as `videos/<episode>/<camera>.mp4`."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import PurePosixPath

import numpy as np

from epistore.core.errors import SourceError
from epistore.core.rows import Array, LazyRows
from epistore.io.file import File
from epistore.sources.containers.video import Video
from epistore.sources.source import Request


@dataclass(frozen=True)
class Camera:
    name: str
    """The field."""
    missing: str
    """The place of an episode's video, with {} for the episode."""
    files: dict[int, File]

    def only_episodes(self, numbers: range) -> "Camera":
        return Camera(
            self.name, self.missing, {n: self.files[n] for n in numbers if n in self.files}
        )

    def video(self, episode: int) -> Video:
        if episode not in self.files:
            raise SourceError(
                f"{self.missing.replace('{}', str(episode))}: the video is missing. Fetch it, or "
                "take the episodes that are whole with --skip-bad."
            )
        return Video(self.files[episode])


def videos_folder(root: PurePosixPath) -> PurePosixPath | None:
    """Only the recorder's own buffer has videos: a cache beside it holds their frames already."""
    return root.parent / "videos" if root.name.lower().startswith("replay_buffer") else None


def is_episode_video(file: File, folder: PurePosixPath | None) -> bool:
    episode = file.path.parent
    return file.suffix == ".mp4" and episode.parent == folder and episode.name.isdecimal()


def cameras_in(folder: PurePosixPath, files: Iterable[File]) -> list[Camera]:
    found: dict[str, dict[int, File]] = defaultdict(dict)
    for file in files:
        if is_episode_video(file, folder):
            found[file.path.stem][int(file.path.parent.name)] = file
    return [
        # Diffusion Policy calls the camera of 0.mp4 "camera_0".
        Camera(f"frames/{'camera_' * stem.isdecimal()}{stem}", f"{folder}/{{}}/{stem}.mp4", videos)
        for stem, videos in found.items()
    ]


def frames_of(video: Video, length: int, timestamps: Array | None, request: Request) -> LazyRows:
    """One frame per step. A camera records faster than the robot acts, from the first step on."""
    if len(video) <= length:
        return video.rows(range(length))
    if timestamps is None or timestamps.ndim != 1 or not (np.diff(timestamps) > 0).all():
        raise SourceError(
            f"{video.file}: it has {len(video)} frames for {length} steps, and the buffer has no "
            "rising `timestamp` to match them by. Add one, or --drop the camera."
        )
    request.note("the videos have more frames than steps; each step takes the one nearest in time")
    return video.rows(video.nearest(timestamps - timestamps[:1]).tolist())
