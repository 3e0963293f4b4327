"""What can change within an episode, such as the task: which value is in force at which step."""

from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from epistore.core.caching import cached_property
from epistore.core.errors import UsageError
from epistore.core.fields import TEXT
from epistore.core.rows import Array, object_rows

if TYPE_CHECKING:
    from epistore.reading.episodes import Attrs, StoredEpisodes

# Timestamps are often float32, and the times in the attrs are not.
_SLACK_SECONDS = 1e-4


class Span(NamedTuple):
    """The steps `start:stop` of an episode, over which a value holds."""

    start: int
    stop: int
    value: Any


def spans_of(values: Array) -> list[Span]:
    """The runs of equal values in an array of objects."""
    edges = [0, *(np.flatnonzero(values[1:] != values[:-1]) + 1).tolist(), len(values)]
    return [Span(start, stop, values[start]) for start, stop in pairwise(edges)]


def list_keys(key: str) -> tuple[str, str]:
    """The attrs in which versions 0.1 and 0.2 say when each text of `attrs[key + "s"]` holds."""
    return f"{key}_indices", f"{key}_timestamps"


class Timeline:
    """The value of one attr at each step: its text in the field `key`, or else `attrs[key]`.

    Versions 0.1 and 0.2 wrote no such field. They listed an episode's texts in its attrs, beside
    either their numbers in the field `<key>_index` or the times from which they hold.
    """

    def __init__(self, episodes: "StoredEpisodes", key: str) -> None:
        self._episodes, self._key = episodes, key
        self._has_field = episodes.fields.get(key) == TEXT

    @property
    def changes(self) -> bool:
        """False if every step has its episode's attr."""
        return self._has_field or bool(self._attrs[1])

    def at(self, positions: Array | int, steps: Array) -> Array:
        """The values at these steps of these episodes, as objects. None where there is none."""
        positions, steps = np.broadcast_arrays(positions, steps)
        own = self.own(positions.reshape(-1), steps.reshape(-1)).reshape(steps.shape)
        return np.where(own != "", own, self._attrs[0][positions])

    def spans(self, position: int) -> list[Span]:
        """One episode's values from its first step to its last. No other episode is read."""
        alone = Timeline(self._episodes.only(np.array([position])), self._key)
        return spans_of(alone.at(0, np.arange(self._episodes.lengths[position])))

    def own(self, positions: Array, steps: Array) -> Array:
        """The texts that these steps have of their own. Empty where the episode's attr holds."""
        texts = np.full(len(steps), "", object)
        if self._has_field:
            texts = self._read(self._key, positions, steps)
        if listed := self._attrs[1]:
            for position in listed.keys() & set(positions.tolist()):
                chosen = np.flatnonzero((positions == position) & (texts == ""))
                if len(chosen):
                    texts[chosen] = self._from_lists(position, steps[chosen])
        return texts

    @cached_property
    def _attrs(self) -> tuple[Array, dict[int, "Attrs"]]:
        """Each episode's value of the attr, and by position all attrs of those that list texts."""
        values, listed = [], {}
        numbers, times = list_keys(self._key)
        for position, attrs in enumerate(self._episodes.all_attrs()):
            values.append(attrs.get(self._key))
            when, texts = attrs.get(numbers) or attrs.get(times), attrs.get(f"{self._key}s")
            if isinstance(when, list) and isinstance(texts, list) and len(when) == len(texts):
                listed[position] = attrs
        return object_rows(values), listed

    def _from_lists(self, position: int, steps: Array) -> Array:
        """The texts of some steps of an episode that lists its texts in its attrs."""
        attrs, (numbers, times) = self._attrs[1][position], list_keys(self._key)
        texts, positions = [*map(str, attrs[f"{self._key}s"])], np.full(len(steps), position)
        fields, index = self._episodes.fields, f"{self._key}_index"
        if attrs.get(numbers) and index in fields:
            text_of = dict(zip(attrs[numbers], texts, strict=True))
            found = self._read(index, positions, steps).tolist()
            if unknown := set(found) - text_of.keys():
                raise self._no_text_error(
                    position, f"its attrs have no text for {index} {min(unknown)}"
                )
            return object_rows([text_of[number] for number in found])
        if attrs.get(times) and "timestamp" in fields:
            seconds = self._read("timestamp", positions, steps)
        elif attrs.get(times) and attrs.get("fps"):
            seconds = steps / attrs["fps"]
        else:
            raise self._no_text_error(
                position, f"the store lacks the field {index!r} or 'timestamp'"
            )
        latest = np.searchsorted(attrs[times], seconds + _SLACK_SECONDS, side="right") - 1
        return object_rows(texts)[np.maximum(latest, 0)]

    def _read(self, name: str, positions: Array, steps: Array) -> Array:
        return self._episodes.take(name, self._episodes.step_slots(positions, steps)).reshape(-1)

    def _no_text_error(self, position: int, cause: str) -> UsageError:
        number = self._episodes.indices[position]
        return UsageError(
            f"the {self._key} of episode {number} changes, but {cause}. Ingest it again, or give "
            f'its steps their texts: edit(path, labels={{{number}: {{"{self._key}": '
            '[(start, stop, "text"), ...]}}).'
        )
