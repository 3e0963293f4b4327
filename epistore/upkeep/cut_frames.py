"""Frames that a clip holds beyond its steps, because the steps are decoded from them.

They were trimmed off or belong to another episode, and anyone can decode them. The only way to be
rid of them is to encode the steps that need them again.
"""

from collections.abc import Iterable, Iterator
from fractions import Fraction
from itertools import chain

import numpy as np
from msgspec.structs import replace

from epistore.core.clips import Clip, ClipError, Packet, Stream
from epistore.core.errors import StoreError
from epistore.core.fields import Field
from epistore.core.video import decode
from epistore.format.codecs import VIDEO
from epistore.format.h264 import encode_h264
from epistore.format.part import EncodedEpisode, EncodedRows, Part
from epistore.format.video import VideoColumn
from epistore.sources.containers.bitstreams import has_unshown_frames

CUT_GROUP_CRF = 14
"""The CRF for cut groups of video from other encoders. It loses little, and they are short."""
_LOSSLESS_HEVC = {"x265-params": "lossless=1:keyint=2:bframes=0:log-level=none:pools=none"}


def own_steps(clip: Clip) -> range:
    """The steps that need no frame from before the clip's first step or after its last."""
    orders, shown = np.asarray(clip.orders), np.asarray(clip.shown)
    groups = clip.group_starts()
    keyframes = [clip.keyframe_for(shown[step]) for step in groups]
    starts = (
        s for s, key in zip(groups, keyframes, strict=True) if orders[key] >= orders[shown[0]]
    )
    start = next(starts, len(clip))
    first_later = min(np.flatnonzero(orders > orders[shown[-1]]), default=len(orders))
    stop = min(np.flatnonzero(shown >= first_later), default=len(clip))
    last_group = map(clip.data, range(keyframes[-1], len(orders)))
    if has_unshown_frames(clip.stream.codec, last_group):
        stop = min(stop, groups[-1])
    return range(start, max(start, stop))


def own_clip(clip: Clip, steps: range) -> Clip:
    """These steps, without the packets shown before their first keyframe, which none needs."""
    clip = clip.between(steps.start, steps.stop)
    if clip.orders[0] == 0:
        return clip
    packets = [packet for packet in clip.packets() if packet.order >= clip.orders[0]]
    return Clip.pack(clip.stream, packets, (clip.orders[packet] for packet in clip.shown))


def holds_cut_frames(part: Part) -> bool:
    columns = [
        each for each in map(part.column, part.column_names) if isinstance(each, VideoColumn)
    ]
    clips = (clip for column in columns for clip in column.clips(0, column.rows))
    return any(clip.orders[0] != 0 or len(own_steps(clip)) < len(clip) for clip in clips)


def without_cut_frames(episode: EncodedEpisode) -> EncodedEpisode:
    """The episode without cut frames. The steps that were decoded from those are encoded again."""
    videos = {
        name: rows._replace(pieces=_erased(name, rows))
        for name, rows in episode.columns.items()
        if rows.codec is VIDEO
    }
    return EncodedEpisode(episode.length, episode.masked, episode.columns | videos)


def _erased(name: str, rows: EncodedRows) -> Iterator[bytes]:
    try:
        for clip in (Clip(bytes(piece)) for piece in rows.pieces):
            own = own_steps(clip)
            yield from _encoded(clip, range(own.start), rows.field)
            if own:
                yield bytes(own_clip(clip, own).content)
            yield from _encoded(clip, range(own.stop, len(clip)), rows.field)
    except ClipError as error:
        raise StoreError(
            f"{name}: some of its video is damaged ({error}), so nothing was erased. "
            "`epistore verify --decode` names the episodes, which --drop can leave out."
        ) from error


def _encoded(clip: Clip, steps: range, field: Field) -> Iterable[bytes]:
    if not steps:
        return ()
    if field.dtype != np.uint8:
        return [_encoded_exactly(clip.between(steps.start, steps.stop), field)]
    frames = (pixels for _, pixels in decode(clip, steps, field))
    return encode_h264(frames, clip.stream.crf or CUT_GROUP_CRF)


def _encoded_exactly(clip: Clip, field: Field) -> bytes:
    """A clip encoded again without loss.

    This is for depth and other codes of up to 12 bits, in which any loss would be a wrong
    measurement.
    """
    import av

    shown = [clip.orders[packet] for packet in clip.shown]
    as_codes = Clip.pack(replace(clip.stream, depth=None), clip.packets(), shown)
    encoder = av.CodecContext.create("libx265", "w")
    assert isinstance(encoder, av.VideoCodecContext)
    encoder.height, encoder.width, encoder.pix_fmt = *field.shape[:2], "gray12le"
    encoder.time_base, encoder.options = Fraction(1, 30), dict(_LOSSLESS_HEVC)

    def frames() -> Iterator[av.VideoFrame]:
        codes = Field(np.dtype(np.uint16), field.shape)
        for step, pixels in decode(as_codes, range(len(clip)), codes):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels[..., 0]), "gray12le")
            frame.pts = step
            yield frame

    encoded = chain.from_iterable(map(encoder.encode, chain(frames(), [None])))
    packets = [Packet(bytes(each), each.pts or 0, each.is_keyframe, False) for each in encoded]
    stream = Stream("hevc", depth=clip.stream.depth)
    return bytes(Clip.pack(stream, packets, range(len(clip))).content)
