"""Every container as nested groups of arrays, like an HDF5 file."""

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import takewhile
from tempfile import SpooledTemporaryFile
from typing import Any

import numpy as np

from epistore.core.errors import SourceError
from epistore.io.file import File
from epistore.sources.containers.arrays import BadArray, SourceArray
from epistore.sources.containers.hdf5 import Group, open_hdf5
from epistore.sources.containers.json_lines import read_json
from epistore.sources.containers.npz import open_npy, open_npz
from epistore.sources.containers.pickles import unpickle
from epistore.sources.containers.pth import load_pth
from epistore.sources.conventions.columns import columns_from
from epistore.sources.conventions.step_table import Note

HDF5 = (".hdf5", ".h5", ".hdf")
PICKLES = (".pkl", ".pickle", ".pck", ".p")
_TORCH = (".pt", ".pth")
_ARROW = (".parquet", ".arrow", ".feather", ".csv", ".tsv", ".jsonl", ".ndjson")
SUFFIXES = (".npz", ".npy", *HDF5, *PICKLES, *_TORCH, *_ARROW, ".json")

_SCRATCH_IN_MEMORY = 2**25


class Values:
    """Dicts, lists and arrays as a group. A list's members are named by their positions."""

    def __init__(self, place: str, value: Any) -> None:
        self.place = place
        value = _unwrapped(value)
        self.is_list = isinstance(value, list)
        if not isinstance(value, dict | list | tuple):
            value = {"array": value}
        items = value.items() if isinstance(value, dict) else enumerate(value)
        self._members = {str(key): item for key, item in items}

    def names(self) -> list[str]:
        return list(self._members)

    def attrs(self) -> dict[str, Any]:
        return {}

    def member(self, name: str) -> "Values | None":
        """None for one that is no group."""
        value = _unwrapped(self._members[name])
        first = value[0] if isinstance(value, list | tuple) and value else None
        is_group = isinstance(value, dict | tuple) or isinstance(first, dict | tuple)
        return Values(f"{self.place}, {name}", value) if is_group else None

    def group(self, name: str) -> "Values":
        if (member := self.member(name)) is None:
            raise SourceError(
                f"{self.place}, {name}: expected a dict of arrays like the others. Mend it, or go "
                "on without it with --skip-bad."
            )
        return member

    def arrays(self) -> dict[str, SourceArray]:
        """Every array at any depth by its path. The items of a list are taken as rows."""
        value = list(self._members.values()) if self.is_list else self._members
        return dict(_leaves("", value, self.place))


AnyGroup = Group | Values


@contextmanager
def open_group(files: Sequence[File], note: Note) -> Iterator[AnyGroup]:
    """One file, or the `.npy` files of a folder."""
    file = files[0]
    with ExitStack() as stack:
        value: Any
        if file.suffix in HDF5 or file.suffix not in SUFFIXES:
            yield stack.enter_context(open_hdf5(file))
            return
        if file.suffix == ".npz":
            value = {key: each.value() for key, each in stack.enter_context(open_npz(file)).items()}
        elif len(files) > 1:
            values = (open_npy(each, stack).value() for each in files)
            value = dict(zip(npy_names(files), values, strict=True))
        elif file.suffix == ".npy":
            value = open_npy(file, stack).value()
            if isinstance(value, BadArray):
                raise SourceError(value.message)
        elif file.suffix in _ARROW:
            from epistore.sources.containers.arrow_tables import table_arrays

            scratch = stack.enter_context(SpooledTemporaryFile(_SCRATCH_IN_MEMORY))
            value = table_arrays(file, scratch, note)
        elif file.suffix == ".json":
            value = read_json(file)
        elif file.head(2) == b"PK" or b"\x8a\x0al\xfc\x9c" in file.head(32):  # torch's magic number
            value = load_pth(file)
        else:
            value = unpickle(file.read(), file)
        yield Values(str(file.path.parent if len(files) > 1 else file), value)


def npy_names(files: Sequence[File]) -> list[str]:
    """Without the words that all of them start with, as in `hopper_0_action.npy`."""
    stems = [file.path.stem for file in files]
    words = [re.split(r"(?<=[_.-])", stem) for stem in stems]
    columns = zip(*(each[:-1] for each in words), strict=False)
    shared = len(list(takewhile(lambda column: len(set(column)) == 1, columns)))
    return ["".join(each[shared:]) for each in words]


def _unwrapped(value: Any) -> Any:
    """An array of objects as what it was made from."""
    is_objects = isinstance(value, np.ndarray) and value.dtype.hasobject
    return value.tolist() if is_objects else value


def _leaves(path: str, value: Any, place: str) -> Iterator[tuple[str, SourceArray]]:
    value = _unwrapped(value)
    prefix = f"{path}/" if path else ""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _leaves(f"{prefix}{key}", item, place)
    elif isinstance(value, list | tuple):
        yield from _rows(path, value, place) if value else [(path, np.empty(0))]
    elif value is not None:
        is_array = hasattr(value, "shape") and not isinstance(value, np.generic)
        yield path, value if is_array else np.asarray(value)


def _rows(path: str, cells: Sequence[Any], place: str) -> Iterator[tuple[str, SourceArray]]:
    prefix = f"{path}/" if path else ""
    is_info = path.rpartition("/")[2] in ("info", "infos")  # its keys vary, so it stays JSON text
    if not is_info and all(isinstance(cell, dict) for cell in cells):
        for key in dict.fromkeys(key for cell in cells for key in cell):
            yield from _rows(f"{prefix}{key}", [cell.get(key) for cell in cells], place)
    elif not is_info and (gaps := [at for at, cell in enumerate(cells) if cell is None]):
        if len(gaps) < len(cells):
            message = f"{place}, {path}: row {gaps[0]} has no value. Fill it in."
            yield path, BadArray(message, (len(cells),))
    elif not path and all(type(cell) is tuple and len(cell) == len(cells[0]) for cell in cells):
        for position, parts in enumerate(zip(*cells, strict=True)):
            yield from _rows(str(position), parts, place)
    else:
        yield path or "array", columns_from("", cells, place, False, bool)[""]
