"""Reusing the memory of batches.

Fresh memory costs several times the copy into it, a page fault at a time. A buffer is lent as an
array that every view and tensor made from it keeps alive, and comes back when that array dies.
"""

import math
import os
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from epistore.core.rows import Array

# Smaller arrays are cheap to allocate, and callers tend to keep them.
MIN_REUSED_BYTES = 2**16
_CACHE_LINE = 128


def aligned_bytes(size: int) -> Array:
    """Memory that starts at a cache line. Copying into NumPy's own takes a quarter longer."""
    memory = np.empty(size + _CACHE_LINE, np.uint8)
    return memory[-memory.ctypes.data % _CACHE_LINE :][:size]


def reusable_bytes(
    shape: tuple[int, ...], dtype: np.dtype[Any], least: int = MIN_REUSED_BYTES
) -> int:
    """The size of such an array, or 0 if it holds objects or is too small to be worth reusing."""
    size = math.prod(shape) * dtype.itemsize
    return size if size >= least and not dtype.hasobject else 0


def lease(memory: Array, size: int) -> Array:
    """The first bytes of `memory`, as an array that lives just as long as any view of it does.

    A plain slice would not: its views refer straight to `memory`.
    """
    return np.frombuffer(memory.data, np.uint8, size)


class BufferPool:
    """Allocates a batch's arrays, and keeps up to `spares` returned buffers for each key.

    It is safe across threads and forks without a lock: a deque's pop and append are atomic.
    """

    def __init__(
        self,
        spares: int,
        new_memory: Callable[[int], Array] = aligned_bytes,
        is_shared: bool = False,
    ) -> None:
        """With `is_shared`, other processes write to the memory, so small arrays need it too."""
        self._spares, self._is_shared = spares, is_shared
        self._new_memory = new_memory
        self._free: dict[str, deque[Array]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return BufferPool, (self._spares,)

    def allocate(self, key: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        size = reusable_bytes(shape, dtype, 1 if self._is_shared else MIN_REUSED_BYTES)
        if not size:
            return np.empty(shape, dtype)
        free = self._free.setdefault(key, deque(maxlen=self._spares))
        memory = None
        with suppress(IndexError):
            memory = free.pop()
        if memory is None or len(memory) < size:
            memory = self._new_memory(size)
        lent = lease(memory, size)
        forks = _fork_count[0] if self._is_shared else None
        weakref.finalize(lent, _give_back, free, memory, forks).atexit = False
        return lent.view(dtype).reshape(shape)


def _give_back(free: deque[Array], memory: Array, forks: int | None) -> None:
    """Return memory to its pool, unless it is shared and the process has forked since `forks`.

    The child may go on reading it.
    """
    if forks in (None, _fork_count[0]):
        free.append(memory)


def _count_fork() -> None:
    _fork_count[0] += 1


_fork_count = [0]
os.register_at_fork(before=_count_fork)
