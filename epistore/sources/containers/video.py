"""The frames of a video file, decoded once and in order."""

import math
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from epistore.core.colours import av_version, frame_pixels, video_field
from epistore.core.errors import SourceError
from epistore.core.images import MAX_PIXELS
from epistore.core.rows import Array, LazyRows
from epistore.io.file import File

if TYPE_CHECKING:
    from av import VideoFrame, VideoStream
    from av.container import InputContainer

# FFmpeg goes by content, and a playlist named .mp4 would have it open other files or URLs.
_CONTAINERS = "mov,matroska,avi"
_LONE_FRAME_SECONDS = 1e-3
_MARGIN_SECONDS = 1.0
# No codec stores a frame further than this from its place in the order of display.
_MAX_REORDERED_FRAMES = 32


class Video:
    """The frames from `start` to `stop` seconds, by position. Close it once they have been read.

    Making one reads the packets of that span and a little around it, so position 0 may lie before
    `start`. The container's own index would not do: it lacks the order of display.
    """

    def __init__(
        self, file: File, is_depth: bool = False, start: float = 0, stop: float = math.inf
    ) -> None:
        self.file = file
        with self._opened() as (container, stream):
            packets = list(islice(self._packets(container, stream), _MAX_REORDERED_FRAMES))
            codec, pixels = stream.codec_context, stream.codec_context.format
            if not packets or pixels is None or stream.time_base is None:
                raise self._damaged("it has no frames")
            if codec.height * codec.width > MAX_PIXELS:
                raise self._damaged(f"it claims {codec.height}x{codec.width} pixels")
            first_tick, tick_seconds = min(packets)[0], float(stream.time_base)
            self.field = video_field(pixels, codec.height, codec.width, is_depth)
            self.bits = pixels.components[0].bits if self.field.dtype == np.uint16 else 8
            start, stop = (first_tick + seconds / tick_seconds for seconds in (start, stop))
            margin = _MARGIN_SECONDS / tick_seconds
            if first_tick + margin < start < 2**62:
                container.seek(int(start - margin), stream=stream)
                packets = []
            packets += self._packets(container, stream, stop + margin)
        if not packets or packets[0][0] > max(start, first_tick + margin):  # the seek overshot
            with self._opened() as (container, stream):
                packets = list(self._packets(container, stream, stop + margin))
        self._ticks, is_key = np.array(sorted(packets)).T
        self._keyframes = np.maximum.accumulate(np.arange(len(packets)) * is_key)
        """The position of the keyframe at or before each frame."""
        self.times: Array = (self._ticks - first_tick) * tick_seconds
        """Each frame's time in seconds after the first frame of the file."""
        self._decoder: Generator[VideoFrame, None, None] | None = None
        self._next = 0

    def __len__(self) -> int:
        return len(self.times)

    def nearest(self, seconds: Array) -> Array:
        """The position of the frame nearest to each time, or `len(self)` past the last one."""
        times = self.times
        end = 2 * times[-1] - times[-2] if len(times) > 1 else times[0] + _LONE_FRAME_SECONDS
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

    def _packets(
        self, container: "InputContainer", stream: "VideoStream", stop: float = math.inf
    ) -> Iterator[tuple[int, bool]]:
        """Each frame's tick and whether it is a keyframe, until all up to `stop` have come."""
        for packet in container.demux(stream):
            if packet.is_corrupt:
                raise self._damaged("it ends within a frame")
            if packet.pts is not None and not packet.is_discard:
                yield packet.pts, packet.is_keyframe
            if packet.dts is not None and packet.dts > stop:
                return

    def _pictures(self, positions: Iterable[int]) -> Iterator[Array]:
        from av.video.reformatter import VideoReformatter

        reformatter = VideoReformatter()
        for position in positions:
            if self._decoder is None or not self._keyframes[position] <= self._next <= position:
                self.close()
                self._decoder, self._next = self._decode(position), position
            decoder, self._decoder = self._decoder, None  # one that fails is not used again
            frame = next(islice(decoder, position - self._next, None))
            self._decoder, self._next = decoder, position + 1
            yield frame_pixels(frame, self.field, reformatter)[None]

    def _decode(self, position: int) -> Generator["VideoFrame", None, None]:
        """Every frame from `position` on. Asking for one that does not decode is an error."""
        # A seek can overshoot, and frames after a keyframe can refer to ones before it. So the
        # keyframe before is tried next, and then the start of the file.
        nearest = self._keyframes[position]
        keyframes = dict.fromkeys((nearest, self._keyframes[max(0, nearest - 1)]))
        for tick in [*(int(self._ticks[each]) for each in keyframes if self.times[each]), None]:
            try:
                with self._opened(tick) as (container, stream):
                    first = position
                    for frame in container.decode(stream):
                        if position == first and frame.pts < self._ticks[first]:
                            continue
                        # A frame that the decoder passed over would shift all that follow.
                        if frame.is_corrupt or frame.pts != self._ticks[position]:
                            break
                        yield frame
                        position += 1
                raise self._damaged(f"the frame at {self.times[position]:.3f} s does not decode")
            except SourceError:
                if tick is None:
                    raise

    @contextmanager
    def _opened(self, tick: int | None = None) -> Iterator[tuple["InputContainer", "VideoStream"]]:
        """The file at its start, or at the keyframe before a tick of its clock."""
        import av

        options: dict[str, Any] = {"container_options": {"format_whitelist": _CONTAINERS}}
        if av_version() < 19:  # these fail on a title that is not UTF-8
            options["metadata_errors"] = "ignore"
        try:
            with (
                self.file.seekable() as content,
                av.open(
                    str(content) if isinstance(content, Path) else content, "r", **options
                ) as container,
            ):
                if not container.streams.video:
                    raise self._damaged("it has no video stream")
                stream = container.streams.video[0]
                stream.codec_context.thread_type = "AUTO"
                stream.codec_context.options = {"err_detect": "explode"}  # never hide damage
                if tick is not None:
                    container.seek(tick, stream=stream)
                yield container, stream
        except av.FFmpegError as error:
            raise self._damaged(str(error.strerror)) from error

    def _damaged(self, cause: str) -> SourceError:
        return SourceError(
            f"{self.file}: the video is cut off or corrupt ({cause}). Fetch it again, or leave "
            "its episodes out with --skip-bad."
        )
