"""Columns of video. The file's chunks are the clips, and then a directory with a line for each."""

from array import array
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self, cast, get_args

import numpy as np

from epistore.core.caching import cached_property
from epistore.core.clips import Clip, ClipError, VideoCodec
from epistore.core.errors import StoreError
from epistore.core.fields import Field
from epistore.core.resize import Resize
from epistore.core.rows import Array, Encoded, Rows
from epistore.core.video import EncodedVideo, decode
from epistore.format import disk, nodes
from epistore.format.array_file import ArrayFile, crc32c, data_file_name, index_bytes
from epistore.format.codecs import VIDEO
from epistore.format.column import Column, RowError, Run
from epistore.format.disk import Bytes

_CODECS: tuple[str, ...] = get_args(VideoCodec)
_LINE = np.dtype([(name, "<u8") for name in ("steps", "packets", "keyframes", "lead_in", "codec")])
_CRC_BYTES = 4


def parse_directory(stored: bytes, rows: int) -> Array:
    """The directory's line for each clip. Raises ValueError if it is damaged."""
    lines = np.frombuffer(stored[:-_CRC_BYTES], _LINE)
    is_whole = sum(lines["steps"].tolist()) == rows and lines["steps"].all()
    if stored != _directory_bytes(lines) or not is_whole or lines["codec"].max() >= len(_CODECS):
        raise ValueError("the directory of its clips is corrupt")
    return lines


def _directory_bytes(lines: Array) -> bytes:
    return lines.tobytes() + crc32c(lines.tobytes()).to_bytes(_CRC_BYTES, "little")


class VideoWriter:
    """Writes a column of video. A piece is one clip."""

    codec = VIDEO

    def __init__(self, folder: Path, field: Field) -> None:
        self.field = field
        self._folder = folder
        self._sizes = array("Q")
        self._lines: list[tuple[int, ...]] = []
        path = folder / data_file_name(field)
        disk.make_folder(path.parent)
        self._file = disk.NewFile(path)

    def write(self, piece: Bytes, crc: int = 0) -> int:
        try:
            clip = Clip(piece if isinstance(piece, bytes) else piece.data)
        except ClipError as error:
            raise StoreError(
                f"the video that was to be copied is damaged: {error}.{nodes.DAMAGE_REMEDY}"
            ) from error
        codec = _CODECS.index(clip.stream.codec)
        self._lines.append((len(clip), len(clip.orders), clip.keyframes, clip.lead_in, codec))
        self._sizes.append(len(piece))
        self._file.write(piece)
        return crc32c(piece, crc)

    def truncate(self, rows: int) -> None:
        kept = bisect_right(np.cumsum([line[0] for line in self._lines]), rows)
        del self._lines[kept:], self._sizes[kept:]
        self._file.truncate(sum(self._sizes))

    def finish(self, rows: int) -> None:
        directory = _directory_bytes(np.array(self._lines, _LINE))
        self._file.write(directory)
        self._file.write(index_bytes(np.array([*self._sizes, len(directory)], np.uint64)))
        self._file.finish()
        document = nodes.video_document(self.field, rows, len(self._lines))
        disk.write_file(self._folder / nodes.METADATA, nodes.encode(document))

    def abandon(self) -> None:
        self._file.abandon()


class VideoColumn(Column):
    """A column of clips. It keeps two numbers per clip in memory, and reads the rest on demand."""

    def __init__(self, file: ArrayFile) -> None:
        super().__init__(file, file.field, file.rows)

    @classmethod
    def read_runs(cls, runs: Sequence[Run]) -> None:
        cls.read_resized(runs, None)

    @classmethod
    def read_resized(cls, runs: Sequence[Run], resize: Resize | None) -> None:
        targets: dict[tuple[VideoColumn, int], dict[int, Array]] = defaultdict(dict)
        for run in runs:
            column, frames = cast(VideoColumn, run.column), iter(run.out[run.place :])
            for number, steps in column._overlaps(run.row, run.row + run.length):  # noqa: SLF001
                targets[column, number].update(zip(steps, frames, strict=False))
        for (column, number), outs in targets.items():
            with column._clip(number, min(outs)) as clip:  # noqa: SLF001
                for step, pixels in decode(clip, outs, column.field, resize):
                    outs[step][...] = pixels

    def stored_rows(self, start: int, stop: int) -> Rows:
        return _StoredVideo(self, range(start, stop))

    def clips(self, start: int, stop: int) -> Iterator[Clip]:
        """The rows `start:stop`, with their packets as they are."""
        for number, steps in self._overlaps(start, stop):
            with self._clip(number, steps.start) as clip:
                yield clip.between(steps.start, steps.stop)

    def frames(self, start: int, stop: int) -> Iterator[Array]:
        for number, steps in self._overlaps(start, stop):
            with self._clip(number, steps.start) as clip:
                yield from (pixels for _, pixels in decode(clip, steps, self.field))

    def loaded(self) -> Self:
        self.lead_in  # noqa: B018
        return super().loaded()

    def byte_range(self, start: int, stop: int) -> tuple[int, int]:
        first_rows = self._first_rows
        return self.file.chunk_range(
            bisect_right(first_rows, start) - 1, bisect_left(first_rows, stop)
        )

    def will_need(self, start: int, stop: int) -> None:
        """Have the disk start on the packets of these rows.

        A whole clip may be a hundred times as large.
        """
        for number, steps in self._overlaps(start, stop) if self.file.is_mapped else ():
            with suppress(RowError), self._clip(number, steps.start) as clip:
                shown = clip.shown[steps.start : steps.stop]
                first, last = clip.byte_range(clip.keyframe_for(shown[0]), max(shown))
                offset, _ = self.file.chunk_range(number, number + 1)
                self.file.will_need(offset + first, offset + last)

    def pieces(self, bounds: Sequence[int]) -> Iterator[tuple[int, Bytes]]:
        first, last = (bisect_left(self._first_rows, row) for row in (bounds[0], bounds[-1]))
        if not set(bounds) <= set(self._first_rows[first : last + 1]):
            raise nodes.damaged(self.file.path, "a clip spans two episodes")
        episodes = [bisect_right(bounds, row) - 1 for row in self._first_rows[first:last]]
        start, _ = self.file.chunk_range(first, last)
        ends = start + self.file.chunk_sizes(first, last).cumsum()
        return zip(episodes, self.file.slices([start, *ends.tolist()]), strict=True)

    def check(self) -> None:
        self.file.check()
        self._directory()

    @cached_property
    def lead_in(self) -> float:  # type: ignore[override]
        return float(self._directory()["lead_in"].sum() / self.rows)

    def describe(self) -> dict[str, Any]:
        lines = self._directory()
        return super().describe() | {
            "video_codecs": sorted(_CODECS[number] for number in set(lines["codec"].tolist())),
            "keyframe_distance": float(lines["packets"].sum() / max(1, lines["keyframes"].sum())),
        }

    def _directory(self) -> Array:
        stored = self.file.chunks_at(self.file.chunks - 1, self.file.chunks)
        try:
            lines = parse_directory(bytes(stored), self.rows)
        except ValueError as error:
            raise nodes.damaged(self.file.path, "the directory of its clips is corrupt") from error
        if len(lines) != self.file.chunks - 1:
            raise nodes.damaged(self.file.path, "the directory lists other clips than the index")
        return lines

    @cached_property
    def _first_rows(self) -> Sequence[int]:
        """The first row of each clip, and the end of the last."""
        return array("q", [0, *self._directory()["steps"].cumsum().tolist()])

    def _overlaps(self, start: int, stop: int) -> Iterator[tuple[int, range]]:
        """The clips that hold the rows `start:stop`, each with its own numbers for those rows."""
        first_rows = self._first_rows
        number = bisect_right(first_rows, start) - 1
        while start < stop:
            first, end = first_rows[number], min(stop, first_rows[number + 1])
            yield number, range(start - first, end - first)
            number, start = number + 1, end

    @contextmanager
    def _clip(self, number: int, step: int) -> Iterator[Clip]:
        """Open a clip. A failure within the block is blamed on its own step, or else on `step`."""
        first, end = self._first_rows[number : number + 2]
        try:
            clip = Clip(self.file.chunks_at(number, number + 1))
            if len(clip) != end - first:
                raise ClipError("the clip has other steps than the directory says")
            yield clip
        except (ClipError, IndexError) as error:
            row = first + max(step, getattr(error, "step", 0))
            raise RowError.of(self, row, error) from error


class _StoredVideo(EncodedVideo):
    def __init__(self, column: VideoColumn, rows: range) -> None:
        self._column, self._rows = column, rows

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def field(self) -> Field:
        return self._column.field

    @property
    def crf(self) -> int | None:
        return next(self.clips()).stream.crf

    def clips(self) -> Iterator[Clip]:
        return self._column.clips(self._rows.start, self._rows.stop)

    def frames(self) -> Iterator[Array]:
        return self._column.frames(self._rows.start, self._rows.stop)

    def between(self, start: int, stop: int) -> Encoded:
        return _StoredVideo(self._column, self._rows[start:stop])
