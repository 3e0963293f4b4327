"""Which names of dimensions still hold after a transform."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from epistore.core.episode import Episode
from epistore.core.rows import Array


class NamedValues:
    """The named fields of an episode as they were before its transform ran."""

    def __init__(self, episode: Episode) -> None:
        self._episode = episode
        self._names = dict(episode.names)
        self._arrays = {name: episode[name] for name in self._names}
        self._copies = {name: np.array(array) for name, array in self._arrays.items()}

    def names_after(
        self, result: Episode, fields: Mapping[str, Any], note: Callable[[str], None]
    ) -> dict[str, Sequence[str]]:
        """The names that the transform gave, and the source's where they are sure to hold."""
        is_new = result is not self._episode
        names = {
            name: given
            for name, given in result.names.items()
            if name not in self._names or (name in fields and (is_new or self._is_own(name)))
        }
        for name in self._names:
            if name in names or name not in fields or name not in self._episode.names:
                continue
            if self._has_same_columns(name, fields[name]):
                names[name] = self._names[name]
            else:
                note(
                    f"the transform changed {name}, so the names of its dimensions are dropped; "
                    "return Episode(..., names=...) to give them"
                )
        return names

    def _is_own(self, name: str) -> bool:
        return self._episode.names[name] is not self._names[name]

    def _has_same_columns(self, name: str, value: Any) -> bool:
        """Whether every step is one of the source's. Steps may be cut out, and floats converted."""
        given, before = self._arrays[name], self._copies[name]
        if not isinstance(value, np.ndarray) or value.shape[1:] != before.shape[1:]:
            return False
        if value.dtype.kind != before.dtype.kind:
            return False
        known = {step.tobytes() for step in before.astype(value.dtype)}
        if not all(step.tobytes() in known for step in value):
            return False
        # Values cannot show that two equal columns were swapped, but a plain slice swaps none.
        is_slice = np.may_share_memory(value, given) and value.strides[1:] == given.strides[1:]
        return is_slice or not _has_equal_columns(before)


def _has_equal_columns(steps: Array) -> bool:
    columns = steps.reshape(-1, steps.shape[-1]).T if steps.ndim > 1 else [steps]
    return len({column.tobytes() for column in columns}) < len(columns)
