"""What a transform leaves alone keeps its bytes, and options never pass over fields in silence."""

import copy

import numpy as np
import pytest

import epistore
from epistore import EpistoreError
from tests.expected import assert_same
from tests.sources.hdf5_files import write
from tests.stores import decoded, encoded, episode, shard_of

FILES = [encoded(frame) for frame in episode(0, 4, size=32)["frames/top"]]


def source(**more):
    return [{"frames/a": FILES[:3], "x": [1, 2, 3], "final": {"frames/a": FILES[3]}} | more]


@pytest.mark.parametrize("codec", ["auto", "jpeg"])
@pytest.mark.parametrize(
    "transform",
    [
        lambda e: e,
        lambda e: {**e, "y": e["frames/a"].mean(axis=(1, 2, 3))},
        lambda e: e | {"y": e["x"]},
        lambda e: {name: rows.copy() for name, rows in e.items()},
        lambda e: {"frames/a": np.asarray(e.pop("frames/a"))},
        copy.deepcopy,
    ],
)
def test_a_camera_that_is_left_alone_keeps_its_files(path, transform, codec):
    store = epistore.ingest(source(), path, transform=transform, codec=codec)
    assert shard_of(path, "frames/a").read_bytes().startswith(b"".join(FILES[:3]))
    assert shard_of(path, "final/frames/a").read_bytes().startswith(FILES[3])
    assert_same(store.read(0)["frames/a"], decoded(FILES[:3]))


@pytest.mark.parametrize(
    "get",
    [
        lambda e: e["frames/a"],
        lambda e: e.get("frames/a"),
        lambda e: e.setdefault("frames/a"),
        lambda e: dict(e)["frames/a"],
        lambda e: e.copy()["frames/a"],
        lambda e: ({} | e)["frames/a"],
        lambda e: next(iter(e.values())),
    ],
)
def test_a_change_in_place_counts_however_the_camera_was_reached(path, get):
    def transform(episode):
        assert isinstance(episode, epistore.Episode)
        assert type(get(episode)) is np.ndarray
        get(episode)[2, 5, 5, 0] ^= 1
        return episode

    expected = decoded(FILES[:3])
    expected[2, 5, 5, 0] ^= 1
    store = epistore.ingest(source(), path, transform=transform)
    assert_same(store.read(0)["frames/a"], expected)
    assert store.final(0) == {}


def test_a_camera_is_decoded_only_if_the_transform_looks_at_it(path, tmp_path, caplog):
    items = source(**{"frames/b": [FILES[0], b"no image", FILES[0]]})
    assert len(epistore.ingest(items, path, transform=lambda e: {"x": e["x"]})) == 1
    items += source(**{"frames/b": FILES[:3]})
    assert len(epistore.ingest(items, tmp_path / "b", transform=dict, skip_bad=True)) == 1
    assert "skipped: episode 0: field 'frames/b': step 1" in caplog.text


def test_resize_or_a_codec_that_touches_no_field_says_so(path, tmp_path, caplog):
    items, options = (
        [{"pixels": np.ones((2, 8, 8, 3), np.uint8)}],
        {"resize": "4x4", "codec": "lz4"},
    )
    epistore.ingest(items, path, rename={"pixels": "frames/top"}, **options)
    assert not caplog.text
    epistore.ingest(items, tmp_path / "other", **options)
    assert "resize changed nothing" in caplog.text
    assert "the codec lz4 changed nothing" in caplog.text


@pytest.mark.parametrize("bad", [7, [None], [[1], [1, 2]], [], np.ma.ones(1)])
def test_a_dropped_field_of_an_iterable_may_hold_anything(path, bad):
    items = [{"x": [1]}, {"x": [2], "bad": bad, "final": {"bad": bad}}]
    assert len(epistore.ingest(items, path, drop="bad")) == 2
    with pytest.raises(EpistoreError, match="drop 'bda' matches no field"):
        epistore.ingest(items[:1], path, drop="bda", overwrite=True)


def test_a_dropped_field_may_be_in_some_files_only(
    path, tmp_path, small_tasks, monkeypatch, caplog
):
    # ALOHA's files, since planning looks into every table and would meet the field there.
    (folder := tmp_path / "source").mkdir()
    steps = {"observations/qpos": np.ones((3, 2)), "action": np.ones((3, 2))}
    for number, more in enumerate([{}, {"debug": np.ones(3)}, {}]):
        write(folder / f"episode_{number}.hdf5", steps | more)
    assert len(epistore.ingest(folder, path, drop="debug", workers=1)) == 3
    monkeypatch.setattr("epistore.ingesting.plan._EPISODES_TO_FIND_DROPPED", 1)
    assert len(epistore.ingest(folder, tmp_path / "late", drop="debug", workers=1)) == 3
    assert "no field of the first episodes" in caplog.text
    with pytest.raises(EpistoreError, match="Did you mean 'actions'"):
        epistore.ingest(folder, tmp_path / "misspelt", drop="action")
