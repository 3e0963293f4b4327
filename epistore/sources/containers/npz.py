"""The arrays of `.npz` and `.npy` files, streamed. NumPy's own loader would run their pickles."""

import math
import re
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from pathlib import PurePosixPath
from typing import IO, Any
from weakref import WeakKeyDictionary

import numpy as np

from epistore.core.errors import SourceError
from epistore.core.rows import BLOCK_BYTES, Array, decode_text
from epistore.io.file import File
from epistore.io.limits import MAX_RECORD_BYTES, check_expansion
from epistore.io.listing import Listing
from epistore.sources.containers.arrays import BadArray
from epistore.sources.containers.chunked import ChunkedArray
from epistore.sources.containers.pickles import unpickle

# RuntimeError is zipfile's word for an encrypted member or an unknown compression.
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError)
_FIRST_MEMBER = re.compile(rb"PK\x03\x04.{26}(.+?)\.npy", re.S)

# Two formats ask about every file, in detection and again in planning.
_names: WeakKeyDictionary[File, frozenset[str]] = WeakKeyDictionary()


def array_names(file: File) -> frozenset[str]:
    """The names of an npz file's arrays. Empty if the file cannot be read."""
    if file not in _names:
        _names[file] = frozenset()
        with suppress(*_DAMAGE), file.open() as stream, zipfile.ZipFile(stream) as archive:
            _names[file] = frozenset(_entries(archive))
    return _names[file]


def first_key(file: File) -> str:
    """The name of the first array, which a file that is cut off still shows."""
    found = _FIRST_MEMBER.match(file.head(512))
    return decode_text(found[1]) if found else ""


def claim_npz_files(listing: Listing, fits: Callable[[Collection[str]], bool]) -> list[File]:
    """The `.npz` files whose arrays have fitting names, and the damaged ones among them."""
    keys = {file: array_names(file) for file in listing if file.suffix == ".npz"}
    keys_nearby: dict[PurePosixPath, set[str]] = defaultdict(set)
    for file, names in keys.items():
        if fits(names):
            keys_nearby[file.path.parent].update(names)

    def is_damaged_neighbour(file: File) -> bool:
        usual = keys_nearby.get(file.path.parent)
        is_numbered = any(map(str.isdigit, file.name))
        return usual is not None and (
            is_numbered or not file.size or file.is_lfs_pointer or first_key(file) in usual
        )

    return [f for f, names in keys.items() if (fits(names) if names else is_damaged_neighbour(f))]


@contextmanager
def open_npz(file: File) -> Iterator[dict[str, "NpyArray"]]:
    """The arrays by name, of which only the headers are read so far."""
    with file.seekable() as content, ExitStack() as stack:
        with _reporting_damage(str(file)):
            archive = stack.enter_context(zipfile.ZipFile(content))
            entries = _entries(archive)
            check_expansion(file, file.size, sum(entry.file_size for entry in entries.values()))
        yield {
            key: NpyArray(f"{file}, {key}", partial(archive.open, entry), entry.file_size, stack)
            for key, entry in entries.items()
        }


def open_npy(file: File, stack: ExitStack) -> "NpyArray":
    return NpyArray(str(file), file.open, file.size, stack)


class NpyArray:
    """One array of an open `.npz` or `.npy` file. If its header is bad, `error` says so, and
    reading it raises."""

    def __init__(
        self,
        place: str,
        open: Callable[[], AbstractContextManager[IO[bytes]]],
        size: int,
        stack: ExitStack,
    ) -> None:
        self.place = place
        self.error: str | None = None
        self.shape: tuple[int, ...] = ()
        self.dtype: np.dtype[Any] = np.dtype(np.uint8)
        try:
            with _reporting_damage(place):
                self._stream = stream = stack.enter_context(open())
                self.shape, self._is_fortran, self.dtype = (
                    np.lib.format.read_array_header_1_0(stream)
                    if np.lib.format.read_magic(stream) == (1, 0)
                    else np.lib.format.read_array_header_2_0(stream)
                )
                self._offset = stream.tell()
                if not self.dtype.hasobject and self._offset + self.nbytes != size:
                    raise ValueError(f"{size:,} bytes do not hold {self.dtype}{list(self.shape)}")
        except SourceError as error:
            self.error = str(error)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read_all(self) -> Array:
        if self.error:
            raise SourceError(self.error)
        if self._is_fortran:
            return self._read(0, self.shape[::-1]).T
        return self._read(0, self.shape)

    def _streamed(self) -> ChunkedArray:
        """The rows, to be sliced in order: going back unpacks the array from its start again."""
        length, *step_shape = self.shape
        step_bytes = self.nbytes // max(1, length)
        stride = max(1, length if self._is_fortran else BLOCK_BYTES // max(1, step_bytes))
        # The last row is never a chunk of its own. It may go unread, and then so would the
        # checksum, which zipfile compares on reaching the end.
        starts = range(0, max(1, length - 1), stride)

        def decode(number: int) -> Array:
            if len(starts) == 1:
                return self.read_all()
            count = length - starts[number] if number == len(starts) - 1 else stride
            return self._read(starts[number] * step_bytes, (count, *step_shape))

        return ChunkedArray(self.dtype, self.shape, starts, decode)

    def value(self) -> Any:
        """The array, whose rows are read only when they are sliced. A pickled one gives its plain
        values, and a damaged one a `BadArray`."""
        if self.error:
            return BadArray(self.error)
        if not self.dtype.hasobject:
            return self._streamed() if self.shape else self.read_all()
        try:
            with _reporting_damage(self.place):
                self._stream.seek(self._offset)
                return unpickle(self._stream.read(), self.place)
        except SourceError as error:
            return BadArray(str(error), self.shape)

    def _read(self, at: int, shape: tuple[int, ...]) -> Array:
        size = math.prod(shape) * self.dtype.itemsize
        if size > MAX_RECORD_BYTES:
            raise SourceError(
                f"{self.place}: {size:,} bytes would have to be in memory at once. "
                "Save it in C order with one row per step."
            )
        with _reporting_damage(self.place):
            if self._stream.tell() != self._offset + at:
                self._stream.seek(self._offset + at)
            return np.ndarray(shape, self.dtype, self._stream.read(size))


def _entries(archive: zipfile.ZipFile) -> dict[str, zipfile.ZipInfo]:
    entries = archive.infolist()
    return {entry.filename[:-4]: entry for entry in entries if entry.filename.endswith(".npy")}


@contextmanager
def _reporting_damage(place: str) -> Iterator[None]:
    try:
        yield
    except SourceError:
        raise
    except _DAMAGE as error:
        raise SourceError(
            f"{place}: the file is cut off or corrupt ({error}). Fetch it again, or go on "
            "without it with --skip-bad."
        ) from error
