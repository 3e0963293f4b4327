"""`compact(erase=True)`: no packet of a frame that was cut off stays in a store."""

from contextlib import closing

import av
import numpy as np
import pytest

import epistore
from epistore.core.colours import DepthScale
from epistore.io.file import File
from epistore.sources.containers.video import Video
from tests.expected import assert_same, files_of
from tests.sources.videos import beside_a_table, moving_frames, write_video
from tests.stores import write

X264 = "scenecut=0:b-adapt=0:keyint=8:min-keyint=8:bframes=3"
ENCODINGS = {
    "h264": {"x264-params": X264},
    "h264, open groups": {"x264-params": X264 + ":open-gop=1"},
    "hevc": {"codec": "libx265", "x265-params": "keyint=8:scenecut=0:log-level=none:pools=none"},
    "av1, hidden frames": {"codec": "libsvtav1", "g": "8", "preset": "12"},
}


def packets_in(store, video):
    """The numbers of a video's frames whose packets are anywhere in a store's files."""
    content = b"".join(file.read_bytes() for file in store.rglob("*") if file.is_file())
    with av.open(str(video)) as container:
        packets = sorted((each.pts, bytes(each)) for each in container.demux() if each.size)
    return {n for n, (_, data) in enumerate(packets) if len(data) > 30 and data in content}


def erase(path):
    epistore.compact(path, erase=True)
    epistore.clean(path)
    epistore.verify(path, decode=True)
    return epistore.open(path)


@pytest.mark.parametrize("cut", [slice(3, 26), slice(7, 31), slice(10, 12)])
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_trimmed_frames_are_erased_and_whole_groups_stay(tmp_path, path, encoding, cut):
    frames = beside_a_table(tmp_path / "set", moving_frames(40), **ENCODINGS[encoding])
    ids = epistore.ingest(tmp_path / "set", path, codec="keep").ids
    epistore.edit(path, trim={0: cut})
    epistore.clean(path)
    kept = set(range(40)[cut])
    assert packets_in(path, tmp_path / "set/top.mp4") - kept
    store = erase(path)
    left = packets_in(path, tmp_path / "set/top.mp4")
    assert left <= kept
    if "hidden" in encoding and cut.stop == 26:  # frame 25 comes with those after it
        assert 25 not in left
    found = store.read(0)["frames/top"]
    errors = abs(found[:, None].astype(int) - frames).mean((2, 3, 4))
    assert errors.argmin(1).tolist() == sorted(kept)
    if len(kept) > 2:
        assert_same(found[8 - cut.start : 20 - cut.start], frames[8:20])
    assert store.ids == ids
    before = files_of(path / "parts")
    erase(path)
    assert files_of(path / "parts") == before


@pytest.mark.parametrize("scale", [None, DepthScale(1, 3, 0, is_logarithmic=False)])
def test_depth_loses_nothing(tmp_path, path, scale):
    codes = np.random.default_rng(0).integers(4096, size=(8, 32, 48), dtype=np.uint16)
    lossless = {"x265-params": "lossless=1:log-level=none:keyint=4:bframes=0:scenecut=0"}
    write_video(tmp_path / "a.mp4", codes, codec="libx265", pixels="gray12le", **lossless)
    with closing(Video(File.on_disk(tmp_path / "a.mp4"), is_depth=True)) as video:
        store = write(path, [{"frames/depth": video.rows(range(1, 8), scale)}], "keep")
    expected = store.read(0)["frames/depth"]
    assert_same(erase(path).read(0)["frames/depth"], expected)
    assert packets_in(path, tmp_path / "a.mp4") == {4, 5, 6, 7}
