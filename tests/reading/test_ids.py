"""Ids, the split that goes by them, fingerprints, and selecting."""

import hashlib
import shutil

import numpy as np
import pytest
import simplejpeg

import epistore
from epistore import Episode, EpistoreError
from tests.expected import Expected
from tests.format import every_kind
from tests.stores import cli, episode, make_store, npz_source, write


def numbered(path, numbers, **attrs):
    episodes = ({"actions": np.full((2, 1), n), "attrs": {"n": n, **attrs}} for n in numbers)
    return epistore.ingest(episodes, path)


def numbers_in(view):
    return [view.attrs(i)["n"] for i in range(len(view))]


CHANGES = {
    "attrs": lambda path: epistore.edit(path, attrs={1: {"task": "push"}}, fps=5),
    "trim": lambda path: epistore.edit(path, trim={0: slice(1, None), 2: slice(2)}),
    "labels": lambda path: epistore.edit(path, labels={0: {"good": [(0, 1, True)]}}),
    "new actions": lambda path: epistore.edit(path, labels={0: {"actions": [(0, 1, 9)]}}),
    "rename": lambda path: epistore.edit(path, rename={"observations": "state"}),
    "drop": lambda path: epistore.edit(path, drop_fields=["actions", "observations", "rewards"]),
    "add": lambda path: epistore.add_field(path, "observations2", lambda e: e["rewards"] * 2),
    "replace": lambda path: epistore.add_field(
        path, "actions", lambda e: e["actions"] * 0, replace=True
    ),
    "compact": epistore.compact,
    "jpeg": lambda path: epistore.ingest(path, path, codec="jpeg", overwrite=True),
    "transform": lambda path: epistore.ingest(
        path, path, overwrite=True, transform=lambda e: {"x": e["rewards"][:1]}
    ),
}


@pytest.mark.parametrize("name", CHANGES)
def test_ids_stay_through_a_change_and_through_the_next(path, name):
    before = write(path, [episode(n, 3) for n in (0, 1, 0, 2, 0)], per_part=2).ids
    assert len(set(before)) == 5
    assert CHANGES[name](path).ids == before
    assert epistore.edit(path, attrs={before[2]: {"seen": True}}).ids == before
    after = epistore.compact(path, drop=before[0])
    assert after.ids == epistore.open(path).ids == before[1:]
    assert all(not key.startswith("epistore") for i in range(4) for key in after.attrs(i))
    epistore.verify(path)


def test_ids_stay_through_merging_and_appending(tmp_path, path):
    a, b = numbered(tmp_path / "a", [0, 1]), numbered(tmp_path / "b", [2, 3])
    a = epistore.add_field(a, "x", lambda e: e["actions"] + 1)
    b = epistore.ingest([{**b.read(i), "x": np.ones((2, 1), int)} for i in (0, 1)], tmp_path / "c")
    merged = epistore.merge([a, b, a], path)
    assert merged.ids[:4] == a.ids + b.ids
    with epistore.Writer(path, append=True) as writer:
        writer.add(a.read(0))
    ids = epistore.open(path).ids
    assert ids[:6] == merged.ids
    assert len(set(ids)) == 7


def test_one_source_gives_the_same_ids_wherever_and_however_it_is_ingested(tmp_path, small_tasks):
    npz_source(tmp_path / "here", range(4))
    shutil.copytree(tmp_path / "here", tmp_path / "there")
    one = epistore.ingest(tmp_path / "here", tmp_path / "one", workers=1)
    assert epistore.ingest(tmp_path / "there", tmp_path / "two", workers=2).ids == one.ids
    stores = [make_store(tmp_path / codec, [3, 4], codec)[0] for codec in ("raw", "jpeg", "zstd")]
    assert stores[0].ids == stores[1].ids == stores[2].ids


def test_the_ids_and_the_split_of_a_store_never_change(path):
    """Others have written them down. These were recorded when ids came in."""
    frozen = epistore.open(every_kind.FROZEN)
    assert hashlib.sha256(" ".join(frozen.ids).encode()).hexdigest()[:12] == "05399297385f"
    store = numbered(path, range(20))
    assert store.ids[0] == "e61e4ee17dd2bdb6"
    assert numbers_in(store.split(4, seed=1)[1]) == [2, 5, 6, 17]


def test_a_store_of_frames_alone_has_ids_and_can_be_split(path):
    store = epistore.ingest(({"frames/top": episode(n, 2)["frames/top"]} for n in range(9)), path)
    ids, val = store.ids, store.split(3)[1].ids
    assert len(set(ids)) == 9
    assert len(val) == 3
    after = epistore.edit(path, attrs={n: {"seen": True} for n in range(9)})
    assert (after.ids, after.split(3)[1].ids) == (ids, val)


def test_select_takes_ids(path):
    store = numbered(path, [0, 1, 2, 1])
    ids = store.ids
    for which in ([ids[3], ids[0]], np.array([ids[3], ids[0]]), [ids[3], 0], iter([ids[3], 0])):
        assert store.select(which).ids == (ids[3], ids[0])
    view = store.select([2, 1])
    assert view.select(ids[1]).indices.tolist() == [1]
    for unknown in (ids[0], "0" * 16, ids[1] + "-3"):
        with pytest.raises(EpistoreError, match=f"no episode here has the id '{unknown}'"):
            view.select([unknown])


@pytest.mark.parametrize("seed", range(3))
def test_dropping_or_adding_episodes_moves_as_few_in_a_split(tmp_path, seed):
    def held(store):
        train, val = store.split(0.2, seed)
        assert sorted(numbers_in(train) + numbers_in(val)) == sorted(numbers_in(store))
        return set(numbers_in(val))

    store = numbered(tmp_path / "a", range(100))
    before = held(store)
    assert len(before) == 20
    assert held(store.select(slice(None, None, -1))) == before
    gone = {*sorted(before)[:2], max(set(range(100)) - before)}
    assert len((held(epistore.compact(store, drop=gone)) ^ before) - gone) <= 3
    assert len((held(numbered(tmp_path / "b", range(-4, 100))) ^ before) & {*range(100)}) <= 4


def test_copies_fall_on_one_side_however_they_were_stored_or_edited(tmp_path, path):
    def copy(name, codec, first_index):
        rows = [episode(n, 4) | {"index": np.arange(4) + first_index} for n in range(10)]
        return write(
            tmp_path / name, [Expected(r, attrs={"n": n}) for n, r in enumerate(rows)], codec
        )

    epistore.merge([copy("a", "raw", 0), copy("b", "jpeg", 0), copy("c", "raw", 50)], path)
    labels = {n: {"masks": [(0, 1, False)], "good": [(0, 2, True)]} for n in range(5)}
    store = epistore.edit(path, labels=labels, trim={n: slice(1, None) for n in range(3, 8)})
    for seed in range(10):
        for view in (store, store.select([*range(10), *range(10), 0])):
            train, val = view.split(0.3, seed)
            assert len(set(numbers_in(val))) == 3 or view is not store
            assert set(numbers_in(train)).isdisjoint(numbers_in(val))


def test_episodes_that_differ_in_their_frames_alone_are_no_copies(path):
    rows = [{"frames/top": episode(n % 10, 2)["frames/top"], "actions": [0, 0]} for n in range(20)]
    store = write(path, [Expected(r, attrs={"n": n % 10}) for n, r in enumerate(rows)])
    train, val = store.split(0.3)
    assert len(val) == 6
    assert set(numbers_in(train)).isdisjoint(numbers_in(val))


@pytest.mark.parametrize("are_numbers_alike", [False, True])
def test_copies_at_two_qualities_are_told_from_other_scenes(path, are_numbers_alike):
    def filmed(n, quality):
        frame = np.random.default_rng(n).integers(0, 256, (4, 4, 3), np.uint8)
        file = simplejpeg.encode_jpeg(frame.repeat(16, 0).repeat(16, 1), quality)
        actions = [0, 0 if are_numbers_alike else n]
        return {"frames/top": [file] * 2, "actions": actions, "attrs": {"n": n}}

    qualities = (95, 95) if are_numbers_alike else (95, 30)
    store = epistore.ingest([filmed(n, each) for each in qualities for n in range(10)], path)
    for seed in range(5):
        train, val = store.split(0.3, seed)
        assert len(val) == 6
        assert set(numbers_in(train)).isdisjoint(numbers_in(val))


def test_a_store_of_copies_holds_none_out(path, caplog):
    assert [len(view) for view in numbered(path, [7] * 4).split(0.5)] == [4, 0]
    assert "copies of one" in caplog.text


def test_a_fingerprint_changes_with_what_a_view_holds_and_with_nothing_else(tmp_path, path):
    def episodes(final=0.0):
        return [Expected(episode(n, 3), {"rewards": final} if n == 1 else {}) for n in range(3)]

    store = write(path, episodes(), per_part=1)
    same = [write(tmp_path / "same", episodes()), epistore.compact(path), store.select([0, 1, 2])]
    assert {each.fingerprint for each in same} == {store.fingerprint}
    others = [
        store,
        store.select([1, 0, 2]),
        store.select([0, 1]),
        store.select([]),
        write(tmp_path / "final", episodes(final=1.0)),
        epistore.edit(path, attrs={0: {"task": "push"}}),
        epistore.edit(path, labels={0: {"masks": [(0, 1, False)]}}),
        epistore.edit(path, labels={0: {"rewards": [(0, 1, 7)]}}),
        epistore.edit(path, labels={0: {"rewards": [(0, 1, 8)]}}),
    ]
    assert len({each.fingerprint for each in others}) == len(others)
    assert others[-1].select([1, 2]).fingerprint == store.select([1, 2]).fingerprint
    assert epistore.compact(path).fingerprint == others[-1].fingerprint


def test_a_list_selects_any_of_its_values(path):
    attrs = [
        {"operator": "a", "size": [1, 2], "splits": ["train"]},
        {"operator": "b", "size": 1, "splits": ["val"]},
        {"operator": "c", "size": [3], "splits": ["test"]},
        {},
    ]
    store = epistore.ingest([Episode({"actions": [0]}, each) for each in attrs], path)
    for wanted, expected in [
        ({"operator": ["a", "c"]}, [0, 2]),
        ({"operator": {"b"}}, [1]),
        ({"operator": np.array(["b", "c"])}, [1, 2]),
        ({"operator": ("a", None)}, [0, 3]),
        ({"operator": []}, []),
        ({"size": [[3], 1]}, [1, 2]),
        ({"size": [3]}, [2]),
        ({"split": ["train", "test"]}, [0, 2]),
    ]:
        assert store.select(**wanted).indices.tolist() == expected, wanted


def test_rejected_episodes_are_left_out(tmp_path, path):
    store = numbered(path, range(5), fps=5, task="push")
    assert (len(store.select(rejected=False)), len(store.select(rejected=True))) == (5, 0)
    reasons = {store.ids[1]: True, 2: None, 3: "blurry", 4: False}
    store = epistore.edit(path, attrs={n: {"rejected": why} for n, why in reasons.items()})
    good = store.select(rejected=False)
    assert numbers_in(good) == [0, 2, 4]
    assert numbers_in(store.select(rejected=True)) == [1, 3]
    assert numbers_in(store.select(rejected="blurry")) == [3]
    epistore.export(good, tmp_path / "out")
    exported = epistore.ingest(tmp_path / "out", tmp_path / "back")
    assert [exported.read(i)["actions"].flat[0] for i in range(len(exported))] == [0, 2, 4]
    done = cli("compact", path, "--drop-rejected", "--drop", store.ids[4])
    assert done.returncode == 0, done.stderr
    assert epistore.open(path).ids == good.ids[:2]
