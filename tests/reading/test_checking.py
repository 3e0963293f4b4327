"""A local store's values are checked as they are read, once for each copy."""

import shutil

import numpy as np
import pytest

import epistore
from epistore import EpistoreError, Loader
from epistore.format.column import Column
from tests.stores import episode, flip_bit, make_store, shard_of, write

CAMERA = "frames/top"


@pytest.fixture
def checked(monkeypatch):
    """The first row of each stretch that is checked. Files count as settled at once."""
    firsts, summed = [], Column.summed_pieces
    monkeypatch.setattr("epistore.io.checked_files._SETTLED_SECONDS", -1)
    monkeypatch.setattr(
        Column,
        "summed_pieces",
        lambda c, rows, sums: firsts.append(rows[0]) or summed(c, rows, sums),
    )
    return firsts


@pytest.mark.parametrize("codec", ["raw", "jpeg", "zstd", "lz4"])
def test_no_reader_goes_on_with_a_damaged_frame(path, codec):
    from torch.utils.data import DataLoader

    make_store(path, [9, 9, 9], codec, size=32)
    shard = shard_of(path, CAMERA)
    flip_bit(shard, (shard.stat().st_size - 27 * 16) // 2)
    for read in (
        lambda store: store.read(1),
        lambda store: list(Loader(store.windows(2), 4)),
        lambda store: list(Loader(store.windows(2), 4, workers=1, shuffle_buffer="40kB")),
        lambda store: list(DataLoader(store.windows(2), 4, num_workers=1)),
    ):
        with pytest.raises(EpistoreError, match="frames/top of episode 1 fails its checksum"):
            read(epistore.open(path))
    assert len(list(Loader(epistore.open(path).select([0, 2]).windows(2), 3))) == 6


@pytest.mark.parametrize("name", ["actions", "masks", "words/bytes"])
def test_small_fields_are_checked_too(path, name):
    write(path, [episode(0, 3) | {"words": ["a", "b", "c"], "masks": np.array([1, 0, 1], bool)}])
    flip_bit(shard_of(path, name), 1)
    with pytest.raises(EpistoreError, match="of episode 0 fails its checksum"):
        epistore.open(path).read(0)


def test_each_copy_is_checked_once(path, tmp_path, checked):
    make_store(path, [9], "raw")
    copy = shutil.copytree(path, tmp_path / "copy")
    for place, checks in [(path, 1), (path, 1), (copy, 2), (copy, 2)]:
        epistore.open(place).windows(1, CAMERA)[0]
        assert len(checked) == checks


def test_a_cache_folder_that_cannot_be_written_only_costs_checks(path, checked, monkeypatch):
    make_store(path, [9], "raw")
    monkeypatch.setenv("XDG_CACHE_HOME", str(path / "zarr.json"))
    for _ in range(2):
        epistore.open(path).windows(1, CAMERA)[0]
    assert len(checked) == 2


def test_a_large_field_is_checked_a_piece_at_a_time_in_a_share_of_the_time(path, monkeypatch):
    now, summed, pieces = [1e12], Column.summed_pieces, []

    def slowly(*arguments):
        for piece in summed(*arguments):
            now[0] += 1
            pieces.append(len(piece))
            yield piece

    monkeypatch.setattr("time.monotonic", lambda: now[0])
    monkeypatch.setattr(Column, "summed_pieces", slowly)
    monkeypatch.setattr("epistore.reading.checking.MAX_CHECKED_AT_ONCE_BYTES", 0)
    monkeypatch.setattr("epistore.reading.checking._BUDGET._spent_until", 0)
    make_store(path, [20], "lz4")
    flip_bit(shard_of(path, CAMERA), 30)
    windows = epistore.open(path).windows(1, CAMERA)

    def train():
        for _ in range(1000):
            now[0] += 1
            windows[19]

    with pytest.raises(EpistoreError, match="episode 0 fails its checksum"):
        train()
    assert len(pieces) == 20
    assert 0.03 < 20 / (now[0] - 1e12) < 0.1


@pytest.mark.parametrize("keeping", [{"resident": True}, {"shuffle_buffer": "10MB"}], ids=str)
def test_rows_that_are_read_only_once_are_checked_whatever_it_takes(path, keeping, monkeypatch):
    monkeypatch.setattr("epistore.reading.checking.MAX_CHECKED_AT_ONCE_BYTES", 0)
    monkeypatch.setattr("epistore.reading.checking._BUDGET._spent_until", np.inf)
    make_store(path, [9, 9], "raw", size=32)
    flip_bit(shard_of(path, CAMERA), 30)
    with pytest.raises(EpistoreError, match="episode 0 fails its checksum"):
        list(Loader(epistore.open(path).windows(1), 4, **keeping))
