"""Which field each array of a replay buffer becomes."""

import re
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

import numpy as np

from epistore.core.errors import SourceError
from epistore.core.fields import Field
from epistore.core.rows import Array, LazyRows, Rows, sliced_rows
from epistore.sources.containers.chunked import ChunkedArray, rows_between
from epistore.sources.conventions.observations import Observation, classify, image_layout
from epistore.sources.conventions.step_table import as_flags, squeezed
from epistore.sources.formats.replay_buffer.arrays import ZarrArray
from epistore.sources.source import Request

_ACTION = re.compile(r"actions?(/.*)?")
_OBSERVATION_PREFIX = re.compile(r"^(obs|observations?)(/|$)")
_NOT_OBSERVED = re.compile(
    r"timestamps?|stage|dones?|success|terminals?|terminated|truncated|rewards?|next_.*|"
    r"(.*_)?actions?(_.*)?"
)
_CHECKING_THREADS = 4


@dataclass(frozen=True)
class Column:
    array: ZarrArray
    target: Observation
    narrows: bool = False
    """Whether its floats are all whole numbers from 0 to 255, and are stored as uint8."""

    @property
    def name(self) -> str:
        return self.target.name

    @property
    def step_bytes(self) -> int:
        return self.array.step_bytes // (self.array.dtype.itemsize if self.narrows else 1)

    def only_rows(self, start: int, stop: int) -> "Column":
        return replace(self, array=self.array.only_rows(start, stop))

    def rows(self, opened: ChunkedArray, start: int, stop: int) -> Rows:
        if self.name == "rewards":
            return squeezed(opened[start:stop])
        if self.name in ("terminated", "truncated"):
            return as_flags(opened[start:stop], str(self.array))
        if not self.narrows:
            return self.target.rows(rows_between(opened, start, stop))

        def read() -> Iterator[Array]:
            return (block.astype(np.uint8) for block in sliced_rows(opened, start, stop).blocks())

        field = Field(np.dtype(np.uint8), opened.shape[1:])
        return self.target.rows(LazyRows(stop - start, field, read))


def columns_of(arrays: Mapping[str, ZarrArray], steps: int, request: Request) -> list[Column]:
    """A column for each array, with the wanted ones checked."""
    columns: dict[str, Column] = {}
    for key, array in arrays.items():
        column = _column(key, array, steps, request)
        if column.name in columns:
            request.note(f"{key} is stored as extra/{key}, because {column.name} is taken")
            column = Column(array, Observation(f"extra/{key}"))
        if request.wants(column.name):
            _check(column, steps, request)
        columns[column.name] = column
    return list(columns.values())


def _check(column: Column, steps: int, request: Request) -> None:
    array = column.array
    array.check_codecs()
    if array.shape[0] < steps:
        raise SourceError(
            f"{array}: it has {array.shape[0]:,} rows, but the episodes end at row {steps:,}. "
            f"Fetch the buffer again, or pass --drop {column.name}."
        )
    if array.shape[0] > steps:
        request.note("rows after the last episode's end are left out: a recording broke off")
    if column.narrows:
        request.note(
            f"{column.name} is {array.dtype.name} holding only whole numbers from 0 to 255, "
            "so it is stored as uint8"
        )


def _column(key: str, array: ZarrArray, steps: int, request: Request) -> Column:
    if action := _ACTION.fullmatch(key):
        return Column(array, Observation("actions" + (action[1] or "")))
    if _NOT_OBSERVED.fullmatch(key):
        return Column(array, Observation("rewards" if key == "reward" else key))
    name, shape = _OBSERVATION_PREFIX.sub("", key), array.shape[1:]
    as_it_is = Field(array.dtype, shape)
    if array.dtype.kind == "f" and len(shape) == 3 and image_layout(name, shape):
        camera = classify(name, Field(np.dtype(np.uint8), shape), lambda line: None)
        is_depth = classify(name, as_it_is, lambda line: None).layout is not None
        if not is_depth and _holds_pixels(array, steps, camera.name, request):
            camera = classify(name, Field(np.dtype(np.uint8), shape), request.note)
            return Column(array, camera, narrows=True)
    return Column(array, classify(name, as_it_is, request.note))


def _holds_pixels(array: ZarrArray, steps: int, camera: str, request: Request) -> bool:
    """Whether uint8 holds every value. This costs a pass, as a sample could miss the odd one."""
    numbers = [number for number in sorted(array.chunks) if number * array.chunk_shape[0] < steps]
    peak = partial(_brightest, array, steps)
    if not numbers or (brightest := peak(numbers[0])) is None:
        return False
    if not request.wants(camera):
        return True
    if array.fills_absent and array.metadata.fill_value not in (None, *range(256)):
        return False
    remaining = iter(numbers[1:])
    with ThreadPoolExecutor(_CHECKING_THREADS) as pool:
        while batch := list(islice(remaining, _CHECKING_THREADS)):
            for value in pool.map(peak, batch):
                if value is None:
                    return False
                brightest = max(brightest, value)
    return brightest > 1  # only zeros and ones: a picture on the scale from 0 to 1


def _brightest(array: ZarrArray, steps: int, number: int) -> int | None:
    """The largest value in a chunk, or None if uint8 would change one."""
    try:
        values = array.decode(number)[: steps - number * array.chunk_shape[0]]
    except SourceError:
        return 0  # it fails again when its episodes are read, where they can be skipped
    brightest = 0
    for block in sliced_rows(values, 0, len(values)).blocks():
        with np.errstate(invalid="ignore"):
            pixels = block.astype(np.uint8)
        if not np.array_equal(pixels, block):
            return None
        brightest = max(brightest, int(pixels.max()))
    return brightest
