"""Checking the indices and field names that a caller passes."""

from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from epistore.core.errors import OutOfRangeError, UnknownFieldError, UsageError, suggest
from epistore.core.fields import matches
from epistore.core.rows import Array


def as_integers(values: Any, what: str) -> Array:
    """As int64. Floats and bools are refused: rounding them would serve a wrong sample.

    `what` names the values in an error.
    """
    if isinstance(values, range):
        return np.arange(values.start, values.stop, values.step, dtype=np.int64)
    try:
        is_lazy = isinstance(values, Iterable) and not hasattr(values, "__getitem__")
        array = np.asarray(list(values) if is_lazy else values)
    except ValueError as error:
        raise UsageError(f"{what} must be integers in a regular array.") from error
    too_large = array.dtype == np.uint64 and array.size and array.max() >= 2**63
    if too_large or (array.size and array.dtype.kind not in "iu"):
        raise UsageError(f"{what} must be integers of up to 63 bits, not {array.dtype} values.")
    return array.astype(np.int64, copy=False)


def as_positions(values: Any, length: int, what: str) -> Array:
    """Indices into `length` things, checked, and with negative ones counted from the end."""
    array = as_integers(values, f"{what} indices")
    if array.size:
        low, high = int(array.min()), int(array.max())
        if low < -length or high >= length:
            wrong = high if high >= length else low
            raise OutOfRangeError(f"there is no {what} {wrong}: there are {length}.")
        if low < 0:
            return np.where(array < 0, array + length, array)
    return array


def as_epoch(epoch: Any) -> int:
    if not isinstance(epoch, int | np.integer) or epoch < 0:
        raise UsageError(f"an epoch is a whole number from 0, not {epoch!r}.")
    return int(epoch)


def select_fields(patterns: str | Iterable[str], names: Collection[str]) -> list[str]:
    """The names that each name, group or glob stands for, in the order asked for."""
    selected: dict[str, None] = {}
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        found = [pattern] if pattern in names else [n for n in names if matches(n, str(pattern))]
        if not found:
            raise UnknownFieldError(
                f"there is no field {pattern!r}. {suggest(str(pattern), names)}"
            )
        selected.update(dict.fromkeys(found))
    return list(selected)
