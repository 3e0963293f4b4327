"""The task in force at each step, in new stores and in those that list their tasks in the attrs."""

import pickle

import numpy as np
import pytest

import epistore
from epistore import EpistoreError
from tests.expected import Expected
from tests.released.second import cases
from tests.released.second.test_second_release import unpack_stores
from tests.stores import record, write

TASKS = [[cases.TASKS[index] for index in episode] for episode in cases.TASK_INDICES]
SUBTASKS = [[cases.SUBTASKS[index] for index in episode] for episode in cases.SUBTASK_INDICES]
OPEN, TAKE, CLOSE = cases.TASKS


def served(store, key="task"):
    """By episode, what windows say at each step."""
    windows = pickle.loads(pickle.dumps(store.windows({"actions": [-1, 0, 1]}, attrs=key)))
    texts = windows[list(range(len(windows)))][key]
    return [list(each) for each in np.split(texts, store.seq_lengths.cumsum()[:-1])]


def with_texts(number, texts, **attrs):
    return Expected({"actions": np.full((len(texts), 1), number), "task": texts}, attrs=attrs)


@pytest.fixture(params=["released", "text field"])
def tasks(request, tmp_path):
    """The path of a store whose steps have `TASKS`."""
    if request.param == "released":
        return unpack_stores(tmp_path) / "tasks"
    episodes = [
        with_texts(n, texts, task=texts[0], tasks=list(dict.fromkeys(texts)))
        for n, texts in enumerate(TASKS)
    ]
    return write(tmp_path / "tasks", episodes, per_part=3).path


def test_windows_and_select_go_by_the_steps(tasks):
    store = epistore.open(tasks)
    assert served(store) == TASKS
    assert served(store.select([3, 0, 3])) == [TASKS[3], TASKS[0], TASKS[3]]
    assert store.select(task=OPEN).indices.tolist() == [0, 3]
    assert store.select(task=[OPEN, CLOSE]).indices.tolist() == [0, 2, 3]


def test_the_released_ways_of_storing_them_are_served(tmp_path):
    stores = unpack_stores(tmp_path)
    trimmed = [texts[cases.TRIMS.get(n, slice(None))] for n, texts in enumerate(TASKS)]
    assert served(epistore.open(stores / "tasks_trimmed")) == trimmed
    for name in ("tasks", "language"):
        assert served(epistore.open(stores / name), "subtask") == SUBTASKS


def test_a_trim_takes_the_attrs_along(tasks):
    store = epistore.edit(tasks, trim={0: slice(6, None), 2: slice(3, None)})
    assert served(store) == [TASKS[0][6:], TASKS[1], TASKS[2][3:], TASKS[3]]
    assert (store.attrs(0)["task"], store.attrs(0)["tasks"]) == (CLOSE, [CLOSE])
    assert store.attrs(2)["task"] == TAKE
    assert store.select(task=OPEN).indices.tolist() == [3]


def test_setting_the_attr_corrects_the_steps_or_is_refused(tasks):
    with pytest.raises(EpistoreError, match="episode 0 has several tasks"):
        epistore.edit(tasks, attrs={0: {"task": "pull"}})
    store = epistore.edit(tasks, attrs={0: {"tasks": ["pull", "push"]}, 1: {"task": "stir"}})
    assert served(store) == [["pull"] * 5 + ["push"] * 7, ["stir"] * 9, *TASKS[2:]]
    assert [store.attrs(n)["task"] for n in (0, 1)] == ["pull", "stir"]


def test_a_label_sets_some_steps_and_the_attrs_follow(tasks):
    store = epistore.edit(tasks, labels={0: {"task": [(0, 5, "pull"), (10, 12, "")]}})
    assert served(store) == [["pull"] * 5 + [CLOSE] * 5 + [""] * 2, *TASKS[1:]]
    store = epistore.edit(tasks, labels={0: {"task": [(10, 12, "wave")]}})
    assert (store.attrs(0)["task"], store.attrs(0)["tasks"]) == ("pull", ["pull", CLOSE, "wave"])


def test_the_attr_holds_where_no_label_does(path):
    write(path, [Expected({"actions": np.zeros(3)}, attrs={"task": "push"})] * 2)
    for text in ("lift", ""):
        store = epistore.edit(path, labels={0: {"task": [(0, 3, text)], "phase": [(1, 2, text)]}})
        assert served(store) == [[text or "push"] * 3, ["push"] * 3]
        assert served(store, "phase") == [["", text, ""], [""] * 3]
        assert store.select(phase="lift").indices.tolist() == [0] * bool(text)


def test_dropping_the_index_of_a_released_store_keeps_its_texts(tmp_path):
    stores = unpack_stores(tmp_path)
    store = epistore.edit(stores / "tasks", drop_fields="*task_index")
    assert (served(store), served(store, "subtask")) == (TASKS, SUBTASKS)
    store = epistore.edit(stores / "language", rename={"timestamp": "t"}, trim={0: slice(3, None)})
    assert served(store, "subtask") == [SUBTASKS[0][3:], *SUBTASKS[1:]]


def test_tasks_that_cannot_be_known_are_refused_until_they_are_given(path):
    attrs = {"task": "a", "tasks": ["a", "b"], "task_indices": [0, 1]}
    store = write(path, [Expected({"actions": np.zeros(2)}, attrs=attrs)])
    with pytest.raises(EpistoreError, match="task of episode 0 changes.*labels="):
        served(store)
    store = epistore.edit(path, labels={0: {"task": [(0, 1, "a"), (1, 2, "b")]}})
    assert served(store) == [["a", "b"]]


def test_episodes_with_and_without_the_field_share_a_store(tmp_path, path):
    plain = Expected({"actions": np.zeros((2, 1), int)}, attrs={"task": "push"})
    changing, expected = with_texts(1, ["a", "b"]), [["push"] * 2, ["a", "b"]]
    with epistore.Writer(path) as writer:
        writer.add(plain.fields, plain.attrs)
        record(writer, changing)
        record(writer, plain)
        writer.add(changing.fields)
    assert served(epistore.open(path)) == expected * 2
    items = [epistore.Episode(each.fields, each.attrs) for each in (plain, changing)]
    ingested = epistore.ingest(items, tmp_path / "ingested")
    assert served(ingested) == expected
    merged = epistore.merge([write(tmp_path / "plain", [plain]), ingested], tmp_path / "merged")
    epistore.verify(merged)
    assert served(merged) == served(epistore.compact(merged)) == [expected[0], *expected]
