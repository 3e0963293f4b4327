"""What the containers' arrays have in common."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from epistore.core.errors import SourceError, some_of
from epistore.core.rows import Array

# Joining writes across the whole block for each part, so the block must stay in the cache.
_JOINED_BYTES = 2**19

ColumnTest = Callable[[str], bool]
"""A question about a column, such as whether it is dropped, that is answered by its name."""


class SourceArray(Protocol):
    """Anything that is sliced like an array along its first axis."""

    @property
    def dtype(self) -> np.dtype[Any]: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    def __getitem__(self, rows: slice, /) -> Array: ...


@dataclass(frozen=True)
class BadArray:
    """Stands for an array that is unreadable or does not fit. It fails only when it is read, so
    `--drop` gets past it."""

    message: str
    shape: tuple[int, ...] = (0,)
    dtype: np.dtype[Any] = np.dtype(np.uint8)  # noqa: RUF009

    def __getitem__(self, rows: slice) -> Array:
        raise SourceError(self.message)


class JoinedArray:
    """Arrays of numbers or vectors side by side, as one vector per row.

    It joins more rows than are asked for and keeps them, since slicing every part for each short
    episode takes longer than decoding the file.
    """

    def __init__(self, parts: Sequence[SourceArray]) -> None:
        self._parts = parts
        self.dtype = np.result_type(*(part.dtype for part in parts))
        self.shape = (parts[0].shape[0], sum(math.prod(part.shape[1:]) for part in parts))
        self._ahead = _JOINED_BYTES // max(1, self.shape[1] * self.dtype.itemsize)
        self._start, self._held = 0, np.empty((0, self.shape[1]), self.dtype)

    def __getitem__(self, rows: slice) -> Array:
        start, stop, _ = rows.indices(self.shape[0])
        if not self._start <= start <= stop <= self._start + len(self._held):
            try:
                self._hold(start, max(stop, min(start + self._ahead, self.shape[0])))
            except SourceError:  # the damage may lie after the rows that are asked for
                self._hold(start, stop)
        return self._held[start - self._start : stop - self._start]

    def _hold(self, start: int, stop: int) -> None:
        self._start, self._held = start, np.column_stack([p[start:stop] for p in self._parts])


@dataclass(frozen=True)
class DerivedArray:
    """Rows that are computed from another array's when they are asked for."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    read: Callable[[slice], Array]

    def __getitem__(self, rows: slice) -> Array:
        return self.read(slice(*rows.indices(self.shape[0])[:2]))


def converted(array: SourceArray, dtype: np.dtype[Any]) -> SourceArray:
    return DerivedArray(dtype, array.shape, lambda rows: array[rows].astype(dtype))


def described(arrays: Mapping[str, SourceArray]) -> str:
    """The names, types and shapes, for a message."""
    forms = (
        f"{key} {'unreadable' if isinstance(a, BadArray) else f'{a.dtype}{list(a.shape)}'}"
        for key, a in arrays.items()
    )
    return some_of(forms, 30) or "no arrays"
