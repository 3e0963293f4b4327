"""An episode's frames as packets: the stored ones where LeRobot can find its steps in them."""

import os
from collections.abc import Iterable, Iterator
from fractions import Fraction
from itertools import chain, groupby
from typing import TYPE_CHECKING, NamedTuple, cast

import av
import numpy as np
from av.video.reformatter import VideoReformatter
from msgspec.structs import replace

from epistore.core.clips import Clip, Packet, Stream
from epistore.core.colours import BT601, LIMITED_RANGE, is_bt601_limited, yuv_frame
from epistore.core.orientation import UPRIGHT
from epistore.core.rows import Array, Encoded, Rows, blocks_of, field_of
from epistore.core.video import EncodedVideo
from epistore.format.h264 import encode_h264
from epistore.integrations.lerobot.export.mp4 import CameraPackets
from epistore.integrations.lerobot.export.splicing import (
    SETTINGS_NUMBER,
    joint_extradata,
    with_lengths,
)
from epistore.sources.containers.bitstreams import READERS
from epistore.upkeep.cut_frames import CUT_GROUP_CRF, own_clip, own_steps

if TYPE_CHECKING:
    from av import VideoCodecContext

# LeRobot's own settings, and one thread for each of the episodes that are encoded at once.
_AV1_OPTIONS = {"g": "2", "crf": "30", "preset": "12", "svtav1-params": "lp=1"}
_MIN_AV1_SIDE = 64


class _VideoStretch(NamedTuple):
    """Consecutive steps of an episode, with their stream if their packets can be copied."""

    steps: range
    stream: Stream | None = None
    delay: int = 0


def copied(video: EncodedVideo, fps: float) -> CameraPackets | None:
    """The stored packets, with the cut groups encoded again. None if these would not fit together.

    An export holds no frame but those of its steps, since it is made to be handed on.
    """
    stretches = list(_stretches(video))
    main = max(stretches, key=lambda each: len(each.steps) * bool(each.stream)).stream
    if main is None:
        return None
    anew = sum(len(each.steps) for each in stretches if each.stream != main)
    stream = _joint_stream(main, video) if anew else main
    if stream is None:
        return None

    def packets() -> Iterator[Packet]:
        for is_copied, run in groupby(stretches, lambda each: each.stream == main):
            steps = [each.steps for each in run]
            rows = cast(EncodedVideo, video.between(steps[0].start, steps[-1].stop))
            found: Iterable[Packet]
            if is_copied:
                found = _end_to_end(own_clip(c, range(len(c))) for c in rows.clips() or ())
            else:
                found = _cut_group(rows, main, fps)
            yield from (each._replace(order=steps[0].start + each.order) for each in found)

    delay = max(each.delay for each in stretches if each.stream == main)
    has_own_h264 = main.codec == "h264" and bool(anew or main.crf)  # whose delay is 1
    return CameraPackets(stream, packets(), max(delay, has_own_h264), anew)


def _stretches(video: EncodedVideo) -> Iterator[_VideoStretch]:
    first = 0
    for clip in video.clips() or ():
        steps, own = range(first, first + len(clip)), own_steps(clip)
        delay = _delay(own_clip(clip, own), is_first=not first + own.start) if own else None
        # LeRobot's decoders differ in whether they apply a rotation tag.
        is_copied = delay is not None and clip.stream.orientation == UPRIGHT
        # Each keyframe of AV1 brings all of its settings, so these may change within a file.
        stream = replace(clip.stream, parameters=0) if clip.stream.codec == "av1" else clip.stream
        parts = (
            _VideoStretch(steps[: own.start]),
            _VideoStretch(steps[own.start : own.stop], stream if is_copied else None, delay or 0),
            _VideoStretch(steps[own.stop :]),
        )
        yield from (part for part in parts if part.steps)
        first = steps.stop


def _joint_stream(stream: Stream, video: EncodedVideo) -> Stream | None:
    """The settings of a file in which new groups stand among this stream's, if there are any."""
    if not is_bt601_limited(stream.colorspace, stream.color_range):
        return None
    if stream.codec == "av1":
        is_8_bit_420 = len(stream.extradata) > 2 and stream.extradata[2] & 0x7C == 0x0C
        return stream if is_8_bit_420 and _fits_av1(video) else None
    if stream.codec != "h264" or stream.parameters:
        return None
    new = next(_h264_clips(video.between(0, 1), stream)).stream
    if stream.crf is not None:
        return stream if new == stream else None
    extradata = joint_extradata(stream.extradata, new.extradata)
    return None if extradata is None else replace(stream, extradata=extradata)


def _cut_group(rows: EncodedVideo, among: Stream, fps: float) -> Iterable[Packet]:
    if among.codec == "av1":
        return encoded(rows, fps).packets
    packets = _end_to_end(_h264_clips(rows, among))
    return packets if among.crf else map(with_lengths, packets)


def _h264_clips(rows: Encoded, among: Stream) -> Iterator[Clip]:
    """Frames encoded to stand in an H.264 stream: with its settings, if epistore encoded it."""
    settings = (among.crf, 0) if among.crf else (CUT_GROUP_CRF, SETTINGS_NUMBER)
    return map(Clip, encode_h264(rows.frames(), *settings))


def keyframe_steps(video: EncodedVideo) -> Array:
    """The steps that decode by themselves."""
    flags = (clip.keyframe_for(n) == n for clip in video.clips() or () for n in clip.shown)
    return np.flatnonzero(list(flags))


def encoded(rows: Rows, fps: float) -> CameraPackets:
    """AV1, or H.264 for the small and odd sizes that its encoder does not take."""
    frames = chain.from_iterable(blocks_of(rows))
    height, width, _ = field_of(rows).shape
    if not _fits_av1(rows):
        clips = map(Clip, encode_h264(frames))
        first = next(clips)
        return CameraPackets(first.stream, _end_to_end(chain([first], clips)), 1, len(rows))
    os.environ.setdefault("SVT_LOG", "1")  # or it prints its settings for every episode
    encoder = av.CodecContext.create("libsvtav1", "w")
    encoder.height, encoder.width, encoder.pix_fmt = height, width, "yuv420p"
    encoder.framerate = rate = Fraction(min(240, max(1, round(fps))))  # it takes no other rates
    encoder.time_base = 1 / rate
    encoder.options = {**_AV1_OPTIONS, "flags": "+global_header"}
    encoder.open()
    stream = Stream("av1", encoder.extradata or b"", BT601, LIMITED_RANGE)
    return CameraPackets(stream, _av1_packets(encoder, frames), 0, len(rows))


def _fits_av1(rows: Rows) -> bool:
    return all(side >= _MIN_AV1_SIDE and side % 2 == 0 for side in field_of(rows).shape[:2])


def _av1_packets(encoder: "VideoCodecContext", frames: Iterable[Array]) -> Iterator[Packet]:
    reformatter = VideoReformatter()
    for step, pixels in enumerate(chain(frames, [None])):
        frame = None if pixels is None else yuv_frame(pixels, "yuv420p", reformatter)
        if frame is not None:
            frame.pts = step
        for packet in encoder.encode(frame):
            yield Packet(bytes(packet), packet.pts or 0, packet.is_keyframe, False)


def _delay(clip: Clip, is_first: bool) -> int | None:
    """A clip's `CameraPackets.delay`, or None unless LeRobot finds each step in its packets.

    It takes the steps to be consecutive frames. It also never finds a frame of an open group, which
    comes after a keyframe and is shown before it, since its decoder seeks to that keyframe.
    """
    if not is_first and READERS[clip.stream.codec](clip.data(0), clip.stream.extradata).continues:
        return None  # it would take the frames before it, which may be new, for its own
    orders = np.asarray(clip.orders).astype(np.int64)
    keyframes = [clip.keyframe_for(packet) for packet in range(len(orders))]
    is_consecutive = np.array_equal(orders[np.asarray(clip.shown)], np.arange(len(orders)))
    if not is_consecutive or keyframes != sorted(keyframes):
        return None
    return int((np.arange(len(orders)) - orders).max())


def _end_to_end(clips: Iterable[Clip]) -> Iterator[Packet]:
    first = 0
    for clip in clips:
        yield from (packet._replace(order=first + packet.order) for packet in clip.packets())
        first += len(clip)
