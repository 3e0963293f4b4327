"""Kept video, held to a plain decode of its file in order."""

from contextlib import closing

import numpy as np
import pytest

import epistore
from epistore.core.rows import to_array
from epistore.io.file import File
from epistore.sources.containers import video_packets
from epistore.sources.containers.video import Video
from tests.expected import assert_same
from tests.sources.videos import moving_frames, write_video

X264 = "scenecut=0:b-adapt=0:"
X265 = "scenecut=0:b-adapt=0:log-level=none:pools=none:"
ENCODINGS = {
    "h264, every 2.mp4": {"g": "2"},
    "h264, one group.mp4": {"x264-params": X264 + "keyint=250:bframes=3"},
    "h264, no B-frames.mkv": {"x264-params": X264 + "keyint=7:bframes=0"},
    "h264, open groups.mp4": {"x264-params": X264 + "keyint=8:bframes=3:open-gop=1"},
    "h264, long open groups.mp4": {"x264-params": X264 + "keyint=22:bframes=5:ref=5:open-gop=1"},
    "h264, start codes.avi": {"x264-params": X264 + "keyint=9:bframes=0"},
    "h264, repeated headers.mp4": {"x264-params": X264 + "keyint=9:repeat-headers=1"},
    "h264, intra refresh.mp4": {"x264-params": X264 + "keyint=8:intra-refresh=1"},
    "h264, 10 bits.mp4": {"pixels": "yuv420p10le", "g": "6"},
    "h264, fragments.mp4": {"muxer": {"movflags": "frag_keyframe+empty_moov"}, "g": "8"},
    "hevc, open groups.mp4": {"codec": "libx265", "x265-params": X265 + "keyint=8"},
    "hevc, closed.mkv": {"codec": "libx265", "x265-params": X265 + "keyint=13:open-gop=0"},
    "hevc, layers.mp4": {"codec": "libx265", "x265-params": X265 + "keyint=16:temporal-layers=2"},
    "av1, every 2.mp4": {"codec": "libsvtav1", "g": "2", "preset": "12"},
    "av1, hidden frames.mp4": {"codec": "libsvtav1", "g": "24", "preset": "12"},
    "vp9, superframes.mkv": {"codec": "libvpx-vp9", "g": "25", "auto-alt-ref": "1", "speed": "5"},
    "mpeg4, B-frames.mp4": {"codec": "mpeg4", "g": "9", "bf": "2"},
    "mpeg4.avi": {"codec": "mpeg4", "g": "12"},
}


def keep(path, episodes, store):
    """A store with one episode for each list of positions in the video."""
    with closing(Video(File.on_disk(path))) as video, epistore.Writer(store, codec="keep") as w:
        for positions in episodes:
            w.add({"frames/top": video.rows(positions)})
    return epistore.open(store)


def codecs_of(store):
    return {part.column("frames/top").codec.name for part in store._snapshot.parts}


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_any_steps_of_any_cut_equal_a_plain_decode(tmp_path, monkeypatch, encoding):
    monkeypatch.setattr(video_packets, "CLIP_BYTES", 3000)
    random = np.random.default_rng(0)
    frames = write_video(tmp_path / encoding, moving_frames(70), **ENCODINGS[encoding])
    cuts = [sorted(random.choice(71, 2, replace=False)) for _ in range(12)]
    episodes = [
        *(list(range(*cut)) for cut in [(0, 70), (69, 70), *cuts]),
        list(range(5, 70, 3)),
        sorted(random.choice(70, 30).tolist()),
    ]
    store = keep(tmp_path / encoding, episodes, tmp_path / "store")
    assert codecs_of(store) == {"video"}
    for index, positions in enumerate(episodes):
        assert_same(store.read(index)["frames/top"], frames[positions])
        steps = random.choice(len(positions), 4)
        assert_same(store.read(index, steps)["frames/top"], frames[positions][steps])
    for step in range(70):
        assert_same(store.read(0, [step])["frames/top"][0], frames[step])


@pytest.mark.parametrize("encoding", ["h264, open groups.mp4", "hevc, open groups.mp4"])
def test_a_stored_episode_is_trimmed_without_encoding(tmp_path, encoding):
    frames = write_video(tmp_path / encoding, moving_frames(40), **ENCODINGS[encoding])
    store = keep(tmp_path / encoding, [range(3, 40)], tmp_path / "store")
    rows = store._snapshot.parts[0].column("frames/top").stored_rows(0, 37)
    with epistore.Writer(tmp_path / "trimmed", codec="keep") as writer:
        for start in range(30):
            writer.add({"frames/top": rows.between(start, start + 7)})
    trimmed = epistore.open(tmp_path / "trimmed")
    assert codecs_of(trimmed) == {"video"}
    for start in range(30):
        assert_same(trimmed.read(start)["frames/top"], frames[start + 3 : start + 10])
    assert_same(to_array(rows), frames[3:])
