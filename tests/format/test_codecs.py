import numpy as np
import pytest

import epistore
from epistore.format.codecs import CODECS
from tests.expected import assert_same
from tests.stores import decoded, encoded, episode, record_of, write


def codecs_of(store, name="frames/top"):
    return [part.column(name).codec.name for part in store._snapshot.parts]


def photo(length, size=64):
    return np.random.default_rng(length).integers(0, 256, (length, size, size, 3), np.uint8)


@pytest.mark.parametrize("codec", CODECS.values(), ids=CODECS)
@pytest.mark.parametrize("size", [4, 15, 17, 200])
def test_a_chunk_of_another_size_never_leaves_stale_pixels(codec, size):
    chunk = codec.encode(photo(1, size)[0])
    with pytest.raises((ValueError, RuntimeError)):
        codec.decode_into(chunk, np.empty((16, 16, 3), np.uint8))


def test_auto_compresses_only_what_shrinks_several_times(path):
    fields = {"frames/top": episode(0, 9, size=64)["frames/top"], "frames/photo": photo(9)}
    store = write(path, [fields])
    assert codecs_of(store) in (["lz4"], ["zstd"])
    assert codecs_of(store, "frames/photo") == ["raw"]
    for name, frames in fields.items():
        assert_same(store.read(0)[name], frames)


def test_auto_loses_nothing_when_jpeg_and_other_episodes_alternate(path):
    jpegs = [encoded(frame) for frame in photo(3)]
    pngs = [encoded(frame, "PNG") for frame in photo(2)]
    store = write(path, [{"frames/top": rows} for rows in (jpegs, photo(4), pngs, jpegs)])
    assert codecs_of(store) == ["jpeg", "raw", "jpeg"]
    expected = [decoded(jpegs), photo(4), photo(2), decoded(jpegs)]
    for index, frames in enumerate(expected):
        assert_same(store.read(index)["frames/top"], frames)
    windows = store.windows(1)
    assert_same(windows[:]["frames/top"][:, 0], np.concatenate(expected))


def test_a_final_frame_given_as_pixels_stays_exact_beside_jpeg_steps(path):
    with epistore.Writer(path) as writer:
        files = [encoded(frame) for frame in photo(2)]
        writer.add({"frames/top": files}, final={"frames/top": photo(1)[0]})
    assert_same(epistore.open(path).final(0)["frames/top"], photo(1)[0])


def test_a_cut_off_jpeg_is_refused_although_its_header_is_whole(path):
    files = [encoded(frame) for frame in photo(3)]
    files[2] = files[2][: len(files[2]) * 2 // 3]
    with pytest.raises(epistore.EpistoreError, match=r"'frames/top'.*step 2.*cut off"):
        write(path, [{"frames/top": files}])


def test_a_jpeg_with_stray_bytes_is_stored_as_its_pixels(path, caplog):
    files = [encoded(frame) for frame in photo(3)]
    at = files[1].index(b"\xff\xda")
    files[1] = files[1][:at] + b"\x01\x02\x03" + files[1][at:]
    store = write(path, [{"frames/top": files}])
    assert codecs_of(store) == ["raw"]
    assert_same(store.read(0)["frames/top"], decoded(files))
    assert "irregular" in caplog.text


@pytest.mark.parametrize("odd", [photo(1, 32)[0], photo(1)[0, ..., :1]], ids=["size", "channels"])
def test_a_jpeg_of_another_shape_is_refused(path, odd):
    with pytest.raises(epistore.EpistoreError, match="step 1 is uint8"):
        write(path, [{"frames/top": [encoded(photo(1)[0]), encoded(odd)]}])


def test_jpeg_is_close_and_leaves_depth_exact(path):
    smooth = np.broadcast_to(np.arange(64, dtype=np.uint8)[:, None] * 3, (2, 64, 64, 3))
    depth = np.arange(2 * 16, dtype=np.uint16).reshape(2, 4, 4, 1) * 999
    store = write(path, [{"frames/top": smooth, "frames/depth": depth}], "jpeg")
    assert codecs_of(store) == ["jpeg"]
    assert np.abs(store.read(0)["frames/top"].astype(int) - smooth).max() <= 3
    assert_same(store.read(0)["frames/depth"], depth)
    assert record_of(path)["format"] == 1
