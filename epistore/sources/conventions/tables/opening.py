"""Opening any container as nested groups of arrays."""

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
from epistore.sources.conventions.tables.files import as_group
from epistore.sources.conventions.tables.values import AnyGroup


def is_streamed(files: Sequence[File]) -> bool:
    """Whether their arrays are read where they lie. Any other container is decoded first."""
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
    """Opened anew for each read, since there may be more of them than can be open at once."""

    def read(rows: slice) -> Array:
        with ExitStack() as stack:
            return open_npy(file, stack).whole()[rows]

    with ExitStack() as stack:
        value = open_npy(file, stack).value()
    return DerivedArray(value.dtype, value.shape, read) if type(value) is ChunkedArray else value
