"""From an episode as its source has it to the episode that the user asked for."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from difflib import get_close_matches
from typing import Any

import numpy as np

from epistore.core.episode import (
    Episode,
    NamingField,
    ValidEpisode,
    as_final,
    attrs_as_json,
    validate,
)
from epistore.core.errors import EpisodeError, UsageError, suggest
from epistore.core.fields import (
    RESERVED,
    escape_name,
    groups_of,
    is_frames,
    matches,
    names_that_are_groups,
    without_next,
)
from epistore.core.lerobot_keys import renamed_attrs
from epistore.core.renaming import new_names
from epistore.core.resize import Resize
from epistore.core.rows import (
    Array,
    Encoded,
    LazyRows,
    Rows,
    blocks_of,
    field_of,
)
from epistore.format.part import KEPT_ID
from epistore.ingesting.settings import Settings
from epistore.ingesting.transforming import transformed
from epistore.sources.source import SourceEpisode
from epistore.writing.encoding import no_frames_note


class Shaper:
    """Applies keep and drop, rename, resize and the transform, in that order."""

    def __init__(self, settings: Settings, note: Callable[[str], None]) -> None:
        self._settings = settings
        self._note = note
        self.offered: dict[str, bool] = {}
        """Each name that the source has had so far, and whether that field is kept."""
        self._names: dict[tuple[str, ...], dict[str, str]] = {}

    def wants(self, name: str) -> bool:
        if name not in self.offered:
            keep, drop = self._settings.keep, self._settings.drop
            kept = not keep or any(_selects(pattern, name) for pattern in keep)
            self.offered[name] = kept and not any(_selects(pattern, name) for pattern in drop)
            if not self.offered[name]:
                self._note(f"{name} is dropped, as asked")
        return self.offered[name]

    def shape(self, source: SourceEpisode, splits: tuple[str, ...]) -> ValidEpisode | None:
        """The episode to store, or None if there is none."""
        kept = [rows for name, rows in source.fields.items() if self.wants(name)]
        if kept and not any(map(len, kept)):
            self._note("episodes without steps are left out")
            return None
        names = self._checked_names(tuple(source.fields))
        fields = {new: source.fields[old] for old, new in names.items()}
        final = {names[old]: value for old, value in source.final.items() if old in names}
        dimensions = {names[old]: each for old, each in source.names.items() if old in names}
        for what, given in (("final", source.final), ("names", source.names)):
            for stray in filter(self.wants, given.keys() - source.fields.keys()):
                raise EpisodeError(f"{what} has {stray!r}, which is not a field of the episode.")
        if (resize := self._settings.resizing) is not None:
            if not (cameras := [name for name in fields if is_frames(without_next(name))]):
                self._note(no_frames_note("resize"))
            for name in cameras:
                with NamingField(name):
                    if name in final:
                        last = as_final(name, final[name], field_of(fields[name]))
                        final[name] = _resized(last, resize)
                    fields[name] = _resized(fields[name], resize)
        if source.masks is not None:
            fields["masks"] = source.masks
        attrs = self._attrs(source, splits) | renamed_attrs(source.attrs, names)
        if self._settings.transform is None:
            return validate(fields, attrs, final, dimensions)
        kept_id = attrs.pop(KEPT_ID, None)  # not the transform's to see or to lose
        episode = transformed(
            self._settings.transform,
            Episode(fields, attrs, final, dimensions),
            self._settings.codec,
            self._note,
        )
        if episode is None or kept_id is None:
            return episode
        attrs = json.loads(episode.attrs_json) | {KEPT_ID: kept_id}
        return replace(episode, attrs_json=attrs_as_json(attrs))

    def _attrs(self, source: SourceEpisode, splits: tuple[str, ...]) -> dict[str, Any]:
        attrs = {"source": source.place, **source.attrs, **({"splits": splits} if splits else {})}
        if (fps := self._settings.fps) is not None:
            if attrs.get("fps") not in (None, fps):
                self._note(f"the source says fps {attrs['fps']}, and {fps} is stored, as asked")
            attrs["fps"] = fps
        return attrs

    def _checked_names(self, offered: tuple[str, ...]) -> dict[str, str]:
        if offered not in self._names:
            kept = list(filter(self.wants, offered))
            for pattern in self._unmatched(self._settings.keep):  # most likely it is misspelt
                hint = suggest(pattern, self.offered)
                raise UsageError(f"keep {pattern!r} matches no field. {hint}")
            renamed = new_names(kept, self._settings.rename)
            stored = _as_folder_names(renamed)
            for old, new in stored.items():
                if new != renamed[old]:
                    self._note(f"{renamed[old]!r} cannot be a field's name; it is stored as {new}")
            self._names[offered] = stored
        return self._names[offered]

    def unmatched_drops(self) -> list[str]:
        return self._unmatched(self._settings.drop)

    def check_dropped(self, has_seen_all: bool = True) -> None:
        """Refuse a pattern of `drop` that has matched no field so far.

        This is not checked for each episode, since a field to drop may be in only some of them.
        """
        for pattern in self.unmatched_drops():
            if has_seen_all or get_close_matches(pattern, self.offered):
                hint = suggest(pattern, self.offered)
                raise UsageError(f"drop {pattern!r} matches no field. {hint}")
            self._note(f"drop {pattern!r} matches no field of the first episodes")

    def _unmatched(self, patterns: Iterable[str]) -> list[str]:
        """The patterns that select none of the fields that the source has had so far."""
        return [p for p in patterns if not any(_selects(p, name) for name in self.offered)]


def _selects(pattern: str, name: str) -> bool:
    return any(matches(form, pattern) for form in (name, _unreserved(name), without_next(name)))


def _unreserved(name: str) -> str:
    return f"extra/{name}" if name.split("/")[0].lower() in RESERVED else name


def _as_folder_names(names: Mapping[str, str]) -> dict[str, str]:
    """The names, changed where needed so that all can be folders of one part."""
    stored = {old: escape_name(_unreserved(new)) for old, new in names.items()}
    both = names_that_are_groups(list(stored.values()))
    spellings: dict[str, str] = {}
    taken: set[str] = set()
    for old, name in stored.items():
        name = f"{name}/value" if name in both else name
        while name in taken or (twin := _case_twin(name, spellings)):
            clash = name if name in taken else twin
            name = f"{clash}%2B{name[len(clash) :]}"
        spellings.update({folder.casefold(): folder for folder in (*groups_of(name), name)})
        taken.add(name)
        stored[old] = name
    return stored


def _case_twin(name: str, spellings: Mapping[str, str]) -> str:
    """The first folder on the way to a name that exists in another letter case, or ""."""
    folders: Iterable[str] = (*groups_of(name), name)
    return next((f for f in folders if spellings.get(f.casefold(), f) != f), "")


def _resized(rows: Rows, resize: Resize) -> Rows:
    field = field_of(rows)
    if len(field.shape) != 3 or (resized := resize.field(field)) == field:
        return rows

    def read() -> Iterator[Array]:
        if isinstance(rows, Encoded):  # these may each have a size of their own
            frames: Iterable[Array] = rows.frames()
        else:
            frames = (frame for block in blocks_of(rows) for frame in block)
        for frame in frames:
            # Of the frame's own type, so that one which differs is refused and not converted.
            out = np.empty((*resized.shape[:2], *frame.shape[2:]), frame.dtype)
            yield resize.apply(frame, out)[None]

    return LazyRows(len(rows), resized, read)
