"""The parts of a column that lie apart from its table: compressed, text, or without a mapping."""

from collections.abc import Sequence, Set
from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from epistore.core.fields import Field
from epistore.core.rows import Array, object_rows
from epistore.format.array_file import ArrayFile
from epistore.format.cells import Cells, empty_cell
from epistore.format.codecs import RAW
from epistore.reading.mapping import Region, may_map
from epistore.reading.prefetch import prefetch

# Joining chunks has a fixed cost of about this many calls for one frame.
_MIN_JOINED_FRAMES = 6


class _Run(NamedTuple):
    """Consecutive rows of a part that go to consecutive places of a batch."""

    part: int
    row: int
    place: int
    """Slots are counted through all windows."""
    length: int


class Apart:
    def __init__(self, field: Field, rows: Sequence[int]) -> None:
        self._field = field
        self._first_rows = np.cumsum([0, *rows]) + np.arange(len(rows) + 1)  # with a gap each
        self._shards: dict[int, ArrayFile | Cells] = {}
        self._maps: dict[int, _MappedChunks] = {}

    @property
    def parts(self) -> Set[int]:
        """Those that are open."""
        return self._shards.keys()

    def open(self, part: int, shard: ArrayFile | Cells) -> None:
        if isinstance(shard, ArrayFile) and shard.codec is not RAW and may_map():
            with suppress(OSError):
                self._maps[part] = _MappedChunks(shard)
        self._shards[part] = shard

    def gather(
        self, parts: Array, rows: Array, real: Array, out: Array, at: Array, is_cold: bool
    ) -> None:
        """As `Column.gather`. A row that is wanted again, as by edge padding, is decoded once."""
        if not real.all():
            windows, slots = np.nonzero(~real)
            is_array = self._field.kind == "array"
            out[at[windows], slots] = 0 if is_array else object_rows([empty_cell(self._field)])
        windows, slots = np.nonzero(real)
        if not len(windows):
            return
        width = out.shape[1]
        parts, places = parts[windows], at[windows] * width + slots
        numbers = self._first_rows[parts] + rows[real]
        _, first, inverse = np.unique(numbers, return_index=True, return_inverse=True)
        new = np.sort(first)
        runs = self._runs(parts[new], numbers[new], places[new])
        if is_cold:
            for run in runs:
                if run.part in self._maps:
                    self._maps[run.part].prefetch(run.row, run.length)
        for adjacent in _adjacent(runs):
            if not self._decode_joined(adjacent, out):
                self._read_singly(adjacent, out)
        if len(new) < len(places):
            for place, origin in zip(places.tolist(), places[first[inverse]].tolist(), strict=True):
                if place != origin:
                    out[divmod(place, width)] = out[divmod(origin, width)]

    def _runs(self, parts: Array, numbers: Array, places: Array) -> list[_Run]:
        breaks = (numbers[1:] - numbers[:-1] != 1) | (places[1:] - places[:-1] != 1)
        bounds = np.flatnonzero(np.concatenate([[True], breaks, [True]]))
        starts = bounds[:-1]
        rows = numbers[starts] - self._first_rows[parts[starts]]
        columns = parts[starts], rows, places[starts], bounds[1:] - starts
        return list(map(_Run._make, zip(*(column.tolist() for column in columns), strict=True)))

    def _decode_joined(self, runs: list[_Run], out: Array) -> bool:
        start, stop = runs[0].place, runs[-1].place + runs[-1].length
        if stop - start < _MIN_JOINED_FRAMES or not out.flags.c_contiguous:
            return False
        maps = self._maps
        codecs = {maps[part].codec if part in maps else RAW for part in {r.part for r in runs}}
        if len(codecs) > 1 or (decode := codecs.pop().decode_joined) is None:
            return False
        pieces = [maps[part].chunks(row, length) for part, row, _, length in runs]
        sizes = [maps[part].sizes[row : row + length] for part, row, _, length in runs]
        frames = out.reshape(-1, *out.shape[2:])[start:stop]
        return decode(pieces, np.concatenate(sizes), frames)

    def _read_singly(self, runs: list[_Run], out: Array) -> None:
        for run in runs:
            reader = self._maps.get(run.part) or self._shards[run.part]
            for step in range(run.length):
                window, slot = divmod(run.place + step, out.shape[1])
                reader.read_into(run.row + step, out[window, slot : slot + 1])


def _adjacent(runs: list[_Run]) -> list[list[_Run]]:
    """The runs in groups that each fill one stretch of the batch."""
    groups = [runs[:1]]
    for before, run in pairwise(runs):
        if run.place != before.place + before.length:
            groups.append([])
        groups[-1].append(run)
    return groups


class _MappedChunks:
    """A compressed shard, decoded straight from its map."""

    def __init__(self, shard: ArrayFile) -> None:
        shard.check_index()
        self.codec = shard.codec
        self._shard = shard
        self._region = Region(shard.size)
        with shard.open() as fd:
            self._region.place(0, fd, shard.size)
        index = self._region.bytes[shard.index_start :][: 16 * shard.chunks]
        self.sizes: Array = index.view("<i8")[1::2]
        # A memoryview is indexed and sliced several times as fast as an array.
        self._bytes, self._index = self._region.bytes.data, index.data.cast("q")

    def chunks(self, row: int, count: int) -> memoryview:
        return self._bytes[self._index[2 * row] : self._end(row + count - 1)]

    def prefetch(self, row: int, count: int) -> None:
        start = self._index[2 * row]
        prefetch(self._region, start, self._end(row + count - 1) - start)

    def read_into(self, row: int, out: Array) -> None:
        self._shard.decode_into(self._region.bytes[self._index[2 * row] : self._end(row)], row, out)

    def _end(self, row: int) -> int:
        return self._index[2 * row] + self._index[2 * row + 1]
