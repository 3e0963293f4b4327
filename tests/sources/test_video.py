from contextlib import closing

import av
import numpy as np
import pytest

from epistore.core.errors import SourceError
from epistore.core.rows import to_array
from epistore.io.file import File
from epistore.sources.containers.video import Video
from tests.expected import assert_same
from tests.sources.videos import numbered_frames, write_video

ENCODINGS = {
    "two keyframes": {"x264-params": "keyint=25:scenecut=0:bframes=3:b-adapt=0"},
    "open groups": {"x264-params": "keyint=8:scenecut=0:bframes=3:b-adapt=0:open-gop=1"},
    "hevc": {"codec": "libx265", "x265-params": "keyint=8:scenecut=0:b-adapt=0:log-level=none"},
    "av1": {"codec": "libsvtav1", "g": "2", "preset": "12"},
    "fragmented": {"muxer": {"movflags": "frag_keyframe+empty_moov"}, "g": "8"},
}


def first_frames(path, count):
    with closing(Video(File.on_disk(path))) as video:
        return to_array(video.rows(range(count)))


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_span_has_the_frames_and_times_of_the_whole(tmp_path, encoding):
    path = tmp_path / "a.mp4"
    frames = write_video(path, numbered_frames(120, size=(64, 64)), **ENCODINGS[encoding])
    for first in range(0, 116, 5):
        with closing(Video(File.on_disk(path), start=first / 10, stop=(first + 5) / 10)) as video:
            start, stop = video.nearest(np.array([first, first + 5]) / 10)
            assert len(video) < 70
            assert_same(to_array(video.rows(range(start, stop))), frames[first : first + 5])


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_any_run_of_frames_equals_plain_decoding(tmp_path, encoding):
    path = tmp_path / "a.mp4"
    frames = write_video(path, numbered_frames(40, size=(64, 64)), **ENCODINGS[encoding])
    video = Video(File.on_disk(path))
    for start in reversed(range(38)):
        assert_same(to_array(video.rows(range(start, start + 3))), frames[start : start + 3])
    assert_same(to_array(video.rows([1, 1, 4, 30, 39])), frames[[1, 1, 4, 30, 39]])
    video.close()


def test_consecutive_runs_share_one_pass_and_the_file_is_closed(tmp_path, monkeypatch):
    write_video(tmp_path / "a.mp4", numbered_frames(30), g="4")
    decoders, decode = [], Video._decode
    monkeypatch.setattr(Video, "_decode", lambda *a: decoders.append(decode(*a)) or decoders[-1])
    video = Video(File.on_disk(tmp_path / "a.mp4"))
    for start in range(0, 30, 6):
        to_array(video.rows(range(start, start + 6)))
    video.close()
    assert len(decoders) == 1
    first_frames(tmp_path / "a.mp4", 5)
    assert [decoder.gi_frame for decoder in decoders] == [None, None]


def test_too_few_frames_is_an_error(tmp_path):
    write_video(tmp_path / "a.mp4", numbered_frames(5))
    with pytest.raises(SourceError, match="a.mp4: it has 5 frames"):
        first_frames(tmp_path / "a.mp4", 6)


@pytest.mark.parametrize("damage", ["cut", "cut after the index", "overwritten packet"])
def test_damage_is_an_error_and_never_a_shift(tmp_path, damage):
    path = tmp_path / "a.mp4"
    noise = np.random.default_rng(0).integers(256, size=(20, 32, 48, 3), dtype=np.uint8)
    write_video(path, noise, muxer={} if damage == "cut" else {"movflags": "faststart"}, g="4")
    data = bytearray(path.read_bytes())
    if damage == "overwritten packet":
        with av.open(str(path)) as container:
            at, size = [(packet.pos, packet.size) for packet in container.demux()][6]
        data[at : at + size] = bytes(size)
    path.write_bytes(data[: len(data) // 2] if "cut" in damage else data)
    with pytest.raises(SourceError, match="a.mp4: (the video is cut off or corrupt|it has)"):
        first_frames(path, 15)


def test_a_playlist_is_not_followed(tmp_path):
    write_video(tmp_path / "other.mp4", numbered_frames(5))
    (tmp_path / "a.mp4").write_text("ffconcat version 1.0\nfile other.mp4\n")
    with pytest.raises(SourceError, match="a.mp4"):
        Video(File.on_disk(tmp_path / "a.mp4"))


def test_a_lone_frame_is_at_time_zero_only(tmp_path):
    write_video(tmp_path / "a.mp4", numbered_frames(1))
    video = Video(File.on_disk(tmp_path / "a.mp4"))
    assert video.nearest(np.array([0, 0.1, np.inf])).tolist() == [0, 1, 1]


def test_metadata_that_is_not_utf8_does_no_harm(tmp_path):
    path = tmp_path / "a.mp4"
    frames = write_video(path, numbered_frames(3))
    content = path.read_bytes()
    assert b"VideoHandler" in content
    path.write_bytes(content.replace(b"VideoHandler", b"Vid\xe9o\xff\xfendler"))
    assert_same(first_frames(path, 3), frames)
