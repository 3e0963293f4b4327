"""An episode's frames as packets: the stored ones where LeRobot can find its steps in them."""

import os
from collections.abc import Iterable, Iterator
from fractions import Fraction
from itertools import chain
from typing import TYPE_CHECKING

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from epistore.core.clips import Clip, Packet, Stream
from epistore.core.colours import BT601, LIMITED_RANGE, yuv_frame
from epistore.core.rows import Array, Rows, blocks_of, field_of
from epistore.core.video import EncodedVideo
from epistore.format.h264 import encode_h264
from epistore.upkeep.export.mp4 import Footage

if TYPE_CHECKING:
    from av import VideoCodecContext

# LeRobot's own settings, and one thread for each of the episodes that are encoded at once.
_AV1_OPTIONS = {"g": "2", "crf": "30", "preset": "12", "svtav1-params": "lp=1"}
_MIN_AV1_SIDE = 64


def copied(video: EncodedVideo, allows_lead_in: bool) -> Footage | None:
    """None unless the steps are consecutive frames of one stream, as LeRobot takes them to be."""
    layouts = [_layout(clip) for clip in video.clips() or ()]
    if not layouts or None in layouts:
        return None
    streams, before, after, delays = zip(*filter(None, layouts), strict=True)
    has_spare_frames_within = any(before[1:]) or any(after[:-1])
    if len(set(streams)) > 1 or has_spare_frames_within or (before[0] and not allows_lead_in):
        return None
    return Footage(streams[0], _end_to_end(video.clips() or ()), before[0], max(delays))


def keyframe_steps(video: EncodedVideo) -> Array:
    """The steps that decode by themselves."""
    flags = (clip.keyframe_for(n) == n for clip in video.clips() or () for n in clip.shown)
    return np.flatnonzero(list(flags))


def encoded(rows: Rows, fps: float) -> Footage:
    """AV1, or H.264 for the small and odd sizes that its encoder does not take."""
    frames = chain.from_iterable(blocks_of(rows))
    height, width, _ = field_of(rows).shape
    if min(height, width) < _MIN_AV1_SIDE or height % 2 or width % 2:
        clips = map(Clip, encode_h264(frames))
        first = next(clips)
        return Footage(first.stream, _end_to_end(chain([first], clips)), delay=1)
    os.environ.setdefault("SVT_LOG", "1")  # or it prints its settings for every episode
    encoder = av.CodecContext.create("libsvtav1", "w")
    encoder.height, encoder.width, encoder.pix_fmt = height, width, "yuv420p"
    encoder.framerate = rate = Fraction(min(240, max(1, round(fps))))  # it takes no other rates
    encoder.time_base = 1 / rate
    encoder.options = {**_AV1_OPTIONS, "flags": "+global_header"}
    encoder.open()
    stream = Stream("av1", encoder.extradata or b"", BT601, LIMITED_RANGE)
    return Footage(stream, _av1_packets(encoder, frames))


def _av1_packets(encoder: "VideoCodecContext", frames: Iterable[Array]) -> Iterator[Packet]:
    reformatter = VideoReformatter()
    for step, pixels in enumerate(chain(frames, [None])):
        frame = None if pixels is None else yuv_frame(pixels, "yuv420p", reformatter)
        if frame is not None:
            frame.pts = step
        for packet in encoder.encode(frame):
            yield Packet(bytes(packet), packet.pts or 0, packet.is_keyframe, False)


def _layout(clip: Clip) -> tuple[Stream, int, int, int] | None:
    """Its stream, its frames before and after the steps, and its delay.

    None if it skips frames, or has an open group: a frame that comes after a keyframe and is shown
    before it. LeRobot's decoder seeks to that keyframe, and so never finds the frame.
    """
    places = _places(clip)
    shown = places[np.asarray(clip.shown)]
    keyframes = [clip.keyframe_for(packet) for packet in np.flatnonzero(places >= 0).tolist()]
    if (np.diff(shown) != 1).any() or keyframes != sorted(keyframes):
        return None
    places = places[places >= 0]
    delay = (np.arange(len(places)) - places).max()
    return clip.stream, int(shown[0]), int(places.max() - shown[-1]), int(delay)


def _places(clip: Clip) -> Array:
    """When each packet is shown. Negative if before the first keyframe: those do not decode."""
    orders = np.asarray(clip.orders).astype(np.int64)
    places: Array = orders - orders[0]
    return places


def _end_to_end(clips: Iterable[Clip]) -> Iterator[Packet]:
    first = 0
    for clip in clips:
        places = _places(clip)
        numbers = np.flatnonzero(places >= 0).tolist()
        for packet, place in zip(clip.packets(numbers), places[numbers].tolist(), strict=True):
            yield packet._replace(order=first + place)
        first += len(numbers)
