"""Opening the containers that are streamed, and keeping the decoded content of the others."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from epistore.core.errors import SourceError
from epistore.core.rows import BLOCK_BYTES, Array
from epistore.io.file import File
from epistore.sources.containers.arrays import BadArray, DerivedArray
from epistore.sources.containers.chunked import ChunkedArray
from epistore.sources.containers.hdf5 import is_hdf5, open_hdf5
from epistore.sources.containers.npz import open_npy, open_npz
from epistore.sources.containers.scratch import Scratch
from epistore.sources.conventions.tables.files import as_group
from epistore.sources.conventions.tables.plain_group import AnyGroup, PlainGroup


class DecodedFiles:
    """The content of a file set that planning has decoded, kept so that reading need not decode it
    again."""

    def __init__(self, values: PlainGroup, scratch: Scratch) -> None:
        self._values: PlainGroup | None = values
        self._scratch = scratch
        self._offset: int | None = None

    def move_to_scratch(self) -> None:
        """Frees its memory. Worker processes can then get it too."""
        self._offset, self._values = self._scratch.put(self._values), None

    def get(self) -> PlainGroup | None:
        """The content, or None in a process that can reach neither the planner's memory nor its
        scratch file."""
        is_there = self._offset is not None and self._scratch.size
        return self._scratch.get(self._offset or 0) if is_there else self._values

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_values": None}


def is_streamed(files: Sequence[File]) -> bool:
    """Whether the files' arrays can be read in slices, straight from the files. Any other container
    is decoded first."""
    return files[0].suffix in (".npz", ".npy") or is_hdf5(files[0])


def open_streamed(files: Sequence[File], stack: ExitStack) -> AnyGroup:
    if is_hdf5(files[0]):
        return stack.enter_context(open_hdf5(files[0]))
    values = [_numpy_value(file, stack) for file in files]
    if len(values) == 1 and isinstance(values[0], BadArray):
        raise SourceError(values[0].message)
    return as_group(files, values)


def _numpy_value(file: File, stack: ExitStack) -> Any:
    if file.suffix == ".npz":
        return {key: each.value() for key, each in stack.enter_context(open_npz(file)).items()}
    return open_npy(file, stack).value() if file.size > BLOCK_BYTES else _small_npy(file)


def _small_npy(file: File) -> Any:
    """The array of a small `.npy` file. The file is opened for each read, since a folder may have
    more than can be open at once."""

    def read(rows: slice) -> Array:
        with ExitStack() as stack:
            return open_npy(file, stack).read_all()[rows]

    with ExitStack() as stack:
        value = open_npy(file, stack).value()
    return DerivedArray(value.dtype, value.shape, read) if type(value) is ChunkedArray else value
