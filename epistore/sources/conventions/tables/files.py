"""Which files make one whole, and opening any container as nested groups of arrays."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import takewhile
from pathlib import PurePosixPath
from tempfile import SpooledTemporaryFile
from typing import Any

from epistore.core.errors import SourceError
from epistore.core.rows import BLOCK_BYTES, Array
from epistore.io.file import File
from epistore.sources.containers.arrays import BadArray, DerivedArray
from epistore.sources.containers.chunked import ChunkedArray
from epistore.sources.containers.hdf5 import open_hdf5
from epistore.sources.containers.json_lines import read_json
from epistore.sources.containers.npz import open_npy, open_npz
from epistore.sources.containers.pickles import unpickle
from epistore.sources.containers.pth import load_pth
from epistore.sources.conventions.step_table import Note
from epistore.sources.conventions.tables.options import TableOptions
from epistore.sources.conventions.tables.roles import EPISODE_NAME, has_role, leading_role
from epistore.sources.conventions.tables.values import AnyGroup, Values

HDF5 = (".hdf5", ".h5", ".hdf")
_PICKLED = (".pkl", ".pickle", ".pck", ".p", ".pt", ".pth")
_ARROW = (".parquet", ".arrow", ".feather", ".csv", ".tsv", ".jsonl", ".ndjson")
SUFFIXES = (".npz", ".npy", *HDF5, *_PICKLED, *_ARROW, ".json")

_TORCH_MAGIC = b"\x8a\x0al\xfc\x9c"  # before torch wrote zips
_SCRATCH_IN_MEMORY = 2**25


def wholes_of(files: Sequence[File], options: TableOptions) -> list[tuple[File, ...]]:
    """Each file alone, but for those that hold one array each.

    Those lie in one folder (`actions.npy`), or in one for each array (`actions/3.npy`).
    """
    role = leading_role(options)
    folders = {
        (file.path.parent, file.suffix)
        for file in files
        if file.suffix in _PICKLED and has_role(role, [file.path.stem], options)
    }
    wholes: dict[object, list[File]] = defaultdict(list)
    for file in files:
        key: object = file
        if (file.path.parent, file.suffix) in folders:
            key = file.path.parent, file.suffix
        elif file.suffix == ".npy" and not _holds_episode(file):
            key = file.path.parents[bool(EPISODE_NAME.fullmatch(file.path.stem))]
        wholes[key].append(file)
    return list(map(tuple, wholes.values()))


def place_of(files: Sequence[File]) -> PurePosixPath:
    """The file, or the folder that all of them are in."""
    folders = (files[0].path, *files[0].path.parents)
    return next(each for each in folders if all(f.path.is_relative_to(each) for f in files))


@contextmanager
def open_group(files: Sequence[File], note: Note) -> Iterator[AnyGroup]:
    with ExitStack() as stack:
        if len(files) > 1:
            values = (_value(file, stack, note) for file in files)
            yield Values(str(place_of(files)), dict(zip(_names(files), values, strict=True)))
        elif files[0].suffix in HDF5 or files[0].suffix not in SUFFIXES:
            yield stack.enter_context(open_hdf5(files[0]))
        elif isinstance(value := _value(files[0], stack, note), BadArray):
            raise SourceError(value.message)
        else:
            yield Values(str(files[0]), value)


def _value(file: File, stack: ExitStack, note: Note) -> Any:
    if file.suffix == ".npz":
        return {key: each.value() for key, each in stack.enter_context(open_npz(file)).items()}
    if file.suffix == ".npy":
        return open_npy(file, stack).value() if file.size > BLOCK_BYTES else _small_npy(file)
    if file.suffix in _ARROW:
        from epistore.sources.containers.arrow_tables import table_arrays

        scratch = SpooledTemporaryFile(_SCRATCH_IN_MEMORY)  # noqa: SIM115
        return table_arrays(file, stack.enter_context(scratch), note)
    if file.suffix == ".json":
        return read_json(file)
    if file.head(2) == b"PK" or _TORCH_MAGIC in file.head(32):
        return load_pth(file)
    return unpickle(file.read(), file)


def _small_npy(file: File) -> Any:
    """Opened anew for each read, since there may be more of them than can be open at once."""

    def read(rows: slice) -> Array:
        with ExitStack() as stack:
            return open_npy(file, stack).whole()[rows]

    with ExitStack() as stack:
        value = open_npy(file, stack).value()
    return DerivedArray(value.dtype, value.shape, read) if type(value) is ChunkedArray else value


def _holds_episode(file: File) -> bool:
    """Whether it is a numbered file of pickled values, such as a list of steps."""
    with ExitStack() as stack:
        return file.path.stem[-1].isdigit() and open_npy(file, stack).dtype.hasobject


def _names(files: Sequence[File]) -> list[str]:
    """Their paths without the words that all start with, as in `hopper_0_action.npy`."""
    folder = place_of(files)
    paths = [str(file.path.relative_to(folder).with_suffix("")) for file in files]
    words = [re.split(r"(?<=[_.-])", path) for path in paths]
    columns = zip(*(each[:-1] for each in words), strict=False)
    shared = len(list(takewhile(lambda column: len(set(column)) == 1, columns)))
    return ["".join(each[shared:]) for each in words]
