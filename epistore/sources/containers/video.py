"""The frames of a video file, decoded once and in order, or kept as their packets."""

import math
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from epistore.core.clips import Clip, ClipError, Stream
from epistore.core.colours import DepthScale, av_version, frame_pixels, video_field
from epistore.core.errors import SourceError
from epistore.core.fields import Field
from epistore.core.images import MAX_PIXELS
from epistore.core.orientation import UPRIGHT, Orientation
from epistore.core.rows import Array, identical
from epistore.core.video import EncodedVideo, decode
from epistore.io.file import File
from epistore.sources.containers.video_packets import CannotKeepError, ClipPlan, PacketTable
from epistore.sources.containers.video_rows import VideoRows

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
            table = PacketTable(stream)
            packets = list(islice(self._scan(container, stream, table), _MAX_REORDERED_FRAMES))
            codec, pixels = stream.codec_context, stream.codec_context.format
            if not packets or pixels is None or stream.time_base is None:
                raise self._damaged("it has no frames")
            if codec.height * codec.width > MAX_PIXELS:
                raise self._damaged(f"it claims {codec.height}x{codec.width} pixels")
            tick_seconds = float(stream.time_base)
            self._orientation, first_tick = self._orientation_and_first_tick(packets)
            sides = self._orientation.sides(codec.height, codec.width)
            self.field = video_field(pixels, *sides, is_depth)
            self.bits = pixels.components[0].bits if self.field.dtype == np.uint16 else 8
            self._has_decoding_times = (
                container.format.name == "avi" and codec.has_b_frames and codec.name != "mpeg4"
            )
            """AVI has no times of display, and FFmpeg works them out only for MPEG-4."""
            if self._has_decoding_times:  # so frames can only be counted from the file's start
                start, stop = 0, math.inf
            start, stop = (first_tick + seconds / tick_seconds for seconds in (start, stop))
            margin = _MARGIN_SECONDS / tick_seconds
            if first_tick + margin < start < 2**62:
                container.seek(int(start - margin), stream=stream)
                packets, table = [], PacketTable(stream)
            packets += self._scan(container, stream, table, stop + margin)
        if not packets or packets[0][0] > max(start, first_tick + margin):  # the seek overshot
            with self._opened() as (container, stream):
                table = PacketTable(stream)
                packets = list(self._scan(container, stream, table, stop + margin))
        self._table = table
        self._ticks, is_key = np.array(sorted(p for p in packets if p[0] >= first_tick)).T
        is_key *= not self._has_decoding_times
        self._keyframes = np.maximum.accumulate(np.arange(len(is_key)) * is_key)
        """The position of the keyframe at or before each frame."""
        self.times: Array = (self._ticks - first_tick) * tick_seconds
        """Each frame's time in seconds after the first frame of the file."""
        self._decoder: Generator[VideoFrame, None, None] | None = None
        self._next = 0
        self._demuxer: Generator[bytes, None, None] | None = None
        self._next_packet = 0
        self._verified_streams: set[Stream] = set()

    def __len__(self) -> int:
        return len(self.times)

    def nearest(self, seconds: Array) -> Array:
        """The position of the frame nearest to each time, or `len(self)` past the last one."""
        times = self.times
        end = 2 * times[-1] - times[-2] if len(times) > 1 else times[0] + _LONE_FRAME_SECONDS
        midpoints = (times + np.append(times[1:], end)) / 2
        return np.searchsorted(midpoints, seconds)

    def rows(self, positions: Sequence[int], depth: DepthScale | None = None) -> EncodedVideo:
        """The frames at ascending positions. Decoding goes on from where the last rows ended."""
        if positions and positions[-1] >= len(self):
            raise SourceError(
                f"{self.file}: it has {len(self)} frames, and the episode needs frames "
                f"{positions[0]} to {positions[-1]}. Fetch it again, or leave such episodes out "
                "with --skip-bad."
            )
        field = self.field if depth is None else Field(np.dtype(np.float32), self.field.shape)
        pictures, clips = partial(self.pictures, depth=depth), partial(self.clips, depth=depth)
        return VideoRows(np.array(positions, np.int64), field, pictures, clips, str(self.file))

    def pictures(self, positions: Iterable[int], depth: DepthScale | None) -> Iterator[Array]:
        """The pixels of the frames at these positions. With `depth` they are in metres."""
        from av.video.reformatter import VideoReformatter

        reformatter = VideoReformatter()
        for position in positions:
            if self._decoder is None or not self._keyframes[position] <= self._next <= position:
                self._close_decoder()
                self._decoder, self._next = self._decode(position), position
            decoder, self._decoder = self._decoder, None  # one that fails is not used again
            frame = next(islice(decoder, position - self._next, None))
            self._decoder, self._next = decoder, position + 1
            pixels = self._orientation.apply(frame_pixels(frame, self.field, reformatter))
            yield pixels if depth is None else depth.metres(pixels)

    def clips(self, positions: Array, depth: DepthScale | None) -> Iterator[Clip]:
        """The frames at these positions as their packets. Raises `CannotKeepError` at once, or not
        at all."""
        plans = self._table.plan(self._ticks[positions], depth, self._orientation)
        clips = map(self._clip, plans)
        first = next(clips)
        if first.stream not in self._verified_streams:
            # The file may give a decoder settings that a clip lacks, so one frame is decoded both
            # ways and compared.
            [expected] = self.pictures(positions[:1], depth)
            self._close_decoder()
            try:
                [(_, found)] = decode(first, [0], Field(expected.dtype, self.field.shape))
            except ClipError as error:
                raise CannotKeepError(f"its packets do not decode alone ({error})") from error
            if not identical(found, expected):
                raise CannotKeepError("its packets alone decode to other pixels")
            self._verified_streams.add(first.stream)
        return chain([first], clips)

    def close(self) -> None:
        self._close_decoder()
        if self._demuxer is not None:
            self._demuxer.close()
            self._demuxer = None

    def _close_decoder(self) -> None:
        # Left to the garbage collector, a decoder's threads can hang a forked process.
        if self._decoder is not None:
            self._decoder.close()
            self._decoder = None

    def _orientation_and_first_tick(
        self, packets: list[tuple[int, bool]]
    ) -> tuple[Orientation, int]:
        """The rotation tag, which PyAV tells only with a decoded frame, and the first tick.

        A file that was cut at an open group starts with frames that are shown before its keyframe
        and refer to ones that are gone. Decoders leave those out, so they do not count.
        """
        import av

        earliest, (keyframe, is_key) = min(packets)[0], packets[0]
        with self._opened(is_lenient=True) as (container, stream):
            for packet in container.demux(stream):
                with suppress(av.FFmpegError):  # damage here is reported if an episode needs it
                    for frame in packet.decode():
                        is_first = is_key and frame.pts == keyframe
                        return Orientation.of(frame), keyframe if is_first else earliest
        return UPRIGHT, earliest

    def _scan(
        self,
        container: "InputContainer",
        stream: "VideoStream",
        table: PacketTable,
        stop: float = math.inf,
    ) -> Iterator[tuple[int, bool]]:
        """Each frame's tick and whether it is a keyframe, until all up to `stop` have come."""
        for packet in container.demux(stream):
            if packet.is_corrupt:
                raise self._damaged("it ends within a frame")
            table.add(packet)
            if packet.pts is not None and not packet.is_discard:
                yield packet.pts, packet.is_keyframe
            if packet.dts is not None and packet.dts > stop:
                return

    def _clip(self, plan: ClipPlan) -> Clip:
        if self._demuxer is None or self._next_packet != plan.packets.start:
            self.close()
            self._demuxer = self._demux(plan.packets.start)
        demuxer, self._demuxer = self._demuxer, None
        clip = self._table.clip(plan, demuxer)
        self._demuxer, self._next_packet = demuxer, plan.packets.stop
        return clip

    def _demux(self, first: int) -> Generator[bytes, None, None]:
        """The table's packets from `first` on. If the seek misses, the file's start is tried."""
        entries, at = self._table.entries, first
        for tick in (entries[first].tick, None) if self.times[0] or first else (None,):
            with self._opened(tick) as (container, stream):
                for packet in container.demux(stream):
                    if (packet.pts, packet.size) == entries[at][:2]:
                        yield bytes(packet)
                        at += 1
                    elif at > first:
                        raise self._damaged("it changed while it was read")
        raise self._damaged("it changed while it was read")

    def _decode(self, position: int) -> Generator["VideoFrame", None, None]:
        """Every frame from `position` on. Asking for one that does not decode is an error."""
        # A seek can overshoot, and frames after a keyframe can refer to ones before it. So the
        # keyframe before is tried next, and then the start of the file.
        nearest = self._keyframes[position]
        keyframes = dict.fromkeys((nearest, self._keyframes[max(0, nearest - 1)]))
        for tick in [*(int(self._ticks[each]) for each in keyframes if self.times[each]), None]:
            try:
                with self._opened(tick, self._table.has_open_h264_groups) as (container, stream):
                    at, frames = nearest, container.decode(stream)
                    for frame in self._retimed(frames) if self._has_decoding_times else frames:
                        if at == nearest and frame.pts < self._ticks[at]:
                            continue
                        # A frame that the decoder passed over would shift all that follow.
                        if frame.is_corrupt or frame.pts != self._ticks[at]:
                            break
                        if at == position:
                            yield frame
                            position += 1
                        at += 1
                raise self._damaged(f"the frame at {self.times[position]:.3f} s does not decode")
            except SourceError:
                if tick is None:
                    raise

    def _retimed(self, frames: Iterator["VideoFrame"]) -> Iterator["VideoFrame"]:
        """For AVI, whose frames carry their times of decoding: gives the nth frame shown the nth
        tick, once it is certain that none before it went missing."""
        held: list[VideoFrame] = []
        done = 0
        for frame in frames:
            held.append(frame)
            ticks = self._ticks[done : done + len(held)].tolist()
            if {each.pts for each in held} == set(ticks):
                for each, tick in zip(held, ticks, strict=False):
                    each.pts = tick
                yield from held
                held, done = [], done + len(held)
            elif len(held) > _MAX_REORDERED_FRAMES:
                return

    @contextmanager
    def _opened(
        self, tick: int | None = None, is_lenient: bool = False
    ) -> Iterator[tuple["InputContainer", "VideoStream"]]:
        """The file at its start, or at the keyframe before a tick of its clock.

        The decoder fails at any damage, but then also at the start of an open group of H.264. A
        lenient one marks damaged frames instead, which it does reliably only without threads.
        """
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
                if is_lenient:
                    stream.codec_context.thread_count = 1
                else:
                    stream.codec_context.thread_type = "AUTO"
                    stream.codec_context.options = {"err_detect": "explode"}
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
