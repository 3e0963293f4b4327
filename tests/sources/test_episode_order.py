"""Which rows make an episode, and in which order, by all of a table's marks."""

import tracemalloc

import numpy as np
import pytest

import epistore
from epistore.core.errors import SourceError
from tests.expected import assert_same
from tests.sources.hdf5_files import flags, noise, write


@pytest.fixture
def episodes(tmp_path, path):
    """The rows of the file that make each episode."""

    def episodes(marks, **options):
        length = len(next(iter(marks.values())))
        arrays = {key: np.asarray(values) for key, values in marks.items()}
        np.savez(tmp_path / "a.npz", obs=np.arange(length), actions=noise(length), **arrays)
        store = epistore.ingest(tmp_path / "a.npz", path, options=options, overwrite=True)
        return [store.read(i)["observations"].tolist() for i in range(len(store))]

    return episodes


@pytest.mark.parametrize(
    ("marks", "expected"),
    [
        ({"episode": [7, 3, 7, 3, 3]}, [[1, 3, 4], [0, 2]]),
        ({"episode": ["e10", "e9", "e10"]}, [[1], [0, 2]]),
        ({"episode": [0, 0, 0, 1, 1], "step": [4, 0, 2, 1, 0]}, [[1, 2, 0], [4, 3]]),
        ({"step": [2, 0, 3, 1]}, [[1, 3, 0, 2]]),
        ({"step": [5, 6, 0, 1]}, [[0, 1], [2, 3]]),
        ({"step": [0, 1, 2, 0, 0, 1]}, [[0, 1, 2], [3], [4, 5]]),
        ({"episode": [0, 1, 0, 0], "timestamp": [9.5, 9.1, 9.2, 9.7]}, [[2, 0, 3], [1]]),
        ({"episode": [0, 0, 1, 1], "step": [7, 8, 3, 4]}, [[0, 1], [2, 3]]),
        ({"env_id": [0.0, 1] * 2, "step": [1.0, 0, 0, 1]}, [[2, 0], [1, 3]]),
        # A time limit that only the step shows, and a step that counts on through the flags.
        ({"step": [0, 1, 0, 1, 0, 1], "done": [0, 0, 0, 1, 0, 0]}, [[0, 1], [2, 3], [4, 5]]),
        ({"step": [0, 1, 2, 3], "done": [0, 1, 0, 1]}, [[0, 1], [2, 3]]),
        (
            {"terminals": [0, 1, 0, 0, 0, 0], "truncations": [0, 0, 0, 1, 0, 0]},
            [[0, 1], [2, 3], [4, 5]],
        ),
        (
            {"timeouts": [0, 1, 0, 0, 0, 1], "truncated": [0, 0, 0, 1, 0, 0]},
            [[0, 1], [2, 3], [4, 5]],
        ),
        # An id that is used again after its episode has ended.
        ({"episode": [0, 0, 1, 0, 0], "done": [0, 1, 1, 0, 1]}, [[0, 1], [2], [3, 4]]),
        ({"episode": [0, 0, 1, 1, 0, 0], "step": [0, 1] * 3}, [[0, 1], [2, 3], [4, 5]]),
        # It stays done.
        ({"episode": [0, 0, 0, 1], "done": [0, 1, 1, 1]}, [[0, 1, 2], [3]]),
        # Environments side by side.
        ({"env_id": [0, 1] * 3, "done": [0, 0, 1, 0, 0, 1]}, [[0, 2], [4], [1, 3, 5]]),
        ({"env": [0, 1] * 3, "step": [0, 0, 1, 1, 0, 2]}, [[0, 2], [4], [1, 3, 5]]),
        ({"env": [0, 1] * 3, "episode": [0, 0, 0, 0, 1, 0]}, [[0, 2], [1, 3, 5], [4]]),
    ],
)
def test_rows_of_each_episode(episodes, marks, expected):
    assert episodes(marks) == expected


def test_each_reading_of_a_contradiction_can_be_chosen(episodes):
    marks = {"episode": [0, 0, 0, 0, 1, 1], "done": [0, 1, 0, 1, 0, 1]}
    with pytest.raises(SourceError, match=r"-o ids=episode \(2\) or -o ends=done \(3\)"):
        episodes(marks)
    assert episodes(marks, ids="episode") == [[0, 1, 2, 3], [4, 5]]
    assert episodes(marks, ends="done") == [[0, 1], [2, 3], [4, 5]]


def test_a_step_number_that_is_named_adds_to_the_ids(episodes):
    marks = {"episode": [0, 1, 1, 1, 1, 2], "step": [0, 0, 1, 0, 1, 0]}
    assert episodes(marks, starts="step") == [[0], [1, 2], [3, 4], [5]]


def test_rows_are_not_sorted_away_from_observations_that_have_one_more(tmp_path, path):
    np.savez(tmp_path / "a.npz", obs=noise(4, 2), actions=noise(3, 2), step=[2, 0, 1])
    with pytest.raises(SourceError, match="obs: expected 3 rows"):
        epistore.ingest(tmp_path / "a.npz", path)


def test_interleaved_rows_without_a_known_id_need_its_name(episodes):
    marks = {"robot": [0, 1] * 4, "step": np.arange(8) // 2}
    with pytest.raises(SourceError, match="interleaved.*-o ids=KEY"):
        episodes(marks)
    assert episodes(marks, ids="robot") == [[0, 2, 4, 6], [1, 3, 5, 7]]
    assert episodes(marks, starts="none") == [list(range(8))]


def test_a_row_for_each_agent_is_not_taken_for_a_step(episodes):
    marks = {"episode": [0] * 8 + [1] * 2, "agent": [0, 1] * 5, "step": np.arange(10) // 2 % 4}
    with pytest.raises(SourceError, match="interleaved.*-o ids=KEY,KEY"):
        episodes(marks)
    assert episodes(marks, ids="episode,agent") == [[0, 2, 4, 6], [1, 3, 5, 7], [8], [9]]


def test_marks_can_be_ignored(episodes):
    assert episodes({"episode": [0, 1, 0, 1]}, ids="none") == [[0, 1, 2, 3]]
    assert episodes({"episode": [0, 0, 1], "t": [1, 0, 0]}, starts="none") == [[0, 1], [2]]


@pytest.mark.parametrize("as_group", [False, True])
@pytest.mark.parametrize("first_agent", [(2, 3, 4, 7), (2, 7)], ids=["from then on", "once"])
def test_an_episode_ends_when_all_agents_have(tmp_path, path, as_group, first_agent):
    ended = {
        "terminated": [flags(8, *first_agent), flags(8, 7)],
        "truncated": [flags(8), flags(8, 4)],
    }
    arrays = {key: np.column_stack(agents) for key, agents in ended.items()}
    if as_group:
        arrays = {
            f"{k}/{n}": rows
            for k, each in ended.items()
            for n, rows in zip("ab", each, strict=True)
        }
    steps = {"obs": noise(8, 2, 3), "actions": noise(8, 2)}
    options = {"layout": "steps"} if len(first_agent) == 2 and not as_group else {}
    store = epistore.ingest(write(tmp_path / "a.h5", steps | arrays), path, options=options)
    assert store.seq_lengths.tolist() == [5, 3]
    for name, rows in arrays.items():
        assert_same(store.read(0)[name], rows[:5])


def test_environments_side_by_side_are_not_taken_for_agents(episodes):
    with pytest.raises(SourceError, match="go on after.*layout=steps_first"):
        episodes({"dones": np.column_stack([flags(6, 1, 3), flags(6, 5)])})


def test_interleaved_rows_are_not_held_in_memory(tmp_path, path, monkeypatch):
    monkeypatch.setattr("epistore.sources.conventions.tables.order.BLOCK_BYTES", 2**20)
    monkeypatch.setattr("epistore.sources.conventions.tables.order._BLOCK_ROWS", 1000)
    rng = np.random.default_rng(0)
    step, episode = np.divmod(rng.permutation(16_000), 40)
    seen = np.repeat(episode * 1000.0 + step, 512).reshape(-1, 512)
    source = write(tmp_path / "a.h5", {"obs": seen, "actions": step, "ep": episode, "t": step})
    tracemalloc.start()
    try:
        store = epistore.ingest(source, path, workers=1)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < seen.nbytes / 2
    for number in range(40):
        assert store.read(number)["observations"][:, -1].tolist() == [
            number * 1000 + t for t in range(400)
        ]
