"""Writing and decoding small videos with plain PyAV."""

import struct

import av
import numpy as np


def numbered_frames(count, start=0, size=(32, 48)):
    """Frames that all differ, by far more than compression changes them."""
    frames = np.empty((count, *size, 3), np.uint8)
    for frame, number in zip(frames, range(start, start + count), strict=True):
        frame[...] = (number * 37 % 256, number * 11 % 256, 200)
        frame[:, number % size[1]] = 255
    return frames


def moving_frames(count, size=(64, 80)):
    """A texture that drifts, so that each frame depends on those it refers to."""
    blocks = np.random.default_rng(0).integers(256, size=(count + size[0], count + size[1], 3))
    texture = blocks.astype(np.uint8).repeat(4, 0).repeat(4, 1)
    return np.stack([texture[n : n + size[0], 2 * n : 2 * n + size[1]] for n in range(count)])


def write_video(path, frames, fps=10, codec="libx264", pixels="yuv420p", muxer=None, **options):
    """Write RGB frames, or planes of 12-bit codes, and return what they decode to."""
    path.parent.mkdir(parents=True, exist_ok=True)
    layout = "rgb24" if frames.ndim == 4 else "gray12le"
    with av.open(str(path), "w", options=muxer or {}) as container:
        stream = container.add_stream(codec, fps, options=options)
        codec = stream.codec_context
        codec.height, codec.width, codec.pix_fmt = *frames.shape[1:3], pixels
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format=layout)))
        container.mux(stream.encode())
    return decode_video(path, layout)


def decode_video(path, layout="rgb24"):
    with av.open(str(path)) as container:
        return np.stack([frame.to_ndarray(format=layout) for frame in container.decode(video=0)])


def tag_rotation(path, a, b, c, d):
    """Set an MP4 file's display matrix, which shows the pixel (x, y) at (ax + cy, bx + dy)."""
    data = bytearray(path.read_bytes())
    struct.pack_into(">5i", data, data.rindex(b"tkhd") + 44, a << 16, b << 16, 0, c << 16, d << 16)
    path.write_bytes(data)


def beside_a_table(folder, frames, **options):
    """A source of one episode, whose camera is `top.mp4`. Returns what that decodes to."""
    decoded = write_video(folder / "top.mp4", frames, **options)
    (folder / "steps.csv").write_text("obs,action\n" + "0.5,1.5\n" * len(frames))
    return decoded
