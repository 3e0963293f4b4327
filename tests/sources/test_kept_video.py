"""Kept video, held to a plain decode of its file in order."""

import re
from contextlib import closing
from dataclasses import replace

import av
import numpy as np
import pytest

import epistore
from epistore.core.colours import DepthScale
from epistore.core.rows import to_array
from epistore.format.video import VideoWriter
from epistore.ingesting.plan import make_plan
from epistore.ingesting.settings import Settings
from epistore.io.file import File
from epistore.sources.containers import video_packets
from epistore.sources.containers.bitstreams import READERS
from epistore.sources.containers.video import Video
from epistore.upkeep.verify import find_damage
from tests.expected import assert_holds, assert_same
from tests.sources.builders import lerobot
from tests.sources.videos import moving_frames, numbered_frames, write_video
from tests.stores import record_of, write

X264 = "scenecut=0:b-adapt=0:"
X265 = "scenecut=0:b-adapt=0:log-level=none:pools=none:"
ENCODINGS = {
    "h264, every 2.mp4": {"g": "2"},
    "h264, one group.mp4": {"x264-params": X264 + "keyint=250:bframes=3"},
    "h264, no B-frames.mkv": {"x264-params": X264 + "keyint=7:bframes=0"},
    "h264, open groups.mp4": {"x264-params": X264 + "keyint=8:bframes=3:open-gop=1"},
    "h264, long open groups.mp4": {"x264-params": X264 + "keyint=22:bframes=5:ref=5:open-gop=1"},
    "h264, open groups that drop earlier frames.mp4": {
        "x264-params": X264 + "keyint=5:bframes=2:ref=8:b-pyramid=none:open-gop=1"
    },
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


@pytest.mark.parametrize("version", [2, 3])
def test_a_lerobot_set_is_kept_at_its_size_with_the_pixels_of_raw(tmp_path, path, version):
    expected = lerobot.write_dataset(tmp_path / "set", version, g="4")
    store = epistore.ingest(tmp_path / "set", path, codec="keep")
    assert codecs_of(store) == {"video"}
    assert record_of(path)["format"] == 3
    for index, episode in enumerate(expected):
        assert_same(store.read(index)["frames/top"], episode.fields["frames/top"])
    epistore.verify(path, tmp_path / "set")
    assert record_of(epistore.ingest(tmp_path / "set", tmp_path / "auto").path)["format"] == 1


@pytest.mark.parametrize("codec", ["h264", "h264:30", "jpeg:50"])
def test_a_store_that_was_encoded_anew_is_compared_with_its_source(tmp_path, path, codec):
    lerobot.write_dataset(tmp_path / "set", 3)
    epistore.ingest(tmp_path / "set", path, codec=codec)
    epistore.verify(path, tmp_path / "set")
    write_video(next(tmp_path.glob("set/**/file-000.mp4")), numbered_frames(14, 50))
    with pytest.raises(epistore.EpistoreError, match="frames/top of episode 0: differs"):
        epistore.verify(path, tmp_path / "set")


@pytest.mark.parametrize(
    "name", ["v21_agilex", "v21_internvla_partial", "v30_cosmos_bridge", "v30_cosmos_fractal"]
)
def test_real_video_is_kept(samples, path, name):
    file = min((samples / "lerobot" / name).rglob("*.mp4"))
    with closing(Video(File.on_disk(file))) as video:
        store = keep(file, [range(len(video))], path)
        steps = [0, 1, 17, 18, 28]
        assert_same(store.read(0, steps)["frames/top"], to_array(video.rows(steps)))
    assert store._snapshot.parts[0].column("frames/top").size < 1.02 * file.stat().st_size


def test_depth_is_kept_and_served_in_metres(tmp_path, path):
    codes = np.random.default_rng(0).integers(4096, size=(6, 32, 48), dtype=np.uint16)
    lossless = {"x265-params": "lossless=1:log-level=none:keyint=2"}
    write_video(tmp_path / "a.mp4", codes, codec="libx265", pixels="gray12le", **lossless)
    with closing(Video(File.on_disk(tmp_path / "a.mp4"), is_depth=True)) as video:
        metres = video.rows(range(6), DepthScale(1, 3, 0, is_logarithmic=False))
        store = write(path, [{"frames/top": metres, "frames/codes": video.rows(range(6))}], "keep")
    assert codecs_of(store) == {"video"}
    assert_same(store.read(0)["frames/codes"], codes[..., None])
    np.testing.assert_allclose(store.read(0)["frames/top"], 1 + codes[..., None] / 4095 * 2, 1e-6)
    small = store.windows(1, resize=(16, 24))[2]["frames/top"]
    assert_same(small[0], store.read(0)["frames/top"][2, 1::2, 1::2])


def remux(target, sources, shift=0, **tags):
    """The packets of files end to end, under the first one's header."""
    with av.open(str(target), "w") as output:
        stream, start = None, 0
        for source in sources:
            with av.open(str(source)) as video:
                stream = stream or output.add_stream_from_template(video.streams.video[0])
                for name, value in tags.items():
                    setattr(stream.codec_context, name, value)
                packets = [packet for packet in video.demux(video=0) if packet.size]
                for packet in packets:
                    packet.pts += (start + shift) * packet.duration
                    packet.dts += (start + shift) * packet.duration
                    packet.stream = stream
                    output.mux(packet)
                start += len(packets)


def test_colour_tags_that_only_the_container_has_are_kept(tmp_path, path):
    untagged = write_video(tmp_path / "a.mp4", moving_frames(5))
    remux(tmp_path / "b.mkv", [tmp_path / "a.mp4"], colorspace=1, color_range=2)
    store = keep(tmp_path / "b.mkv", [range(5)], path)
    assert codecs_of(store) == {"video"}
    with closing(Video(File.on_disk(tmp_path / "b.mkv"))) as video:
        assert_same(store.read(0)["frames/top"], to_array(video.rows(range(5))))
    assert not np.array_equal(store.read(0)["frames/top"], untagged)


def test_frames_that_an_edit_list_hides_still_lead_in(tmp_path, path):
    frames = write_video(tmp_path / "a.mp4", moving_frames(20))
    remux(tmp_path / "b.mp4", [tmp_path / "a.mp4"], shift=-5)
    store = keep(tmp_path / "b.mp4", [range(15)], path)
    assert codecs_of(store) == {"video"}
    assert_same(store.read(0)["frames/top"], frames[5:])


def test_episodes_of_one_file_may_be_encoded_differently(tmp_path, path, caplog):
    files = [tmp_path / "a.mp4", tmp_path / "b.mp4"]
    settings = (f"bframes=0:keyint=4:repeat-headers=1:{own}" for own in ("cabac=0", "crf=35"))
    pairs = zip(files, settings, strict=True)
    frames = [write_video(file, moving_frames(8), **{"x264-params": own}) for file, own in pairs]
    remux(tmp_path / "c.mp4", files)
    store = keep(tmp_path / "c.mp4", [range(8), range(8, 16), range(6, 10)], path)
    for index in (0, 1, 0, 1):
        assert_same(store.read(index, [6, 1])["frames/top"], frames[index][[6, 1]])
    assert_same(store.read(2)["frames/top"], np.concatenate(frames)[6:10])
    assert store._snapshot.parts[0].entry.episodes == 2
    assert "its encoding changes within an episode" in caplog.text


@pytest.mark.parametrize(
    ("name", "options", "reason"),
    [
        ("a.mkv", {"codec": "ffv1"}, "a store cannot hold ffv1 video"),
        ("a.mp4", {"x264-params": "keyint=8:intra-refresh=1:scenecut=0"}, "have no keyframe"),
    ],
)
def test_what_cannot_be_kept_is_decoded_with_a_note(tmp_path, path, caplog, name, options, reason):
    frames = write_video(tmp_path / name, moving_frames(70), **options)
    with closing(Video(File.on_disk(tmp_path / name), start=6)) as video:
        first = int(video.nearest(np.array(6.0)))
        store = write(path, [{"frames/top": video.rows(range(first, first + 10))}], "keep")
    assert_same(store.read(0)["frames/top"], frames[60:])
    assert reason in caplog.text
    assert record_of(path)["format"] == 1


@pytest.mark.parametrize("settings", ["keyint=9:bframes=2", "keyint=8:bframes=5:open-gop=1"])
def test_b_frames_in_an_avi_file_are_decoded_in_order(tmp_path, path, caplog, settings):
    frames = write_video(tmp_path / "a.avi", moving_frames(40), **{"x264-params": X264 + settings})
    episodes = [range(40), range(17, 19), range(1, 40, 7), range(39, 40)]
    store = keep(tmp_path / "a.avi", episodes, path)
    for index, positions in enumerate(episodes):
        assert_same(store.read(index)["frames/top"], frames[positions])
    assert "an AVI file does not say in which order B-frames are shown" in caplog.text
    with closing(Video(File.on_disk(tmp_path / "a.avi"), start=3, stop=3.2)) as video:
        positions = video.nearest(np.array([3.0, 3.1])).tolist()
        assert_same(to_array(video.rows(positions)), frames[30:32])


@pytest.mark.parametrize("version", [2, 3])
def test_an_interrupted_ingest_resumes_with_the_same_packets(
    tmp_path, path, small_tasks, monkeypatch, version
):
    expected = lerobot.write_dataset(tmp_path / "set", version, g="4")
    whole = epistore.ingest(tmp_path / "set", tmp_path / "whole", codec="keep", workers=1)
    write_clip, written = VideoWriter.write, []

    def interrupted(writer, piece, crc=0):
        crc = write_clip(writer, piece, crc)
        written.append(crc)
        if len(written) == len(expected):
            raise KeyboardInterrupt
        return crc

    monkeypatch.setattr(VideoWriter, "write", interrupted)
    with pytest.raises(KeyboardInterrupt):
        epistore.ingest(tmp_path / "set", path, codec="keep", workers=1)
    store = epistore.ingest(tmp_path / "set", path, codec="keep", workers=1)
    checksums = whole._snapshot.checksums("frames/top").tolist()
    assert store._snapshot.checksums("frames/top").tolist() == checksums
    assert written.count(checksums[0]) == 1
    assert_holds(store, expected)
    assert find_damage(path, decode=True) == []


def test_packed_b_frames_are_recognised():
    with pytest.raises(ValueError, match="packed"):
        READERS["mpeg4"](b"\0\0\1\xb6\x40frame\0\0\1\xb6\x80frame", b"")


def test_a_packet_that_was_damaged_in_the_source_is_found_by_decoding(tmp_path, path):
    write_video(tmp_path / "a.mp4", moving_frames(12), g="4", bf="0")
    data = bytearray((tmp_path / "a.mp4").read_bytes())
    with av.open(str(tmp_path / "a.mp4")) as container:
        at, size = [(packet.pos, packet.size) for packet in container.demux()][8]
    data[at + 9 : at + size] = b"\xff" * (size - 9)
    (tmp_path / "a.mp4").write_bytes(data)
    store = keep(tmp_path / "a.mp4", [range(4), range(4, 12)], path)
    assert find_damage(path) == []
    [problem] = find_damage(path, decode=True)
    assert re.fullmatch(r"frames/top of episode 1: .*: step 4 does not decode .*", problem)
    with pytest.raises(epistore.EpistoreError, match="does not decode"):
        store.read(1, [5])
    assert_same(store.read(1, [3])["frames/top"], store.read(1, slice(4))["frames/top"][3:])


def test_tasks_of_kept_video_are_sized_by_its_files(tmp_path, monkeypatch):
    lerobot.write_dataset(tmp_path / "set", 2)
    files = sum(file.stat().st_size for file in (tmp_path / "set").rglob("*") if file.is_file())
    monkeypatch.setattr("epistore.ingesting.plan.MIN_TASK_BYTES", files)
    plans = [make_plan(tmp_path / "set", Settings(codec=c), tmp_path) for c in ("raw", "keep")]
    for plan in plans:  # as if each file held far more than it does
        plan.spans[:] = [replace(s, unit=replace(s.unit, size=10**9)) for s in plan.spans]
    assert [len(plan.tasks()) for plan in plans] == [len(plans[0].spans), 1]
