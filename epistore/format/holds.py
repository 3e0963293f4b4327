"""How a reader tells a `Writer` that it still needs a small part, which may have been joined.

A hold is a shared `flock` on the part's metadata. It needs no right to write, forked workers
inherit it, and it ends with its process.
"""

import fcntl
from contextlib import suppress
from pathlib import Path

from epistore.format import nodes
from epistore.io.mapping import PAGE, Region


def hold(folder: Path) -> Region | None:
    """Holds the part for as long as the result lives. None where that cannot be done."""
    with suppress(OSError), (folder / nodes.METADATA).open("rb", buffering=0) as file:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        # A mapping keeps the lock as a descriptor would, and does not count against `ulimit -n`.
        region = Region(PAGE)
        region.place(0, file.fileno(), 1)
        return region
    return None


def is_held(folder: Path) -> bool:
    """Whether a reader holds the part. True also where the file system cannot tell."""
    try:
        with (folder / nodes.METADATA).open("rb", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return True
    return False
