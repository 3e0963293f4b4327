"""A stand-in for the `os` of `epistore.format.disk` that watches every step and can fail one."""

import errno
import os
import threading
from functools import wraps
from pathlib import Path


def in_turn(method):
    """A recording writes from several threads, and a crash is one moment for all of them."""

    @wraps(method)
    def locked(disk, *arguments):
        with disk.turn:
            return method(disk, *arguments)

    return locked


class FaultyDisk:
    """Calls `before_step` ahead of each change, and knows what a power cut would lose."""

    def __init__(self, before_step=lambda disk: None):
        self.turn = threading.RLock()
        self.steps = 0
        self.unsynced_content = set()
        self.unsynced_names = set()
        self.unsynced_renames = set()
        self._before_step = before_step
        self._paths = {}

    def __getattr__(self, name):
        return getattr(os, name)

    @in_turn
    def open(self, path, flags, *mode):
        if flags & os.O_CREAT:
            self._step()
            self.unsynced_names.add(Path(path))
        fd = os.open(path, flags, *mode)
        self._paths[fd] = Path(path)
        return fd

    @in_turn
    def write(self, fd, data):
        self._step()
        self.unsynced_content.add(self._paths[fd])
        return os.write(fd, data)

    @in_turn
    def mkdir(self, path):
        self._step()
        os.mkdir(path)
        self.unsynced_names.add(Path(path))

    @in_turn
    def link(self, source, target):
        self._step()
        os.link(source, target)
        self.unsynced_names.add(Path(target))

    @in_turn
    def replace(self, source, target):
        """Taken to reach the disk at once, which is the dangerous order."""
        self._step()
        os.replace(source, target)
        self.unsynced_names.discard(source)
        self.unsynced_renames.add(target)
        if source in self.unsynced_content:
            self.unsynced_content ^= {source, target}

    def rename(self, source, target):
        self.replace(source, target)

    @in_turn
    def fsync(self, fd):
        self._step()
        path = self._paths[fd]
        self.unsynced_content.discard(path)
        for names in (self.unsynced_names, self.unsynced_renames):
            names -= {name for name in names if name.parent == path}

    def left_by_a_crash(self, path, power_cut):
        """Each file with its size and each folder with None, a folder before what it holds."""
        if not path.exists() or (power_cut and path in self.unsynced_names):
            return
        if path.is_file():
            yield path, 0 if power_cut and path in self.unsynced_content else path.stat().st_size
            return
        yield path, None
        for child in sorted(path.iterdir()):
            yield from self.left_by_a_crash(child, power_cut)

    def copy_as_after_a_crash(self, root, copy, power_cut):
        for path, size in self.left_by_a_crash(root, power_cut):
            if size is None:
                (copy / path.relative_to(root)).mkdir()
            else:
                (copy / path.relative_to(root)).write_bytes(path.read_bytes() if size else b"")

    def _step(self):
        self.steps += 1
        self._before_step(self)


def full_at(step, lasting):
    def before_step(disk):
        if disk.steps == step or (lasting and disk.steps > step):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    return FaultyDisk(before_step)
