"""The cameras that are stored as video, and which of a video's frames are an episode's."""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from epistore.core.colours import DEPTH_BITS, DepthScale
from epistore.core.errors import SourceError, some_of
from epistore.core.rows import Array, Rows
from epistore.io.file import File
from epistore.sources.containers.video import Video
from epistore.sources.formats.lerobot.metadata import Feature, LeRobotMetadata
from epistore.sources.formats.lerobot.names import camera_names
from epistore.sources.formats.lerobot.paths import PathValues
from epistore.sources.source import Request

# Ten times LeRobot's own tolerance, as float32 timestamps are coarser than that in long episodes.
_TOLERANCE_SECONDS = 1e-3


@dataclass(frozen=True)
class VideoSpan:
    """An episode's part of a video, from its start to that of the next episode."""

    start: float = 0.0
    stop: float = math.inf
    total: int | None = None
    """Set if the metadata gives no times. Then `start` and `stop` count frames, not seconds, and
    are right only if the video has this many in all."""


@dataclass(frozen=True)
class VideoCamera:
    key: str
    name: str
    frame_bytes: int
    """The size of a frame by its declared shape, which may be wrong. It only sizes the units of
    work."""
    depth: DepthScale | None

    def open(self, file: File, spans: Sequence[VideoSpan]) -> Video:
        """Opens the part of a video that holds these spans. Other processes read the rest."""
        start, stop = min(span.start for span in spans), max(span.stop for span in spans)
        seconds = (start, stop) if spans[0].total is None else (0, math.inf)
        return Video(file, self.depth is not None, *seconds)

    def frames(self, video: Video, span: VideoSpan, seconds: Array, request: Request) -> Rows:
        """One frame for each step. `seconds` are the steps' times within the episode."""
        positions = self._positions(video, span, seconds, request).tolist()
        if self.depth is None:
            return video.rows(positions)
        if video.bits != DEPTH_BITS:
            request.note(f"{self.name} is depth of an unknown scale, so it is stored as decoded")
            return video.rows(positions)
        request.note(f"{self.name} is depth video, and is stored as float32 metres")
        return video.rows(positions, self.depth)

    def _positions(self, video: Video, span: VideoSpan, seconds: Array, request: Request) -> Array:
        """The position of each step's frame in the video. `docs/sources/lerobot.md` lists the
        cases."""
        if span.total is None:
            first, stop = video.nearest(np.array([span.start, span.stop])).tolist()
        elif span.total == len(video):
            first, stop = int(span.start), int(span.stop)
        else:
            raise SourceError(
                f"{video.file}: it has {len(video)} frames for {span.total} steps, and "
                "meta/episodes does not say where each episode starts in it. Fetch the whole "
                f"dataset again, or pass --drop {self.name}."
            )
        count, length = stop - first, len(seconds)
        if count < length:
            raise SourceError(
                f"{video.file}: from {span.start:g} s on it has {count} frames for an episode of "
                f"{length} steps. Fetch it again, or leave such episodes out with --skip-bad."
            )
        in_order = np.arange(first, first + length)
        if count == length:
            return in_order
        timed = video.nearest(span.start + seconds)
        is_inside = (timed < stop).all() and (np.diff(timed) > 0).all()
        if _is_faster(video.times[first:stop], seconds):
            if not is_inside:
                raise SourceError(
                    f"{video.file}: it runs faster than the steps, and their timestamps do not "
                    f"each lead to a frame of their own. Mend them, or pass --drop {self.name}."
                )
        elif not (
            is_inside
            and (abs(video.times[timed] - span.start - seconds) < _TOLERANCE_SECONDS).all()
            and (abs(timed - in_order) > 1).any()  # some writers' clocks run one frame ahead
        ):
            request.note(f"{self.name} has frames after an episode's last step: left out")
            return in_order
        request.note(f"{self.name} has frames between steps; they are matched by timestamp")
        return timed


def cameras_of(metadata: LeRobotMetadata, request: Request) -> list[VideoCamera]:
    """The declared cameras that have files, and are wanted."""
    features = metadata.info.features
    present = {address.camera for address in metadata.videos.files}
    cameras = []
    for key, name in camera_names(features).items():
        if (feature := features[key]).dtype != "video" or not request.wants(name):
            continue
        if key in present:
            cameras.append(VideoCamera(key, name, math.prod(feature.sides), _depth_of(feature)))
        else:
            request.note(f"the camera {key} is declared but has no video files, so it is left out")
    if undeclared := sorted(present - features.keys()):
        request.note(f"videos that info.json does not declare are left out: {some_of(undeclared)}")
    return cameras


def spans_of(
    camera: VideoCamera, metadata: LeRobotMetadata, lengths: Mapping[int, int]
) -> dict[int, VideoSpan]:
    """Each episode's span of this camera's video, where that is known. `lengths` are the episodes'
    numbers of rows."""
    if metadata.videos.is_per_episode:
        return dict.fromkeys(lengths, VideoSpan())
    column = f"videos/{camera.key}/from_timestamp"
    starts = {n: r[column] for n, r in metadata.episodes.items() if r.get(column) is not None}
    sharing: dict[PathValues, list[int]] = defaultdict(list)
    for episode in starts or sorted(lengths):
        sharing[metadata.address(episode, camera.key)].append(episode)
    spans: dict[int, VideoSpan] = {}
    for episodes in sharing.values():
        if starts:
            times = [*sorted(starts[episode] for episode in episodes), math.inf]
            spans |= {
                n: VideoSpan(starts[n], times[bisect_right(times, starts[n])]) for n in episodes
            }
        elif len(metadata.episodes.keys() | lengths.keys()) == 1:
            spans[episodes[0]] = VideoSpan()
        else:
            ends = np.cumsum([lengths[episode] for episode in episodes]).tolist()
            for episode, end in zip(episodes, ends, strict=True):
                spans[episode] = VideoSpan(end - lengths[episode], end, total=ends[-1])
    return spans


def _depth_of(feature: Feature) -> DepthScale | None:
    if not (info := feature.settings).get("is_depth_map"):
        return None
    limits = (info.get("depth_min", 0.01), info.get("depth_max", 10), info.get("shift", 3.5))
    minimum, maximum, shift = map(float, limits)
    return DepthScale(minimum, maximum, shift, bool(info.get("use_log", True)))


def _is_faster(frame_times: Array, step_times: Array) -> bool:
    """Whether a camera takes several frames a step, judging by both the rates and the counts.

    A recorder that fell behind its nominal rate has slow timestamps, but still one frame a step.
    """
    if len(step_times) < 2:
        return False
    ratio = np.median(np.diff(step_times)) / np.median(np.diff(frame_times))
    return bool(ratio > 1.1 and len(frame_times) / len(step_times) > (1 + ratio) / 2)
