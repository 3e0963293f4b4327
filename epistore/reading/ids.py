"""Each episode's id.

An id is a digest of the episode's length and of the checksums of its numeric fields, which no codec
changes. So nothing has to be stored or read for it. Further episodes with the same digest get "-2",
"-3" and so on appended. An edit that would change an id writes the old one into the attrs.
"""

import re
from collections.abc import Mapping, Sequence
from weakref import WeakKeyDictionary

import numpy as np

from epistore.core.caching import cached_property
from epistore.core.errors import OutOfRangeError, UsageError
from epistore.core.fields import Field, in_group, is_frames, without_next
from epistore.core.hashing import scramble
from epistore.core.rows import Array
from epistore.format.kept_ids import ID_PATTERN, kept_ids
from epistore.format.part import ATTRS
from epistore.reading.snapshot import Snapshot

# These rules are a stored format: a change to them would change the ids of existing stores.
_BOOKKEEPING = re.compile(r"(^|[/_.])(ids?|uid|idx|index|time|timestamps?)$", re.I)


def content_fields(fields: Mapping[str, Field]) -> list[str]:
    """The recorded arrays that say what happened, without indices, ids and timestamps."""
    return [
        name
        for name, field in fields.items()
        if field.kind == "array" and field.origin == "recorded" and not _BOOKKEEPING.search(name)
    ]


def id_columns(fields: Mapping[str, Field]) -> list[str]:
    """The columns that ids are made from.

    These are the observations and actions, without frames. Actions alone may agree by chance, so
    without observations they are all numeric fields, and without any of those the attrs.
    """
    names = [name for name in content_fields(fields) if not is_frames(without_next(name))]
    if observations := [name for name in names if in_group(name, "observations")]:
        return observations + [name for name in names if in_group(name, "actions")]
    return names or [ATTRS]


def digests_of(snapshot: Snapshot, names: Sequence[str]) -> Array:
    """A digest of each episode's length and these columns, whatever their names and order."""
    total = np.zeros(len(snapshot.lengths), np.uint64)
    for name in names:
        total += scramble(snapshot.checksums(name).astype(np.uint64), 1)
    return scramble(total ^ scramble(snapshot.lengths.astype(np.uint64), 2), 3)


class Ids:
    """The ids of all episodes of a snapshot, each held as a digest and the number of the copy."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.digests = digests_of(snapshot, id_columns(snapshot.fields))
        self.copies = np.ones(len(self.digests), np.int64)
        """Which of the episodes with its digest each one is, from 1."""
        for first, kept in zip(snapshot.first_episodes, snapshot.each_part(kept_ids), strict=True):
            episodes = first + np.fromiter(kept, np.int64)
            self.digests[episodes], self.copies[episodes] = _parsed(list(kept.values()))
        self._count_copies()

    def texts(self, episodes: Array) -> list[str]:
        """The ids of these episodes, as users see them."""
        texts = self.digests[episodes].astype(">u8").tobytes().hex(" ", 8).split()
        copies = self.copies[episodes]
        for at in np.flatnonzero(copies > 1).tolist():
            texts[at] += f"-{copies[at]}"
        return texts

    def find(self, ids: Sequence[str]) -> Array:
        """The store's numbers of the episodes with these ids."""
        for malformed in (each for each in ids if not re.fullmatch(ID_PATTERN, each)):
            raise UsageError(
                f"episodes are named by integers or by their `store.ids`, not {str(malformed)!r}."
            )
        candidates = np.flatnonzero(np.isin(self.digests, _parsed(ids)[0]))
        numbers = dict(zip(self.texts(candidates), candidates.tolist(), strict=True))
        for missing in (each for each in ids if each not in numbers):
            raise unknown_id(missing)
        return np.array([numbers[each] for each in ids], np.int64)

    @cached_property
    def shared(self) -> Array:
        """The numbers of the episodes whose digest another has too, in order."""
        ordered = np.sort(self.digests)
        return np.flatnonzero(np.isin(self.digests, ordered[1:][ordered[1:] == ordered[:-1]]))

    def _count_copies(self) -> None:
        """Number the episodes that share a digest, in order, so that appending changes no id."""
        taken: set[tuple[int, int]] = set()
        highest: dict[int, int] = {}
        digests, copies = self.digests[self.shared].tolist(), self.copies[self.shared].tolist()
        for at, digest in enumerate(digests):
            if (digest, copies[at]) in taken:
                copies[at] = highest[digest] + 1
            taken.add((digest, copies[at]))
            highest[digest] = max(copies[at], highest.get(digest, 0))
        self.copies[self.shared] = copies


_KNOWN: WeakKeyDictionary[Snapshot, Ids] = WeakKeyDictionary()


def ids_of(snapshot: Snapshot) -> Ids:
    """A snapshot's ids, which are worked out once for all its views."""
    if snapshot not in _KNOWN:
        _KNOWN[snapshot] = Ids(snapshot)
    return _KNOWN[snapshot]


def hand_on_ids(snapshot: Snapshot, later: Snapshot) -> None:
    """Give a snapshot's ids to a later one with the same episodes, to save opening every part."""
    if snapshot in _KNOWN:
        _KNOWN[later] = _KNOWN[snapshot]


def unknown_id(text: str) -> OutOfRangeError:
    return OutOfRangeError(f"no episode here has the id {str(text)!r}. `store.ids` lists them.")


def _parsed(ids: Sequence[str]) -> tuple[Array, Array]:
    digests = np.frombuffer(bytes.fromhex("".join(each[:16] for each in ids)), ">u8")
    return digests.astype(np.uint64), np.array([int(each[17:] or 1) for each in ids], np.int64)
