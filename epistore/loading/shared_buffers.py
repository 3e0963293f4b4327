"""Batches that travel from a DataLoader worker to its parent without a copy.

A worker keeps a few buffers of shared memory per key and gathers straight into them. The parent
maps each buffer once. A buffer is used again when the worker holds no array of it and the parent
has cleared its first byte, which it does when its own last tensor or view of the batch is gone.
"""

import os
import secrets
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from multiprocessing.reduction import DupFd
from typing import Any

import numpy as np

from epistore.core.machine import exit_with_parent
from epistore.core.rows import Array
from epistore.io.mapping import PAGE
from epistore.io.shared_memory import map_shared, new_shared_memory
from epistore.loading.buffers import lease, reusable_bytes

# Beyond this the caller is keeping batches, and gets plain copies.
MAX_BUFFERS_PER_KEY = 12

# The values of a buffer's first byte: the worker may fill it, the parent has it, or the parent
# keeps it for good because it has forked.
_FREE, _SENT, _KEPT = range(3)


class SharedBuffer:
    """In a worker: memory for one array. Its first page holds only the byte of its state."""

    def __init__(self, pool: "WorkerPool", size: int) -> None:
        self.size = size
        self._pool = pool
        self._name = secrets.token_hex(8)
        self._fd: int | None
        self._fd, self._memory = new_shared_memory(PAGE + size)
        self._lent: Callable[[], Array | None] = lambda: None
        self.address: int = self._memory[PAGE:].ctypes.data

    @property
    def is_with_parent(self) -> bool:
        return bool(self._memory[0] != _FREE)

    @property
    def is_kept(self) -> bool:
        return bool(self._memory[0] == _KEPT)

    @property
    def is_free(self) -> bool:
        # In this order: the queue's thread marks the buffer as sent while it still holds the array.
        return self._lent() is None and not self.is_with_parent

    def lend(self, size: int) -> Array:
        lent = lease(self._memory[PAGE:], size)
        self._lent = weakref.ref(lent)
        return lent

    def send(self) -> "BufferReference":
        """Mark the buffer as the parent's. Returns what to pickle in place of its bytes."""
        self._memory[0] = _SENT
        descriptors = None
        if self._fd is not None:  # the parent keeps its map, so they are sent only once
            descriptors = DupFd(self._fd), DupFd(self._pool.lifeline)
            os.close(self._fd)
            self._fd = None
        return BufferReference(self._pool.name, self._name, self.size, descriptors)


class WorkerPool:
    """The shared buffers of one DataLoader worker."""

    def __init__(self) -> None:
        self.name = secrets.token_hex(8)
        # Nothing is written to this pipe. It closes when the worker dies, which tells the parent.
        self.lifeline, self._lifeline_write_end = os.pipe()
        self._buffers: dict[str, list[SharedBuffer]] = {}
        self.buffer_at: dict[int, SharedBuffer] = {}

    def allocate(self, key: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        if size := reusable_bytes(shape, dtype):
            buffers = self._buffers.setdefault(key, [])
            for kept in [buffer for buffer in buffers if buffer.is_kept]:
                buffers.remove(kept)
                del self.buffer_at[kept.address]
            buffer = next(
                (buffer for buffer in buffers if buffer.size >= size and buffer.is_free), None
            )
            if buffer is None and len(buffers) < MAX_BUFFERS_PER_KEY:
                with suppress(OSError):  # no shared memory to be had: plain copies still work
                    buffer = SharedBuffer(self, size)
                    buffers.append(buffer)
                    self.buffer_at[buffer.address] = buffer
            if buffer is not None:
                return buffer.lend(size).view(dtype).reshape(shape)
        return np.empty(shape, dtype)


class BufferReference:
    """Pickles in the worker as a buffer's name, and unpickles in the parent as its bytes."""

    def __init__(self, *arguments: Any) -> None:
        self._arguments = arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return _receive, self._arguments


# In a worker: its pool, once it has one.
_own_pool: list[WorkerPool] = []
# In the parent: every buffer that it has mapped, by the name of its pool and then its own.
_mapped: dict[str, dict[str, Array]] = {}
# In the parent: the buffers whose batch the caller still holds.
_held: dict[str, Array] = {}


def worker_pool() -> WorkerPool:
    if not _own_pool:
        _own_pool.append(WorkerPool())
        _watch_forks()
        # Small arrays travel through the queue's pipe. If the parent is killed while that is
        # full, the worker would wait on it for ever, and keep its buffers.
        exit_with_parent(os.getppid())
    return _own_pool[0]


def _receive(pool: str, name: str, size: int, descriptors: tuple[Any, Any] | None) -> Array:
    """In the parent: the bytes of a buffer that was sent. It is freed when they are dropped."""
    if descriptors is None:
        memory = _mapped.get(pool, {}).get(name)
        if memory is None:
            # An OSError, as from torch's own transport: the DataLoader then names the dead worker.
            raise ConnectionError("the DataLoader worker that made this batch has died")
    else:
        memory = _map_new_buffer(
            pool, name, size, *(descriptor.detach() for descriptor in descriptors)
        )
    lent = lease(memory[PAGE:], size)
    _held[name] = memory
    weakref.finalize(lent, _release, pool, name).atexit = False
    return lent


def _map_new_buffer(pool: str, name: str, size: int, fd: int, lifeline: int) -> Array:
    """In the parent: map a buffer that arrives for the first time."""
    try:
        memory = map_shared(fd, PAGE + size)
    finally:
        os.close(fd)
    is_new = pool not in _mapped
    _mapped.setdefault(pool, {})[name] = memory
    if is_new:
        _watch_forks()
        threading.Thread(target=_forget_when_dead, args=(pool, lifeline), daemon=True).start()
    else:
        os.close(lifeline)
    return memory


def _release(pool: str, name: str) -> None:
    # A forked child holds nothing, so the finalizers that it inherits release nothing.
    memory = _held.pop(name, None)
    if memory is not None and memory[0] == _SENT:
        memory[0] = _FREE
    else:
        _mapped.get(pool, {}).pop(name, None)


def _forget_when_dead(pool: str, lifeline: int) -> None:
    os.read(lifeline, 1)
    os.close(lifeline)
    _mapped.pop(pool, None)


@cache
def _watch_forks() -> None:
    os.register_at_fork(before=_keep_held, after_in_child=_forget_inherited)


def _keep_held() -> None:
    """A child may go on reading a batch after we let go of it, so its buffer is not reused."""
    for memory in list(_held.values()):
        memory[0] = _KEPT


def _forget_inherited() -> None:
    for inherited in (_own_pool, _mapped, _held):
        inherited.clear()
