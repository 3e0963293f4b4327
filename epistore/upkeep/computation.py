"""Calling the function of `add_field` on an episode, and on its final observation."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from epistore.core.episode import Episode, ValidEpisode, as_rows, validate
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

    def __call__(self, index: int) -> ValidEpisode:
        store, name = self._store, self._name
        episode = _Watched(store.read(index, fields=self._fields), store.attrs(index))
        episode.final = store.final(index)
        valid = validate({name: self._compute(episode)})
        if valid.length != (length := store.seq_lengths[index]) or name not in valid.rows:
            raise EpisodeError(f"expected one array of {length} rows, not {valid.length} rows.")
        needed = (episode.read or set(self._fields or ())) - {MASKS}
        if needed and needed <= store.final(index).keys():
            if (final := self._final(index, _last(valid.rows[name], 1))) is not None:
                return dataclasses.replace(valid, final={name: final})
            self._note(
                f"{name}: where a step's value is random or depends on later steps, the final "
                "observation gets none"
            )
        return valid

    def _final(self, index: int, last: Rows) -> Rows | None:
        """The value for the final observation, which is appended as if it were one more step.

        That counts only if the step before it keeps its value. One step is tried first, and then
        the whole episode, for values that depend on earlier steps.
        """
        store, final = self._store, self._store.final(index) | {MASKS: True}
        names = [name for name in self._fields or store.fields if name in final]
        for steps in (slice(-1, None), slice(None)):
            rows = store.read(index, steps, names)
            longer = {name: _appended(values, final[name]) for name, values in rows.items()}
            try:
                result = as_rows(self._name, self._compute(Episode(longer, store.attrs(index))))
            except Exception:  # it may need more steps, or a field that has no final value
                continue
            if len(result) == len(longer[MASKS]) and field_of(result) == field_of(last):
                both = _last(result, 2)
                if _is_close(to_array(both)[0], to_array(last)[0], field_of(last)):
                    return _last(both, 1)
        return None


class _Watched(Episode):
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


def _is_close(found: Any, expected: Any, field: Field) -> bool:
    if identical(found, expected):
        return True
    if not (field.dtype.kind == "f" or is_bfloat16(field.dtype)) or found.shape != expected.shape:
        return False
    found, expected = np.asarray(found, float), np.asarray(expected, float)
    return bool(np.linalg.norm(found - expected) <= _TOLERANCE * np.linalg.norm(expected))
