"""A folder's files joined into one, so that they come and go together.

The largest file comes first and is not copied. The others follow, then a table of where each
lies, then the table's size.
"""

import errno
import io
import os
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Literal, cast

import msgspec

Table = dict[str, tuple[int, int]]
"""The start and the size of each file, by its path within the folder."""

_COUNT_BYTES = 8


def join_files(folder: Path, files: Iterable[Path]) -> Path:
    """Returns the bundle, which is on the disk by then: a power cut cannot leave it hollow."""
    first, *others = sorted(files, key=lambda path: -path.stat().st_size)
    with first.open("r+b") as bundle:
        table = {str(first.relative_to(folder)): (0, bundle.seek(0, os.SEEK_END))}
        for path in others:
            table[str(path.relative_to(folder))] = (bundle.tell(), bundle.write(path.read_bytes()))
        bundle.write(bundle.write(msgspec.msgpack.encode(table)).to_bytes(_COUNT_BYTES))
        bundle.flush()
        os.fsync(bundle.fileno())
    return first


def read_table(bundle: int) -> Table | None:
    """None if the bundle is cut off."""
    end = os.fstat(bundle).st_size - _COUNT_BYTES
    size = int.from_bytes(os.pread(bundle, _COUNT_BYTES, max(0, end)))
    if not 0 < size <= min(end, 2**16):
        return None
    try:
        table = msgspec.msgpack.decode(os.pread(bundle, size, end - size), type=Table)
    except msgspec.DecodeError:
        return None
    return table if sum(size for _, size in table.values()) == end - size else None


@dataclass(frozen=True, slots=True)
class BundlePath:
    """A `ReadablePath` within a bundle. As text it is the place that the files came from."""

    origin: str
    file: str
    table: Table
    open_bundle: Callable[[], int]
    name: str = ""

    def __str__(self) -> str:
        return f"{self.origin}/{self.name}".rstrip("/")

    def __fspath__(self) -> str:
        """Being a path on disk tells a reader that it may try to map the open file."""
        return self.file

    def __truediv__(self, name: str, /) -> "BundlePath":
        inner = f"{self.name}/{name}".lstrip("/")
        return BundlePath(self.origin, self.file, self.table, self.open_bundle, inner)

    def read_bytes(self) -> bytes:
        with self.open() as file:
            return file.read()

    def open(
        self, mode: Literal["rb"] = "rb", buffering: Literal[0] = 0
    ) -> AbstractContextManager[IO[bytes]]:
        if self.name not in self.table:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self))
        return cast(IO[bytes], _Member(self.open_bundle(), *self.table[self.name]))


class _Member(io.RawIOBase):
    def __init__(self, bundle: int, start: int, size: int) -> None:
        self._bundle, self._start, self._size, self._position = bundle, start, size, 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def fileno(self) -> int:
        if self._start:
            raise io.UnsupportedOperation("only the first file of a bundle can be mapped")
        return self._bundle

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer)[: max(0, self._size - self._position)]
        count = os.preadv(self._bundle, [view], self._start + self._position)
        self._position += count
        return count

    def close(self) -> None:
        if not self.closed:
            super().close()
            os.close(self._bundle)
