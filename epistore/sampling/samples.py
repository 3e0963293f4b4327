"""What windows, transitions and mixes share: they are indexed, batched and pickled alike."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from epistore.core.fields import Field
from epistore.core.rows import Array
from epistore.loading.buffers import BufferPool, Empty, fresh
from epistore.loading.items import Batch, Item, cut
from epistore.reading.indices import as_positions


class Samples(ABC):
    """A map-style dataset that gathers whole batches. It needs no torch."""

    _layout: dict[str, Field]
    """The dtype and shape of each key of one sample."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def _fill(self, indices: Array, out: Batch, at: Array | None = None) -> None:
        """Write sample `indices[b]` to row b of each array of `out`, or to row `at[b]`."""

    @abstractmethod
    def _identity(self) -> bytes:
        """Equal for the same samples of the same data, wherever the store lies."""

    def __getitem__(self, index: Any) -> dict[str, Any]:
        """One sample, or for an array of indices a batch, as NumPy arrays."""
        if isinstance(index, slice):
            index = range(len(self))[index]
        indices = as_positions(index, len(self), "window")
        if indices.ndim == 0:
            _enable_collate()
            batch = self._gather(indices[None], fresh)
            return Item({key: values[0] for key, values in batch.items()})
        batch = self._gather(indices.reshape(-1), self._buffers.empty)
        return {key: v.reshape(indices.shape + v.shape[1:]) for key, v in batch.items()}

    @property
    def __getitems__(self) -> Callable[[Sequence[int]], list[dict[str, Any]]]:
        """How a DataLoader asks for a batch."""
        # A wrapper that forwards unknown attributes would hand this out in its own name, and the
        # DataLoader would then skip the wrapper's `__getitem__` without a word.
        if sys._getframe(1).f_code.co_name in ("__getattr__", "__getattribute__"):
            raise AttributeError("__getitems__ is not forwarded through wrappers")
        return self._items

    def __getstate__(self) -> dict[str, Any]:
        """Whatever is cached is derived again from the store's address."""
        return {
            name: value
            for name, value in vars(self).items()
            if not isinstance(getattr(type(self), name, None), cached_property)
        }

    def __repr__(self) -> str:
        keys = (f"{key}: {f}" for key, f in self._layout.items() if not key.startswith("masks/"))
        return f"<{type(self).__name__}: {len(self):,} of {{{', '.join(keys)}}}>"

    @property
    def _is_customised(self) -> bool:
        """Whether a subclass has a `__getitem__` of its own, which no shortcut may skip."""
        return type(self).__getitem__ is not Samples.__getitem__

    @cached_property
    def _buffers(self) -> BufferPool:
        return BufferPool(spares=2)

    def _gather(self, indices: Array, empty: Empty) -> Batch:
        count = len(indices)
        out = {key: empty(key, (count, *f.shape), f.dtype) for key, f in self._layout.items()}
        if count:
            self._fill(indices, out)
        return out

    def _items(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        if self._is_customised or np.ndim(indices) != 1:
            return [self[index] for index in indices]
        positions = as_positions(indices, len(self), "window")
        return list(cut(self._gather(positions, _enable_collate() or self._buffers.empty)))


def rows_of(at: Array | None) -> Array | slice:
    """The rows of a batch that `_fill` is to write."""
    return slice(None) if at is None else at


def _enable_collate() -> Empty | None:
    """If torch is in use, teach it to collate items. Returns a worker's shared buffers."""
    if "torch" not in sys.modules:
        return None
    from epistore.loading.collate import worker_buffers

    return worker_buffers()
