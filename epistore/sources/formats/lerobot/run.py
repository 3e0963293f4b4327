"""Reading consecutive episodes that share one data file, and one video per camera."""

from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from epistore.core.errors import SourceError
from epistore.core.lerobot_keys import DEPTH_UNITS, usual_depth_unit
from epistore.core.rows import Array, field_of
from epistore.io.file import File
from epistore.sources.containers.arrow import open_parquet
from epistore.sources.containers.video import Video
from epistore.sources.formats.lerobot.cameras import VideoCamera, VideoSpan
from epistore.sources.formats.lerobot.data_file import EPISODE, ParquetSteps, scalars
from epistore.sources.formats.lerobot.metadata import InfoJson
from epistore.sources.formats.lerobot.names import camera_names, remember_key
from epistore.sources.formats.lerobot.scores import EpisodeScore
from epistore.sources.formats.lerobot.texts import TaskTexts
from epistore.sources.source import Request, SourceEpisode, Unit


@dataclass(frozen=True)
class PlannedEpisode:
    """One episode, and where it lies."""

    number: int
    file: File
    rows: range | None
    """Its rows of the data file, unless it has them all."""
    length: int
    size: int
    declared_length: int | None
    attrs: dict[str, Any]
    scores: list[EpisodeScore]


@dataclass(frozen=True, kw_only=True)
class LeRobotUnit(Unit):
    entries: list[PlannedEpisode]
    videos: dict[VideoCamera, tuple[File, list[VideoSpan]]]
    """Each camera's file, with a span for each entry."""
    images: dict[str, File]
    info: InfoJson
    texts: tuple[TaskTexts, ...]

    def read(self, request: Request) -> Iterator[SourceEpisode | SourceError]:
        with open_parquet(self.entries[0].file) as parquet, ExitStack() as stack:
            videos = {
                camera: stack.enter_context(closing(camera.open(file, spans)))
                for camera, (file, spans) in self.videos.items()
            }
            data = ParquetSteps(parquet, self.info.features, request)
            for at, table in enumerate(data.slices([entry.rows for entry in self.entries])):
                try:
                    yield self._episode(at, data, table, videos, request)
                except SourceError as error:
                    yield error

    def _episode(
        self,
        at: int,
        data: ParquetSteps,
        table: Any,
        videos: dict[VideoCamera, Video],
        request: Request,
    ) -> SourceEpisode:
        entry = self.entries[at]
        place = f"{entry.file}, episode {entry.number}"
        if EPISODE in table.column_names and table[EPISODE].null_count:
            raise SourceError(f"{place}: some rows have no {EPISODE}. Mend the file.")
        if (numbers := scalars(table, EPISODE)) is not None and np.diff(numbers).any():
            raise SourceError(
                f"{entry.file}: it should hold one episode, but its episode_index varies. "
                "Mend the file, or go on without it with --skip-bad."
            )
        table = _in_order(table, place, request)
        if entry.declared_length not in (None, len(table)):
            request.note("episode lengths in the metadata are wrong; the data files' are used")
        seconds = scalars(table, "timestamp")
        if seconds is None or not np.isfinite(seconds).all():
            seconds = np.arange(len(table)) / (self.info.fps or np.inf)
        episode = SourceEpisode(place, {}, dict(entry.attrs))
        for camera, (_, spans) in self.videos.items():
            frames = camera.frames(videos[camera], spans[at], seconds.astype(float), request)
            episode.fields[camera.name] = frames
            remember_key(episode.attrs, camera.name, camera.key)
        data.fill(episode, table, self.images)
        _remember_depth_units(episode, self.info)
        for texts in self.texts:
            texts.fill(episode, table, seconds, request)
        for score in entry.scores if len(table) else ():
            score.fill(episode, table)
        return episode


def _in_order(table: Any, place: str, request: Request) -> Any:
    """The rows sorted by frame_index. An index that starts again marks a second recording."""
    index, seconds = scalars(table, "frame_index"), scalars(table, "timestamp")
    if index is None or not _falls(index):
        return table
    distinct, order = np.unique(index, return_index=True)
    if len(distinct) == len(index):
        request.note("rows that were out of order are sorted by frame_index")
        return table.take(order)
    if seconds is None or _falls(seconds) or request.wants("frame_index"):
        raise SourceError(
            f"{place}: its frame_index starts again, so two recordings share one episode_index. "
            "Number them apart, or go on without the episode with --skip-bad."
        )
    return table


def _falls(values: Array) -> bool:
    return bool((values[1:] < values[:-1]).any())


def _remember_depth_units(episode: SourceEpisode, info: InfoJson) -> None:
    """Records the unit of each camera of depth images, unless it is the usual one. Depth video is
    always stored in metres."""
    for key, name in camera_names(info.features).items():
        feature, rows = info.features[key], episode.fields.get(name)
        if feature.dtype != "image" or not feature.settings.get("is_depth_map") or rows is None:
            continue
        if (unit := feature.settings.get("depth_unit")) != usual_depth_unit(field_of(rows)):
            episode.attrs.setdefault(DEPTH_UNITS, {})[name] = unit
