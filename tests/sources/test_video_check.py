"""What an ingest and `verify` take for damage in video, and what they do not."""

import av
import numpy as np
import pytest

import epistore
from epistore.core import colours
from tests.expected import assert_same
from tests.sources.builders import lerobot
from tests.sources.videos import beside_a_table, decode_video, moving_frames

OPEN_GROUPS = {"x264-params": "open-gop=1:keyint=8:bframes=3:b-adapt=0:scenecut=0"}
ENCODINGS = {
    "h264": {"g": "4", "bf": "0"},
    "hevc": {"codec": "libx265", "x265-params": "keyint=4:bframes=0:log-level=none:pools=none"},
    "av1": {"codec": "libsvtav1", "g": "2", "preset": "12"},
}


def damage(path, packet):
    """Overwrite the first headers of a packet, which every decoder notices."""
    with av.open(str(path)) as container:
        at, size = [(each.pos, each.size) for each in container.demux()][packet]
    data = bytearray(path.read_bytes())
    data[at + 6 : at + size] = bytes(size - 6)
    path.write_bytes(data)


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_kept_video_is_decoded_once_unless_it_is_trusted(tmp_path, path, encoding):
    beside_a_table(tmp_path / "set", moving_frames(80), **ENCODINGS[encoding])
    damage(tmp_path / "set/top.mp4", 77)
    with pytest.raises(epistore.EpistoreError, match=r"top.mp4 is corrupt: step 77 does not"):
        epistore.ingest(tmp_path / "set", path, codec="keep")
    store = epistore.ingest(tmp_path / "set", path, codec="keep", trust_video=True)
    assert store.seq_lengths.tolist() == [80]


def test_skip_bad_leaves_out_just_the_episode_whose_video_is_damaged(tmp_path, path, caplog):
    expected = lerobot.write_dataset(tmp_path / "set", 2, **ENCODINGS["h264"])
    damage(next(tmp_path.glob("set/**/episode_000001.mp4")), 2)
    store = epistore.ingest(tmp_path / "set", path, codec="keep", skip_bad=True)
    assert "episode_000001.mp4 is corrupt: step 2" in caplog.text
    del expected[1]
    assert len(store) == len(expected)
    for index, episode in enumerate(expected):
        assert_same(store.read(index)["frames/top"], episode.fields["frames/top"])


@pytest.mark.parametrize("codec", ["raw", "keep"])
@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_a_file_may_start_on_an_open_group(tmp_path, path, codec, suffix):
    whole = beside_a_table(tmp_path / "whole", moving_frames(40), **OPEN_GROUPS)
    cut = tmp_path / f"set/top.{suffix}"
    cut.parent.mkdir()
    (cut.parent / "steps.csv").write_text("obs,action\n" + "0.5,1.5\n" * 32)
    with av.open(str(tmp_path / "whole/top.mp4")) as source, av.open(str(cut), "w") as target:
        stream = target.add_stream_from_template(source.streams.video[0])
        packets = [packet for packet in source.demux(video=0) if packet.size]
        first = [at for at, packet in enumerate(packets) if packet.is_keyframe][1]
        shift = packets[first].pts
        assert packets[first + 1].pts < shift
        for packet in packets[first:]:
            packet.pts, packet.dts, packet.stream = packet.pts - shift, packet.dts - shift, stream
            target.mux(packet)
    assert_same(decode_video(cut), whole[8:])
    store = epistore.ingest(cut.parent, path, codec=codec)
    assert_same(store.read(0)["frames/top"], whole[8:])


def test_damage_within_open_groups_is_still_found(tmp_path, path):
    beside_a_table(tmp_path / "set", moving_frames(40), **OPEN_GROUPS)
    damage(tmp_path / "set/top.mp4", 17)
    with pytest.raises(epistore.EpistoreError, match="top.mp4: the video is cut off or corrupt"):
        epistore.ingest(tmp_path / "set", path, codec="raw")


def as_another_release(frame, *arguments):
    """Each pixel takes some of its neighbour's colour, and keeps its brightness."""
    pixels = colours.frame_pixels(frame, *arguments).astype(float)
    colour = pixels - (pixels @ [0.299, 0.587, 0.114])[..., None]
    return (pixels + (np.roll(colour, 1, 1) - colour) / 4).round().clip(0, 255).astype(np.uint8)


@pytest.mark.parametrize(
    "options", [{"codec": "raw"}, {"codec": "h264"}, {"codec": "jpeg"}, {"resize": "32x40"}]
)
def test_verify_allows_for_another_release_and_no_more(
    tmp_path, path, monkeypatch, caplog, options
):
    frames = moving_frames(9)
    beside_a_table(tmp_path / "set", frames, pixels="yuv420p10le", crf="0")
    with monkeypatch.context() as patched:
        patched.setattr("epistore.sources.containers.video.frame_pixels", as_another_release)
        epistore.ingest(tmp_path / "set", path, **options)
    epistore.verify(path, tmp_path / "set")
    assert "frames/top: some pixels differ" in caplog.text
    for changed in (frames[[0, 1, 2, 3, 5, 5, 6, 7, 8]], frames[..., ::-1].copy()):
        beside_a_table(tmp_path / "set", changed, pixels="yuv420p10le", crf="0")
        with pytest.raises(epistore.EpistoreError, match="frames/top of episode 0: differs"):
            epistore.verify(path, tmp_path / "set")


@pytest.mark.parametrize(("codec", "is_said"), [("auto", True), ("keep", False)])
def test_a_store_of_many_times_its_source_is_said_in_python(tmp_path, path, caplog, codec, is_said):
    beside_a_table(tmp_path / "set", moving_frames(60))
    epistore.ingest(tmp_path / "set", path, codec=codec)
    assert ("times their source files'" in caplog.text) == is_said
    assert ("--codec keep stores its" in caplog.text) == is_said
