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
from epistore.core.rows import Array, Rows, blocks_of, field_of
from epistore.core.video import EncodedVideo
from epistore.format.h264 import DEFAULT_CRF, encode_h264
from epistore.upkeep.cut_frames import own_clip, own_steps
from epistore.upkeep.export.mp4 import Footage

if TYPE_CHECKING:
    from av import VideoCodecContext

# LeRobot's own settings, and one thread for each of the episodes that are encoded at once.
_AV1_OPTIONS = {"g": "2", "crf": "30", "preset": "12", "svtav1-params": "lp=1"}
_MIN_AV1_SIDE = 64


class _Stretch(NamedTuple):
    """Consecutive steps of an episode, with their stream if their packets can be copied."""

    steps: range
    stream: Stream | None = None
    delay: int = 0


def copied(video: EncodedVideo, fps: float) -> Footage | None:
    """The stored packets, with the cut groups encoded again. None if these would not fit together.

    An export holds no frame but those of its steps, since it is made to be handed on.
    """
    stretches = list(_stretches(video))
    main = max(stretches, key=lambda each: len(each.steps) * bool(each.stream)).stream
    if main is None:
        return None
    anew = sum(len(each.steps) for each in stretches if each.stream != main)
    if anew and not _can_continue(main, video):
        return None

    def packets() -> Iterator[Packet]:
        for is_copied, run in groupby(stretches, lambda each: each.stream == main):
            steps = [each.steps for each in run]
            rows = cast(EncodedVideo, video.between(steps[0].start, steps[-1].stop))
            if is_copied:
                found = _end_to_end(own_clip(c, range(len(c))) for c in rows.clips() or ())
            else:
                found = iter(encoded(rows, fps, main.crf).packets)
            yield from (each._replace(order=steps[0].start + each.order) for each in found)

    delay = max(1 if main.crf else 0, *(each.delay for each in stretches if each.stream == main))
    return Footage(main, packets(), delay, anew)


def _stretches(video: EncodedVideo) -> Iterator[_Stretch]:
    first = 0
    for clip in video.clips() or ():
        steps, own = range(first, first + len(clip)), own_steps(clip)
        delay = _delay(own_clip(clip, own)) if own else None
        # LeRobot's decoders differ in whether they apply a rotation tag.
        is_copied = delay is not None and clip.stream.orientation == UPRIGHT
        # Each keyframe of AV1 brings all of its settings, so these may change within a file.
        stream = replace(clip.stream, parameters=0) if clip.stream.codec == "av1" else clip.stream
        parts = (
            _Stretch(steps[: own.start]),
            _Stretch(steps[own.start : own.stop], stream if is_copied else None, delay or 0),
            _Stretch(steps[own.stop :]),
        )
        yield from (part for part in parts if part.steps)
        first = steps.stop


def _can_continue(stream: Stream, video: EncodedVideo) -> bool:
    """Whether newly encoded groups can stand among this stream's, in one file.

    Other H.264 and HEVC would need new settings midway, which not every player takes from MP4.
    """
    if stream.crf is not None:
        return Clip(next(encode_h264(video.between(0, 1).frames(), stream.crf))).stream == stream
    is_8_bit_420 = len(stream.extradata) > 2 and stream.extradata[2] & 0x7C == 0x0C
    has_usual_colours = is_bt601_limited(stream.colorspace, stream.color_range)
    return stream.codec == "av1" and is_8_bit_420 and has_usual_colours and _fits_av1(video)


def keyframe_steps(video: EncodedVideo) -> Array:
    """The steps that decode by themselves."""
    flags = (clip.keyframe_for(n) == n for clip in video.clips() or () for n in clip.shown)
    return np.flatnonzero(list(flags))


def encoded(rows: Rows, fps: float, crf: int | None = None) -> Footage:
    """AV1, or H.264 if a `crf` is given and for the sizes that the AV1 encoder does not take."""
    frames = chain.from_iterable(blocks_of(rows))
    height, width, _ = field_of(rows).shape
    if crf or not _fits_av1(rows):
        clips = map(Clip, encode_h264(frames, crf or DEFAULT_CRF))
        first = next(clips)
        return Footage(first.stream, _end_to_end(chain([first], clips)), 1, len(rows))
    os.environ.setdefault("SVT_LOG", "1")  # or it prints its settings for every episode
    encoder = av.CodecContext.create("libsvtav1", "w")
    encoder.height, encoder.width, encoder.pix_fmt = height, width, "yuv420p"
    encoder.framerate = rate = Fraction(min(240, max(1, round(fps))))  # it takes no other rates
    encoder.time_base = 1 / rate
    encoder.options = {**_AV1_OPTIONS, "flags": "+global_header"}
    encoder.open()
    stream = Stream("av1", encoder.extradata or b"", BT601, LIMITED_RANGE)
    return Footage(stream, _av1_packets(encoder, frames), 0, len(rows))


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


def _delay(clip: Clip) -> int | None:
    """As in `Footage`. None unless LeRobot finds each step in these packets.

    It takes the steps to be consecutive frames. It also never finds a frame of an open group, which
    comes after a keyframe and is shown before it, since its decoder seeks to that keyframe.
    """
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
