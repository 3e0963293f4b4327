"""Reading consecutive episodes that share one data file, and one video per camera."""

from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from epistore.core.errors import SourceError
from epistore.core.rows import Array
from epistore.io.file import File
from epistore.sources.containers.video import Video
from epistore.sources.formats.lerobot.cameras import Camera, Clip
from epistore.sources.formats.lerobot.metadata import Feature, Record
from epistore.sources.source import Request, SourceEpisode, Unit

if TYPE_CHECKING:
    from epistore.sources.formats.lerobot.table import Table


@dataclass(frozen=True)
class Entry:
    """One episode of a run."""

    number: int
    rows: range | None
    """Its rows of the data file, unless it has them all."""
    declared_length: int | None
    clips: dict[str, Clip]
    attrs: Record


@dataclass(frozen=True, kw_only=True)
class Run(Unit):
    data: File
    videos: dict[Camera, File]
    images: dict[str, File]
    entries: list[Entry]
    features: dict[str, Feature]
    texts: dict[str, dict[int, str]]
    """The tasks and subtasks by their index."""

    def read(self, request: Request) -> Iterator[SourceEpisode | SourceError]:
        from epistore.sources.containers.arrow import open_parquet
        from epistore.sources.formats.lerobot.table import Table

        with open_parquet(self.data) as parquet, ExitStack() as stack:
            videos = {
                camera: stack.enter_context(closing(Video(file, camera.depth is not None)))
                for camera, file in self.videos.items()
            }
            table = Table(parquet, self.features, request)
            slices = table.slices([entry.rows for entry in self.entries])
            for entry, rows in zip(self.entries, slices, strict=True):
                try:
                    yield self._episode(entry, table, rows, videos, request)
                except SourceError as error:
                    yield error

    def _episode(
        self, entry: Entry, table: "Table", rows: Any, videos: dict[Camera, Video], request: Request
    ) -> SourceEpisode:
        from epistore.sources.formats.lerobot.table import scalars

        place = f"{self.data}, episode {entry.number}"
        if (numbers := scalars(rows, "episode_index", place)) is not None and np.diff(
            numbers
        ).any():
            raise SourceError(
                f"{self.data}: it should hold one episode, but its episode_index varies. "
                "Mend the file, or go on without it with --skip-bad."
            )
        if (order := _order(scalars(rows, "frame_index", place))) is not None:
            request.note("rows that were out of order are sorted by frame_index")
            rows = rows.take(order)
        if entry.declared_length not in (None, len(rows)):
            request.note("episode lengths in the metadata are wrong; the data files' are used")
        timestamps = scalars(rows, "timestamp", place)
        seconds = None if timestamps is None else timestamps.astype(float)
        episode = SourceEpisode(place, {}, dict(entry.attrs))
        for camera, video in videos.items():
            clip = entry.clips[camera.key]
            episode.fields[camera.name] = camera.frames(video, clip, len(rows), seconds, request)
        episode.fields |= table.fields(rows, place, self.images)
        for kind, texts in self.texts.items():
            _name_tasks(episode.attrs, kind, scalars(rows, f"{kind}_index", place), texts, request)
        return episode


def _order(frame_index: Array | None) -> Array | None:
    """The order that sorts the rows, if they need it and their numbers settle it."""
    if frame_index is None or (frame_index[1:] > frame_index[:-1]).all():
        return None
    distinct, order = np.unique(frame_index, return_index=True)
    return order if len(distinct) == len(frame_index) else None


def _name_tasks(
    attrs: Record, kind: str, indices: Array | None, texts: dict[int, str], request: Request
) -> None:
    """The steps' own indices decide, and the episode table's list stands in for them."""
    listed = attrs.pop(f"{kind}s", None) or []
    used = [] if indices is None else list(dict.fromkeys(indices.tolist()))
    known = {int(index): texts[index] for index in used if index in texts}
    names = list(dict.fromkeys(known.values()))
    names = names or ([listed] if isinstance(listed, str) else list(listed))
    if names:
        attrs[kind] = names[0]
    elif used and kind == "task":
        request.note("the metadata has no text for some episodes' task_index, so they have no task")
    if len(known) > 1:
        attrs[f"{kind}_indices"] = list(known)
        attrs[f"{kind}s"] = list(known.values())
        request.note(f"where the {kind} changes, attrs has the first as {kind} and all as {kind}s")
    elif not isinstance(listed, str) and len(listed) > 1:
        attrs[f"{kind}s"] = list(listed)
