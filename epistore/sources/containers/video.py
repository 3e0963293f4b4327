"""The frames of a video file, decoded once and in order."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from epistore.core.errors import SourceError
from epistore.core.fields import Field
from epistore.core.images import MAX_PIXELS
from epistore.core.rows import Array, LazyRows
from epistore.io.file import File

if TYPE_CHECKING:
    from av import VideoFrame, VideoStream
    from av.container import InputContainer

# FFmpeg goes by content, and a playlist named .mp4 would have it open other files or URLs.
_CONTAINERS = "mov,matroska,avi"
_LONE_FRAME_SECONDS = 1e-3


def video_rows(file: File, length: int) -> LazyRows:
    """The first `length` frames of a video. The file is open only while they are read."""
    video = Video(file)
    rows = video.rows(range(length))

    def read() -> Iterator[Array]:
        with closing(video):
            yield from rows.blocks()

    return LazyRows(length, rows.field, read)


class Video:
    """A video whose frames are taken by position. Close it once its rows have been read.

    Frames are RGB uint8, except that grey or `depth` video of more than 8 bits keeps its codes,
    as one channel of uint16. Making one reads the file's packets, so skip an unwanted camera.
    """

    def __init__(self, file: File, depth: bool = False) -> None:
        self.file = file
        self._index = index = _read_index(file)
        self._keeps_codes = index.bits > 8 and (index.is_grey or (depth and index.is_planar_yuv))
        dtype, channels = (np.uint16, 1) if self._keeps_codes else (np.uint8, 3)
        self.field = Field(np.dtype(dtype), (index.height, index.width, channels))
        self.bits = index.bits if self._keeps_codes else 8
        self._decoder: Generator[VideoFrame, None, None] | None = None
        self._next = 0

    def __len__(self) -> int:
        return len(self._index.ticks)

    @property
    def times(self) -> Array:
        """Each frame's time in seconds after the first."""
        return self._index.times

    def nearest(self, seconds: Array) -> Array:
        """The position of the frame nearest to each time, or `len(self)` past the video's end."""
        times = self.times
        end = 2 * times[-1] - times[-2] if len(times) > 1 else _LONE_FRAME_SECONDS
        midpoints = (times + np.append(times[1:], end)) / 2
        return np.searchsorted(midpoints, seconds)

    def rows(self, positions: Sequence[int]) -> LazyRows:
        """The frames at ascending positions. Decoding goes on from where the last rows ended."""
        if positions and positions[-1] >= len(self):
            raise SourceError(
                f"{self.file}: it has {len(self)} frames, and the episode needs frames "
                f"{positions[0]} to {positions[-1]}. Fetch it again, or leave such episodes out "
                "with --skip-bad."
            )
        return LazyRows(len(positions), self.field, lambda: self._pictures(positions))

    def close(self) -> None:
        # Left to the garbage collector, a decoder's threads can hang a forked process.
        if self._decoder is not None:
            self._decoder.close()
            self._decoder = None

    def _pictures(self, positions: Iterable[int]) -> Iterator[Array]:
        from av.video.reformatter import VideoReformatter

        reformatter = VideoReformatter()  # a frame's own would set up its tables anew each time
        # Handing a frame to threads costs more than converting it.
        options: dict[str, Any] = {"threads": 1} if _av_version() >= 18 else {}
        for position in positions:
            frame = self._frame(position)
            if self._keeps_codes:
                yield _first_plane(frame)[None]
            else:
                yield reformatter.reformat(frame, format="rgb24", **options).to_ndarray()[None]

    def _frame(self, position: int) -> "VideoFrame":
        keyframe = self._index.keyframes[position]
        if self._decoder is None or not keyframe <= self._next <= position:
            self.close()
            self._decoder, self._next = _decode(self.file, self._index, position), position
        decoder, self._decoder = self._decoder, None  # one that fails is not used again
        frame = next(islice(decoder, position - self._next, None))
        self._decoder, self._next = decoder, position + 1
        return frame


@dataclass(frozen=True)
class _Index:
    """What the packets say of a video, before any is decoded. Arrays have one entry per frame."""

    ticks: Array
    times: Array
    keyframes: Array
    """The position of the keyframe at or before each frame."""
    height: int
    width: int
    bits: int
    is_grey: bool
    is_planar_yuv: bool


@lru_cache(maxsize=16)  # many runs of episodes may share one long file per camera
def _read_index(file: File) -> _Index:
    with _opened(file) as (container, stream):
        packets: list[tuple[int, bool]] = []
        for packet in container.demux(stream):
            if packet.is_corrupt:
                raise _damaged(file, f"it ends within frame {len(packets)}")
            if packet.pts is not None and not packet.is_discard:
                packets.append((packet.pts, packet.is_keyframe))
        codec = stream.codec_context
        pixels, tick = codec.format, stream.time_base
        if not packets or pixels is None or tick is None:
            raise _damaged(file, "it has no frames")
        if codec.height * codec.width > MAX_PIXELS:
            raise _damaged(file, f"it claims {codec.height}x{codec.width} pixels")
        ticks, is_key = np.array(sorted(packets)).T
        return _Index(
            ticks=ticks,
            times=(ticks - ticks[0]) * float(tick),
            keyframes=np.maximum.accumulate(np.arange(len(ticks)) * is_key),
            height=codec.height,
            width=codec.width,
            bits=pixels.components[0].bits,
            is_grey=pixels.name.startswith("gray") and pixels.components[0].bits <= 16,
            is_planar_yuv=pixels.name.startswith("yuv"),
        )


def _decode(file: File, index: _Index, start: int) -> Generator["VideoFrame", None, None]:
    """Every frame from `start` on. Asking for one that does not decode is an error."""
    # A seek can overshoot, and frames after a keyframe can refer to ones before it.
    nearest = index.keyframes[start]
    for keyframe in dict.fromkeys((nearest, index.keyframes[max(0, nearest - 1)], 0)):
        try:
            with closing(_decode_from(file, index, keyframe, start)) as frames:
                for frame in frames:
                    yield frame
                    start += 1
        except SourceError:
            if keyframe == 0:
                raise


def _decode_from(
    file: File, index: _Index, keyframe: int, start: int
) -> Generator["VideoFrame", None, None]:
    with _opened(file) as (container, stream):
        stream.codec_context.thread_type = "AUTO"
        stream.codec_context.options = {"err_detect": "explode"}  # do not paint over damage
        if keyframe:
            container.seek(int(index.ticks[keyframe]), stream=stream)
        position = start
        for frame in container.decode(stream):
            if position == start and frame.pts < index.ticks[start]:
                continue
            # A frame that the decoder passed over would shift all that follow.
            if frame.is_corrupt or frame.pts != index.ticks[position]:
                break
            yield frame
            position += 1
    raise _damaged(file, f"frame {position} does not decode")


@contextmanager
def _opened(file: File) -> Iterator[tuple["InputContainer", "VideoStream"]]:
    import av

    options: dict[str, Any] = {"container_options": {"format_whitelist": _CONTAINERS}}
    if _av_version() < 19:  # these fail on a title that is not UTF-8
        options["metadata_errors"] = "ignore"
    try:
        with (
            file.seekable() as content,
            av.open(
                str(content) if isinstance(content, Path) else content, "r", **options
            ) as container,
        ):
            if not container.streams.video:
                raise _damaged(file, "it has no video stream")
            yield container, container.streams.video[0]
    except av.FFmpegError as error:
        raise _damaged(file, str(error.strerror)) from error


def _av_version() -> int:
    import av

    return int(av.__version__.partition(".")[0])


def _first_plane(frame: "VideoFrame") -> Array:
    plane = frame.planes[0]
    codes = np.frombuffer(memoryview(plane), ">u2" if frame.format.is_big_endian else "<u2")
    padded = codes.reshape(frame.height, plane.line_size // 2)
    return padded[:, : frame.width, None].astype(np.uint16)


def _damaged(file: File, cause: str) -> SourceError:
    return SourceError(
        f"{file}: the video is cut off or corrupt ({cause}). Fetch it again, or leave its "
        "episodes out with --skip-bad."
    )
