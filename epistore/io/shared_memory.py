"""Memory that processes share.

It has no name, so it vanishes with the last process that maps it, however that ends, and on Linux
the size of /dev/shm does not limit it.
"""

import os
import tempfile

from epistore.core.rows import Array
from epistore.io.mapping import Region


def nameless_file(size: int, is_reserved: bool = True) -> int:
    """Reserving its room makes a lack of it an error here, and not a bus error later.

    Otherwise only the pages that are written take up memory.
    """
    if hasattr(os, "memfd_create"):
        file = os.memfd_create("epistore-batch")
    else:
        file, path = tempfile.mkstemp(prefix="epistore-batch-")
        os.unlink(path)
    try:
        if is_reserved and hasattr(os, "posix_fallocate"):
            os.posix_fallocate(file, 0, size)
        else:
            os.ftruncate(file, size)
    except OSError:
        os.close(file)
        raise
    return file


def map_shared(file: int, size: int) -> Array:
    region = Region(size, writable=True)
    region.place(0, file, size)
    return region.bytes
