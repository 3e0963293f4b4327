"""A camera's frames for the browser: stored video as it is, and anything else as pictures.

A reply holds a stretch of steps, as `Stretch` in page/types.d.ts describes.
"""

import io
import json
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from PIL import Image

from epistore.core.clips import Clip, ClipError, Stream, keyframes_for
from epistore.core.colours import LIMITED_RANGE
from epistore.core.errors import UsageError
from epistore.core.fields import Field
from epistore.core.rows import Array
from epistore.core.video import EncodedVideo
from epistore.format.codecs import encode_jpeg
from epistore.reading.view import episodes_of
from epistore.store import Store
from epistore.viewer.tracks import camera_names

# Few pictures are encoded at a time, so that the first shows soon. More are taken from video, since
# each read of it starts again at a keyframe.
_PICTURES, _PICTURES_OF_VIDEO = 8, 32
# Video is sent for at least this many steps, in whole groups unless those reach further than this.
_MIN_VIDEO_STEPS, _VIDEO_REACH = 48, 300
# JPEG would blur the cells of a grid world.
_MAX_LOSSLESS_PIXELS = 64 * 64
_THUMBNAIL_SIZE = 160, 120

# WebCodecs' names. Its decoders take the true profile and level from the stream.
_CODECS = {
    "h264": "avc1.640028",
    "hevc": "hvc1.1.6.L120.90",
    "av1": "av01.0.08M.08",
    "vp9": "vp09.00.10.08",
}
_MATRICES = {1: "bt709", 9: "bt2020-ncl"}
_START_CODES = (b"\0\0\1", b"\0\0\0\1")


def stretch(store: Store, episode: int, camera: str, step: int, takes_video: bool) -> bytes:
    """The frames of `step` and of some steps near it."""
    length = int(store.seq_lengths[episode])
    if camera not in camera_names(store.fields) or not 0 <= step < length:
        raise UsageError(f"episode {episode} has no camera {camera!r} with a step {step}.")
    part, number = episodes_of(store).snapshot.locate(episode)
    rows = part.episode_rows(camera, number)
    if isinstance(rows, EncodedVideo) and takes_video and _is_rgb(rows.field):
        with suppress(ClipError):  # reading the pictures says where the damage is
            start, clip = _groups_from(rows, step)
            if clip.stream.codec in _CODECS:
                return _video_reply(start, clip)
    count = _PICTURES_OF_VIDEO if isinstance(rows, EncodedVideo) else _PICTURES
    start = step - step % count
    frames, remark = _visible(store, episode, camera, range(length)[start : start + count])
    files = [_image_file(frame) for frame in frames]
    return _reply(start, len(files), files, None, remark)


def thumbnail(store: Store, episode: int) -> bytes:
    """A JPEG of the first camera, halfway through: most episodes look alike at their start."""
    cameras = sorted(camera_names(store.fields), key=lambda name: not _is_rgb(store.fields[name]))
    if not cameras:
        raise UsageError("the store has no camera.")
    (frame,), _ = _visible(store, episode, cameras[0], [int(store.seq_lengths[episode]) // 2])
    image = Image.fromarray(frame)
    image.thumbnail(_THUMBNAIL_SIZE)
    return encode_jpeg(np.asarray(image))


def _groups_from(video: EncodedVideo, step: int) -> tuple[int, Clip]:
    """A clip from the step's keyframe up to a later keyframe, and its first step."""
    first = max(0, step - _VIDEO_REACH)
    near = video.between(first, min(step + _VIDEO_REACH, len(video)))
    assert isinstance(near, EncodedVideo)
    for clip in near.clips() or ():
        if step < first + len(clip):
            break
        first += len(clip)
    edges = [*clip.group_starts(), len(clip)]
    start = edges[bisect_right(edges, step - first) - 1]
    stop = edges[bisect_left(edges, min(step - first + _MIN_VIDEO_STEPS, len(clip)))]
    return first + start, clip.between(start, stop)


def _video_reply(start: int, clip: Clip) -> bytes:
    stream, packets, shown = clip.stream, clip.packets(), np.asarray(clip.shown)
    orders, keys = np.asarray(clip.orders), np.array([packet.is_key for packet in packets])
    # WebCodecs takes H.264's and HEVC's settings apart in MP4's form, and else in keyframes.
    in_keyframes = stream.extradata if stream.extradata.startswith(_START_CODES) else b""
    is_apart = stream.codec in ("h264", "hevc") and stream.extradata and not in_keyframes
    video = {
        "codec": _CODECS[stream.codec],
        "description": list(stream.extradata) if is_apart else None,
        "colorSpace": _colour_space(stream),
        "turns": stream.turns,
        "isMirrored": stream.is_mirrored,
        "orders": orders.tolist(),
        "keys": keys.tolist(),
        "shown": orders[shown].tolist(),
        "keyframes": keyframes_for(orders, keys)[shown].tolist(),
    }
    pieces = [in_keyframes * packet.is_key + packet.data for packet in packets]
    return _reply(start, len(clip), pieces, video)


def _colour_space(stream: Stream) -> dict[str, Any]:
    """WebCodecs' colour space that matches the store's: BT.601 unless tagged, and no gamma."""
    return {
        "matrix": _MATRICES.get(stream.colorspace, "smpte170m"),
        "fullRange": stream.color_range > LIMITED_RANGE,
        "primaries": "bt709",
        "transfer": "iec61966-2-1",
    }


def _visible(
    store: Store, episode: int, camera: str, steps: Sequence[int]
) -> tuple[Iterator[Array], str]:
    """Frames as RGB, and how they differ from the stored values."""
    if _is_rgb(store.fields[camera]):
        return iter(store.read(episode, steps, [camera])[camera]), ""
    from epistore.inspection.pixels import ShownCamera  # imports matplotlib

    scaled = ShownCamera(store, episode, camera)
    pictures = scaled.pictures(steps, scaled.width, scaled.height)
    return map(np.asarray, pictures), scaled.remark.replace("\n", ", ")


def _is_rgb(field: Field) -> bool:
    return field.dtype == np.uint8 and field.shape[2] == 3


def _image_file(frame: Array) -> bytes:
    if frame[..., 0].size > _MAX_LOSSLESS_PIXELS:
        return encode_jpeg(frame)
    Image.fromarray(frame).save(file := io.BytesIO(), "png", compress_level=1)
    return file.getvalue()


def _reply(start: int, steps: int, pieces: list[bytes], video: Any, remark: str = "") -> bytes:
    about = {"start": start, "stop": start + steps, "video": video, "remark": remark}
    header = json.dumps(about | {"sizes": [len(piece) for piece in pieces]}).encode()
    return b"".join([len(header).to_bytes(4, "little"), header, *pieces])
