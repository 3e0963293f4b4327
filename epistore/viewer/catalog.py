"""What the list knows of every episode, as one commit left the store."""

import json
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, Self

import numpy as np

from epistore.core.caching import cached_property
from epistore.core.errors import StoreError, UsageError
from epistore.inspection.roles import has_returns
from epistore.reading.selection import REJECTED
from epistore.reading.view import episodes_of
from epistore.store import Store

MARKS = (REJECTED, "success", "task")
"""The attrs that the page changes."""

_MAX_SHORT_LETTERS, _MAX_ATTR_LETTERS = 24, 200
_SAMPLED_EPISODES = 200


@dataclass(frozen=True)
class Catalog:
    """The episodes' ids and attrs.

    It never changes, so any thread may read it. `version` counts the commits seen.
    """

    store: Store
    version: int
    ids: list[str]
    attrs: list[dict[str, Any]]
    attr_names: list[str]
    """First the short ones that tell episodes apart, since a row has room for only a few."""
    _numbers: dict[str, int]

    @classmethod
    def read(cls, store: Store, version: int = 0) -> Self:
        ids, attrs = list(store.ids), list(episodes_of(store).all_attrs())
        numbers = {id: number for number, id in enumerate(ids)}
        return cls(store, version, ids, attrs, _attr_names(attrs), numbers)

    def after_edit(self, store: Store, ids: Iterable[str]) -> Self:
        """The catalog of a store that differs only in these episodes. No others are read."""
        numbers, attrs = sorted(map(self.number_of, ids)), [*self.attrs]
        changed = episodes_of(store.select(numbers)).all_attrs()
        for number, each in zip(numbers, changed, strict=True):
            attrs[number] = each
        return replace(self, store=store, version=self.version + 1, attrs=attrs)

    def has_episodes_of(self, other: Self) -> bool:
        """Whether both have the same episodes with the same steps, however they are labelled."""
        is_alike = np.array_equal(self.store.seq_lengths, other.store.seq_lengths)
        return is_alike and self.ids == other.ids

    def __contains__(self, id: str) -> bool:
        return id in self._numbers

    def number_of(self, id: str) -> int:
        if id not in self:
            raise UsageError(f"the store has no episode with the id {id!r}. Choose another.")
        return self._numbers[id]

    @cached_property
    def verdicts(self) -> Counter[str]:
        return Counter(map(verdict_of, self.attrs))

    @property
    def columns(self) -> list[str]:
        """What episodes can be sorted and filtered by."""
        own = ["episode", "length", *["return"] * has_returns(self.store.fields)]
        return [*dict.fromkeys([*own, *sorted({*self.attr_names, *MARKS})])]

    def column(self, name: str) -> list[Any]:
        """One value for each episode, or None where an episode lacks it."""
        if name == "episode":
            return list(range(len(self.ids)))
        if name == "length":
            return list(self.store.seq_lengths.tolist())
        if name == "return" and has_returns(self.store.fields):
            return list(self.store.returns.tolist())
        return [attrs.get(name) for attrs in self.attrs]

    def rows(self, numbers: list[int]) -> list[dict[str, Any]]:
        chosen = self.store.select(np.array(numbers, np.int64))
        returns = [None] * len(numbers)
        if has_returns(chosen.fields):
            with suppress(StoreError):  # the episode's chart names the damage
                returns = chosen.returns.tolist()
        return [self._row(*each) for each in zip(numbers, returns, strict=True)]

    def _row(self, number: int, total: float | None) -> dict[str, Any]:
        attrs = self.attrs[number]
        others = [name for name in self.attr_names if name in attrs and name not in MARKS]
        return {
            "version": self.version,
            "id": self.ids[number],
            "number": number,
            "length": int(self.store.seq_lengths[number]),
            "return": None if total is None else f"{total:.5g}",
            "marks": {name: mark_of(attrs, name) for name in MARKS},
            "attrs": [(name, _shortened(as_text(attrs[name]))) for name in others],
        }


def verdict_of(attrs: dict[str, Any]) -> str:
    rejected = attrs.get(REJECTED)
    return "unreviewed" if rejected is None else "rejected" if rejected else "kept"


def mark_of(attrs: dict[str, Any], name: str) -> Any:
    """An attr as the page gets it and sends it back. A browser's JSON has no NaN."""
    if isinstance(value := attrs.get(name), float | list | dict):
        return json.loads(json.dumps(value), parse_constant=lambda name: None)
    return value


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _attr_names(all_attrs: list[dict[str, Any]]) -> list[str]:
    sample = all_attrs[:: max(1, len(all_attrs) // _SAMPLED_EPISODES)]

    def rank(name: str) -> tuple[bool, bool, int]:
        values = {as_text(attrs.get(name)) for attrs in sample}
        return max(map(len, values)) > _MAX_SHORT_LETTERS, len(values) == 1, len(values)

    return sorted(dict.fromkeys(chain.from_iterable(all_attrs)), key=rank)


def _shortened(text: str) -> str:
    return text if len(text) <= _MAX_ATTR_LETTERS else f"{text[:_MAX_ATTR_LETTERS]}…"
