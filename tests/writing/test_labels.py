"""Labels on ranges of steps, against plain lists that get the same labels."""

import copy
import pickle
import random
from contextlib import suppress

import numpy as np
import pytest
import zarr

import epistore
from epistore import EpistoreError
from tests.expected import Expected, assert_holds, contents, files_of
from tests.stores import cli, episode, flip_bit, make_store, record, record_of, shard_of, write
from tests.writing.faulty_disk import full_at

BLANKS = {"phase": "", "labels/contact": False, "progress": 0.0}


@pytest.fixture(params=["in the record", "in the arrays"])
def kept(request, monkeypatch):
    """Where edits go. That depends on the store's size, which these tests keep small."""
    limit = {"in the record": "_FEW_BYTES", "in the arrays": "_MAX_RECORD_BYTES"}[request.param]
    monkeypatch.setattr(f"epistore.upkeep.amending.{limit}", -1)
    return request.param


@pytest.fixture
def in_the_record(monkeypatch):
    monkeypatch.setattr("epistore.upkeep.amending._FEW_BYTES", -1)


def labelled(path, rng, expected):
    """Make one random edit of the store, and the same of what is expected."""
    values = {
        "phase": lambda: rng.choice(["", "grasp", "ünï\0", "caf\udce9"]),
        "labels/contact": lambda: rng.random() < 0.5,
        "progress": rng.random,
        "masks": lambda: rng.random() < 0.5,
        "actions": lambda: [rng.randrange(9), 0.5],
    }
    labels, attrs = {}, {}
    for number in rng.sample(range(len(expected)), 2):
        fields = expected[number].fields
        for name in rng.sample(sorted(values), 2):
            for each in expected if name not in fields else ():
                steps = [BLANKS[name]] * len(each.fields["masks"])
                each.fields[name] = steps if name == "phase" else np.array(steps)
            for _ in range(2):
                start, stop = sorted(rng.sample(range(len(fields[name]) + 1), 2))
                value = values[name]()
                labels.setdefault(number, {}).setdefault(name, []).append((start, stop, value))
                fields[name][start:stop] = [value] * (stop - start)
        attrs[number] = {rng.choice("ab"): rng.randrange(9)}
        expected[number].attrs |= attrs[number]
    return epistore.edit(path, labels=labels, attrs=attrs)


def with_labels(path, edits=5):
    rows = [Expected(episode(n, 2 + n), {"observations": np.ones(3)}) for n in range(5)]
    expected, rng = contents(write(path, rows, per_part=3)), random.Random(0)
    for _ in range(edits):
        labelled(path, rng, expected)
    return expected


def assert_serves(store, expected):
    assert_holds(store, expected)
    names = [name for name in expected[0].fields if name != "masks"]
    windows = store.windows([0], names)
    batch = windows[list(range(len(windows)))]
    valid = np.concatenate([each.fields["masks"] for each in expected])
    for name in names:
        rows = [row for each in expected for row in each.fields[name]]
        assert batch[name][:, 0].tolist() == [np.asarray(r, object).tolist() for r in rows]
        assert batch[f"masks/{name}"][:, 0].tolist() == valid.tolist()
    actions = np.concatenate([each.fields["actions"] for each in expected])[valid]
    np.testing.assert_allclose(store.stats("actions")["mean"], actions.mean(axis=0), rtol=1e-5)
    returns = [each.fields["rewards"][each.fields["masks"]].sum() for each in expected]
    assert store.returns.tolist() == returns


def test_every_state_is_served_also_to_a_reader_that_began_before_the_next(path, kept):
    expected, rng, states = with_labels(path, edits=0), random.Random(1), []
    frames = shard_of(path, "frames/top").stat().st_ino
    for _ in range(8):
        store = labelled(path, rng, expected)
        states.append((pickle.dumps(store), copy.deepcopy(expected)))
        assert_serves(store, expected)
    epistore.verify(path)
    assert record_of(path)["format"] == {"in the record": 3, "in the arrays": 1}[kept]
    assert shard_of(path, "frames/top").stat().st_ino == frames
    for pickled, then in states:
        assert_serves(pickle.loads(pickled), then)


def test_a_reader_by_url_sees_each_edit_through_a_warm_cache(path, tmp_path, web, in_the_record):
    expected, rng = with_labels(path, edits=0), random.Random(2)
    ids = epistore.open(path).ids
    for _ in range(3):
        local = labelled(path, rng, expected)
        store = epistore.open(web.upload(path), cache=tmp_path / "cache")
        assert_serves(pickle.loads(pickle.dumps(store)), expected)
        assert (store.ids, store.fingerprint) == (ids, local.fingerprint)


def repaired(path, _):
    (path / "zarr.json").write_bytes(b"")
    return epistore.repair(path)


@pytest.mark.parametrize(
    "carry",
    [
        lambda path, _: epistore.compact(path),
        lambda path, other: epistore.merge([path], other),
        epistore.stage,
        epistore.ingest,
        repaired,
        lambda path, _: epistore.edit(path, names={"actions": ["x", "y"]}),
    ],
)
def test_labels_go_wherever_the_episodes_go(path, tmp_path, carry, in_the_record):
    expected = with_labels(path)
    store = carry(path, tmp_path / "other")
    epistore.clean(store.path)
    epistore.verify(store.path)
    for each in expected:
        each.attrs.pop("source", None)
    assert_serves(epistore.open(store.path), expected)


def test_labels_count_steps_and_name_fields_as_they_were_before_the_edit(path, kept):
    make_store(path, [6, 2])
    epistore.edit(path, labels={0: {"phase": [(None, 3, "a")]}})
    labels = {0: {"phase": [(-2, None, "b")], "masks": [(0, 3, False)]}}
    store = epistore.edit(path, labels=labels, trim={0: slice(2, 5)}, rename={"phase": "stage"})
    assert store.read(0)["stage"].tolist() == ["a", "", "b"]
    assert store.read(0)["masks"].tolist() == [False, True, True]
    assert store.read(1)["stage"].tolist() == ["", ""]
    epistore.verify(path)


def test_stock_zarr_reads_the_labels_of_a_compacted_store(path, in_the_record):
    expected = with_labels(path)
    epistore.compact(path)
    assert record_of(path)["format"] == 1
    [part] = record_of(path)["parts"]
    for name in ("masks", "progress", "labels/contact", "actions"):
        found = zarr.open_array(path / part["path"] / name, mode="r")[:]
        np.testing.assert_array_equal(found, np.concatenate([e.fields[name] for e in expected]))


def test_masking_can_be_undone(path, kept):
    store, _ = make_store(path, [4, 3])
    masked = epistore.edit(path, labels={store.ids[1]: {"masks": [(0, 2, False)]}})
    assert masked.stats("rewards")["mean"] == pytest.approx((1 + 2 + 3 + 4 + 3) / 5)
    undone = epistore.edit(masked, labels={1: {"masks": [(0, 2, True)]}})
    assert undone.fingerprint == store.fingerprint
    assert all("masked" not in part for part in record_of(path)["parts"])
    with pytest.raises(EpistoreError, match="changed since it was opened"):
        epistore.edit(masked, labels={1: {"masks": [(0, 1, False)]}})


def test_a_sitting_of_marks_leaves_a_few_files_and_bytes(path):
    store, _ = make_store(path, [50] * 20)
    for mark in range(120):
        number, step = divmod(mark, 6)
        labels = {number: {"subtask": [(step, step + 1, "grasp")]}}
        store = epistore.edit(store, labels=labels, attrs={number: {"seen": step}})
        if mark == 10:
            early = {name: len(data) for name, (data, _) in files_of(path).items()}
    late = {name: len(data) for name, (data, _) in files_of(path).items()}
    assert late.keys() == early.keys()
    assert sum(late.values()) - sum(early.values()) < 110 * 600
    before = files_of(path)
    epistore.edit(store, labels={0: {"subtask": [(0, 6, "grasp")]}}, attrs={0: {"seen": 5}})
    assert files_of(path) == before


def test_episodes_without_the_labels_can_be_added(path, tmp_path, kept):
    make_store(path, [2])
    epistore.edit(path, labels={0: {"phase": [(0, 1, "a")], "progress": [(1, 2, 0.5)]}})
    with epistore.Writer(path, append=True) as writer:
        writer.add(episode(1, 1))
        record(writer, Expected(episode(2, 1)))
        writer.add(episode(3, 1) | {"phase": ["b"]})
    epistore.ingest([episode(4, 1)], path, append=True)
    other, _ = make_store(tmp_path / "other", [1])
    other = epistore.edit(other, labels={0: {"good": [(0, 1, True)]}})
    store = epistore.merge([other], path, append=True)
    epistore.verify(path)
    found = {n: [v for i in range(6) for v in store.read(i)[n].tolist()] for n in store.fields}
    assert found["phase"] == ["a", "", "", "", "b", "", ""]
    assert found["progress"] == [0, 0.5, 0, 0, 0, 0, 0]
    assert found["good"] == [False] * 6 + [True]


def test_a_new_field_holds_all_of_its_labels(path):
    make_store(path, [2, 2])
    labels = {0: {"reward": [(0, 1, 1)], "at": [(0, 1, np.float32([1, 2]))], "count": [(0, 1, 3)]}}
    store = epistore.edit(path, labels=labels | {1: {"reward": [(0, 1, 0.1)]}})
    types = [str(store.fields[name]) for name in ("reward", "at", "count")]
    assert types == ["float64[]", "float32[2]", "int64[]"]
    assert store.read(1)["reward"].tolist() == [0.1, 0]


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([(0, 1, "a")], "take a dict"),
        ({"x": (0, 1, "a")}, "not \\(start, stop, value\\)"),
        ({"x": [(0, 1.5, "a")]}, "whole steps"),
        ({"x": [(0, 4, "a")]}, "no run of its 3 steps"),
        ({"x": [(2, 2, "a")]}, "no run of its 3 steps"),
        ({"x": [(0, 1, None)]}, "text, a flag or numbers"),
        ({"x": [(0, 1, "a"), (1, 2, 3)]}, "cannot hold the label 3"),
        ({"masks": [(0, 1, "no")]}, "cannot hold"),
        ({"masks": [(0, 1, 2)]}, "cannot hold"),
        ({"rewards": [(0, 1, 1e60)]}, "cannot hold"),
        ({"actions": [(0, 1, [1, 2, 3])]}, "cannot hold"),
        ({"frames/top": [(0, 1, 0)]}, "no field for those"),
        ({"frames": [(0, 1, 0)]}, "both a field and a group"),
        ({"../x": [(0, 1, 0)]}, "Zarr path"),
    ],
)
def test_a_bad_label_changes_nothing(path, labels, message):
    make_store(path, [2, 3])
    before = files_of(path)
    with pytest.raises(EpistoreError, match=message):
        epistore.edit(path, labels={0: {"good": [(0, 1, True)]}, 1: labels})
    assert files_of(path) == before


def test_a_label_hides_no_damage(path, in_the_record):
    make_store(path, [3, 3])
    epistore.edit(path, labels={0: {"rewards": [(1, 2, 9)]}})
    flip_bit(shard_of(path, "rewards"), 0)
    for call in (epistore.verify, epistore.compact):
        with pytest.raises(EpistoreError, match="rewards"):
            call(path)
    with pytest.raises(EpistoreError, match="checksum"):
        epistore.edit(path, labels={0: {"rewards": [(2, 3, 9)]}})


def test_the_command_labels_and_does_not_fail_once_it_has(path):
    store, _ = make_store(path, [3, 3])
    epistore.edit(path, attrs={0: {"seen": True}})
    labels = "--label", f"{store.ids[1]}:phase:1:=a:b=c", "--label", "0-1:masks::1=false"
    assert cli("edit", path, *labels).returncode == 0
    store = epistore.open(path)
    assert store.read(1)["phase"].tolist() == ["", "a:b=c", "a:b=c"]
    assert store.read(0)["masks"].tolist() == [False, True, True]
    shard_of(path, "frames/top").unlink()
    done = cli("edit", path, "--names", "actions=x,y")
    assert (done.returncode, "the change is made, but" in done.stdout) == (0, True), done.stderr


def test_a_full_disk_fails_an_edit_only_if_it_was_not_made(path, monkeypatch, in_the_record):
    make_store(path, [2])
    outcomes = []
    for step in range(1, 14):
        with monkeypatch.context() as patch, suppress(EpistoreError):
            patch.setattr("epistore.format.disk.os", full_at(step, lasting=True))
            epistore.edit(path, attrs={0: {"step": step}})
            outcomes.append(step)
        assert epistore.open(path).attrs(0).get("step") == (outcomes or [None])[-1]
    assert 1 < outcomes[0] < 13


def test_masks_and_labels_of_a_store_that_is_mapped(path, monkeypatch, in_the_record):
    monkeypatch.setattr("epistore.reading.mapped_files.MIN_MAPPED_BYTES", 0)
    expected = with_labels(path)
    assert_serves(epistore.open(path), expected)
