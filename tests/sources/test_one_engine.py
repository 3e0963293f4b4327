"""One table gives one store: in any container, row order and spelling, and with idle options."""

import datetime
import pickle
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import epistore
from epistore.core.errors import SourceError, UsageError
from tests.expected import Expected, assert_holds, assert_same, contents
from tests.sources.hdf5_files import flags, noise
from tests.sources.layouts import CONTAINERS
from tests.sources.test_episode_npz import Trap

SPELLINGS = {
    "observations": ("observations", "obs", "observation", "states", "STATE"),
    "actions": ("actions", "action", "acts", "Action"),
    "rewards": ("rewards", "reward", "rews"),
    "terminated": ("terminated", "terminals", "terminations", "is_terminal"),
    "truncated": ("truncated", "timeouts", "truncations"),
    "ids": ("episode_id", "episode_index", "traj_id", "ep"),
    "counter": ("timestep", "t", "frame_index", "step_idx"),
}


def ingested(container, arrays, options=None, **more):
    with tempfile.TemporaryDirectory() as folder:
        (source := Path(folder, "source")).mkdir()
        CONTAINERS[container][0](source / "steps", arrays)
        store = epistore.ingest(source, Path(folder, "store"), options=options, workers=1, **more)
        return store, contents(store)


def assert_equal(found, expected):
    assert len(found) == len(expected)
    for one, other in zip(found, expected, strict=True):
        for part in ("fields", "final"):
            left, right = ({**getattr(e, part), "masks": ""} for e in (one, other))
            assert sorted(left) == sorted(right)
            for name in left:
                assert_same(left[name], right[name], name)


@settings(max_examples=5, deadline=None)
@given(
    lengths=st.lists(st.integers(1, 6), min_size=2, max_size=4),
    order=st.sampled_from(["as recorded", "interleaved", "shuffled"]),
    seed=st.integers(0, 2**32),
)
@pytest.mark.parametrize("container", CONTAINERS)
def test_one_random_table(container, lengths, order, seed):
    rng = np.random.default_rng(seed)
    names = {role: str(rng.choice(choices)) for role, choices in SPELLINGS.items()}
    expected, episodes = [], []
    for number, length in enumerate(lengths):
        seen, is_last = rng.random((length + 1, 3)), np.arange(length) == length - 1
        is_terminal = bool(rng.integers(2))
        marks = {names["ids"]: np.full(length, number), names["counter"]: np.arange(length)}
        fields = {"observations": seen[:-1], "actions": rng.random((length, 2))}
        fields |= {"rewards": rng.random(length), "terminated": is_last & is_terminal}
        fields["truncated"] = is_last & (not is_terminal)
        expected.append(Expected(fields | marks, {"observations": seen[-1]}))
        written = {names[role]: rows for role, rows in fields.items()} | marks
        episodes.append(written | {f"next_{names['observations']}": seen[1:]})
    table = {key: np.concatenate([each[key] for each in episodes]) for key in episodes[0]}
    ids, rows = table[names["ids"]], np.arange(sum(lengths))
    if order != "as recorded":
        is_shuffled = order == "shuffled"
        rows = rng.permutation(rows) if is_shuffled else np.lexsort((ids, table[names["counter"]]))
    if np.count_nonzero(np.diff(ids[rows])) == len(lengths) - 1:  # they keep the file's order
        expected = [expected[number] for number in dict.fromkeys(ids[rows].tolist())]
    table = {key: values[rows] for key, values in table.items()}
    defaults = {
        "actions": f"{names['actions']}*",
        "observations": f"{names['observations']}*",
        "rewards": names["rewards"],
        "ids": names["ids"],
        "starts": names["counter"],
        "ends": f"{names['terminated']},{names['truncated']}",
        "layout": "steps",
        "reset_row": "false",
    }
    some = {key: value for key, value in defaults.items() if rng.integers(2)}
    for options in ({}, some):
        assert_equal(ingested(container, table, options)[1], expected)


ROWS = np.arange(6.0)[:, None]
RECORDERS = {
    "DrQ-v2": (
        {"observation": ROWS * [3, 4], "action": ROWS * [1, 2], "reward": ROWS[:, 0] / 2}
        | {"discount": np.ones(6)},
        {"actions": "action*", "rewards": "reward", "layout": "steps"},
        slice(1, None),
    ),
    "OGBench": (
        {"observations": ROWS * [3, 4], "actions": ROWS * [1, 2], "terminals": flags(6, 5)}
        | {"qpos": ROWS[:, 0]},
        {"actions": "actions", "ends": "terminals"},
        slice(-1),
    ),
    "like OGBench, but without a sign of it": (
        {"observations": ROWS * [3, 4], "actions": ROWS * [1, 2], "terminals": flags(6, 5)},
        {"ends": "terminals"},
        slice(None),
    ),
    "like DrQ-v2, but without a sign of it": (
        {"observation": ROWS * [3, 4], "action": ROWS * [1, 2], "reward": ROWS[:, 0]},
        {"actions": "action"},
        slice(None),
    ),
    "RLDS, at rest in its first step": (
        {"observation": ROWS * [3, 4], "action": ROWS * [1, 2], "reward": ROWS[:, 0]}
        | {"discount": np.ones(6), "is_first": flags(6, 0), "is_last": flags(6, 5)},
        {"starts": "is_first"},
        slice(None),
    ),
}


@pytest.mark.parametrize("recorder", RECORDERS)
def test_a_convention_follows_the_evidence_and_not_the_container_or_an_option(recorder):
    arrays, defaults, acted = RECORDERS[recorder]
    first = ingested("npz", arrays)[1]
    assert_same(first[0].fields["actions"], (ROWS * [1, 2])[acted])
    for container in ("npz", "hdf5", "pickle", "parquet"):
        assert_equal(ingested(container, arrays)[1], first)
        assert_equal(ingested(container, arrays, defaults)[1], first)
    plain = ingested("hdf5", arrays, {"reset_row": False})[1]
    assert_same(plain[0].fields["actions"], ROWS * [1, 2])


def test_files_that_disagree_on_the_reset_row_are_not_mixed(tmp_path, path):
    arrays = RECORDERS["DrQ-v2"][0]
    np.savez(tmp_path / "0.npz", **arrays)
    np.savez(tmp_path / "1.npz", **arrays | {"action": arrays["action"] + 1})
    with pytest.raises(SourceError, match=r"0.npz looks as if .*1.npz does not.*reset_row"):
        epistore.ingest(tmp_path, path)


@pytest.mark.parametrize("container", ["npz", "hdf5", "pickle", "parquet"])
def test_state_and_action_side_by_side(container):
    packed = noise(7, 5, dtype="float64")
    options = {"observations": "both[:2],both[-1]", "actions": "both[2:4]"}
    expected = {"observations": packed[:, [0, 1, 4]], "actions": packed[:, 2:4]}
    assert_equal(ingested(container, {"both": packed}, options)[1], [Expected(expected)])
    (episode,) = ingested(container, {"both": packed}, {"actions": "both[3]"})[1]
    assert_same(episode.fields["actions"], packed[:, 3])
    assert_same(episode.fields["both"], packed)  # or the other columns would be lost
    with pytest.raises(UsageError, match=r"both\[5\] selects no column of both float64\[7, 5\]"):
        ingested(container, {"both": packed}, {"actions": "both[5]"})


def test_columns_of_episodes_that_differ_in_length(tmp_path, path):
    episodes = [noise(length, 3) for length in (4, 6)]
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(episodes))
    options = {"observations": "array[:2]", "actions": "array[2]"}
    expected = [Expected({"observations": e[:, :2], "actions": e[:, 2]}) for e in episodes]
    assert_holds(epistore.ingest(tmp_path / "a.pkl", path, options=options), expected)


def test_a_task_column_is_the_task():
    arrays = {"obs": np.arange(4.0), "action": np.arange(4.0), "episode": np.array([0, 0, 1, 1])}
    first, second = ingested("csv", arrays | {"task": np.array(["push"] * 3 + ["lift"])})[1]
    assert (first.attrs["task"], first.attrs.get("tasks")) == ("push", None)
    assert (second.attrs["task"], second.attrs["tasks"]) == ("push", ["push", "lift"])
    assert second.fields["task"].tolist() == ["push", "lift"]


def test_a_null_after_the_last_step_is_no_final_observation(tmp_path, path):
    steps = [{"obs": [t + 0.5, 1], "action": 0, "next_obs": [t + 1.5, 1]} for t in range(3)]
    steps[-1]["next_obs"] = None
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(steps))
    store = epistore.ingest(tmp_path / "a.pkl", path)
    assert (sorted(store.fields), store.final(0)) == (["actions", "observations"], {})


def test_all_fields_that_cannot_be_stored_are_named_with_one_command(tmp_path, path, caplog):
    for number, key in enumerate(["count", "lap"]):
        rows = {"obs": [0.5, 1.5], "action": [0.5, 1.5], "count": [1, 2], "lap": [1, 2]}
        table = pd.DataFrame(rows | {key: pd.array([1, None], "Int64"), "speed": [None, 0.5]})
        table.to_parquet(tmp_path / f"{number}.parquet")
    with pytest.raises(
        SourceError, match=r"(?s)0.parquet, count.*1.parquet, lap.*--drop count --drop lap\.$"
    ):
        epistore.ingest(tmp_path, path)
    caplog.clear()
    store = epistore.ingest(tmp_path, path, drop=["count", "lap", "speed"], workers=1)
    assert sorted(store.fields) == ["actions", "observations"]
    assert "NaN" not in caplog.text


def test_a_flag_that_is_none_can_be_dropped():
    arrays = {"obs": noise(4, 2), "actions": noise(4), "terminals": flags(4, 1, 3)}
    arrays["timeouts"] = np.arange(4)
    with pytest.raises(SourceError, match="timeouts: row 2 is 2.*--drop truncated"):
        ingested("npz", arrays)
    assert [len(e.fields["actions"]) for e in ingested("npz", arrays, drop="truncated")[1]] == [
        2,
        2,
    ]


@pytest.mark.parametrize("files", [1, 3])
@pytest.mark.parametrize("container", ["parquet", "csv", "json lines", "json", "pickle"])
def test_no_file_is_decoded_twice(container, files, tmp_path, path, monkeypatch):
    from epistore.sources.conventions.tables import files as module

    decoded, decode = [], module._decoded
    monkeypatch.setattr(module, "_decoded", lambda f, *more: decoded.append(f) or decode(f, *more))
    arrays = {"obs": noise(99, 3), "actions": noise(99), "extra": noise(99), "done": flags(99, 40)}
    for number in range(files):
        CONTAINERS[container][0](tmp_path / f"part_{number}", arrays)
    store = epistore.ingest(tmp_path, path, drop="extra", limit="100%", workers=1)
    assert (len(store), len(decoded)) == (2 * files, files)


def test_what_only_code_could_unpickle_can_be_dropped(tmp_path, path):
    trap = Trap(tmp_path / "ran")
    episode = {"observations": noise(2, 3), "actions": noise(2, 2)}
    odd = {"infos": [{"at": trap}] * 2, "day": datetime.date(2024, 1, 31)}
    (tmp_path / "a.pkl").write_bytes(pickle.dumps([episode | odd]))
    with pytest.raises(SourceError, match=r"(?s)not allowed.*--drop infos --drop day\."):
        epistore.ingest(tmp_path / "a.pkl", path)
    assert_holds(epistore.ingest(tmp_path / "a.pkl", path, drop=list(odd)), [Expected(episode)])
    assert not (tmp_path / "ran").exists()
    pd.DataFrame({"actions": [0.5]}).to_pickle(tmp_path / "a.pkl")
    with pytest.raises(SourceError, match="pandas.*not allowed"):
        epistore.ingest(tmp_path / "a.pkl", path, overwrite=True)
