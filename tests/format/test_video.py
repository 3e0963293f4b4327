"""Columns of video: their bytes, what a read decodes, and upkeep."""

import json
import multiprocessing
import shutil
import struct
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import av
import google_crc32c
import numpy as np
import pytest
import zarr

import epistore
from epistore.core import video as decoding
from epistore.core.clips import Clip, ClipError, Packet, Stream
from epistore.core.errors import StoreError
from epistore.core.fields import Field
from epistore.format import h264
from epistore.format.zarr_video import VideoCodec
from epistore.io.file import File
from epistore.sources.containers.video import Video
from epistore.upkeep.verify import find_damage
from tests.expected import assert_same
from tests.format import every_video
from tests.format.every_video import FROZEN, POSITIONS
from tests.format.test_h264 import smooth_frames
from tests.sources.videos import beside_a_table, moving_frames, write_video
from tests.stores import encoded, record_of, write

TOP = "frames/top"
CUTS = [(0, 13), (13, 14), (14, 40)]


@pytest.fixture
def stores(tmp_path):
    """The same episodes as kept video and as raw pixels. A keyframe comes every 12 frames."""
    settings = "keyint=12:scenecut=0:bframes=2:b-adapt=0:b-pyramid=none"
    write_video(tmp_path / "a.mp4", moving_frames(40), **{"x264-params": settings})
    with closing(Video(File.on_disk(tmp_path / "a.mp4"))) as video:
        episodes = [{TOP: video.rows(range(*cut)), "actions": np.arange(*cut)} for cut in CUTS]
        return [write(tmp_path / codec, episodes, codec, per_part=2) for codec in ("keep", "raw")]


@pytest.fixture
def decoded(monkeypatch):
    """The packets that are handed to a decoder."""
    packets, data = [], Clip.data
    monkeypatch.setattr(Clip, "data", lambda clip, n: packets.append(n) or data(clip, n))
    return packets


def folder_of(path, part=0):
    return path / record_of(path)["parts"][part]["path"] / TOP


def test_the_frozen_store_of_format_2_still_opens():
    store = epistore.open(FROZEN)
    for number in range(len(every_video.ENCODINGS)):
        expected = every_video.frames(number)[POSITIONS]
        assert np.abs(store.read(number)[TOP].astype(int) - expected).max() <= 3
    described = store._snapshot.parts[0].column(TOP).describe()
    assert described["video_codecs"] == sorted(every_video.ENCODINGS)
    epistore.verify(FROZEN)


def test_a_clip_is_as_the_format_page_says():
    [codec] = json.loads((folder_of(FROZEN) / "zarr.json").read_text())["codecs"]
    assert codec == {"name": "epistore.video", "configuration": {"clips": 5}}
    content = (folder_of(FROZEN) / "c/0/0/0/0").read_bytes()
    index = np.frombuffer(content[-4 - 16 * 6 : -4], "<u8").reshape(6, 2).tolist()
    *clips, directory = (content[start : start + size] for start, size in index)
    assert np.frombuffer(directory[:-4], "<u8").reshape(5, 5)[:, [0, 4]].tolist() == [
        [5, number] for number in range(5)
    ]
    clip = clips[3]
    crc, steps, count, stream_bytes = struct.unpack_from("<4I", clip)
    numbers = np.frombuffer(clip, "<u4", steps + 3 * count + 1, 16)
    shown, edges, orders, crcs = np.split(numbers, np.cumsum([steps, count + 1, count]))
    start = 16 + numbers.nbytes + count + stream_bytes
    assert crc == google_crc32c.value(clip[4:start])
    assert json.loads(clip[start - stream_bytes : start])["codec"] == "vp9"
    packets = [clip[start + edges[n] : start + edges[n + 1]] for n in range(count)]
    assert list(map(google_crc32c.value, packets)) == crcs.tolist()
    decoder = av.CodecContext.create("vp9", "r")
    frames = [f for data in [*packets, None] for f in decoder.decode(data and av.Packet(data))]
    pixels = np.stack([frames[order].to_ndarray(format="rgb24") for order in orders[shown]])
    assert_same(pixels, epistore.open(FROZEN).read(3)[TOP])


def test_zarr_reads_pixels_and_decodes_only_what_it_is_asked_for(stores, decoded):
    zarr.registry.register_codec("epistore.video", VideoCodec)
    array = zarr.open_array(folder_of(stores[0].path), mode="r")
    expected = zarr.open_array(folder_of(stores[1].path), mode="r")[...]
    assert_same(array[12], expected[12])
    assert len(decoded) == 1
    for key in (np.s_[...], np.s_[3:14:5, 2:9, :, 1], np.s_[-1, 5], np.s_[[13, 2, 2]]):
        assert_same(array[key], expected[key])
    if zarr.__version__ not in ("3.1.4", "3.1.5"):  # which fail on a number among lists
        assert_same(array.oindex[[5, 1], 3, [0, 7]], expected[[5, 1], 3][:, [0, 7]])
    assert_same(array.vindex[[5, 1], 3, [0, 7], 0], expected[[5, 1], 3, [0, 7], 0])


def test_a_batch_decodes_each_packet_once_and_no_more_than_it_needs(stores, decoded):
    stores[0].read(0, [6])  # shown as I B B P B B P, and stored as I P B B P B B
    assert decoded == [0, 1, 4]
    decoded.clear()
    stores[0].read(0, [4, 12, 1, 4, 0])
    assert decoded == [0, 1, 2, 4, 5, 12]


def test_the_lead_in_is_what_reads_at_random_decode_in_vain(stores, decoded):
    for step in range(26):
        stores[0].read(2, [step])
    assert stores[0]._snapshot.parts[1].column(TOP).lead_in == (len(decoded) - 26) / 26


def test_windows_and_transitions_equal_those_of_raw(stores):
    for make in (lambda s: s.windows({TOP: [-3, 0, 2]}), lambda s: s.transitions()):
        kept, raw = (epistore.Loader(make(store), 16, seed=1, workers=2) for store in stores)
        for found, expected in zip(kept, raw, strict=True):
            for name in expected:
                assert_same(np.asarray(found[name]), np.asarray(expected[name]), name)


@pytest.mark.parametrize("fit", ["stretch", "pad", "crop"])
@pytest.mark.parametrize("size", [(20, 20), (17, 41), (96, 96), (48, 32)])
def test_frames_are_resized_much_as_raw_ones_are(tmp_path, fit, size):
    video = write(tmp_path / "video", [{TOP: smooth_frames(3, (48, 64))}], "h264:10")
    raw = write(tmp_path / "raw", [{TOP: video.read(0)[TOP]}], "raw")
    found, expected = (s.windows(3, resize=size, fit=fit)[0][TOP] for s in (video, raw))
    assert np.abs(np.asarray(found).astype(int) - np.asarray(expected)).mean() < 2.5
    assert_same(np.asarray(found).any(-1), np.asarray(expected).any(-1))


@pytest.mark.parametrize(
    "encoding",
    [
        {"pixels": "yuv420p", "colorspace": "bt709"},
        {"pixels": "yuvj420p"},
        {"pixels": "yuv422p"},
        {"pixels": "yuv444p"},
        {"pixels": "yuv420p10le", "chroma_sample_location": "center"},
        {"pixels": "gray"},
    ],
    ids=str,
)
def test_a_crop_has_the_colours_of_the_whole_frame(tmp_path, path, encoding):
    beside_a_table(tmp_path / "set", moving_frames(3, (400, 480)), **encoding)
    store = epistore.ingest(tmp_path / "set", path, codec="keep", workers=0)
    whole = store.windows(3)[0][TOP]
    found = store.windows(3, resize=(400, 400), fit="crop")[0][TOP]
    # At the edges, colours may be interpolated without the neighbours that were cut off.
    assert_same(found[:, :, 4:-4], whole[:, :, 44:436])


def test_shrinking_is_antialiased(path):
    stripes = np.zeros((1, 96, 96, 3), np.uint8)
    stripes[:, ::2] = stripes[:, :, ::2] = 255
    small = write(path, [{TOP: stripes}], "h264:1").windows(1, resize=(13, 13))[0][TOP]
    assert np.ptp(np.asarray(small)[:, 1:-1, 1:-1]) < 16


def read_last(path):
    return epistore.open(path).read(2)[TOP]


def test_threads_and_forks_have_their_own_decoders(stores):
    kept, expected = stores[0], stores[1].read(2)[TOP]
    with ThreadPoolExecutor(4) as threads:
        frames = threads.map(lambda step: kept.read(2, [step])[TOP][0], range(26))
        assert_same(np.stack(list(frames)), expected)
    kept.read(0)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert_same(pool.apply(read_last, [kept.path]), expected)


def test_few_decoders_stay_open(tmp_path):
    for side in range(2, 30, 2):
        write(tmp_path / str(side), [{TOP: smooth_frames(1, (side, 8))}], "h264").read(0)
    assert len(decoding._idle._decoders) == 8


def test_upkeep_copies_clips_as_they_are(stores, tmp_path, monkeypatch):
    kept, raw = stores
    checksums = kept._snapshot.checksums(TOP).tolist()
    monkeypatch.setattr(decoding._idle, "take", None)
    merged = epistore.merge([kept.path], tmp_path / "merged")
    compacted = epistore.compact(merged.path, drop=[1])
    staged = epistore.stage(compacted.path, tmp_path / "staged")
    epistore.verify(staged.path)
    monkeypatch.undo()
    assert len(record_of(staged.path)["parts"]) == 1
    assert staged._snapshot.checksums(TOP).tolist() == checksums[::2]
    assert_same(staged.read(1)[TOP], raw.read(2)[TOP])


def test_a_failed_episode_leaves_no_clip_behind(path, monkeypatch):
    monkeypatch.setattr(h264, "CLIP_BYTES", 1)
    frames = smooth_frames(20, (16, 16))
    files = [*(encoded(frame, "PNG") for frame in frames), b"not an image"]
    with epistore.Writer(path, codec="h264") as writer:
        writer.add({TOP: frames})
        with pytest.raises(epistore.EpistoreError, match="step 20"):
            writer.add({TOP: files})
        writer.add({TOP: frames})
    epistore.verify(path)
    assert_same(epistore.open(path).read(1)[TOP], epistore.open(path).read(0)[TOP])


def test_any_changed_byte_is_an_error_or_harmless(path):
    shutil.copytree(FROZEN, path)
    file = folder_of(path) / "c/0/0/0/0"
    content = file.read_bytes()
    expected = [epistore.open(FROZEN).read(index)[TOP] for index in range(5)]
    for at in range(0, len(content), 23):
        file.write_bytes(content[:at] + bytes([content[at] ^ 4]) + content[at + 1 :])
        store = epistore.open(path)
        for index in range(5):
            with suppress(StoreError):
                assert_same(store.read(index)[TOP], expected[index])
        assert find_damage(path)


def test_a_clip_opens_no_other_decoder_and_makes_no_larger_frame():
    [content] = h264.encode_h264(smooth_frames(1, (512, 512)))
    with pytest.raises(ClipError):
        list(decoding.decode(Clip(content), [0], Field(np.dtype(np.uint8), (8, 8, 3))))
    with pytest.raises(ClipError, match="unknown kind"):
        Clip.pack(Stream("png"), [Packet(b"x", 0, True, False)], [0])


def test_a_dataloader_whose_workers_start_afresh_gives_the_pixels_of_raw(stores):
    from torch.utils.data import DataLoader

    kept, raw = (store.windows(2) for store in stores)
    [found] = DataLoader(kept, len(kept), num_workers=1, multiprocessing_context="spawn")
    [expected] = DataLoader(raw, len(raw))
    assert_same(found[TOP].numpy(), expected[TOP].numpy())


def test_a_damaged_clip_is_not_copied(stores):
    file = folder_of(stores[0].path) / "c/0/0/0/0"
    file.write_bytes(b"\0\0\0\0" + file.read_bytes()[4:])
    with pytest.raises(StoreError, match="damaged"):
        epistore.compact(stores[0].path)
    assert_same(epistore.compact(stores[0].path, drop=[0]).read(1)[TOP], stores[1].read(2)[TOP])
