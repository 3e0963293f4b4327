"""Decoded colours against the formulas of the standards."""

from contextlib import closing

import av
import numpy as np
import pytest
from av.video.reformatter import VideoReformatter

from epistore.core.colours import av_version, frame_pixels, video_field
from epistore.core.rows import to_array
from epistore.io.file import File
from epistore.sources.containers.video import Video
from tests.expected import assert_same

# FFmpeg's tag for each matrix, and the weights of red and blue in its luma.
MATRICES = {
    "untagged": (2, 0.299, 0.114),
    "bt470bg": (5, 0.299, 0.114),
    "bt601": (6, 0.299, 0.114),
    "bt709": (1, 0.2126, 0.0722),
    "bt2020": (9, 0.2627, 0.0593),
}
RANGES = {"untagged": 0, "limited": 1, "full": 2}
COLOURS = np.array([(200, 40, 60), (30, 180, 90), (50, 70, 220), (20, 20, 20), (240, 240, 240)])


def yuv_frames(matrix, range_name, layout="yuv420p"):
    """One flat frame for each of the colours."""
    tag, red, blue = MATRICES[matrix]
    luma = COLOURS @ (red, 1 - red - blue, blue)
    chroma = (COLOURS[:, [2, 0]] - luma[:, None]) / (2 - 2 * np.array([blue, red]))
    if range_name != "full":
        luma, chroma = 16 + luma * 219 / 255, chroma * 224 / 255
    for codes in np.rint(np.column_stack([luma, 128 + chroma])).astype(int):
        frame = av.VideoFrame(32, 32, layout)
        for plane, code in zip(frame.planes, codes, strict=True):
            plane.update(bytes([code]) * plane.buffer_size)
        frame.colorspace, frame.color_range = tag, RANGES[range_name]
        yield frame


def assert_are_the_colours(frames):
    assert np.abs(np.asarray(frames) - COLOURS[:, None, None]).max() <= 3


@pytest.mark.parametrize("range_name", RANGES)
@pytest.mark.parametrize("matrix", MATRICES)
def test_a_files_matrix_and_range_are_followed(tmp_path, matrix, range_name):
    with av.open(str(tmp_path / "a.mp4"), "w") as container:
        stream = container.add_stream("libx264", 10, options={"qp": "0"})
        codec = stream.codec_context
        codec.width = codec.height = 32
        codec.colorspace, codec.color_range = MATRICES[matrix][0], RANGES[range_name]
        for frame in [*yuv_frames(matrix, range_name), None]:
            container.mux(stream.encode(frame))
    with closing(Video(File.on_disk(tmp_path / "a.mp4"))) as video:
        assert_are_the_colours(to_array(video.rows(range(len(COLOURS)))))


@pytest.mark.parametrize("layout", ["yuv420p", "yuv444p"])
def test_one_reformatter_serves_frames_with_other_tags_in_turn(layout):
    reformatter, field = VideoReformatter(), video_field(av.VideoFormat(layout), 32, 32)
    for range_name in RANGES:
        for matrix in MATRICES:
            frames = yuv_frames(matrix, range_name, layout)
            assert_are_the_colours([frame_pixels(frame, field, reformatter) for frame in frames])


@pytest.mark.parametrize("layout", ["gray", "gbrp", "bgr24"])
def test_grey_and_rgb_video_keep_their_values(layout):
    greys = np.arange(256, dtype=np.uint8).reshape(16, 16, 1).repeat(3, axis=2)
    frame = av.VideoFrame.from_ndarray(greys[..., 0] if layout == "gray" else greys, layout)
    assert_same(frame_pixels(frame, video_field(frame.format, 16, 16), VideoReformatter()), greys)


@pytest.mark.skipif(av_version() < 18, reason="older versions ignore the tags")
@pytest.mark.parametrize("layout", ["yuv420p", "yuvj420p", "yuv422p", "yuv420p10le", "gray"])
def test_the_pixels_are_those_of_pyavs_own_conversion(layout):
    noise = np.random.default_rng(0).integers(256, size=(34, 50, 3), dtype=np.uint8)
    frame = av.VideoFrame.from_ndarray(noise, "rgb24").reformat(format=layout)
    field = video_field(frame.format, 34, 50)
    for frame.colorspace, *_ in MATRICES.values():
        for frame.color_range in RANGES.values():
            expected = VideoReformatter().reformat(frame, format="rgb24").to_ndarray()
            assert_same(frame_pixels(frame, field, VideoReformatter()), expected)
