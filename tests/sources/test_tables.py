"""Files as labs write them: what is decided, what is said of it, and what is refused."""

import collections
import json
import pickle
import sys
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest

import epistore
from epistore.core.errors import SourceError, UsageError
from tests.expected import Expected, assert_holds, assert_same
from tests.sources.hdf5_files import flags, noise, write

LENGTHS = [5, 8, 6]
ENDS = np.cumsum(LENGTHS)
SEEN, ACTIONS, DONES = noise(19, 3), noise(19, 2), flags(19, 4, 12, 18)
STEPS = {"observations": SEEN, "actions": ACTIONS}
Transition = collections.namedtuple("Transition", "state action reward done")


@dataclass
class Rollout:
    obs: np.ndarray
    acts: np.ndarray
    infos: None
    terminal: bool


@pytest.fixture
def ingest(tmp_path, path):
    def ingest(content, name="a.npz", **options):
        file = tmp_path / name
        if isinstance(content, str):
            file.write_bytes(content.encode())
        elif file.suffix == ".npz":
            np.savez(file, **content)
        elif file.suffix == ".h5":
            write(file, content)
        else:
            file.write_bytes(pickle.dumps(content))
        return epistore.ingest(file, path, options=options, overwrite=True, workers=1)

    return ingest


def column(store, name):
    return np.concatenate([store.read(index)[name] for index in range(len(store))])


@pytest.mark.parametrize(
    "marks",
    [
        {"dones": DONES},
        {"not_done": 1.0 - DONES[:, None]},
        {"Not Done": ~DONES},
        {"not-dones": ~DONES},
        {"meta/not_done": ~DONES},
        {"episode_ends": ENDS},
        {"episode_ends": ENDS - 1},
        {"episode_starts": ENDS - LENGTHS, "episode_lengths": LENGTHS},
        {"traj_id": np.repeat(list("bac"), LENGTHS)},
        {"step": np.concatenate([np.arange(length) for length in LENGTHS])},
    ],
)
def test_marks_are_found_without_options(ingest, marks, caplog):
    store = ingest(STEPS | marks)
    assert store.seq_lengths.tolist() == LENGTHS
    assert_same(column(store, "actions"), ACTIONS)
    assert any(key in caplog.text for key in marks)


def test_dones_is_termination_unless_the_step_is_truncated(ingest, caplog):
    assert_same(column(ingest(STEPS | {"dones": DONES}), "terminated"), DONES)
    assert "dones is taken as termination" in caplog.text
    store = ingest(STEPS | {"dones": DONES, "timeouts": flags(19, 12)})
    assert_same(column(store, "terminated"), flags(19, 4, 18))


@pytest.mark.parametrize("name", ["a.npz", "a.h5"])
def test_a_file_without_marks_is_said_to_be_one_episode(ingest, name, caplog):
    assert ingest(STEPS, name).seq_lengths.tolist() == [19]
    assert "each file is one episode" in caplog.text
    assert ingest(STEPS, name, max_steps=10).seq_lengths.tolist() == [10, 9]


@pytest.mark.parametrize(
    ("marks", "message"),
    [
        ({"ep_ends": [5, 19], "lengths": LENGTHS}, r"lengths=lengths \(3\) or -o ends=ep_ends"),
        ({"episode_ends": [5, 13]}, "does not divide 19 rows"),
        (
            {"episode": np.arange(19) // 10, "done": DONES},
            r"ids=episode \(2\) or -o ends=done \(4\)",
        ),
        ({"episode": np.arange(19) // 10, "t": np.arange(19) % 5}, r"\(2\) or -o starts=t \(4\)"),
        ({"step": np.arange(19) % 10, "done": DONES}, r"starts=step \(2\) or -o ends=done \(4\)"),
        ({"step": np.arange(19) // 3}, "interleaved.*-o ids=KEY"),
    ],
)
@pytest.mark.parametrize("name", ["a.npz", "a.h5"])
def test_marks_in_doubt_are_refused_with_the_shapes(ingest, marks, message, name):
    with pytest.raises(SourceError, match=rf"actions float32\[19, 2\].*{message}"):
        ingest(STEPS | marks, name)


def test_imitation_in_both_of_its_forms(ingest, monkeypatch):
    longer, terminal = np.insert(SEEN, ENDS, -1, axis=0), [True, False, True]
    pieces = zip(np.split(longer, [6, 15]), np.split(ACTIONS, ENDS[:-1]), terminal, strict=True)
    records = [Rollout(seen, actions, None, ends) for seen, actions, ends in pieces]
    expected = [
        Expected(
            {"observations": each.obs[:-1], "actions": each.acts}
            | {"terminated": flags(len(each.acts), len(each.acts) - 1) & each.terminal},
            {"observations": each.obs[-1]},
        )
        for each in records
    ]
    arrays = {"obs": longer, "acts": ACTIONS, "indices": ENDS[:-1], "terminal": terminal}
    assert_holds(ingest(arrays), expected)
    monkeypatch.setattr(Rollout, "__setstate__", lambda *_: sys.exit(), raising=False)
    assert_holds(ingest(records, "a.pkl"), expected)


def test_a_replay_buffer_of_tuples_needs_their_positions(ingest):
    rows = [Transition(*row) for row in zip(SEEN, ACTIONS, SEEN[:, 0], DONES, strict=True)]
    with pytest.raises(SourceError, match=r"0 float32\[19, 3\], 1 float32\[19, 2\].*-o actions="):
        ingest(collections.deque(rows), "a.pkl")
    store = ingest(collections.deque(rows), "a.pkl", observations="0", actions="1", ends="3")
    assert store.seq_lengths.tolist() == LENGTHS
    assert_same(column(store, "observations"), SEEN)


def test_a_list_of_steps_is_not_a_list_of_trajectories(ingest):
    steps = [
        {"observations": SEEN[t, :2], "actions": ACTIONS[t], "rewards": 0.5, "dones": DONES[t]}
        for t in range(19)
    ]
    assert ingest(steps, "a.pkl").seq_lengths.tolist() == LENGTHS


def test_stacked_episodes_are_told_by_what_changes_slowly(ingest):
    walks = noise(12, 1, 3) * 100 + noise(12, 30, 3).cumsum(axis=1) / 10
    store = ingest({"obs": walks, "actions": noise(12, 30, 2)})
    assert store.seq_lengths.tolist() == [30] * 12
    assert_same(store.read(7)["observations"], walks[7])


def test_stacked_arrays_in_doubt_are_refused_with_each_reading(ingest):
    arrays = {"obs": noise(12, 30, 3), "actions": noise(12, 30, 2)}
    with pytest.raises(SourceError, match=r"obs float32\[12, 30, 3\].*episodes_first.*steps_first"):
        ingest(arrays)
    assert ingest(arrays, layout="episodes_first").seq_lengths.tolist() == [30] * 12
    assert ingest(arrays, layout="steps").seq_lengths.tolist() == [12]
    assert_same(ingest(arrays, layout="steps_first").read(4)["actions"], arrays["actions"][:, 4])
    arrays["dones"] = np.arange(30) >= np.arange(12)[:, None]
    assert ingest(arrays, layout="padded").seq_lengths.tolist() == list(range(1, 13))


def test_padding_is_found_by_a_negated_flag_in_any_spelling(ingest):
    goes_on = np.arange(8) < np.array(LENGTHS)[:, None] - 1
    actions = noise(3, 8, 2)
    store = ingest(
        {"obs": noise(3, 8, 3), "actions": actions, "not done": goes_on}, layout="padded"
    )
    assert store.seq_lengths.tolist() == LENGTHS
    assert_same(store.read(2)["actions"], actions[2, :6])
    assert_same(column(store, "terminated"), DONES)


def test_a_layout_does_not_hide_that_the_named_actions_are_missing(ingest):
    content = {"obs": noise(3, 8, 3), "control/arm": noise(3, 8, 2)}
    with pytest.raises(SourceError, match=r"no array is named like actions.*control/arm"):
        ingest(content, "a.h5", actions="control/hand", layout="episodes_first")


@pytest.mark.parametrize("key", ["step", "timestep", "Time Step", "time-step"])
def test_interleaved_step_numbers_are_refused_in_any_spelling(ingest, key):
    with pytest.raises(SourceError, match="interleaved"):
        ingest(STEPS | {key: np.arange(19) // 2})


def test_two_agents_are_not_two_steps(ingest):
    assert ingest({"obs": noise(9, 2, 3), "actions": noise(9, 2, 2)}).seq_lengths.tolist() == [9]


def test_named_observations_with_a_final_row(ingest):
    pixels, state = noise(20, 8, 6, 3, dtype="uint8"), noise(20, 3)
    store = ingest({"obs_rgb": pixels, "obs_state": state, "actions": ACTIONS})
    seen = {"frames/rgb": pixels, "observations/state": state}
    fields = {name: rows[:-1] for name, rows in seen.items()} | {"actions": ACTIONS}
    assert_holds(store, [Expected(fields, {name: rows[-1] for name, rows in seen.items()})])


def test_columns_join_into_a_vector_and_name_its_dimensions(ingest):
    text = "run,x,y,u1,u2\n7,1,2,3,4\n7,1,2,5,6.5\n9,1,2,7,8\n"
    with pytest.raises(SourceError, match=r"u1 int64\[3\], u2 float64\[3\].*-o actions="):
        ingest(text, "a.csv")
    with pytest.raises(UsageError, match="no array 'z'"):
        ingest(text, "a.csv", actions="u*", observations="x,z")
    store = ingest(text, "a.csv", actions="u*", observations="y,x", ids="run")
    assert store.read(0)["actions"].tolist() == [[3, 4], [5, 6.5]]
    assert store.read(1)["observations"].tolist() == [[2, 1]]
    assert store.fields["actions"].names == ("u1", "u2")


CLEAN = "obs_x,obs_y,action,day\n1.5,2,0.25,2024-01-31\n-3,4.5,1,2024-02-01\n"


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", "\t"),
        "My runs, 2024\n\n" + CLEAN.replace("\n", "\n\n"),
        "My runs,,,\n" + CLEAN.replace("\n", "\n,,,\n"),
    ],
)
def test_a_csv_as_people_save_it(ingest, text):
    fields = {"observations": np.array([[1.5, 2], [-3, 4.5]]), "actions": np.array([0.25, 1])}
    assert_holds(ingest(text, "a.csv"), [Expected(fields | {"day": ["2024-01-31", "2024-02-01"]})])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CLEAN.encode("utf-16-le").decode(), "UTF-16"),
        (CLEAN.replace("0.25", "left"), "action: it holds 'left'"),
        (CLEAN + "1,2\n", "Expected 4 columns"),
        (CLEAN.replace("4.5", "high"), "obs_y: it holds 'high'"),
        (CLEAN.replace(",", ";").replace("1.5", "1,5"), "decimal mark"),
    ],
)
def test_a_csv_in_doubt_names_the_cause(ingest, text, cause):
    with pytest.raises(SourceError, match=cause):
        ingest(text, "a.csv")


def test_vectors_that_pandas_printed_into_cells(ingest):
    text = pd.DataFrame({"state": list(np.eye(2)), "action": [[1, 2], [3, 4]]}).to_csv()
    fields = {"observations": np.eye(2), "actions": np.array([[1.0, 2], [3, 4]])}
    assert_holds(ingest(text, "a.csv"), [Expected(fields)])


def test_a_column_has_one_type_in_all_blocks_and_files(tmp_path, path, monkeypatch):
    monkeypatch.setattr("epistore.sources.containers.csv_tables.BLOCK_BYTES", 4)
    (tmp_path / "1.csv").write_text("obs,action\n1,1\n2,2\n")
    (tmp_path / "2.csv").write_text("obs,action\n1,1\n2,2\n3,3\n4,0.5\n")
    (tmp_path / "log.csv").write_text("epoch,loss\n1,2\n")
    store = epistore.ingest(tmp_path, path, workers=1)
    assert_same(column(store, "actions"), np.array([1, 2, 1, 2, 3, 0.5]))
    assert store.fields["observations"].dtype == np.int64


@pytest.mark.parametrize("grouped", [False, True])
def test_a_large_hdf5_file_is_read_in_parts(ingest, monkeypatch, grouped):
    for module in ("tables.format", "units"):
        monkeypatch.setattr(f"epistore.sources.conventions.{module}.UNIT_BYTES", 1)
    arrays = STEPS | {"dones": DONES}
    if grouped:
        pieces = {key: np.split(rows, ENDS[:-1]) for key, rows in arrays.items()}
        arrays = {f"ep{n}/{key}": each[n] for key, each in pieces.items() for n in range(3)}
    store = ingest(arrays, "a.h5")
    assert store.seq_lengths.tolist() == LENGTHS
    assert_same(column(store, "observations"), SEEN)


def test_a_stated_rate_is_the_fps(ingest):
    assert ingest(STEPS | {"control_freq": 20}, "a.h5").attrs(0)["fps"] == 20


def test_a_bad_group_is_named_or_skipped(tmp_path, path):
    arrays = {f"ep{n}/{key}": rows for n in range(3) for key, rows in STEPS.items()}
    del arrays["ep1/actions"]
    with pytest.raises(SourceError, match="a.h5, ep1: "):
        epistore.ingest(write(tmp_path / "a.h5", arrays), path)
    assert len(epistore.ingest(tmp_path / "a.h5", path, skip_bad=True)) == 2


def test_a_file_of_one_step_is_not_taken_for_an_episode(ingest):
    with pytest.raises(SourceError, match="looks like a single step"):
        ingest({"action": noise(7), "joints": noise(15), "pose": noise(6)}, "a.pkl")


def test_episodes_whose_steps_are_dicts(ingest):
    lines = (json.dumps({"steps": [{"obs": [n, 1], "action": n}] * n}) for n in (2, 3))
    lists = {"obs": [[{"x": n}] * n for n in (2, 3)], "actions": [[n] * n for n in (2, 3)]}
    assert column(ingest("\n".join(lines), "a.jsonl"), "actions").tolist() == [2, 2, 3, 3, 3]
    assert column(ingest(lists, "a.pkl"), "observations/x").tolist() == [2, 2, 3, 3, 3]


def test_one_id_throughout_does_not_hide_the_flags(ingest):
    store = ingest(STEPS | {"demo": np.zeros(19), "dones": DONES}, "a.h5")
    assert store.seq_lengths.tolist() == LENGTHS


def test_the_same_table_in_two_containers_is_not_taken_twice(tmp_path, path):
    write(tmp_path / "a.h5", STEPS)
    (tmp_path / "a.csv").write_text(CLEAN)
    with pytest.raises(SourceError, match="several containers"):
        epistore.ingest(tmp_path, path)


def test_columns_in_another_order_are_not_mixed_up(tmp_path, path):
    (tmp_path / "1.csv").write_text("obs,act_x,act_y\n0,1,2\n")
    (tmp_path / "2.csv").write_text("obs,act_y,act_x\n0,2,1\n")
    with pytest.raises(SourceError, match="2.csv: actions is joined from act_y, act_x"):
        epistore.ingest(tmp_path, path)
    store = epistore.ingest(tmp_path, path, options={"actions": "act_x,act_y"})
    assert column(store, "actions").tolist() == [[1, 2], [1, 2]]


def test_a_field_that_few_episodes_have_is_not_lost_unasked(tmp_path, path):
    arrays = {f"ep{n}/{key}": rows for n in range(3) for key, rows in STEPS.items()}
    source = write(tmp_path / "a.h5", arrays | {"ep1/touch": noise(19, 500)})
    with pytest.raises(SourceError, match="ep1: touch is in few other episodes.*--drop touch"):
        epistore.ingest(source, path)
    assert len(epistore.ingest(source, path, drop="touch")) == 3
