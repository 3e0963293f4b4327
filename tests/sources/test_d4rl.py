import numpy as np
import pytest

import epistore
from epistore.core.errors import SourceError, UsageError
from tests.expected import Expected, assert_holds, assert_same
from tests.sources.builders.d4rl import table
from tests.sources.hdf5_files import flags, noise, write


@pytest.fixture
def ingest(tmp_path, path):
    def ingest(changes, **options):
        arrays = {key: rows for key, rows in (table() | changes).items() if rows is not None}
        source = write(tmp_path / "data.hdf5", arrays)
        return epistore.ingest(source, path, options=options, overwrite=True)

    return ingest


def column(store, name):
    return np.concatenate([store.read(i)[name] for i in range(len(store))])


def test_the_summary_says_what_was_decided_and_left_out(ingest, caplog):
    assert ingest({"weights": noise(5), "seed": 3}).attrs(2)["seed"] == 3
    for words in ("where terminals or timeouts is set", "metadata is left out", "step: weights"):
        assert words in caplog.text


def test_runs_of_terminals_are_pointed_out_and_other_ends_can_be_chosen(ingest, caplog):
    antmaze = {"terminals": flags(12, 2, 3, 4, 11), "timeouts": flags(12, 5)}
    assert list(ingest(antmaze).seq_lengths) == [3, 1, 1, 1, 6]
    assert "-o ends=timeouts" in caplog.text
    store = ingest(antmaze, ends="timeouts")
    assert list(store.seq_lengths) == [6, 6]
    assert_same(column(store, "terminated"), antmaze["terminals"])
    assert store.attrs(1)["incomplete"]


def test_a_step_limit_counts_from_each_start_and_truncates(ingest):
    assert "truncated" not in ingest({"timeouts": None}).fields
    store = ingest({"timeouts": None, "terminals": flags(12, 1)}, max_steps="4")
    assert list(store.seq_lengths) == [2, 4, 4, 2]
    assert_same(column(store, "truncated"), flags(12, 5, 9))
    assert [store.attrs(i).get("incomplete") for i in range(4)] == [None, None, None, True]
    store = ingest({"timeouts": None}, ends="none", max_steps=6)
    assert list(store.seq_lengths) == [6, 6]
    assert "incomplete" not in store.attrs(1)


def test_next_observations_that_differ_in_any_file_are_kept_in_all(tmp_path, path):
    odd = table()
    odd["next_observations"][10, 0] += 1
    files = [write(tmp_path / "a.hdf5", table()), write(tmp_path / "b.hdf5", odd)]
    store = epistore.ingest(files, path)
    nexts = np.concatenate([table()["next_observations"], odd["next_observations"]])
    assert_same(column(store, "next/observations"), nexts)
    assert not store.final(0)


def test_infos_may_be_an_array_and_observations_a_group(ingest):
    seen = {"observations/rgb": noise(12, 3, 8, 6, dtype="uint8"), "observations/x": noise(12)}
    gone = dict.fromkeys(["observations", "next_observations", "infos/qpos"])
    store = ingest(gone | seen | {"infos": np.arange(12)})
    assert_same(column(store, "infos"), np.arange(12))
    assert_same(column(store, "observations/x"), seen["observations/x"])
    assert_same(column(store, "frames/rgb"), np.moveaxis(seen["observations/rgb"], 1, -1))


@pytest.mark.parametrize(
    ("changes", "options", "error", "message"),
    [
        ({"actions": noise(11, 2)}, {}, SourceError, r"actions: expected 12 rows .*\[11, 2\]"),
        ({"actions": 1.0}, {}, SourceError, "actions: expected 12 rows"),
        ({"timeouts": np.full(12, 0.5)}, {}, SourceError, "timeouts: row 0 is 0.5"),
        ({}, {"ends": "timeout"}, UsageError, "Did you mean 'timeouts'"),
        ({}, {"max_steps": 0}, UsageError, "cannot be 0"),
    ],
)
def test_bad_input_is_named(ingest, changes, options, error, message):
    with pytest.raises(error, match=message):
        ingest(changes, **options)


def test_visual_files_are_realigned(tmp_path, path):
    arrays = {
        "observation": noise(12, 3, 8, 8, dtype="uint8"),
        "action": noise(12, 2),
        "reward": noise(12, 1),
        "discount": 1 - flags(12, 5).astype(np.float32),
        "step_type": np.array([1, 2, 0, 1, 1, 2, 0, 1, 2, 0, 1, 1]),
    }
    frames = np.moveaxis(arrays["observation"], 1, -1)
    expected = [
        Expected(
            {
                "frames/image": frames[first:last],
                "actions": arrays["action"][first + 1 : last + 1],
                "rewards": arrays["reward"][first + 1 : last + 1, 0],
                "discount": arrays["discount"][first + 1 : last + 1],
                "terminated": flags(12, 4)[first:last],
                "truncated": flags(12, 0, 7)[first:last],
            },
            {"frames/image": frames[last]},
            {"incomplete": True if first in (0, 9) else None},
        )
        for first, last in ((0, 1), (2, 5), (6, 8), (9, 11))
    ]
    assert_holds(epistore.ingest(write(tmp_path / "shard_0.hdf5", arrays), path), expected)
