import os
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import epistore
from epistore import EpistoreError, Writer
from tests.expected import Expected, assert_holds, assert_same, files_of
from tests.stores import encoded, episode, make_store, record_of, write

GOOD = episode(0, 3)


@pytest.mark.parametrize(
    ("fields", "extra", "message"),
    [
        (GOOD | {"rewards": np.ones(4, "f4")}, {}, "differ in length.*'rewards' has 4"),
        (
            GOOD | {"actions": np.ones((3, 5), "f4")},
            {},
            r"'actions' is float32\[5\], not float32\[2\]",
        ),
        (GOOD | {"actions": np.ones((3, 2))}, {}, "'actions' is float64"),
        (GOOD | {"more": np.ones(3)}, {}, "adds 'more'"),
        ({"actions": GOOD["actions"]}, {}, "lacks 'frames/top'"),
        (episode(0, 0), {}, "no steps"),
        ({}, {}, "no fields"),
        ([1, 2], {}, "dict of fields"),
        (GOOD | {"task": "push"}, {}, "Put it in attrs"),
        (GOOD | {"actions": [[1], [1, 2], [3]]}, {}, "do not stack"),
        (GOOD | {"x": [None] * 3}, {}, "NoneType"),
        (GOOD | {"x": ["a", b"b", "c"]}, {}, "mix bytes and text"),
        (GOOD | {"x": np.zeros(3, "M8[s]")}, {}, "cannot be stored"),
        (GOOD | {"masks": [0, 1, 2]}, {}, "one bool per step"),
        (GOOD | {"frames/top": np.zeros((3, 8, 8), "u1")}, {}, "height, width, channels"),
        (GOOD | {"frames/top": np.zeros((3, 3, 64, 64), "u1")}, {}, "channels first"),
        (GOOD | {"frames/top": [encoded(GOOD["frames/top"][0])] * 2 + [b"no"]}, {}, "step 2"),
        (GOOD | {"step": np.ones(3)}, {}, "reserved"),
        (GOOD | {"../out": np.ones(3)}, {}, "cannot be a Zarr path"),
        (GOOD | {"zarr.json": np.ones(3)}, {}, "cannot be a Zarr path"),
        (GOOD | {"Actions": np.ones(3)}, {}, "only by case"),
        (GOOD | {"actions/x": np.ones(3)}, {}, "both a field and a group"),
        (GOOD, {"final": {"nothing": 1}}, "not a field"),
        (GOOD, {"final": {"actions": np.ones(3, "f4")}}, "the steps are"),
        (GOOD, {"attrs": {"when": object()}}, "JSON"),
    ],
)
def test_a_bad_episode_is_named_and_leaves_the_writer_as_it_was(path, fields, extra, message):
    with Writer(path, codec="zstd") as writer:
        writer.add(GOOD)
        with pytest.raises(ValueError, match=f"episode 1: .*{message}") as caught:
            writer.add(fields, **extra)
        writer.add(episode(1, 2))
    assert isinstance(caught.value, EpistoreError)
    assert_holds(epistore.open(path), [Expected(GOOD), Expected(episode(1, 2))])
    epistore.verify(path)


def test_an_error_halfway_through_an_episode_leaves_no_trace_of_it(path):
    pngs = [encoded(frame, "PNG") for frame in episode(0, 20)["frames/top"]]
    fields = {"words": ["a"] * 20, "x": np.ones(20), "frames/top": pngs}
    with Writer(path, codec="lz4") as writer:
        writer.add(fields, final={"x": 2.0})
        with pytest.raises(EpistoreError, match="step 19"):
            writer.add(fields | {"frames/top": [*pngs[:19], pngs[19][:60]]}, final={"words": "z"})
        writer.add(fields)
    fields["frames/top"] = episode(0, 20)["frames/top"]
    assert_holds(epistore.open(path), [Expected(fields, {"x": 2.0}), Expected(fields)])
    epistore.verify(path)


def test_takes_lists_tensors_views_and_nested_dicts(path):
    import torch

    base = np.arange(24.0).reshape(4, 6)
    given = {
        "list": [[1, 2]] * 4,
        "obs": {"tensor": torch.ones(4, requires_grad=True), "half": torch.ones(4).bfloat16()},
        "strided": base[::-1, ::2],
        "fortran": np.asfortranarray(base),
        "words": np.array(["a", "", "ü", "\udcff"]),
        "blobs": [b"a\0", b"", b"\0", b"\xff"],
    }
    with Writer(path) as writer:
        writer.add(given, attrs={"n": np.int64(3), "v": np.arange(2), "nan": float("inf")})
    store = epistore.open(path)
    found = store.read(0)
    for name in ("strided", "fortran", "blobs"):
        assert_same(found[name], given[name])
    assert found["list"].tolist() == given["list"]
    assert found["words"].tolist() == ["a", "", "ü", "\udcff"]
    assert store.attrs(0) == {"n": 3, "v": [0, 1], "nan": float("inf")}
    batch = next(iter(epistore.Loader(store.windows(1, "obs/half"), 4)))
    assert torch.equal(batch["obs/half"], torch.ones(4, 1).bfloat16())


def test_the_caller_may_reuse_its_arrays_after_add(path):
    values = np.zeros(3)
    with Writer(path) as writer:
        for number in range(3):
            values[:] = number
            writer.add({"x": values}, final={"x": values[0]})
    expected = [Expected({"x": np.full(3, n)}, {"x": n}) for n in (0.0, 1.0, 2.0)]
    assert_holds(epistore.open(path), expected)


def fail_after(path, commits):
    with Writer(path) as writer:
        for _ in range(commits):
            writer.add(GOOD)
            writer.commit()
        writer.add(GOOD)
        raise KeyboardInterrupt


def test_an_exception_keeps_what_was_committed_and_nothing_else(path, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        fail_after(tmp_path / "a" / "b", commits=0)
    assert not list(tmp_path.iterdir())
    with pytest.raises(KeyboardInterrupt):
        fail_after(path, commits=2)
    assert len(epistore.open(path)) == 2
    assert len(list(path.glob("parts/*-*"))) == 2


def test_a_store_without_episodes_opens_and_can_grow(path):
    Writer(path).close()
    assert len(epistore.open(path)) == 0
    with Writer(path, append=True) as writer:
        writer.add(GOOD)
    assert_holds(epistore.open(path), [Expected(GOOD)])
    with pytest.raises(EpistoreError, match="closed"):
        writer.add(GOOD)


def test_an_existing_target_is_left_alone(path, tmp_path):
    make_store(path, [2])
    (tmp_path / "photos").mkdir()
    (tmp_path / "photos" / "zarr.json").write_text('{"zarr_format": 3, "node_type": "group"}')
    (tmp_path / "file").write_text("mine")
    before = files_of(tmp_path)
    with pytest.raises(EpistoreError, match="append=True"):
        Writer(path)
    with pytest.raises(EpistoreError, match="lacks"), Writer(path, append=True) as writer:
        writer.add({"x": [1]})
    for other in ("photos", "file"):
        with pytest.raises(EpistoreError, match="not an epistore store"):
            epistore.ingest([GOOD], tmp_path / other, overwrite=True)
    assert files_of(tmp_path) == before


def test_readers_and_their_later_workers_keep_their_snapshot(path):
    store, episodes = make_store(path, [2, 3], per_part=1)
    address, expected = pickle.dumps(store), [Expected(each) for each in episodes]
    changes = [
        lambda: epistore.ingest([episode(5, 5)], path, append=True),
        lambda: epistore.compact(path, drop=[0]),
        lambda: epistore.add_field(path, "more", lambda e: e["rewards"]),
        lambda: epistore.ingest([{"other": [1]}], path, overwrite=True),
    ]
    for change in changes:
        change()
        assert_holds(pickle.loads(address), expected)
    assert_holds(store, expected)
    assert epistore.clean(path) > 0
    with pytest.raises(EpistoreError, match="Open it again"):
        pickle.loads(address)
    assert len(list(path.glob("parts/*-*"))) == 1


def test_a_second_writer_is_refused_and_a_dead_ones_lock_clears(path):
    script = """if True:
        import os, sys, time, epistore
        writer = epistore.Writer(sys.argv[1])
        writer.add({"x": [1]})
        writer.commit()
        writer.add({"x": [2]})
        if os.fork():
            print("holding", flush=True)
        sys.stdin.read()
        os._exit(0)
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script, path], **pipes) as holder:
        holder.stdout.readline()
        with pytest.raises(EpistoreError, match="another writer"):
            Writer(path, append=True)
        assert len(epistore.open(path)) == 1
        holder.kill()
        holder.wait()  # its forked child lives on, until the pipe closes
        with Writer(path, append=True) as writer:
            with pytest.raises(EpistoreError, match="another writer"):
                epistore.compact(path)
            writer.add({"x": [3]})
    assert epistore.open(path).windows(1)[:]["x"].tolist() == [[1], [3]]


def test_a_commit_that_the_lock_did_not_prevent_is_not_overwritten(path, tmp_path):
    write(path, [GOOD])
    writer = Writer(path, append=True)
    writer.add(episode(1, 1))
    os.unlink(path / ".lock")  # as on a file system whose locks hold on one node only
    script = "import sys, epistore; epistore.add_field(sys.argv[1], 'x', lambda e: e['rewards'])"
    subprocess.run([sys.executable, "-c", script, path], check=True)
    theirs = record_of(path)
    with pytest.raises(EpistoreError, match="changed the store meanwhile"):
        writer.commit()
    assert record_of(path) == theirs


def test_a_part_that_was_removed_under_the_writer_is_not_committed(path, monkeypatch):
    monkeypatch.setattr("epistore.writing.parts.PART_BYTES", 1)
    write(path, [GOOD])
    writer = Writer(path, append=True)
    writer.add(GOOD)
    (removed,) = set(path.glob("parts/*-*")) - {path / record_of(path)["parts"][0]["path"]}
    writer.add(GOOD)
    shutil.rmtree(removed)
    with pytest.raises(EpistoreError, match="changed the store meanwhile"):
        writer.commit()
    assert_holds(epistore.open(path), [Expected(GOOD)])


def test_threads_take_turns(path):
    def record(number):
        for _ in range(20):
            writer.add({"x": np.full((100, 50), number)})
        writer.commit()

    with epistore.Writer(path) as writer, ThreadPoolExecutor(3) as pool:
        list(pool.map(record, range(3)))
    store = epistore.open(path)
    found = sorted(np.unique(store.read(i)["x"]).item() for i in range(len(store)))
    assert found == [0] * 20 + [1] * 20 + [2] * 20
