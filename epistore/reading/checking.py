"""Checking the episodes of a local store against their checksums as they are read.

A small field is checked before it is served, and so are rows that will not be read again. Checking
a large field first would hold up the first batches until their episodes were read whole, so those
checks get a small share of the time instead. What is found sound is remembered in the user's cache
folder, so each copy of a store is checked once.
"""

import os
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import cast

import numpy as np

from epistore.core.fields import Field
from epistore.core.slots import Slots
from epistore.format import nodes
from epistore.format.codecs import VIDEO
from epistore.format.part import Part
from epistore.io.checked_files import CheckMark
from epistore.reading.excerpts import TEXT_STEP_BYTES, Excerpts

MAX_CHECKED_AT_ONCE_BYTES = 2**26
_EXCERPT_BYTES = 2**22
_SHARE_OF_TIME = 0.06
_MAX_SAVED_SECONDS = 0.25


class _TimeBudget:
    """Keeps the checks of this process within `_SHARE_OF_TIME` of the clock.

    Unused time is saved up, to at most `_MAX_SAVED_SECONDS`. One thread at a time spends it, and
    the others go on without checking.
    """

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._lock, self._spent_until = threading.Lock(), -np.inf

    def is_spent(self) -> bool:
        return bool(self._spent_until > time.monotonic())

    def spend_on(self, steps: Iterator[object]) -> None:
        """Advance an iterator until it ends or the saved time is used up."""
        if self._lock.acquire(blocking=False):
            start = time.monotonic()
            saved = min(_MAX_SAVED_SECONDS, (start - self._spent_until) * _SHARE_OF_TIME)
            try:
                for _ in steps:
                    if time.monotonic() - start > saved:
                        break
            finally:
                self._spent_until = start + (time.monotonic() - start - saved) / _SHARE_OF_TIME
                self._lock.release()


_BUDGET = _TimeBudget()


class Checker:
    """Checks one field. Damage is an error for the reads of its own episode, and for no others."""

    def __init__(self, name: str, field: Field, parts: Sequence[Part], rows: int) -> None:
        step_bytes = max(1, field.step_bytes) if field.kind == "array" else TEXT_STEP_BYTES
        self._name, self._parts = name, parts
        self._is_small = rows * step_bytes <= MAX_CHECKED_AT_ONCE_BYTES
        self._excerpts = Excerpts(name, parts, max(1, _EXCERPT_BYTES // step_bytes))
        self._is_checked = np.zeros(len(self._excerpts), bool)
        self._is_all_sound = False
        self._paused: list[Iterator[object]] = []
        """A check that ran out of time, and goes on at the next read."""
        self._damaged: set[tuple[int, int]] = set()
        """The part of each damaged episode, and its number within that."""

    def check(self, slots: Slots) -> None:
        """Check the episodes of these rows as far as is due, and raise if one is damaged."""
        if self._is_all_sound:
            return
        if self._is_small or slots.are_kept:
            for number in self._excerpts.holding(slots, self._is_checked):
                for _ in self._check_excerpt(number):
                    pass
        elif not _BUDGET.is_spent():
            _BUDGET.spend_on(self._pending_checks(slots))
        for part, episode in self._damaged.copy():  # another thread may add to the set
            bounds = self._parts[part].episode_bounds(self._name)[episode : episode + 2]
            first, stop = Slots(np.array([part]), bounds[None]).keys()[0]
            if ((first <= (keys := slots.keys())) & (keys < stop)).any():
                raise self._damage_error(part, episode)

    def _pending_checks(self, slots: Slots) -> Iterator[object]:
        """Finish the check that ran out of time, and then check the excerpts of these rows."""
        numbers = self._excerpts.holding(slots, self._is_checked)
        for check in (
            self._paused.pop() if self._paused else iter(()),
            *map(self._check_excerpt, numbers),
        ):
            for _ in check:
                self._paused.append(check)
                yield None
                self._paused.pop()

    def _check_excerpt(self, number: int) -> Iterator[object]:
        """Check one excerpt. It yields after each piece, so that the caller can pause it."""
        at, first, stop = self._excerpts[number]
        part = self._parts[at]
        # Each packet of video has a checksum of its own, which is checked as it is decoded.
        column = None if self._name in part.entry.blank else part.stored_column(self._name)
        if (
            column
            and column.file.size
            and column.codec is not VIDEO
            and not self._is_checked[number]
        ):
            mark = CheckMark(cast(Path, column.file.path), (first, stop))
            if not mark.is_set():
                expected = part.stored_checksums(self._name)[first:stop]
                found, bounds = [0] * len(expected), part.episode_bounds(self._name)
                yield from column.summed_pieces(bounds[first : stop + 1].tolist(), found)
                failing = (first + np.flatnonzero(expected != found)).tolist()
                self._damaged.update((at, episode) for episode in failing)
                if not failing:
                    mark.set()
                elif stop - first == 1:  # so this is the episode that a read asked for
                    raise self._damage_error(at, first)
        self._is_checked[number] = True
        self._is_all_sound = bool(self._is_checked.all()) and not self._damaged
        yield None

    def _damage_error(self, part: int, episode: int) -> Exception:
        number = episode + sum(earlier.entry.episodes for earlier in self._parts[:part])
        cause = f"{self._name} of episode {number} fails its checksum"
        return nodes.damaged(self._parts[part].column(self._name).file.path, cause)
