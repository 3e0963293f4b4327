import numpy as np
import pytest

import epistore
from epistore.core.errors import UsageError
from epistore.format import h264
from tests.stores import episode


def smooth_frames(count, size):
    rows, columns = np.mgrid[: size[0], : size[1]]
    planes = [[rows * 2 + n * 6, columns * 2 + 30, rows * 0 + 250 - n * 9] for n in range(count)]
    return np.moveaxis(np.array(planes), 1, -1).clip(0, 255).astype(np.uint8)


def write(path, codec, *episodes):
    with epistore.Writer(path, codec=codec) as writer:
        for fields in episodes:
            writer.add(fields)
    return epistore.open(path)


@pytest.mark.parametrize("size", [(48, 64), (47, 63), (2, 2), (1, 1), (5, 18)])
@pytest.mark.parametrize("steps", [1, 2, 11])
def test_frames_of_any_size_come_back_in_order_and_nearly_the_same(
    tmp_path, monkeypatch, size, steps
):
    monkeypatch.setattr(h264, "CLIP_BYTES", 100)
    frames = smooth_frames(steps, size)
    store = write(tmp_path / "a", "h264:10", {"frames/top": frames})
    found = store.read(0)["frames/top"]
    assert np.abs(found.astype(int) - frames).mean((1, 2, 3)).max() < 2.5
    for step in range(steps):
        assert np.array_equal(store.read(0, [step])["frames/top"][0], found[step])


@pytest.mark.parametrize(("low", "high"), [("h264:40", "h264:15"), ("jpeg:30", "jpeg:98")])
def test_the_number_sets_the_quality(tmp_path, low, high):
    frames = smooth_frames(6, (48, 64))
    stores = [write(tmp_path / str(n), c, {"frames/a": frames}) for n, c in enumerate((low, high))]
    worse, better = (np.abs(s.read(0)["frames/a"].astype(int) - frames).mean() for s in stores)
    assert better < worse / 1.5


@pytest.mark.parametrize("codec", ["h264:", "h264:0", "h264:52", "h264:x", "jpeg:101", "raw:3"])
def test_a_bad_number_is_refused(tmp_path, codec):
    with pytest.raises(UsageError, match="the codec .* takes"):
        epistore.Writer(tmp_path / "a", codec=codec)


def test_depth_and_stacked_frames_stay_exact(tmp_path, caplog):
    random = np.random.default_rng(0)
    episode = {
        "frames/depth": random.integers(9999, size=(3, 8, 8, 1), dtype=np.uint16),
        "frames/stack": random.integers(256, size=(3, 8, 8, 4), dtype=np.uint8),
    }
    found = write(tmp_path / "a", "h264", episode).read(0)
    assert all(np.array_equal(found[name], rows) for name, rows in episode.items())
    assert "frames/depth is uint16" in caplog.text


def test_only_some_episodes_have_a_final_frame(tmp_path):
    frames = smooth_frames(6, (48, 64))
    with_final = epistore.Episode({"frames/a": frames[:5]}, final={"frames/a": frames[5]})
    without = {"frames/a": frames}
    store = write(tmp_path / "a", "h264:10", without, with_final, without)
    assert [list(store.final(n)) for n in range(3)] == [[], ["frames/a"], []]
    assert np.abs(store.final(1)["frames/a"].astype(int) - frames[5]).mean() < 2.5
    epistore.verify(tmp_path / "a")


@pytest.mark.parametrize("size", [32, 96])
def test_the_same_frames_always_give_the_same_bytes(size):
    frames = episode(0, 13, size=size)["frames/top"]
    assert len({b"".join(h264.encode_h264(frames)) for _ in range(12)}) == 1
