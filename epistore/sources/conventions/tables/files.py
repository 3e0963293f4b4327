"""Which files make one whole, and decoding the containers that are not read where they lie."""

import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import takewhile
from pathlib import PurePosixPath
from typing import Any

from epistore.io.file import File
from epistore.sources.containers.hdf5 import HDF5_SUFFIXES
from epistore.sources.containers.json_lines import read_json
from epistore.sources.containers.npz import open_npy
from epistore.sources.containers.pickles import unpickle
from epistore.sources.containers.pth import load_pth
from epistore.sources.containers.scratch import Scratch
from epistore.sources.conventions.step_table import Note
from epistore.sources.conventions.tables.options import TableOptions
from epistore.sources.conventions.tables.roles import EPISODE_NAME, has_role, leading_role
from epistore.sources.conventions.tables.values import Values

_PICKLED = (".pkl", ".pickle", ".pck", ".p", ".pt", ".pth")
_ARROW = (".parquet", ".arrow", ".feather", ".csv", ".tsv", ".jsonl", ".ndjson")
SUFFIXES = (".npz", ".npy", *HDF5_SUFFIXES, *_PICKLED, *_ARROW, ".json")

_TORCH_MAGIC = b"\x8a\x0al\xfc\x9c"  # before torch wrote zips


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


def load(files: Sequence[File], scratch: Scratch, note: Note) -> Values:
    return as_group(files, [_decoded(file, scratch, note) for file in files])


def as_group(files: Sequence[File], values: Sequence[Any]) -> Values:
    """The value of a lone file, or those of several under the files' names."""
    value = dict(zip(_names(files), values, strict=True)) if files[1:] else values[0]
    return Values(str(place_of(files)), value)


def _decoded(file: File, scratch: Scratch, note: Note) -> Any:
    if file.suffix in _ARROW:
        from epistore.sources.containers.arrow_tables import table_arrays

        return table_arrays(file, scratch.path.open("a+b"), note)
    if file.suffix == ".json":
        return read_json(file)
    if file.head(2) == b"PK" or _TORCH_MAGIC in file.head(32):
        return load_pth(file)
    return unpickle(file.read(), file)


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
