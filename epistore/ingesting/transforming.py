"""Running the user's transform on an episode, and keeping the bytes of what it leaves alone."""

import hashlib
from collections.abc import Callable, ItemsView, Iterator, Mapping, ValuesView
from copy import deepcopy
from typing import Any

import numpy as np

from epistore.core.episode import Episode, NamingField, ValidEpisode, as_final, flatten, validate
from epistore.core.errors import UsageError
from epistore.core.fields import without_next
from epistore.core.rows import Array, Encoded, Rows, as_bytes, field_of, identical, to_array
from epistore.ingesting.settings import Transform
from epistore.ingesting.transformed_names import NamedValues
from epistore.writing.encoding import is_kept


class TransformError(Exception):
    """Carries the user's own exception past the handlers that blame the source."""

    def __init__(self, original: Exception) -> None:
        self.original = original


def transformed(
    transform: Transform, source: Episode, codec: str, note: Callable[[str], None]
) -> ValidEpisode | None:
    steps, finals = _RowsDecoder(), _RowsDecoder()
    episode = _DecodingEpisode(steps, source.attrs)
    for name, rows in source.items():
        # Other lazy rows must be read now: their file may be closed once the source moves on.
        episode[name] = rows if isinstance(rows, Encoded) else steps.decode(name, rows)
    for name, value in source.final.items():
        last = as_final(name, value, field_of(source[name]))
        episode.final[name] = finals.decode(name, last)[0]
    episode.names = dict(source.names)
    named = NamedValues(episode)
    before = _snapshot(_undecoded(episode), episode.final)
    try:
        result = transform(episode)
    except Exception as error:
        raise steps.failure or TransformError(error) from None
    if steps.failure is not None:  # the transform caught it, but the episode is bad all the same
        raise steps.failure
    if result is None:
        note("the transform dropped episodes")
        return None
    carrier = result if isinstance(result, Episode) else episode
    fields = flatten(_undecoded(result))
    final = {k: v for k, v in flatten(carrier.final).items() if k in fields or k not in before}
    restored = {name: steps.original(name, rows) for name, rows in fields.items()}
    _drop_outdated_finals(before, restored, final, note)
    fields |= {name: rows for name, rows in restored.items() if is_kept(rows, codec)}
    for name, value in final.items():
        last = finals.original(name, value[None]) if isinstance(value, np.ndarray) else value
        if is_kept(last, codec):
            final[name] = last
    return validate(fields, carrier.attrs, final, named.names_after(carrier, fields, note))


class _RowsDecoder:
    """Turns rows into writable arrays, and recognises those that come back unchanged."""

    def __init__(self) -> None:
        self.failure: Exception | None = None
        self._originals: dict[str, tuple[bytes, Encoded]] = {}

    def decode(self, name: str, rows: Rows) -> Array:
        try:
            with NamingField(name):
                array = np.array(rows) if isinstance(rows, np.ndarray) else to_array(rows)
        except Exception as error:
            self.failure = error
            raise
        if isinstance(rows, Encoded):
            self._originals[name] = _digest(array), rows
        return array

    def original(self, name: str, value: Any) -> Any:
        """The encoded rows that have exactly these pixels, under any name, or else the value."""
        own = [self._originals[name]] if name in self._originals else []
        candidates = [
            (digest, rows)
            for digest, rows in (*own, *self._originals.values())
            if type(value) is np.ndarray
            and (value.dtype, value.shape) == (rows.field.dtype, (len(rows), *rows.field.shape))
        ]
        found = _digest(value) if candidates else None
        return next((rows for digest, rows in candidates if digest == found), value)


class _DecodingEpisode(Episode):
    """An Episode that decodes a camera when it is first asked for, by whichever method."""

    def __init__(self, decoder: _RowsDecoder, attrs: Mapping[str, Any]) -> None:
        super().__init__({}, attrs)
        self._decoder = decoder

    def __getitem__(self, name: str) -> Any:
        if isinstance(value := super().__getitem__(name), Encoded):
            self[name] = value = self._decoder.decode(name, value)
        return value

    def __iter__(self) -> Iterator[str]:
        # With dict's own `__iter__`, `dict()`, `**`, `|` and `copy` would go round `__getitem__`.
        return super().__iter__()

    def __reduce__(self) -> tuple[Any, ...]:
        # Without `names`: those of a new Episode are taken on trust, and a copy may be reordered.
        return Episode, (dict(self), self.attrs, self.final)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def setdefault(self, name: str, default: Any = None) -> Any:
        return super().setdefault(name, self.get(name, default))

    def pop(self, name: str, *default: Any) -> Any:
        self.get(name)
        return super().pop(name, *default)

    def popitem(self) -> tuple[str, Any]:
        self.get(next(reversed(self), ""))
        return super().popitem()

    def items(self) -> Any:
        return ItemsView(self)

    def values(self) -> Any:
        return ValuesView(self)


def _undecoded(fields: Mapping[str, Any]) -> Mapping[str, Any]:
    return dict(dict.items(fields)) if isinstance(fields, _DecodingEpisode) else fields


def _digest(array: Array) -> bytes:
    """A digest to recognise pixels by, since a second copy of them may not fit in memory."""
    return hashlib.sha256(as_bytes(array).data).digest()


def _successors(fields: Mapping[str, Any], final: Mapping[str, Any]) -> dict[str, Any]:
    """For each field that has one, its final observation or its `next/<field>`."""
    nexts = {
        without_next(name): rows for name, rows in fields.items() if without_next(name) != name
    }
    return {name: after for name, after in {**nexts, **final}.items() if name in fields}


def _snapshot(fields: Mapping[str, Any], final: Mapping[str, Any]) -> dict[str, list[Any]]:
    """The steps and the successor of each field that has one, safe from changes in place."""
    return {
        name: [v if isinstance(v, Encoded) else deepcopy(v) for v in (fields[name], after)]
        for name, after in _successors(fields, final).items()
    }


def _drop_outdated_finals(
    before: dict[str, list[Any]],
    fields: Mapping[str, Any],
    final: dict[str, Any],
    note: Callable[[str], None],
) -> None:
    """Drop the final observation of a field whose steps the transform changed without it.

    It would be served as if it still followed them.
    """
    for name, after in _successors(fields, final).items():
        steps, was = before.get(name, (fields[name], None))
        if identical(fields[name], steps) or not identical(after, was):
            continue
        if final.pop(name, None) is None:
            raise UsageError(
                f"the transform changed {name} but not next/{name}. Change both, or remove "
                "the second."
            )
        note(
            f"the transform changed {name} but not episode.final[{name!r}], "
            "so that final observation is dropped"
        )
