"""The caller's own episodes, from any iterable of dicts."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any, ClassVar

from epistore.core.episode import Episode, as_masks, as_rows, flatten
from epistore.core.errors import EpisodeError, SourceError
from epistore.core.fields import is_frames
from epistore.core.rows import Rows
from epistore.io.file import File
from epistore.sources.containers.video import Video
from epistore.sources.source import Request, SourceEpisode, Unit


@dataclass(frozen=True, kw_only=True)
class IterableUnit(Unit):
    items: Iterable[Mapping[str, Any]]
    is_foreign: ClassVar[bool] = False

    def read(self, request: Request) -> Iterator[SourceEpisode | SourceError]:
        for number, item in enumerate(self.items):
            place, videos = f"episode {number}", ExitStack()
            try:
                episode = _as_episode(place, item, request, videos)
            except (EpisodeError, SourceError) as error:
                yield SourceError(f"{place}: {error}")
                continue
            with videos:
                if request.split is None or request.split in episode.attrs.get("splits", ()):
                    yield episode

    def count(self, request: Request) -> int:
        if self.episodes is None:
            raise SourceError("an iterator has no length to take a share of. Limit it by a count.")
        return self.episodes


def _as_episode(
    place: str, item: Mapping[str, Any], request: Request, videos: ExitStack
) -> SourceEpisode:
    if not isinstance(item, Mapping):
        raise EpisodeError(f"expected a dict of fields, got a {type(item).__name__}.")
    given = dict(item)
    own = {"attrs": item.attrs, "final": item.final} if isinstance(item, Episode) else {}
    for key in ("attrs", "final"):
        if isinstance(given.get(key), Mapping):
            own[key] = given.pop(key)
    values = flatten(given)
    masks = as_masks(as_rows("masks", values.pop("masks"))) if "masks" in values else None
    fields = {
        name: _rows(name, value, videos) for name, value in values.items() if request.wants(name)
    }
    final = flatten(own.get("final", {}))
    names = flatten(item.names) if isinstance(item, Episode) else {}
    return SourceEpisode(place, fields, dict(own.get("attrs", {})), final, masks, names)


def _rows(name: str, value: Any, videos: ExitStack) -> Rows:
    """A field's rows. A camera may be given as the path of a video."""
    if not (is_frames(name) and isinstance(value, str | os.PathLike)):
        return as_rows(name, value)
    if not os.path.isfile(path := os.path.expanduser(value)):
        raise EpisodeError(f"field {name!r}: there is no video at {path}. Check the path.")
    video = videos.enter_context(closing(Video(File.on_disk(path))))
    return video.rows(range(len(video)))
