"""Which field each array of a replay buffer becomes."""

import re
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np

from epistore.core.errors import SourceError
from epistore.core.fields import Field
from epistore.core.rows import Rows, sliced_rows
from epistore.sources.containers.chunked import ChunkedArray
from epistore.sources.conventions.observations import Observation, classify, image_layout
from epistore.sources.conventions.pixels import as_uint8, uint8_rows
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
class ArrayField:
    array: ZarrArray
    target: Observation
    becomes_uint8: bool = False
    """Whether its floats are all whole numbers from 0 to 255, and are stored as uint8."""

    @property
    def name(self) -> str:
        return self.target.name

    @property
    def step_bytes(self) -> int:
        return self.array.step_bytes // (self.array.dtype.itemsize if self.becomes_uint8 else 1)

    def rows(self, opened: ChunkedArray, start: int, stop: int) -> Rows:
        if self.name == "rewards":
            return squeezed(opened[start:stop])
        if self.name in ("terminated", "truncated"):
            return as_flags(opened[start:stop], str(self.array))
        if opened.dtype.kind not in "biufc":  # text has to be in memory
            return self.target.rows(opened[start:stop])
        rows = sliced_rows(opened, start, stop)
        changed = f"{self.array}: it changed during the ingest. Run the ingest again."
        return self.target.rows(uint8_rows(rows, changed) if self.becomes_uint8 else rows)


def wanted_fields(
    arrays: Mapping[str, ZarrArray | SourceError], steps: int, request: Request
) -> list[ArrayField]:
    """The fields that are kept, checked against the number of steps."""
    fields: dict[str, ArrayField] = {}
    for key, array in arrays.items():
        if isinstance(array, SourceError):
            # Without its header, only the name can tell a camera.
            is_camera = image_layout(key, (8, 8)) is not None
            name = f"{'frames' if is_camera else 'observations'}/{_OBSERVATION_PREFIX.sub('', key)}"
            if request.wants(name := _unobserved_name(key) or name.removesuffix("/")):
                raise SourceError(f"{array} Or pass --drop {name}.") from array
            continue
        field = _field(key, array, steps, request)
        if field.name in fields:
            request.note(f"{key} is stored as extra/{key}, because {field.name} is taken")
            field = ArrayField(array, Observation(f"extra/{key}"))
        if request.wants(field.name):
            _check(field, steps, request)
        fields[field.name] = field
    return [field for field in fields.values() if request.wants(field.name)]


def _check(field: ArrayField, steps: int, request: Request) -> None:
    array = field.array
    array.decoders()
    if array.shape[0] < steps:
        raise SourceError(
            f"{array}: it has {array.shape[0]:,} rows, but the episodes end at row {steps:,}. "
            f"Fetch the buffer again, or pass --drop {field.name}."
        )
    if array.shape[0] > steps:
        request.note("rows after the last episode's end are left out: a recording broke off")
    if field.becomes_uint8:
        request.note(
            f"{field.name} is {array.dtype.name} holding only whole numbers from 0 to 255, "
            "so it is stored as uint8"
        )


def _unobserved_name(key: str) -> str | None:
    """The field of an array that is not an observation."""
    if action := _ACTION.fullmatch(key):
        return "actions" + (action[1] or "")
    return {"reward": "rewards"}.get(key, key) if _NOT_OBSERVED.fullmatch(key) else None


def _field(key: str, array: ZarrArray, steps: int, request: Request) -> ArrayField:
    if name := _unobserved_name(key):
        return ArrayField(array, Observation(name))
    name, shape = _OBSERVATION_PREFIX.sub("", key), array.shape[1:]
    as_it_is = Field(array.dtype, shape)
    if array.dtype.kind == "f" and len(shape) == 3 and image_layout(name, shape):
        camera = classify(name, Field(np.dtype(np.uint8), shape), lambda line: None)
        is_depth = classify(name, as_it_is, lambda line: None).layout is not None
        if not is_depth and _holds_pixels(array, steps, camera.name, request):
            camera = classify(name, Field(np.dtype(np.uint8), shape), request.note)
            return ArrayField(array, camera, becomes_uint8=True)
    return ArrayField(array, classify(name, as_it_is, request.note))


def _holds_pixels(array: ZarrArray, steps: int, camera: str, request: Request) -> bool:
    """Whether uint8 holds every value of a float array. All of it is read, since a sample could
    miss the one value that does not fit."""
    numbers = [number for number in sorted(array.chunks) if number * array.chunk_shape[0] < steps]
    peak = partial(_brightest, array, steps)
    if not numbers or (brightest := peak(numbers[0])) is None:
        return False
    if not request.wants(camera):
        return True
    if array.fills_absent and array.metadata.fill_value not in (None, *range(256)):
        return False
    with ThreadPoolExecutor(_CHECKING_THREADS) as pool:
        for value in pool.map(peak, numbers[1:]):
            if value is None:
                pool.shutdown(cancel_futures=True)
                return False
            brightest = max(brightest, value)
    return brightest > 1  # with only zeros and ones, it is a picture on the scale from 0 to 1


def _brightest(array: ZarrArray, steps: int, number: int) -> int | None:
    """The largest value in a chunk, or None if uint8 would change one."""
    try:
        values = array.decode(number)[: steps - number * array.chunk_shape[0]]
    except SourceError:
        return 0  # it fails again when its episodes are read, where they can be skipped
    brightest = 0
    for block in sliced_rows(values, 0, len(values)).blocks():
        if (pixels := as_uint8(block)) is None:
            return None
        brightest = max(brightest, int(pixels.max()))
    return brightest
