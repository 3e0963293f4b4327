import h5py
import numpy as np
import pytest

import epistore
from epistore.core.errors import SourceError, UsageError
from tests.expected import Expected, assert_holds, assert_same
from tests.sources.builders.d3rlpy import COLUMNS, build
from tests.sources.hdf5_files import flags, noise, write

VERSION_1 = {
    "observations": noise(10, 4),
    "actions": np.arange(10, dtype=np.int32),
    "rewards": noise(10),
    "terminals": flags(10, 2, 3).astype(np.float32),
    "episode_terminals": flags(10, 3, 6).astype(np.float32),
    "discrete_action": True,
    "version": "1.0",
}


def version_1(folder, without=None):
    return write(folder / "cartpole.h5", {k: v for k, v in VERSION_1.items() if k != without})


def test_version_1_is_cut_on_episode_terminals_and_ends_once(tmp_path, path, caplog):
    fields = {key: VERSION_1[key] for key in ("observations", "actions", "rewards")}
    fields |= {"terminated": flags(10, 3), "truncated": flags(10, 6)}
    expected = [
        Expected(
            {name: rows[start:stop] for name, rows in fields.items()},
            attrs={"incomplete": True if stop == 10 else None},
        )
        for start, stop in ((0, 4), (4, 7), (7, 10))
    ]
    assert_holds(epistore.ingest(version_1(tmp_path), path), expected)
    assert "where episode_terminals is set" in caplog.text
    assert "terminals before an episode's last row" in caplog.text


def test_version_1_can_be_cut_as_d3rlpy_2_does(tmp_path, path):
    options = {"ends": "terminals,episode_terminals"}
    store = epistore.ingest(version_1(tmp_path), path, options=options)
    assert list(store.seq_lengths) == [3, 1, 3, 3]


def test_version_1_without_episode_terminals(tmp_path, path):
    source = version_1(tmp_path, without="episode_terminals")
    store = epistore.ingest(source, path)
    assert list(store.seq_lengths) == [3, 1, 6]
    assert "truncated" not in store.fields
    store = epistore.ingest(source, path, options={"max_steps": 4}, overwrite=True)
    assert list(store.seq_lengths) == [3, 1, 4, 2]
    assert_same(store.read(2)["truncated"], flags(4, 3))


def test_late_rewards_are_suspected_without_a_version_and_moved_on_request(tmp_path, path, caplog):
    source = version_1(tmp_path, without="version")
    assert_same(epistore.ingest(source, path).read(1)["rewards"], VERSION_1["rewards"][4:7])
    assert "-o late_rewards=true" in caplog.text
    store = epistore.ingest(source, path, options={"late_rewards": "true"}, overwrite=True)
    assert_same(store.read(1)["actions"], VERSION_1["actions"][4:6])
    assert_same(store.read(1)["rewards"], VERSION_1["rewards"][5:7])
    assert_same(store.final(1)["observations"], VERSION_1["observations"][6])
    assert_same(store.read(0)["terminated"], flags(3, 2))


def test_version_2_with_one_stacked_observation_and_columns_of_its_own(tmp_path, path):
    frames = noise(3, 4, 10, 10, dtype="uint8")
    arrays = {
        "version": "2.1",
        "num_episodes": 1,
        "columns": [*COLUMNS, b"costs", b"level"],
        "observations_0": frames,
        "actions_0": noise(3, 1),
        "rewards_0": noise(3, 1),
        "terminated_0": True,
        "costs_0": noise(3),
        "level_0": 7,
    }
    store = epistore.ingest(write(tmp_path / "pong.h5", arrays), path)
    assert_same(store.read(0)["frames/image"], np.moveaxis(frames, 1, -1))
    assert_same(store.read(0)["costs"], noise(3))
    assert store.attrs(0)["level"] == 7


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("version", "2.0", "version 2.0"),
        ("num_episodes", 13, "num_episodes is 13, but it holds 12"),
        ("actions_4", None, "episode 4: actions is missing"),
        ("observations_4_1", noise(1, 3), "observations_4_1: expected 6 rows"),
    ],
)
def test_version_2_damage_is_named(tmp_path, path, name, value, message):
    build(tmp_path)
    with h5py.File(tmp_path / "buffer.h5", "a") as file:
        del file[name]
        if value is not None:
            file[name] = value
    with pytest.raises(SourceError, match=message):
        epistore.ingest(tmp_path, path)


def test_version_2_takes_no_options(tmp_path, path):
    build(tmp_path)
    with pytest.raises(UsageError, match="for version 1"):
        epistore.ingest(tmp_path, path, options={"max_steps": 3})
