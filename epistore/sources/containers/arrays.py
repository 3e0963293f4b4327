"""What the containers' arrays have in common."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from epistore.core.errors import SourceError
from epistore.core.rows import Array


class SourceArray(Protocol):
    """Anything that is sliced like an array along its first axis."""

    @property
    def dtype(self) -> np.dtype[Any]: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    def __getitem__(self, rows: slice, /) -> Array: ...


@dataclass(frozen=True)
class BadArray:
    """An array that is unreadable or does not fit. Only reading it fails, so it can be dropped."""

    message: str
    shape: tuple[int, ...] = (0,)
    dtype: np.dtype[Any] = np.dtype(np.uint8)  # noqa: RUF009

    def __getitem__(self, rows: slice) -> Array:
        raise SourceError(self.message)
