"""Many chunks decoded in one call, against the frames that were written."""

import random
import struct

import numpy as np
import pytest

import epistore
from epistore.format.codecs import CODECS
from epistore.format.frames import FramesColumn
from tests.expected import assert_same
from tests.stores import episode, make_store, shard_of, write

pytestmark = pytest.mark.parametrize("codec", ["lz4", "zstd"])

FRAMES = episode(0, 8, size=16)["frames/top"]


def decode_joined(codec, chunks):
    out, sizes = np.zeros_like(FRAMES), np.array([len(chunk) for chunk in chunks])
    is_done = CODECS[codec].decode_joined(list(map(memoryview, chunks)), sizes, out)
    return out if is_done else None


def chunks_of(codec, frames=FRAMES):
    return [CODECS[codec].encode(frame) for frame in frames]


def edge_windows(episodes, offsets):
    return np.array(
        [
            frames[np.clip(np.add(offsets, step), 0, len(frames) - 1)]
            for frames in (each["frames/top"] for each in episodes)
            for step in range(len(frames))
        ]
    )


@pytest.mark.parametrize("size", [16, 96, 224])
def test_a_batch_needs_no_call_per_frame(path, codec, size, monkeypatch):
    store, episodes = make_store(path, [8, 9, 8], codec, per_part=1, size=size)
    monkeypatch.delattr(FramesColumn, "decode_row")
    batch = store.windows(8, pad=None)[[3, 0, 2]]["frames/top"]
    assert_same(batch, np.stack([episodes[number]["frames/top"][-8:] for number in (2, 0, 1)]))


@pytest.mark.parametrize("offsets", [range(-2, 8), range(8, 0, -1), [0], range(0, 14, 2)], ids=str)
def test_repeats_padding_and_unlike_parts_in_one_batch(path, codec, offsets):
    episodes = [episode(number, length, size=16) for number, length in enumerate([9, 1, 20, 12, 7])]
    episodes[2]["frames/top"][5] = np.random.default_rng(0).integers(0, 256, (16, 16, 3))
    for each, name in zip(episodes, [codec, codec, codec, "raw", "zstd"], strict=True):
        with epistore.Writer(path, codec=name, append=path.exists()) as writer:
            writer.add(each)
    store, expected = epistore.open(path), edge_windows(episodes, offsets)
    edged, zeroed = (store.windows({"frames/top": offsets}, pad=pad) for pad in ("edge", "zeros"))
    random = np.random.default_rng(0)
    for indices in (np.arange(49), *(random.integers(49, size=n) for n in (1, 2, 3, 9) * 9)):
        assert_same(edged[indices]["frames/top"], expected[indices])
        batch = zeroed[indices]
        real = batch["masks/frames/top"][..., None, None, None]
        assert_same(batch["frames/top"], expected[indices] * real)


def test_frames_of_several_blocks_are_read(path, codec):
    store, episodes = make_store(path, [7], codec, size=400)
    assert_same(store.read(0)["frames/top"], episodes[0]["frames/top"])


def test_sizes_that_only_add_up_are_not_taken(codec):
    chunks = chunks_of(codec)
    assert_same(decode_joined(codec, chunks), FRAMES)
    chunks[3:5] = chunks_of(codec, np.split(FRAMES[3:5].reshape(-1), [FRAMES[0].size - 48]))
    assert decode_joined(codec, chunks) is None


def test_a_chunk_hidden_in_a_skippable_frame_leaves_no_stale_pixels(codec):
    chunks = chunks_of(codec)
    chunks[3] += struct.pack("<2I", 0x184D2A50, len(chunks[4]))
    assert decode_joined(codec, chunks) is None


def test_a_damaged_chunk_decodes_as_it_does_alone_or_not_at_all(codec):
    rng, accepted = random.Random(0), 0
    for _ in range(3000):
        chunks, row = chunks_of(codec), rng.randrange(len(FRAMES))
        damaged = bytearray(chunks[row])
        damaged[rng.randrange(len(damaged))] ^= 1 << rng.randrange(8)
        chunks[row] = bytes(damaged[: rng.choice([None, rng.randrange(len(damaged))])])
        if (frames := decode_joined(codec, chunks)) is not None:
            expected = FRAMES.copy()
            CODECS[codec].decode_into(chunks[row], expected[row])
            assert_same(frames, expected)
            accepted += 1
    assert 0 < accepted < 3000


def test_damage_in_a_batch_is_named_by_its_row(path, codec, monkeypatch):
    """As in a large field, whose checksums may not have been reached yet."""
    monkeypatch.setattr("epistore.reading.checking.Checker.check", lambda *_: None)
    write(path, [{"frames/top": FRAMES}], codec)
    file, start = shard_of(path, "frames/top"), sum(map(len, chunks_of(codec)[:5]))
    data = bytearray(file.read_bytes())
    data[start + 5] ^= 1  # in the size that the chunk states
    file.write_bytes(data)
    with pytest.raises(epistore.EpistoreError, match="row 5 does not decode"):
        epistore.open(path).read(0)
