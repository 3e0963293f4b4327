"""Keeping an attr such as `task` and the texts of the episode's steps in agreement in an edit.

Where every step has a text of its own, the attr only repeats the first, and the attr `tasks` lists
them all. Elsewhere the attr is what holds for the steps that have none, and no label changes it.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from epistore.core.errors import UsageError, some_of
from epistore.core.fields import TASKS, TEXT
from epistore.core.rows import Array, object_rows
from epistore.reading.episodes import Attrs, StoredEpisodes
from epistore.reading.timeline import Timeline, list_keys, spans_of
from epistore.upkeep.labels import Labels


@dataclass(frozen=True)
class EpisodeEdits:
    """What an edit does to episodes, each by its number in the store."""

    attrs: defaultdict[int, Attrs]
    labels: Labels
    trims: Mapping[int, range]


def add_implied_edits(episodes: StoredEpisodes, edits: EpisodeEdits, gone: Collection[str]) -> None:
    """Add the attrs and labels that these edits imply. The fields `gone` lose their names."""
    fields = episodes.fields
    for key in sorted({*TASKS, *(name for name in fields if fields[name] == TEXT)}):
        if fields.get(key, TEXT) != TEXT:
            continue
        touched = {*edits.trims, *edits.labels.get(key, ())}
        touched.update(n for n, attrs in edits.attrs.items() if key in attrs or f"{key}s" in attrs)
        loses_index = key in TASKS and not {f"{key}_index", "timestamp"}.isdisjoint(gone)
        numbers = np.arange(len(episodes)) if loses_index else np.array(sorted(touched), np.int64)
        for number, attrs in zip(numbers.tolist(), episodes.only(numbers).all_attrs(), strict=True):
            given = edits.attrs.get(number, {})
            lists = [name for name in list_keys(key) if attrs.get(name)]
            has_texts = key in fields or number in edits.labels.get(key, ())
            if given.keys() & set(list_keys(key)):
                continue  # the caller sets the lists itself
            if lists or (number in touched and has_texts and key in attrs | given):
                episode = _EpisodeTexts(episodes, number, key, attrs, edits)
                episode.follow(lists, loses_index)


class _EpisodeTexts:
    def __init__(
        self, episodes: StoredEpisodes, number: int, key: str, attrs: Attrs, edits: EpisodeEdits
    ) -> None:
        self._number, self._key, self._attrs, self._edits = number, key, attrs, edits
        self._given = dict(edits.attrs.get(number, {}))
        steps = np.arange(episodes.lengths[number])
        self._kept = np.array(edits.trims.get(number, steps))
        self._before = np.full(len(steps), "", object)
        with suppress(UsageError):  # its lists no longer tell, and this edit may be the remedy
            self._before = Timeline(episodes.only(np.array([number])), key).own(steps * 0, steps)

    def follow(self, lists: list[str], loses_index: bool) -> None:
        """Add the attrs and labels that this episode's edit implies.

        `lists` are the attrs in which 0.1 and 0.2 say when each text holds. `loses_index` is
        whether the edit drops or renames a field that those refer to.
        """
        key, attrs, before = self._key, self._attrs, self._before
        labels = self._edits.labels.get(key, {}).get(self._number, [])
        after = before.copy() if labels else self._corrected()
        for start, stop, text in labels:
            after[start:stop] = text if isinstance(text, str) else ""  # refused later
        is_relabelled = bool(labels or (after != before).any())
        needs_field = bool(lists and (loses_index or is_relabelled or key in self._given))
        if needs_field or (is_relabelled and not labels):
            self._edits.labels[key][self._number] = [*spans_of(after), *labels]

        texts, listed = list(dict.fromkeys(after[self._kept])), attrs.get(f"{key}s")
        implied: Attrs = {}
        if key in attrs and (attrs[key] is None or (attrs[key] == before[0] and all(before))):
            implied[key] = texts[0] if all(texts) else None
        if lists and not needs_field and isinstance(listed, list):
            for name in (f"{key}s", *lists) if any(before) else ():
                pairs = zip(attrs[name], listed, strict=False)
                implied[name] = [value for value, text in pairs if str(text) in texts]
        elif isinstance(listed, list) and (lists or any(before)):
            implied |= {f"{key}s": [*filter(None, texts)], **dict.fromkeys(lists)}
        self._edits.attrs[self._number] = implied | self._given

    def _corrected(self) -> Array:
        """The steps' texts after the caller has set the attr, or the list of all texts."""
        key, given, before = self._key, self._given, self._before
        old, new = self._attrs.get(f"{key}s"), given.get(f"{key}s")
        texts = list(dict.fromkeys(before[self._kept]))
        if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
            replacements = dict(zip(map(str, old), map(str, new), strict=True))
            return object_rows([replacements.get(text, text) for text in before])
        is_set = given.get(key, texts[0]) != texts[0] or new not in (None, old)
        if not (is_set and all(texts)):
            return before.copy()
        if len(texts) > 1:
            raise UsageError(
                f"episode {self._number} has several {key}s ({some_of(map(repr, texts))}), so one "
                f"attr does not say what its steps get. Set the list {key + 's'!r} to as many "
                f'texts, or label the steps: labels={{{self._number}: {{"{key}": '
                '[(start, stop, "text")]}}.'
            )
        text = given.get(key, texts[0])
        return np.full(len(before), text if isinstance(text, str) else "", object)
