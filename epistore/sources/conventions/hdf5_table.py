"""An HDF5 file whose arrays hold all episodes end to end."""

from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from epistore.core.errors import SourceError, some_of
from epistore.core.rows import Array
from epistore.sources.containers.arrays import SourceArray
from epistore.sources.containers.hdf5 import Group, Hdf5Array, open_hdf5
from epistore.sources.conventions.series import as_attrs, split_by_length
from epistore.sources.conventions.step_table import Note, as_flags
from epistore.sources.conventions.units import UNIT_BYTES, each_episode
from epistore.sources.source import Request, SourceEpisode, Unit

Cut = Callable[[str, range], SourceEpisode]
"""Makes the episode at some rows, given its place."""


@dataclass(frozen=True, kw_only=True)
class TableUnit(Unit):
    """Some episodes of a table. Its arrays are opened once, and read ahead across episodes."""

    spans: tuple[tuple[int, int], ...]

    @abstractmethod
    def cutter(self, root: Group, request: Request) -> Cut: ...

    @classmethod
    def covering(
        cls,
        root: Group,
        arrays: Collection[SourceArray],
        starts: Array,
        stops: Array,
        **options: Any,
    ) -> list[Unit]:
        """Units for the episodes that are the rows `starts[i]:stops[i]`."""
        columns = [array for array in arrays if isinstance(array, Hdf5Array)]
        if not len(starts):
            return []
        step_bytes = sum(column.nbytes // max(1, column.shape[0]) for column in columns)
        # A chunk that lies across two units is decompressed by both, so a unit spans several.
        stride = max(columns, key=lambda column: column.nbytes).stride if columns else 1
        unit_rows = max(UNIT_BYTES // max(1, step_bytes), 4 * stride)
        lengths = stops - starts
        borders = np.flatnonzero(np.diff((np.cumsum(lengths) - lengths) // unit_rows)) + 1
        return [
            cls(
                name=f"{root.file}, from row {spans[0, 0]}",
                files=(root.file,),
                size=int(np.diff(spans).sum()) * step_bytes,
                episodes=len(spans),
                spans=tuple(map(tuple, spans.tolist())),
                **options,
            )
            for spans in np.split(np.column_stack([starts, stops]), borders)
        ]

    def read(self, request: Request) -> Iterator[SourceEpisode | SourceError]:
        with open_hdf5(self.files[0]) as root:
            cut = self.cutter(root, request)
            attrs = as_attrs(root.attrs(), request.note)

            def episode(span: tuple[int, int]) -> SourceEpisode:
                result = cut(f"{root.place}, rows {span[0]}:{span[1]}", range(*span))
                result.attrs = attrs | result.attrs
                return result

            yield from each_episode(episode, self.spans)


def table_arrays(
    root: Group, measure: str, required: Sequence[str], skip: tuple[str, ...], note: Note
) -> dict[str, SourceArray]:
    """The arrays that are fields. The one named `measure` says how many rows they have."""
    model = root.dataset(measure)
    if not model.shape:
        raise SourceError(f"{model.place}: it is one value, not one per step. Check --format.")
    steps, others = split_by_length(root.arrays(skip), model.shape[0], required)
    if others:
        note(f"left out, for not holding numbers or text per step: {some_of(others, 20)}")
    return steps


def flags_of(array: SourceArray, rows: range) -> Array:
    place = array.place if isinstance(array, Hdf5Array) else ""  # any other fails to be read
    return as_flags(array[rows.start : rows.stop], place)
