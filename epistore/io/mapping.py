"""Files mapped side by side into one range of addresses, holding no descriptors.

Python's own maps each keep a descriptor (before 3.13) and cannot be placed, so this calls libc.
"""

import ctypes
import mmap
import os
import resource
import sys
import weakref
from collections import Counter
from functools import cache
from pathlib import Path

import numpy as np

from epistore.core.rows import Array

PAGE = mmap.PAGESIZE

_MAP_FIXED = 0x10  # the same on Linux and macOS
_DEFAULT_MAP_LIMIT = 65530
# The kernel cuts longer advice off at the device's read-ahead size, which is at least this.
_ADVICE_BYTES = 2**17

# What all living regions hold together.
_in_use: Counter[str] = Counter()


class Region:
    """A range that holds zeros until files are placed in it. It costs no memory."""

    def __init__(self, size: int, writable: bool = False) -> None:
        self._access = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
        reserved = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE, prot=self._access)
        self.bytes: Array = np.frombuffer(reserved, np.uint8)
        self._address: int = self.bytes.ctypes.data
        self._share = Counter(maps=1, bytes=size)
        _in_use.update(self._share)
        weakref.finalize(reserved, _in_use.subtract, self._share)

    def place(self, offset: int, fd: int, size: int) -> None:
        """Map the first bytes of a file at an offset that is a multiple of the page size."""
        if offset + size > len(self.bytes):
            raise OverflowError("the file does not fit in its region")
        address = self._address + offset
        flags = mmap.MAP_SHARED | _MAP_FIXED
        if _libc().mmap(address, size, self._access, flags, fd, 0) != address:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        self._share["maps"] += 1
        _in_use["maps"] += 1

    def fill(self, offset: int, content: Array) -> None:
        """As `place`, for bytes that lie in no file."""
        if offset + len(content) > len(self.bytes):
            raise OverflowError("the bytes do not fit in their region")
        address = self._address + offset
        if _libc().mprotect(address, len(content), mmap.PROT_READ | mmap.PROT_WRITE):
            raise MemoryError(os.strerror(ctypes.get_errno()))
        ctypes.memmove(address, content.ctypes.data, len(content))

    def will_need(self, offset: int, size: int) -> None:
        """Ask the kernel to start reading a range, without waiting for it."""
        for start in range(offset - offset % PAGE, offset + size, _ADVICE_BYTES):
            length = min(_ADVICE_BYTES, offset + size - start)
            advise(self._address + start, length, mmap.MADV_WILLNEED)


def advise(address: int, size: int, advice: int) -> None:
    """Call `madvise`, which the kernel may ignore."""
    _libc().madvise(address, size, advice)


def may_map() -> bool:
    """Whether there is room for another file under the kernel's limit on mappings."""
    # A placed file and the gap after it count as two, and the rest of the process needs some.
    return _in_use["maps"] < map_limit() // 3


def may_reserve(size: int) -> bool:
    """Whether a new region leaves room under `ulimit -v`. Half stays for batches and the model."""
    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    if limit == resource.RLIM_INFINITY or sys.platform != "linux":
        return True
    free = limit - int(Path("/proc/self/statm").read_text().split()[0]) * PAGE
    return _in_use["bytes"] + size <= free - size


@cache
def map_limit() -> int:
    try:
        return int(Path("/proc/sys/vm/max_map_count").read_text())
    except (OSError, ValueError):
        return _DEFAULT_MAP_LIMIT


@cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    pointer, size, number = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    libc.mmap.argtypes = [pointer, size, number, number, number, ctypes.c_int64]
    libc.mmap.restype = pointer
    libc.madvise.argtypes = libc.mprotect.argtypes = [pointer, size, number]
    return libc
