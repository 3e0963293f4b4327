"""Calling the function of `add_field` on an episode, and on its final observation."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from epistore.core.episode import Episode, ValidEpisode, as_rows, flatten, validate
from epistore.core.errors import EpisodeError
from epistore.core.fields import MASKS, Field, is_bfloat16
from epistore.core.indices import select_fields
from epistore.core.rows import Array, Encoded, Rows, field_of, identical, object_rows, to_array
from epistore.reading.view import View

# Of a value's size. A network's results vary this much with the size of its batch.
_TOLERANCE = 0.02


class Computation:
    def __init__(
        self,
        store: View,
        name: str,
        compute: Callable[[Episode], Any],
        fields: str | Iterable[str] | None,
        note: Callable[[str], None],
    ) -> None:
        self._store, self._name, self._compute, self._note = store, name, compute, note
        self._fields = None if fields is None else select_fields(fields, store.fields)

    def __call__(self, index: int) -> ValidEpisode | None:
        """An episode that has the new fields only, or None if `compute` gives nothing."""
        store = self._store
        episode = _EpisodeNotingReads(store.read(index, fields=self._fields), store.attrs(index))
        episode.final = store.final(index)
        if (result := self._compute(episode)) is None:
            return None
        values = self._by_name(result)
        for name in (name for name, rows in values.items() if rows is None or name == MASKS):
            raise EpisodeError(
                f"{name!r} is no field that can be computed: give every field for an episode or "
                "None for all, and set masks with edit(labels=...)."
            )
        valid = validate(values)
        if valid.length != (length := store.seq_lengths[index]):
            raise EpisodeError(f"expected one array of {length} rows, not {valid.length} rows.")
        needed = (episode.read or set(self._fields or ())) - {MASKS}
        if not (needed and needed <= store.final(index).keys()):
            return valid
        rows = {name: _copied(each) for name, each in valid.rows.items()}
        final = self._final(index, {name: _last(each, 1) for name, each in rows.items()})
        for name in rows.keys() - final.keys():
            self._note(
                f"{name}: where a step's value is random or depends on later steps, the final "
                "observation gets none"
            )
        return dataclasses.replace(valid, rows=rows, final=final)

    def _by_name(self, result: Any) -> dict[str, Any]:
        return flatten({self._name: result} if self._name else result)

    def _final(self, index: int, last: dict[str, Rows]) -> dict[str, Rows]:
        """The values for the final observation, which is appended as if it were one more step.

        Each counts only if the step before it keeps its value. One step is tried first, and then
        the whole episode, for values that depend on earlier steps.
        """
        store, final = self._store, self._store.final(index) | {MASKS: True}
        names = [name for name in self._fields or store.fields if name in final]
        found: dict[str, Rows] = {}
        for steps in (slice(-1, None), slice(None)):
            if len(found) == len(last):
                break
            rows = store.read(index, steps, names)
            longer = {name: _appended(values, final[name]) for name, values in rows.items()}
            try:
                values = self._by_name(self._compute(Episode(longer, store.attrs(index))))
                results = {name: as_rows(name, values[name]) for name in last if name not in found}
            except Exception:  # it may need more steps, or a field that has no final value
                continue
            for name, result in results.items():
                field = field_of(last[name])
                if len(result) == len(longer[MASKS]) and field_of(result) == field:
                    both = _last(result, 2)
                    if _is_close(to_array(both)[0], to_array(last[name])[0], field):
                        found[name] = _last(both, 1)
        return {name: found[name] for name in last if name in found}


class _EpisodeNotingReads(Episode):
    """Notes which fields are read."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.read: set[str] = set()

    def __getitem__(self, name: str) -> Any:
        self.read.add(name)
        return super().__getitem__(name)


def _appended(rows: Array, value: Any) -> Array:
    return np.concatenate([rows, object_rows([value]) if rows.dtype == object else [value]])


def _last(rows: Rows, count: int) -> Rows:
    if isinstance(rows, Encoded):
        return rows.between(len(rows) - count, len(rows))
    return to_array(rows)[-count:].copy()  # `compute` may use its buffer again


def _copied(rows: Rows) -> Rows:
    return rows.copy() if isinstance(rows, np.ndarray) else rows  # for the same reason


def _is_close(found: Any, expected: Any, field: Field) -> bool:
    if identical(found, expected):
        return True
    if not (field.dtype.kind == "f" or is_bfloat16(field.dtype)) or found.shape != expected.shape:
        return False
    found, expected = np.asarray(found, float), np.asarray(expected, float)
    return bool(np.linalg.norm(found - expected) <= _TOLERANCE * np.linalg.norm(expected))
