"""Memory that processes share.

It has no name, so it vanishes with the last process that maps it, however that ends, and on Linux
the size of /dev/shm does not limit it.
"""

import os
import sys
import tempfile

import numpy as np

from epistore.core.rows import Array
from epistore.io.mapping import Region, advise

HUGE_PAGE = 2**21
_MADV_COLLAPSE = 25


def new_shared_memory(size: int, is_reserved: bool = True) -> tuple[int, Array]:
    """Zeros, and the open file by which another process can map them.

    Reserving the room makes a lack of it an error here, and not a bus error later. Otherwise only
    the pages that are used take up memory.
    """
    if hasattr(os, "memfd_create"):
        file = os.memfd_create("epistore-batch")
    else:
        file, path = tempfile.mkstemp(prefix="epistore-batch-")
        os.unlink(path)
    try:
        os.ftruncate(file, size)
        memory = map_shared(file, size)
        if is_reserved and hasattr(os, "posix_fallocate"):
            use_huge_pages(memory)
            os.posix_fallocate(file, 0, size)
    except OSError:
        os.close(file)
        raise
    return file, memory


def map_shared(file: int, size: int) -> Array:
    """The result starts on a huge page, and is the `base` of all its views."""
    region = Region(size + HUGE_PAGE, writable=True)
    start = -region.bytes.ctypes.data % HUGE_PAGE
    region.place(start, file, size)
    return np.frombuffer(region.bytes.data, np.uint8, size, start)


def use_huge_pages(memory: Array) -> None:
    """Ask for huge pages, for shared memory that starts on one. Linux can do this from 6.1 on.

    Every process pays a fault for each page that it first touches, and with small pages those cost
    ten times as much as writing the memory.
    """
    if sys.platform == "linux" and (size := len(memory) // HUGE_PAGE * HUGE_PAGE):
        memory[:size:HUGE_PAGE].sum()  # only a huge page that has a small one in it is made
        advise(memory.ctypes.data, size, _MADV_COLLAPSE)
