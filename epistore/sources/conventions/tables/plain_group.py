"""Plain Python values as nested groups of arrays, like those of an HDF5 file."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from epistore.core.errors import SourceError
from epistore.core.rows import Array
from epistore.sources.containers.arrays import BadArray, SourceArray
from epistore.sources.containers.hdf5 import Hdf5Group
from epistore.sources.containers.pickled_values import UnknownGlobal
from epistore.sources.conventions.columns import columns_from


class PlainGroup:
    """Dicts, lists and arrays, with the methods of `Hdf5Group`. A list's members are named by their
    positions."""

    def __init__(self, place: str, value: Any, attrs: Mapping[str, Any] | None = None) -> None:
        self.place, self._attrs = place, dict(attrs or {})
        self.holds_trajectories = False
        """Set where a list's items are known to be episodes, and cannot be steps."""
        self._arrays: dict[str, SourceArray] | None = None
        value = _unwrapped(value)
        self.is_list = isinstance(value, list)
        if not isinstance(value, dict | list | tuple):
            value = {"array": value}
        items = value.items() if isinstance(value, dict) else enumerate(value)
        self._members = {str(key): item for key, item in items}

    def names(self) -> list[str]:
        return list(self._members)

    def attrs(self) -> dict[str, Any]:
        members = () if self.is_list else self._members.items()
        single = {key: item for key, item in members if type(item) in (str, int, float, bool)}
        return single | self._attrs

    def member(self, name: str) -> "PlainGroup | None":
        """The member as a group, or None if it is an array or a single value."""
        value = _unwrapped(self._members[name])
        first = value[0] if isinstance(value, list | tuple) and value else None
        is_group = isinstance(value, dict | tuple) or isinstance(first, dict | tuple)
        return PlainGroup(self._place_of(name), value) if is_group else None

    def group(self, name: str) -> "PlainGroup":
        if (member := self.member(name)) is None:
            raise SourceError(
                f"{self._place_of(name)}: expected a dict of arrays like the others. Mend it, or "
                "go on without it with --skip-bad."
            )
        return member

    def arrays(self) -> dict[str, SourceArray]:
        """Every array at any depth, by its path. The items of a list are taken as rows."""
        if self._arrays is None:
            value = list(self._members.values()) if self.is_list else self._members
            self._arrays = dict(_arrays_below("", value, self.place))
        return self._arrays

    def _place_of(self, name: str) -> str:
        return f"{self.place}, {'trajectory ' * self.holds_trajectories}{name}"


AnyGroup = Hdf5Group | PlainGroup


def _unwrapped(value: Any) -> Any:
    """A NumPy array of objects as the list or dict that was saved in it. Any other value stays."""
    is_objects = isinstance(value, np.ndarray) and value.dtype.hasobject
    return value.tolist() if is_objects else value


def _arrays_below(path: str, value: Any, place: str) -> Iterator[tuple[str, SourceArray]]:
    value = _unwrapped(value)
    prefix = f"{path}/" if path else ""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _arrays_below(f"{prefix}{key}", item, place)
    elif isinstance(value, list | tuple):
        yield from _columns(path, value, place) if value else [(path, np.empty(0))]
    elif isinstance(value, UnknownGlobal):
        yield path, BadArray(value.message)
    elif value is not None:
        is_array = hasattr(value, "shape") and not isinstance(value, np.generic)
        yield path, value if is_array else np.asarray(value)


def _columns(path: str, cells: Sequence[Any], place: str) -> Iterator[tuple[str, SourceArray]]:
    """The arrays, by path, of a list with one cell for each row. Cells that are dicts give an array
    for each of their keys."""
    prefix = f"{path}/" if path else ""
    is_info = path.rpartition("/")[2] in ("info", "infos")  # its keys vary, so it stays JSON text
    if not is_info and all(isinstance(cell, dict) for cell in cells):
        for key in dict.fromkeys(key for cell in cells for key in cell):
            yield from _columns(f"{prefix}{key}", [cell.get(key) for cell in cells], place)
    elif path and not is_info and all(map(_is_list_of_dicts, cells)):
        by_key = [{key: [each.get(key) for each in cell] for key in cell[0]} for cell in cells]
        yield from _columns(path, by_key, place)
    elif not is_info and (gaps := [at for at, cell in enumerate(cells) if cell is None]):
        if (filler := _filler(cells)) is not None:
            yield from _columns(path, [filler if cell is None else cell for cell in cells], place)
        elif len(gaps) < len(cells):
            message = f"{place}, {path}: row {gaps[0]} has no value. Fill it in."
            yield path, BadArray(message, (len(cells),))
    elif not path and all(
        type(cell) in (tuple, list) and len(cell) == len(cells[0]) for cell in cells
    ):
        for position, parts in enumerate(zip(*cells, strict=True)):
            yield from _columns(str(position), parts, place)
    else:
        try:
            column: SourceArray = columns_from("", cells, place, False, bool)[""]
        except SourceError as error:
            column = BadArray(str(error), (len(cells),))
        if column.dtype.hasobject and not is_info and (vectors := _with_nan(cells)) is not None:
            column = vectors
        yield path or "array", column


def _filler(cells: Sequence[Any]) -> Any:
    """What replaces None among these cells, as in a CSV file: "" among text, and NaN among floats.
    None if nothing can."""
    sample = next((cell for cell in cells if cell is not None), None)
    if isinstance(sample, str | dict):
        return type(sample)()
    with suppress(ValueError):  # lists of several lengths
        if (numbers := np.asarray(sample)).dtype.kind == "f":
            return np.full_like(numbers, np.nan)[()]
    return None


def _with_nan(cells: Sequence[Any]) -> Array | None:
    """Lists of numbers as a float array, with NaN for each None, which is how pandas writes NaN.
    None if the cells are anything else."""
    with suppress(ValueError):  # arrays of several shapes
        items = np.array(cells if isinstance(cells[0], list) else [], object)
        if {type(None), float} <= set(map(type, items.flat)) <= {type(None), float, int}:
            return items.astype(np.float64)
    return None


def _is_list_of_dicts(cell: object) -> bool:
    return isinstance(cell, list) and bool(cell) and all(isinstance(each, dict) for each in cell)
