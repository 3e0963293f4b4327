import zipfile
from itertools import pairwise

import numpy as np
import pytest

import epistore
from epistore.core.errors import SourceError
from tests.expected import Expected, assert_holds
from tests.sources.builders.flat_npz import build, write_ogbench

ROWS = np.arange(14.0).reshape(7, 2)


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr("epistore.sources.containers.npz.BLOCK_BYTES", 5000)


def test_arrays_are_streamed_once_from_start_to_end(tmp_path, path, small_blocks, monkeypatch):
    episodes = write_ogbench(tmp_path / "a.npz", (5, 9, 2, 7), "train", side=24)
    reads, read = [], zipfile.ZipExtFile.read
    monkeypatch.setattr(zipfile.ZipExtFile, "seek", None)
    monkeypatch.setattr(zipfile.ZipExtFile, "read", lambda s, n: reads.append(n) or read(s, n))
    assert_holds(epistore.ingest(tmp_path / "a.npz", path, workers=1), episodes)
    assert 0 < max(reads) <= 3 * 24 * 24 * 3


def test_no_episode_is_kept_from_an_array_whose_checksum_fails(tmp_path, path, small_blocks):
    (tmp_path / "set").mkdir()
    episodes = build(tmp_path / "set")
    victim = tmp_path / "set/visual-cube-v0.npz"
    write_ogbench(victim, (5, 9, 7), "train", side=24)
    data = bytearray(victim.read_bytes())
    data[3000] ^= 1
    victim.write_bytes(data)
    with pytest.raises(SourceError, match="v0.npz, observations.*corrupt"):
        epistore.ingest(victim, path)
    assert_holds(epistore.ingest(victim.parent, path, skip_bad=True), episodes[3:])


def test_a_tail_without_terminal_is_marked(tmp_path, path):
    file = tmp_path / "maze-v0.npz"
    np.savez(file, observations=ROWS, actions=-ROWS, terminals=np.arange(7) == 3)
    store = epistore.ingest(file, path)
    assert [store.read(i)["truncated"].tolist() for i in range(2)] == [[0, 0, 1], [0, 0]]
    assert [store.attrs(i).get("incomplete") for i in range(2)] == [None, True]


def test_with_rewards_a_terminal_row_is_a_step(tmp_path, path):
    flags = {"terminals": np.arange(7) == 3, "timeouts": np.arange(7) == 6}
    np.savez(tmp_path / "a.npz", observations=ROWS, actions=-ROWS, rewards=ROWS[:, :1], **flags)
    fields = {"observations": ROWS, "actions": -ROWS, "rewards": ROWS[:, 0]}
    fields |= {"terminated": flags["terminals"], "truncated": flags["timeouts"]}
    episodes = [Expected({k: v[at] for k, v in fields.items()}) for at in np.s_[:4, 4:]]
    assert_holds(epistore.ingest(tmp_path / "a.npz", path), episodes)


@pytest.mark.parametrize("flattened", [False, True])
@pytest.mark.parametrize(("bounds", "returns"), [([0, 3, 4, 7], [3.0, 1.0, 3.0]), ([0, 7], 7.0)])
def test_a_teacher_file(tmp_path, path, flattened, bounds, returns):
    starts = np.isin(np.arange(7), bounds).astype(float)
    arrays = {"actions": -ROWS, "episode_starts": starts}
    if flattened:
        arrays = {"actions": -ROWS.ravel(), "episode_starts": starts.repeat(2)}
    file = tmp_path / "teacher.npz"
    np.savez(file, obs=ROWS, rewards=np.ones(7), episode_returns=returns, **arrays)
    fields = {"observations": ROWS, "actions": -ROWS, "rewards": np.ones(7)}
    episodes = [
        Expected({k: v[a:b] for k, v in fields.items()}, attrs={"episode_returns": b - a})
        for a, b in pairwise(bounds)
    ]
    assert_holds(epistore.ingest(file, path), episodes)


def test_arrays_of_unequal_length(tmp_path, path):
    np.savez(tmp_path / "a.npz", observations=ROWS, actions=ROWS[:5], terminals=np.ones(7))
    with pytest.raises(SourceError, match=r"a.npz, actions: expected 7 rows .*\[5, 2\]"):
        epistore.ingest(tmp_path / "a.npz", path)


def test_a_lone_file_that_is_cut_off(tmp_path, path):
    file = tmp_path / "a.npz"
    write_ogbench(file, (5,), "train")
    file.write_bytes(file.read_bytes()[:900])
    with pytest.raises(SourceError, match="a.npz: the file is cut off"):
        epistore.ingest(file, path)


@pytest.mark.parametrize("error", [0, 1])
def test_next_observations_that_repeat_become_final(tmp_path, path, error):
    nexts = np.concatenate([ROWS[1:4] + error, [[-1, -1]], ROWS[5:], [[-2, -2]]])
    ends = np.isin(np.arange(7), [3, 6])
    arrays = {"observations": ROWS, "actions": -ROWS}
    np.savez(tmp_path / "a.npz", **arrays, next_observations=nexts, terminals=ends)
    fields = arrays | {"terminated": ends} | ({"next/observations": nexts} if error else {})
    episodes = [
        Expected({k: v[at] for k, v in fields.items()}, {} if error else {"observations": last})
        for at, last in zip(np.s_[:4, 4:], nexts[ends], strict=True)
    ]
    assert_holds(epistore.ingest(tmp_path / "a.npz", path), episodes)


def test_the_summary_names_the_flag_and_options_choose_others(tmp_path, caplog):
    arrays = {"observations": ROWS, "actions": -ROWS, "rewards": ROWS[:, 0]}
    np.savez(tmp_path / "a.npz", **arrays, terminals=np.isin(np.arange(7), [4, 6]))
    np.savez(tmp_path / "b.npz", **arrays, dones=np.isin(np.arange(7), [1, 6]))
    assert epistore.ingest(tmp_path / "a.npz", tmp_path / "1").seq_lengths.tolist() == [5, 2]
    assert "episodes end where terminals is set" in caplog.text
    options = {"ends": "none", "max_steps": 3}
    store = epistore.ingest(tmp_path / "a.npz", tmp_path / "2", options=options)
    assert [store.read(i)["truncated"].tolist() for i in range(3)] == [[0, 0, 1], [0, 0, 1], [0]]
    assert [store.attrs(i).get("incomplete") for i in range(3)] == [None, None, True]
    options = {"ends": "dones"}
    store = epistore.ingest(tmp_path / "b.npz", tmp_path / "3", format="flat_npz", options=options)
    assert store.seq_lengths.tolist() == [2, 5]
