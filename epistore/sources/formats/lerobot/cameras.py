"""The cameras that are stored as video, and which of a video's frames are an episode's."""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from epistore.core.errors import SourceError, some_of
from epistore.core.fields import Field
from epistore.core.rows import Array, LazyRows
from epistore.sources.containers.video import Video
from epistore.sources.formats.lerobot.metadata import Feature, Metadata
from epistore.sources.formats.lerobot.names import camera_names
from epistore.sources.formats.lerobot.paths import Address
from epistore.sources.source import Request

_DEPTH_BITS = 12
# Ten times LeRobot's own tolerance, as float32 timestamps are coarser than that in long episodes.
_TOLERANCE_SECONDS = 1e-3


@dataclass(frozen=True)
class Depth:
    """How distances in metres were quantised to a video's codes."""

    minimum: float
    maximum: float
    shift: float
    is_logarithmic: bool

    @classmethod
    def of(cls, feature: Feature) -> "Depth | None":
        given = {**(feature.video_info or {}), **(feature.info or {})}
        info = {key.removeprefix("video."): v for key, v in given.items() if v is not None}
        if not (given.get("is_depth_map") or given.get("video.is_depth_map")):
            return None
        limits = (info.get("depth_min", 0.01), info.get("depth_max", 10), info.get("shift", 3.5))
        minimum, maximum, shift = map(float, limits)
        return cls(minimum, maximum, shift, bool(info.get("use_log", True)))

    def in_metres(self, codes: LazyRows) -> LazyRows:
        share = np.linspace(0, 1, 2**_DEPTH_BITS)
        if self.is_logarithmic:
            near, far = self.minimum + self.shift, self.maximum + self.shift
            metres = near ** (1 - share) * far**share - self.shift
        else:
            metres = self.minimum + share * (self.maximum - self.minimum)
        table = metres.astype(np.float32)
        field = Field(table.dtype, codes.field.shape)
        return LazyRows(len(codes), field, lambda: map(table.take, codes.blocks()))


@dataclass(frozen=True)
class Clip:
    """An episode's part of a video, from its start to that of the next episode."""

    start: float = 0.0
    stop: float = math.inf
    total: int | None = None
    """Set where the metadata gives no times: then the ends count frames, not seconds, and are
    right only if the video has this many in all."""


@dataclass(frozen=True)
class Camera:
    key: str
    name: str
    frame_bytes: int
    """As declared, which may be wrong."""
    depth: Depth | None

    def frames(
        self, video: Video, clip: Clip, length: int, timestamps: Array | None, request: Request
    ) -> LazyRows:
        rows = video.rows(self._positions(video, clip, length, timestamps, request))
        if self.depth is None:
            return rows
        if video.bits != _DEPTH_BITS:
            request.note(f"{self.name} is depth of an unknown scale, so it is stored as decoded")
            return rows
        request.note(f"{self.name} is depth video, and is stored as float32 metres")
        return self.depth.in_metres(rows)

    def _positions(
        self, video: Video, clip: Clip, length: int, timestamps: Array | None, request: Request
    ) -> list[int]:
        if clip.total is None:
            first, stop = video.nearest(np.array([clip.start, clip.stop])).tolist()
        elif clip.total == len(video):
            first, stop = int(clip.start), int(clip.stop)
        else:
            raise SourceError(
                f"{video.file}: it has {len(video)} frames for {clip.total} steps, and "
                "meta/episodes does not say where each episode starts in it. Fetch the whole "
                f"dataset again, or pass --drop {self.name}."
            )
        if stop - first < length:
            raise SourceError(
                f"{video.file}: from frame {first} it has {stop - first} frames for an episode of "
                f"{length} steps. Fetch it again, or leave such episodes out with --skip-bad."
            )
        positions = np.arange(first, first + length)
        if stop - first > length:
            timed = None if timestamps is None else _exactly_at(video, clip.start + timestamps)
            # Some writers' clocks run one frame ahead of their video.
            if timed is not None and (timed < stop).all() and (abs(timed - positions) > 1).any():
                request.note(f"{self.name} has frames between steps; they are matched by timestamp")
                positions = timed
            else:
                request.note(f"{self.name} has frames after an episode's last step: left out")
        return list(positions.tolist())


def cameras_of(metadata: Metadata, request: Request) -> list[Camera]:
    """The declared cameras that have files, and are wanted."""
    features = metadata.info.features
    present = {address.camera for address in metadata.videos.files}
    cameras = []
    for key, name in camera_names(features).items():
        if features[key].dtype != "video" or not request.wants(name):
            continue
        if key in present:
            cameras.append(Camera(key, name, _frame_bytes(features[key]), Depth.of(features[key])))
        else:
            request.note(f"the camera {key} is declared but has no video files, so it is left out")
    if undeclared := sorted(present - features.keys()):
        request.note(f"videos that info.json does not declare are left out: {some_of(undeclared)}")
    return cameras


def clips_of(camera: Camera, metadata: Metadata, lengths: Mapping[int, int]) -> dict[int, Clip]:
    """The clip of each episode whose place is known. `lengths` are those of the rows found."""
    if metadata.videos.is_per_episode:
        return dict.fromkeys(lengths, Clip())
    column = f"videos/{camera.key}/from_timestamp"
    starts = {n: r[column] for n, r in metadata.episodes.items() if r.get(column) is not None}
    sharing: dict[Address, list[int]] = defaultdict(list)
    for episode in starts or sorted(lengths):
        sharing[metadata.address(episode, camera.key)].append(episode)
    clips: dict[int, Clip] = {}
    for episodes in sharing.values():
        if starts:
            times = [*sorted(starts[episode] for episode in episodes), math.inf]
            clips |= {n: Clip(starts[n], times[bisect_right(times, starts[n])]) for n in episodes}
        elif len(metadata.episodes.keys() | lengths.keys()) == 1:
            clips[episodes[0]] = Clip()
        else:
            ends = np.cumsum([lengths[episode] for episode in episodes]).tolist()
            for episode, end in zip(episodes, ends, strict=True):
                clips[episode] = Clip(end - lengths[episode], end, total=ends[-1])
    return clips


def _exactly_at(video: Video, seconds: Array) -> Array | None:
    """The positions of the frames at these times, if they rise and each has its frame."""
    positions = video.nearest(seconds).clip(max=len(video) - 1)
    is_hit = np.abs(video.times[positions] - seconds) < _TOLERANCE_SECONDS
    return positions if is_hit.all() and (np.diff(positions) > 0).all() else None


def _frame_bytes(feature: Feature) -> int:
    sides = feature.shape if isinstance(feature.shape, list) else []
    return int(math.prod(side for side in sides if isinstance(side, int | float)))
