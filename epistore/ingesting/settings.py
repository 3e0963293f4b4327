"""The options of an ingest that decide what is stored."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from fractions import Fraction
from typing import Any, Self

from epistore.core.episode import Episode, checked_fps
from epistore.core.errors import StoreError, UsageError
from epistore.core.resize import Resize
from epistore.ingesting.transform_digest import transform_digest
from epistore.writing.encoding import parse_codec

Transform = Callable[[Episode], Mapping[str, Any] | None]

# A receipt may have this beside the settings. It is what planning found and not what the user
# chose, so two ingests that differ only in it are the same.
KEEPS_VIDEO = "keeps_video"


def chosen_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key != KEEPS_VIDEO}


@dataclass(frozen=True)
class Settings:
    format: str | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    codec: str = "auto"
    resize: tuple[int, int] | None = None
    fit: str = "stretch"
    fps: float | None = None
    keep: tuple[str, ...] = ()
    drop: tuple[str, ...] = ()
    rename: Mapping[str, str] = field(default_factory=dict)
    split: str | None = None
    limit: str | None = None
    shard: str | None = None
    transform: Transform | None = None

    @classmethod
    def parse(
        cls,
        *,
        codec: str,
        resize: str | Iterable[int] | None,
        keep: str | Iterable[str],
        drop: str | Iterable[str],
        limit: int | str | None,
        shard: str | tuple[int, int] | None = None,
        fit: str = "stretch",
        fps: float | None = None,
        **as_given: Any,
    ) -> Self:
        parse_codec(codec)  # refuses one that does not exist
        for name in ("options", "rename"):
            if not isinstance(as_given.get(name, {}), Mapping):
                raise UsageError(f"{name} takes a dict, not {as_given[name]!r}.")
        size = Resize.parse(resize, fit)
        return cls(
            codec=codec,
            resize=None if size is None else (size.height, size.width),
            fit=fit,
            fps=None if fps is None else checked_fps(fps),
            keep=_patterns(keep),
            drop=_patterns(drop),
            limit=None if limit is None else _limit(limit),
            shard=None if shard is None else "{}/{}".format(*parse_shard(shard)),
            **as_given,
        )

    @classmethod
    def from_json(cls, values: Mapping[str, Any], transform: Transform | None) -> Self:
        try:
            return cls.parse(
                **{**cls().to_json(), **chosen_settings(values), "transform": transform}
            )
        except TypeError as error:
            raise StoreError(f"the options of an earlier ingest are damaged ({error}).") from error

    @property
    def resizing(self) -> Resize | None:
        return None if self.resize is None else Resize(*self.resize, self.fit)

    def episode_limit(self, count_all: Callable[[], int]) -> int | None:
        if self.limit is None or not self.limit.endswith("%"):
            return None if self.limit is None else int(self.limit)
        total = count_all()
        limit = int(total * Fraction(self.limit[:-1]) / 100)
        if not limit:
            raise UsageError(f"{self.limit} of {total} episodes is none. Raise the limit.")
        return limit

    def to_json(self) -> dict[str, Any]:
        values = {setting.name: getattr(self, setting.name) for setting in fields(self)}
        if self.transform is not None:
            values["transform"] = transform_digest(self.transform)
        as_json: dict[str, Any] = json.loads(json.dumps(values))
        return as_json


def parse_shard(shard: str | tuple[int, int]) -> tuple[int, int]:
    text = "/".join(map(str, shard)) if isinstance(shard, tuple | list) else str(shard)
    found = re.fullmatch(r"([0-9]{1,7})/([0-9]{1,7})", text)
    if found is None or int(found[1]) >= int(found[2]):
        raise UsageError(f"shard takes I/N with I from 0 to N-1, such as 0/8, not {shard!r}.")
    return int(found[1]), int(found[2])


def _patterns(patterns: str | Iterable[str] | None) -> tuple[str, ...]:
    return (patterns,) if isinstance(patterns, str) else tuple(patterns or ())


def _limit(limit: int | str) -> str:
    text = str(limit).strip()
    is_share = re.fullmatch(r"[0-9]*\.?[0-9]+%", text) and 0 < float(text[:-1]) <= 100
    if not (is_share or re.fullmatch(r"0*[1-9][0-9]*", text)):
        raise UsageError(
            f"limit takes a count of episodes from 1, or a percentage such as 10%, not {limit!r}."
        )
    return text
