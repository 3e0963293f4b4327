"""Episodes of an HDF5 file whose format states what each array is, so that nothing is guessed."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from statistics import mode
from typing import Any

import numpy as np

from epistore.core.errors import SourceError
from epistore.core.fields import in_group
from epistore.core.rows import Array
from epistore.sources.containers.arrays import BadArray, SourceArray
from epistore.sources.containers.hdf5 import Hdf5Array, Hdf5Group, open_hdf5
from epistore.sources.conventions.series import Series, as_attrs
from epistore.sources.conventions.units import UNIT_BYTES, each_episode, split_for_units
from epistore.sources.source import Note, Request, SourceEpisode, Unit

ReadEpisode = Callable[[Any], SourceEpisode]
"""Reads the episode of one of a unit's `keys`."""
OpenReader = Callable[[Hdf5Group, Request], ReadEpisode]
"""Prepares an open file for reading its episodes. It is pickled with the unit."""
CutEpisode = Callable[[str, range], SourceEpisode]
"""Makes an episode from its place and its rows."""
OpenCutter = Callable[[Hdf5Group, Request], CutEpisode]
"""Like `OpenReader`, for a file whose episodes lie end to end."""


@dataclass(frozen=True, kw_only=True)
class Hdf5Unit(Unit):
    reader: OpenReader
    keys: Sequence[Any]
    """What the reader finds each episode by, such as the name of its group."""

    def read(self, request: Request) -> Iterator[SourceEpisode | SourceError]:
        with open_hdf5(self.files[0]) as root:
            yield from each_episode(self.reader(root, request), self.keys)


def episode_units(
    root: Hdf5Group, keys: Mapping[str, Any], episode_bytes: int, reader: OpenReader, **more: Any
) -> list[Unit]:
    """Units for a file whose episodes are of about one size. `keys` has each episode's key, under
    the name that a unit gets if it starts with that episode."""
    return [
        Hdf5Unit(
            name=f"{root.file}, {run[0]}",
            files=(root.file,),
            size=episode_bytes * len(run),
            episodes=len(run),
            reader=reader,
            keys=[keys[name] for name in run],
            **more,
        )
        for run in split_for_units(list(keys), episode_bytes)
    ]


def row_units(
    root: Hdf5Group,
    arrays: Collection[SourceArray],
    starts: Array,
    stops: Array,
    cutter: OpenCutter,
) -> list[Unit]:
    """Units for a file whose episodes lie end to end, in the rows `starts[i]:stops[i]` of these
    arrays."""
    step_bytes, runs = episode_runs(arrays, stops - starts)
    rows = np.column_stack([starts, stops])
    return [
        Hdf5Unit(
            name=f"{root.file}, from row {spans[0, 0]}",
            files=(root.file,),
            size=int(np.diff(spans).sum()) * step_bytes,
            episodes=len(spans),
            reader=partial(_rows_reader, cutter),
            keys=spans.tolist(),
        )
        for spans in (rows[run.start : run.stop] for run in runs)
    ]


def episode_runs(arrays: Iterable[SourceArray], lengths: Array) -> tuple[int, list[range]]:
    """The bytes of a step, and the episodes of each unit."""
    columns = [array for array in arrays if isinstance(array, Hdf5Array)]
    step_bytes = sum(column.nbytes // max(1, column.shape[0]) for column in columns)
    # A chunk that lies across two units is decompressed by both, so a unit spans several.
    stride = max(columns, key=lambda column: column.nbytes).stride if columns else 1
    unit_rows = max(UNIT_BYTES // max(1, step_bytes), 4 * stride)
    firsts = np.flatnonzero(np.diff((np.cumsum(lengths) - lengths) // unit_rows, prepend=-1))
    return step_bytes, [range(*pair) for pair in pairwise([*firsts.tolist(), len(lengths)])]


def _rows_reader(cutter: OpenCutter, root: Hdf5Group, request: Request) -> ReadEpisode:
    cut, attrs = cutter(root, request), as_attrs(root.attrs(), request.note)

    def episode(span: list[int]) -> SourceEpisode:
        result = cut(f"{root.place}, rows {span[0]}:{span[1]}", range(*span))
        result.attrs = attrs | result.attrs
        return result

    return episode


def episode_fields(
    arrays: Mapping[str, Hdf5Array | BadArray],
    required: Sequence[str],
    named: Callable[[str, SourceArray, Note], Series],
    request: Request,
    length: int | None = None,
) -> tuple[int, dict[str, Series], dict[str, Hdf5Array]]:
    """Sorts an episode's arrays. Returns its number of steps, the arrays that are fields, and the
    others.

    Every array in the groups `required` is a field, and a `BadArray` if it has the wrong length.
    Unless `length` is given, it is the one that most of those have, not counting dropped ones.
    `named` gives an array its name in the store.
    """
    if length is None:
        usual = [path for group in required for path in arrays if in_group(path, group)] or arrays
        sound = [p for p in usual if arrays[p].shape and not isinstance(arrays[p], BadArray)]
        sound = [path for path in sound if not path.startswith("next_")]  # they are named later
        kept = [p for p in sound if request.wants(named(p, arrays[p], request.note).name)]
        length = mode(arrays[path].shape[0] for path in kept or sound) if sound else 0
    fields: dict[str, SourceArray] = {}
    others = {}
    for path, array in arrays.items():
        if isinstance(array, BadArray):
            fields[path] = replace(array, shape=(length,))
        elif array.holds_steps and array.shape[0] == length:
            fields[path] = array
        elif path in required or (array.shape and any(in_group(path, g) for g in required)):
            message = (
                f"{array.place}: expected {length} rows of numbers or text, found "
                f"{array.dtype}{list(array.shape)}. Record it again, or go on without it "
                "with --skip-bad."
            )
            fields[path] = BadArray(message, (length, *array.shape[1:]), array.dtype)
        else:
            others[path] = array
    return (
        length,
        {path: named(path, fields[path], request.note) for path in fields},
        others,
    )
