"""The arrays of a Zarr v2 group.

zarr-python would read an absent chunk as zeros, and would run a pickle that is named as a codec.
Here the chunks are files that have to exist, and only codecs that hold plain data are built.
"""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from epistore.core.errors import SourceError
from epistore.core.rows import Array
from epistore.io.file import File
from epistore.io.limits import MAX_RECORD_BYTES, check_expansion
from epistore.sources.containers.chunked import ChunkedArray
from epistore.sources.containers.json_lines import read_json

ENDS = "episode_ends"
_PLAIN_CODECS = frozenset(
    {"zstd", "lz4", "zlib", "gzip", "bz2", "lzma"}
    | {"delta", "shuffle", "fixedscaleoffset", "quantize", "bitround", "packbits", "vlen-utf8"}
    | {"crc32", "adler32", "fletcher32"}
)
_IMAGE_CODEC = re.compile(r"imagecodecs_(jpeg|jpeg2k|jpegls|jpegxl|jpegxr|png|webp|avif)")
_CHUNK_NAME = re.compile(r"[0-9]+([./][0-9]+)*")
_BLOSC_HEADER_BYTES = 16


class _ZarrHeader(msgspec.Struct, frozen=True):
    shape: tuple[Annotated[int, msgspec.Meta(ge=0)], ...]
    chunks: tuple[Annotated[int, msgspec.Meta(ge=1)], ...]
    dtype: str
    compressor: dict[str, Any] | None = None
    filters: list[dict[str, Any]] | None = None
    fill_value: Any = None
    order: Literal["C", "F"] = "C"
    dimension_separator: Literal[".", "/"] | None = None


@dataclass(frozen=True)
class ZarrArray:
    header: File
    metadata: _ZarrHeader
    chunks: dict[int, dict[tuple[int, ...], File]]
    """The files by their index along the rows, and then along the other axes."""
    fills_absent: bool

    def __str__(self) -> str:
        return str(self.header).removesuffix("/" + self.header.path.name)

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(self.metadata.dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.metadata.shape or (1,)

    @property
    def chunk_shape(self) -> tuple[int, ...]:
        return self.metadata.chunks or (1,)

    @property
    def step_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    @property
    def files(self) -> list[File]:
        return [self.header, *(file for row in self.chunks.values() for file in row.values())]

    @property
    def _or_skip(self) -> str:
        return "" if self.header.path.parent.name == ENDS else ", or go on with --skip-bad"

    def only_rows(self, start: int, stop: int) -> "ZarrArray":
        """The array without the chunks that these rows do not need, so that it pickles small."""
        numbers = range(start // self.chunk_shape[0], -(-stop // self.chunk_shape[0]))
        if len(numbers) > len(self.chunks):
            return self
        return replace(self, chunks={n: self.chunks[n] for n in numbers if n in self.chunks})

    def open(self) -> ChunkedArray:
        starts = range(0, self.shape[0], self.chunk_shape[0])
        return ChunkedArray(self.dtype, self.shape, starts, self.decode)

    def whole(self) -> Array:
        self._check_size(self.shape[0] * self.step_bytes)
        return self.open()[:]

    def decode(self, number: int) -> Array:
        """The rows that the chunks of this index along the first axis hold together."""
        rows, *sides = self.chunk_shape
        rows = min(rows, self.shape[0] - number * rows)
        self._check_size(rows * self.step_bytes)
        if self.chunk_shape[1:] == self.shape[1:]:
            return self._chunk(number, (0,) * len(sides))[:rows]
        values = np.empty((rows, *self.shape[1:]), self.dtype)
        grid = (range(-(-size // side)) for size, side in zip(self.shape[1:], sides, strict=True))
        for index in itertools.product(*grid):
            box = (slice(at * side, (at + 1) * side) for at, side in zip(index, sides, strict=True))
            target = values[(slice(None), *box)]
            target[...] = self._chunk(number, index)[tuple(map(slice, target.shape))]
        return values

    def _chunk(self, number: int, index: tuple[int, ...]) -> Array:
        size = math.prod(self.chunk_shape) * self.dtype.itemsize
        self._check_size(size)
        file = self.chunks.get(number, {}).get(index)
        if file is None:
            return self._absent((number, *index))
        check_expansion(file, file.size, size)
        decoders = self.decoders()
        data: Any = file.read()
        try:
            for decode in decoders:
                data = decode(data)
            data = np.ascontiguousarray(data) if isinstance(data, np.ndarray) else data
            values = np.asarray(data) if self.dtype.hasobject else np.frombuffer(data, self.dtype)
            return values.reshape(self.chunk_shape, order=self.metadata.order)
        except Exception as error:  # each codec has its own kinds
            raise SourceError(
                f"{file}: the chunk is cut off or corrupt ({error}). Fetch it again{self._or_skip}."
            ) from error

    def _absent(self, index: tuple[int, ...]) -> Array:
        if self.fills_absent:
            fill = self.metadata.fill_value or ("" if self.dtype.kind in "OSU" else 0)
            return np.full(self.chunk_shape, fill, self.dtype)
        name = (self.metadata.dimension_separator or ".").join(map(str, index))
        raise SourceError(
            f"{self}: the chunk {name} is missing. Copy the buffer again{self._or_skip}. If its "
            "writer left out chunks that hold only the fill value, as zarr 3 does, pass "
            "-o fill_missing=true."
        )

    def decoders(self) -> list[Callable[[Any], Any]]:
        """The functions that decode a chunk, in order. An unusable codec is an error."""
        configurations = [*(self.metadata.filters or ()), self.metadata.compressor]
        return [self._decoder(each) for each in reversed(configurations) if each is not None]

    def _decoder(self, configuration: dict[str, Any]) -> Any:
        import numcodecs

        name = str(configuration.get("id"))
        if name == "blosc":
            return _decode_blosc
        if name in _PLAIN_CODECS:
            with suppress(TypeError, ValueError):  # settings that this version does not know
                return numcodecs.get_codec(configuration).decode
        if image := _IMAGE_CODEC.fullmatch(name):
            try:
                import imagecodecs
            except ImportError:
                raise SourceError(
                    f"{self}: the codec {name} needs a package that is not installed. "
                    "Run `pip install 'epistore[imagecodecs]'`, or --drop the field."
                ) from None
            return getattr(imagecodecs, f"{image[1]}_decode")  # the settings are the encoder's
        raise SourceError(
            f"{self}: the codec {name!r} is unknown or could run code, so it is not used. "
            "Save the array with Blosc, or --drop the field."
        )

    def _check_size(self, size: int) -> None:
        if size > MAX_RECORD_BYTES:
            raise SourceError(
                f"{self}: {size:,} bytes would have to be in memory at once. "
                "Save it in chunks of fewer rows."
            )


def arrays_in(
    group: PurePosixPath, files: Iterable[File], fills_absent: bool
) -> dict[str, ZarrArray | SourceError]:
    """The arrays at any depth below a group, by their path. One may be an error, to be raised
    only if that array is needed."""
    names = {file: file.path.relative_to(group) for file in files}
    headers = {name.parent: file for file, name in names.items() if file.name == ".zarray"}
    chunks: dict[PurePosixPath, dict[int, dict[tuple[int, ...], File]]] = defaultdict(dict)
    arrays: dict[str, ZarrArray | SourceError] = {}
    for file, name in names.items():
        key = next((folder for folder in name.parents if folder in headers), None)
        if key is None and _CHUNK_NAME.fullmatch(file.name):
            arrays[re.sub(f"/{_CHUNK_NAME.pattern}$", "", str(name))] = SourceError(
                f"{file}: this is a chunk, but its array's .zarray file is missing. "
                "Copy the buffer again, with its hidden files."
            )
        elif key is not None and _CHUNK_NAME.fullmatch(index := str(name.relative_to(key))):
            row, *others = map(int, re.split("[./]", index))
            chunks[key].setdefault(row, {})[tuple(others)] = file
    for key, header in headers.items():
        try:
            arrays[str(key)] = ZarrArray(header, _read_metadata(header), chunks[key], fills_absent)
        except SourceError as error:
            arrays[str(key)] = error
    return arrays


def _read_metadata(header: File) -> _ZarrHeader:
    try:
        metadata = msgspec.convert(read_json(header), _ZarrHeader)
        np.dtype(metadata.dtype)
        if len(metadata.shape) != len(metadata.chunks):
            raise TypeError("shape and chunks differ in length")
    except (msgspec.ValidationError, TypeError) as error:
        raise SourceError(
            f"{header}: not the header of a plain Zarr v2 array ({error}). Fetch it again."
        ) from error
    return metadata


def _decode_blosc(data: bytes) -> Any:
    """Blosc goes by the length in its header, and would read past the end of a shorter buffer."""
    from numcodecs import blosc

    claimed = int.from_bytes(data[12:_BLOSC_HEADER_BYTES], "little")
    if len(data) < max(claimed, _BLOSC_HEADER_BYTES):
        raise ValueError(f"it has {len(data):,} of its {claimed:,} bytes")
    return blosc.decompress(data)
