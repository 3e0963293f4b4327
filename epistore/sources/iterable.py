"""The caller's own episodes, from any iterable of dicts."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from epistore.core.episode import Episode, as_masks, as_rows, flatten
from epistore.core.errors import EpisodeError, SourceError
from epistore.sources.source import Request, SourceEpisode, Unit


@dataclass(frozen=True, kw_only=True)
class IterableUnit(Unit):
    items: Iterable[Mapping[str, Any]]
    is_foreign: ClassVar[bool] = False

    def read(self, request: Request) -> Iterator[SourceEpisode | SourceError]:
        for number, item in enumerate(self.items):
            place = f"episode {number}"
            try:
                episode = _as_episode(place, item, request)
            except EpisodeError as error:
                yield SourceError(f"{place}: {error}")
                continue
            if request.split is None or request.split in episode.attrs.get("splits", ()):
                yield episode

    def count(self, request: Request) -> int:
        if self.episodes is None:
            raise SourceError("an iterator has no length to take a share of. Limit it by a count.")
        return self.episodes


def _as_episode(place: str, item: Mapping[str, Any], request: Request) -> SourceEpisode:
    if not isinstance(item, Mapping):
        raise EpisodeError(f"expected a dict of fields, got a {type(item).__name__}.")
    given = dict(item)
    own = {"attrs": item.attrs, "final": item.final} if isinstance(item, Episode) else {}
    for key in ("attrs", "final"):
        if isinstance(given.get(key), Mapping):
            own[key] = given.pop(key)
    values = flatten(given)
    masks = as_masks(as_rows("masks", values.pop("masks"))) if "masks" in values else None
    fields = {name: as_rows(name, value) for name, value in values.items() if request.wants(name)}
    final = flatten(own.get("final", {}))
    names = flatten(item.names) if isinstance(item, Episode) else {}
    return SourceEpisode(place, fields, dict(own.get("attrs", {})), final, masks, names)
