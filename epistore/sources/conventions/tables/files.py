"""Which files hold tables, which of them are opened together, and decoding those that cannot be
streamed."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from itertools import takewhile
from pathlib import PurePosixPath
from typing import Any

from epistore.core.errors import SourceError
from epistore.io.file import File
from epistore.sources.containers.arrays import BadArray, ColumnTest, JoinedArray
from epistore.sources.containers.csv_layout import CSV_SUFFIXES, layout_of
from epistore.sources.containers.hdf5 import HDF5_SUFFIXES
from epistore.sources.containers.json_lines import is_json_lines, read_json
from epistore.sources.containers.lines import lines_of, unpacked_suffix
from epistore.sources.containers.npz import open_npy
from epistore.sources.containers.pickles import unpickle_table
from epistore.sources.containers.pth import load_pth
from epistore.sources.containers.scratch import Scratch
from epistore.sources.conventions.tables.marks import find_marks
from epistore.sources.conventions.tables.options import TableOptions
from epistore.sources.conventions.tables.plain_group import PlainGroup
from epistore.sources.conventions.tables.roles import (
    EPISODE_NAME,
    has_role,
    has_role_name,
    leading_role,
)

FileSet = tuple[File, ...]
"""Files that are opened together as one group of arrays. Most often it is a single file."""

_PICKLED = (".pkl", ".pickle", ".pck", ".p", ".pt", ".pth")
_ARROW = (".parquet", ".arrow", ".feather")
_JSON_LINES = (".jsonl", ".ndjson")
_BINARY = (".npz", ".npy", *HDF5_SUFFIXES, *_PICKLED, *_ARROW)

_TORCH_MAGIC = b"\x8a\x0al\xfc\x9c"  # before torch wrote zips
_NUMBERS = re.compile(rb"(?:[-+.,;\s0-9e]|nan|inf)+", re.I)


def table_files(files: Iterable[File]) -> list[File]:
    """The files that may hold steps. `.json` and `.txt` files count only if there are no others,
    since they usually just describe a dataset."""
    tables, others = [], []
    for file in files:
        suffix = unpacked_suffix(file)
        if file.suffix in _BINARY or suffix in (".csv", ".tsv", *_JSON_LINES):
            tables.append(file)
        elif suffix in (".json", ".txt"):
            others.append(file)
    return tables or [f for f in others if unpacked_suffix(f) == ".json" or _holds_numbers(f)]


def file_sets_of(files: Sequence[File], options: TableOptions) -> list[FileSet]:
    """Each file as a set of its own, except that files of one array each are put together.

    Such files lie in one folder (`actions.npy`), or in a folder for each array (`actions/3.npy`).
    """
    role = leading_role(options)
    stems = {file: [stem_path(file).name] for file in files}
    observed = {f.path.parent for f in files if has_role("observations", stems[f], options)}
    folders = {
        (file.path.parent, file.suffix)
        for file in files
        if has_role(role, stems[file], options)
        and (file.suffix in _PICKLED or _is_savetxt(file, file.path.parent in observed))
    }
    file_sets: dict[object, list[File]] = defaultdict(list)
    for file in files:
        key: object = file
        if (file.path.parent, file.suffix) in folders:
            key = file.path.parent, file.suffix
        elif file.suffix == ".npy" and not _holds_episode(file):
            key = file.path.parents[bool(EPISODE_NAME.fullmatch(file.path.stem))]
        file_sets[key].append(file)
    return list(map(tuple, file_sets.values()))


def stem_path(file: File) -> PurePosixPath:
    """`runs/3` for `runs/3.csv` and for `runs/3.csv.gz`."""
    path = file.path.with_suffix("")
    return path if unpacked_suffix(file) == file.suffix else path.with_suffix("")


def place_of(files: Sequence[File]) -> PurePosixPath:
    """The path of a lone file, or of the nearest folder that holds all of the files."""
    folders = (files[0].path, *files[0].path.parents)
    return next(each for each in folders if all(f.path.is_relative_to(each) for f in files))


def load(
    files: Sequence[File], scratch: Scratch, is_dropped: ColumnTest, options: TableOptions
) -> PlainGroup:
    """Decodes a file set that cannot be streamed. Dropped columns are not parsed."""
    if files[1:] and unpacked_suffix(files[0]) in CSV_SUFFIXES:
        return as_group(files, [_read_savetxt(file, scratch) for file in files])
    is_number = partial(_must_be_number, options)
    return as_group(files, [_decoded(file, scratch, is_dropped, is_number) for file in files])


def as_group(files: Sequence[File], values: Sequence[Any]) -> PlainGroup:
    """One group from each file's decoded value. Several files become its members, named after the
    files."""
    value = dict(zip(_array_names(files), values, strict=True)) if files[1:] else values[0]
    return PlainGroup(str(place_of(files)), value)


def _must_be_number(options: TableOptions, key: str) -> bool:
    """Whether `007` in a CSV column is the number 7, and not a code. It is where the column has no
    name, has a role, or counts steps or time."""
    named = (options.starts, options.lengths, options.timestamps, *options.ends)
    is_used = key in named or find_marks([key]) or re.search("time|frame", key, re.I)
    return bool(key.isdigit() or is_used or has_role_name(key, options))


def _decoded(file: File, scratch: Scratch, is_dropped: ColumnTest, is_number: ColumnTest) -> Any:
    suffix = unpacked_suffix(file)
    if suffix == ".json" and not is_json_lines(file):
        return read_json(file)
    if suffix not in _PICKLED:
        from epistore.sources.containers.arrow_tables import table_arrays

        return table_arrays([file], str(file), scratch, is_dropped, is_number)
    if file.head(2) == b"PK" or _TORCH_MAGIC in file.head(32):
        return load_pth(file)
    return unpickle_table(file)


def _read_savetxt(file: File, scratch: Scratch) -> Any:
    """All columns of a text file as the one array that `np.savetxt` was given."""
    try:
        columns = _decoded(file, scratch, lambda key: False, lambda key: True)
    except SourceError as error:
        return BadArray(str(error))
    parts = list(columns.values())
    if len(parts) == 1:
        return parts[0]
    for name, part in columns.items():
        if isinstance(part, BadArray):
            return part
        if part.dtype.hasobject:
            message = f"{file}: column {name} is not all numbers. Mend it, or --drop the field."
            return BadArray(message, part.shape)
    return JoinedArray(parts) if parts else None


def _is_savetxt(file: File, is_beside_observations: bool) -> bool:
    """Whether a text file that is named like actions holds only that array, and is not a whole
    table."""
    if unpacked_suffix(file) not in CSV_SUFFIXES or stem_path(file).name.isdecimal():
        return False
    with suppress(SourceError):  # reading it says what is wrong
        return is_beside_observations or all(map(str.isdecimal, layout_of(file).names))
    return False


def _holds_numbers(file: File) -> bool:
    """Whether the first line that is not a comment has only numbers."""
    with suppress(SourceError):
        for line in lines_of(file):
            if not line.data.startswith(b"#"):
                return bool(_NUMBERS.fullmatch(line.data))
    return False


def _holds_episode(file: File) -> bool:
    """Whether a `.npy` file is a whole episode: numbered, and of pickled values such as a list of
    steps."""
    with ExitStack() as stack:
        return file.path.stem[-1].isdigit() and open_npy(file, stack).dtype.hasobject


def _array_names(files: Sequence[File]) -> list[str]:
    """The key of each file's array: its path without the words that all start with.
    `hopper_0_action.npy` may give `action`."""
    folder = place_of(files)
    paths = [str(stem_path(file).relative_to(folder)) for file in files]
    words = [re.split(r"(?<=[_.-])", path) for path in paths]
    columns = zip(*(each[:-1] for each in words), strict=False)
    shared = len(list(takewhile(lambda column: len(set(column)) == 1, columns)))
    return ["".join(each[shared:]) for each in words]
