"""Many small commits: their parts are joined, and no reader notices."""

import gc
import os
import pickle

import pytest

import epistore
from epistore import Writer
from epistore.format.part import Part
from epistore.reading.view import episodes_of
from tests.expected import Expected, assert_holds
from tests.stores import episode, flip_bit, record, record_of, shard_of

EPISODES = [Expected(episode(n, 1 + n % 3), attrs={"n": n}) for n in range(60)]


@pytest.fixture(autouse=True)
def eager(monkeypatch):
    monkeypatch.setattr("epistore.writing.joining._PARTS_PER_JOIN", 4)
    monkeypatch.setattr("epistore.writing.joining._GRACE_SECONDS", 0)


def commit(writer, episodes):
    for each in episodes:
        writer.add(each.fields, each.attrs)
        writer.commit()


def folders(path):
    return len(list(path.glob("parts/*-*")))


def test_few_files_are_left_and_each_episode_is_copied_a_few_times(path, monkeypatch):
    copies, encoded = [], Part.encoded
    monkeypatch.setattr(Part, "encoded", lambda *given: copies.append(1) or encoded(*given))
    with Writer(path, join=True) as writer:
        commit(writer, EPISODES[:50])
        assert folders(path) <= 6
        for each in EPISODES[50:]:
            record(writer, each)
    assert folders(path) == len(record_of(path)["parts"]) <= 3
    assert not list(path.glob("retired/*/zarr.json"))
    assert len(copies) < 10 * len(EPISODES)
    assert_holds(epistore.open(path), EPISODES)
    epistore.verify(path)


def test_a_writer_for_each_episode_joins_them_too(path):
    for each in EPISODES[:10]:
        with Writer(path, append=True, join=True) as writer:
            commit(writer, [each])
    assert folders(path) == 1
    assert_holds(epistore.open(path), EPISODES[:10])


def test_open_readers_and_their_later_workers_keep_their_parts(path):
    readers = {}
    with Writer(path, join=True) as writer:
        for count, each in enumerate(EPISODES[:30], 1):
            commit(writer, [each])
            if count in (2, 4, 5, 19, 22, 23):
                readers[count] = epistore.open(path)
        for count in readers:
            assert_holds(pickle.loads(pickle.dumps(readers[count])), EPISODES[:count])
            assert_holds(readers[count], EPISODES[:count])


def test_parts_go_once_their_last_reader_has(path):
    with Writer(path, join=True) as writer:
        commit(writer, EPISODES[:3])
        reader = epistore.open(path)
        commit(writer, EPISODES[3:4])
        assert folders(path) == 5
        del reader
        gc.collect()
    assert folders(path) == 1


def test_a_reader_in_another_process_holds_its_parts(path):
    with Writer(path, join=True) as writer:
        commit(writer, EPISODES[:3])
        store, (wait, go) = epistore.open(path), os.pipe()
        if not (child := os.fork()):
            try:
                os.read(wait, 1)
                assert_holds(store, EPISODES[:3])
                os._exit(0)
            finally:
                os._exit(1)
        del store
        gc.collect()
        commit(writer, EPISODES[3:10])
    os.write(go, b"!")
    assert os.waitpid(child, 0)[1] == 0


def test_a_trainer_follows_the_joins(path):
    with Writer(path, join=True) as writer:
        commit(writer, EPISODES[:2])
        snapshot = episodes_of(epistore.open(path)).snapshot
        for start in range(2, 30, 7):
            commit(writer, EPISODES[start : start + 7])
            snapshot = snapshot.refreshed()
            assert_holds(epistore.Store(snapshot), EPISODES[: start + 7])


def test_only_a_writers_small_parts_are_joined(path, monkeypatch):
    epistore.ingest([EPISODES[0].fields], path)
    monkeypatch.setattr("epistore.writing.joining._JOINABLE_BYTES", 30_000)
    address = pickle.dumps(epistore.open(path))
    with Writer(path, append=True, join=True) as writer:
        commit(writer, [Expected(episode(1, 200)), *EPISODES[:4]])
    assert folders(path) == 3
    assert_holds(pickle.loads(address), [Expected(EPISODES[0].fields)])
    assert [part["episodes"] for part in record_of(path)["parts"]] == [1, 1, 4]


def test_a_damaged_part_stops_the_joining_and_not_the_recording(path, caplog):
    with Writer(path, join=True) as writer:
        commit(writer, EPISODES[:2])
        flip_bit(shard_of(path, "actions"), 0)
        commit(writer, EPISODES[2:6])
    assert "stops joining" in caplog.text
    assert_holds(epistore.open(path).select(range(1, 6)), EPISODES[1:6])


def test_recorded_episodes_are_joined_unasked_and_added_ones_are_not(path):
    with Writer(path) as writer:
        commit(writer, EPISODES[:5])
        for each in EPISODES[5:10]:
            record(writer, each)
    assert [part["episodes"] for part in record_of(path)["parts"]] == [1] * 5 + [4 + 1]
