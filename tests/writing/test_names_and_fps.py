"""What an ingest keeps of the source's knowledge: the names of dimensions and the rate."""

import copy
import json

import numpy as np
import pytest

import epistore
from epistore import Episode, EpistoreError
from tests.sources.builders.lerobot import write_dataset

XY = ("x", "y")


def lerobot(folder, names):
    write_dataset(folder, version=2)
    info = json.loads((folder / "meta/info.json").read_text())
    info["features"]["action"]["names"] = names
    (folder / "meta/info.json").write_text(json.dumps(info))
    return folder


def named(names, actions=None):
    actions = np.arange(8.0).reshape(4, 2) if actions is None else actions
    return Episode({"actions": actions}, names=names and {"actions": names})


@pytest.mark.parametrize(
    ("declared", "expected"),
    [
        (["x", "y"], XY),
        ({"motors": ["x", "y"]}, XY),
        ({"arm": ["x"], "hand": ["y"]}, XY),
        ([["x", "y"]], XY),
        ({"y": 1, "x": 0}, XY),
        ({"y": 1, "x": 5}, None),
        (["action"], None),
        (["x", "y", "z"], None),
        ([0, 1], None),
        (None, None),
    ],
)
def test_lerobot_names_in_each_spelling_follow_a_rename(tmp_path, path, declared, expected):
    source = lerobot(tmp_path / "source", declared)
    store = epistore.ingest(source, path, rename={"actions": "moves"}, drop="frames")
    assert {n: f.names for n, f in store.fields.items() if f.names} == (
        {"moves": expected} if expected else {}
    )


def test_another_order_is_refused_by_ingest_append_and_merge(tmp_path, path, small_tasks):
    first, second = lerobot(tmp_path / "a", ["x", "y"]), lerobot(tmp_path / "b", ["y", "x"])
    refused = pytest.raises(EpistoreError, match="'y' is number 0, not 1")
    with refused:
        epistore.ingest([first, second], tmp_path / "both", drop="frames", workers=1)
    epistore.ingest(first, path, drop="frames")
    with refused:
        epistore.ingest(second, path, drop="frames", append=True)
    other = epistore.ingest(second, tmp_path / "other", drop="frames")
    with refused:
        epistore.merge([path, other.path], tmp_path / "merged")
    assert len(epistore.open(path)) == 4


@pytest.mark.parametrize(
    ("first", "second", "note"),
    [(None, XY, "do not name"), (XY, None, "do not name"), (XY, ("x", "b"), "other names")],
)
def test_a_store_keeps_the_first_names_that_it_is_given(path, caplog, first, second, note):
    caplog.set_level("INFO", "epistore")
    epistore.ingest([named(first)], path)
    store = epistore.ingest([named(second)], path, append=True)
    assert (len(store), store.fields["actions"].names) == (2, XY)
    assert note in caplog.text


def add_each(path, orders):
    with epistore.Writer(path) as writer:
        for names in orders:
            writer.add(named(names))


def ingest_all(path, orders):
    epistore.ingest(map(named, orders), path)


def append_each(path, orders):
    for number, names in enumerate(orders):
        epistore.ingest([named(names)], path, append=number > 0)


def record_each(path, orders):
    for number, names in enumerate(orders):
        options = {"append": number > 0, "names": names and {"actions": names}}
        with epistore.Writer(path, **options) as writer, writer.episode() as episode:
            episode.add({"actions": np.zeros(2)})


def merge_all(path, orders):
    stores = [
        epistore.ingest([named(names)], path.with_name(f"part{number}")).path
        for number, names in enumerate(orders)
    ]
    epistore.merge(stores, path)


@pytest.mark.parametrize("join", [add_each, ingest_all, append_each, record_each, merge_all])
def test_orders_are_compared_also_after_episodes_without_names(tmp_path, join):
    join(tmp_path / "same/store", [None, XY, XY])
    assert epistore.open(tmp_path / "same/store").fields["actions"].names == XY
    with pytest.raises(EpistoreError, match="'y' is number 0, not 1"):
        join(tmp_path / "crossed/store", [None, XY, ("y", "x")])


@pytest.mark.parametrize("names", [["x"], "xy", [1, 2], {"x", "y"}])
def test_names_that_do_not_fit_are_refused(path, names):
    with pytest.raises(EpistoreError, match="episode 0: .*'actions'"):
        epistore.ingest([named(names)], path)


def swap_in_place(episode):
    episode["actions"][:] = episode["actions"][:, ::-1]
    return episode


def swap_and_name(episode):
    episode.names["actions"] = ["y", "x"]
    return swap_in_place(episode)


@pytest.mark.parametrize(
    ("transform", "expected"),
    [
        (lambda e: e, XY),
        (lambda e: {"actions": e["actions"][1:].astype(np.float32)}, XY),
        (lambda e: Episode({"actions": e["actions"] * 2}, names=e.names), XY),
        (swap_and_name, ("y", "x")),
        (swap_in_place, None),
        (lambda e: swap_in_place(copy.deepcopy(e)), None),
        (lambda e: {"actions": e["actions"][:, :1]}, None),
        (lambda e: {"actions": e["actions"] * 2}, None),
    ],
)
def test_names_outlast_only_a_transform_that_cannot_have_reordered(
    path, caplog, transform, expected
):
    caplog.set_level("INFO", "epistore")
    store = epistore.ingest([named(XY)], path, transform=transform)
    assert store.fields["actions"].names == expected
    assert ("names of its dimensions are dropped" in caplog.text) == (expected is None)


def test_a_swap_of_equal_columns_drops_the_names(path):
    episodes = [named(XY, np.zeros((4, 2))), named(XY)]
    store = epistore.ingest(episodes, path, transform=lambda e: {"actions": e["actions"][:, ::-1]})
    assert store.fields["actions"].names is None


def test_fps_is_set_and_a_conflict_is_noted(path, caplog):
    caplog.set_level("INFO", "epistore")
    episodes = [named(None), Episode(named(None), attrs={"fps": 10})]
    store = epistore.ingest(episodes, path, fps=29.97)
    assert [store.attrs(i)["fps"] for i in range(2)] == [29.97, 29.97]
    assert "the source says fps 10, and 29.97 is stored" in caplog.text


@pytest.mark.parametrize("fps", [0, -1, float("nan"), float("inf"), True, "30"])
def test_fps_is_a_number_above_zero(path, fps):
    with pytest.raises(EpistoreError, match="fps takes"):
        epistore.ingest([named(None)], path, fps=fps)
