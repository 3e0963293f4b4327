import errno
import pickle
import shutil

import numpy as np
import pytest

import epistore
from epistore import EpistoreError
from tests.expected import Expected, assert_holds, contents, files_of
from tests.format.every_kind import FROZEN
from tests.stores import encoded, episode, make_store, record_of, shard_of, write


def test_compact_joins_parts_without_encoding_again(path):
    files = [[encoded(frame) for frame in episode(n, 2, size=16)["frames/top"]] for n in range(5)]
    before = contents(write(path, [{"frames/top": each} for each in files], per_part=1))
    assert_holds(epistore.compact(path, drop=[1]), before[:1] + before[2:])
    assert len(record_of(path)["parts"]) == 1
    kept = b"".join(file for each in files[:1] + files[2:] for file in each)
    assert shard_of(path, "frames/top").read_bytes().startswith(kept)
    untouched = files_of(path)
    epistore.compact(path)
    for drop, message in (([4], "no episode 4"), (range(4), "every episode")):
        with pytest.raises(EpistoreError, match=message):
            epistore.compact(path, drop=drop)
    assert files_of(path) == untouched


def test_compact_leaves_large_parts_alone(path, monkeypatch):
    monkeypatch.setattr("epistore.upkeep.compact.SMALL_PART_BYTES", 10_000)
    make_store(path, [1, 1, 100, 1, 1], per_part=1)
    large = record_of(path)["parts"][2]
    epistore.compact(path)
    assert [part["episodes"] for part in record_of(path)["parts"]] == [2, 1, 2]
    assert record_of(path)["parts"][1] == large


@pytest.mark.parametrize("links", [True, False])
def test_merge_and_compact_keep_every_kind_of_field(path, tmp_path, monkeypatch, links):
    def no_link(*_):
        raise OSError(errno.EXDEV, "another file system")

    if not links:
        monkeypatch.setattr("os.link", no_link)
    source = shutil.copytree(FROZEN, tmp_path / "source")
    expected = contents(epistore.open(source))
    epistore.merge([source, source], path)
    assert shard_of(path, "frames/top").samefile(shard_of(source, "frames/top")) == links
    assert_holds(epistore.merge([source], path, append=True), expected * 3)
    shutil.rmtree(source)
    assert_holds(
        epistore.compact(path, drop=range(0, 24, 3)),
        [e for i, e in enumerate(expected * 3) if i % 3],
    )
    epistore.clean(path)
    epistore.verify(path)


def test_merge_refuses_unlike_and_damaged_stores_and_leaves_nothing(path, tmp_path):
    make_store(tmp_path / "a", [2])
    make_store(tmp_path / "b", [2], width=3)
    with pytest.raises(EpistoreError, match=r"/b: .*'actions' is float32\[3\]"):
        epistore.merge([tmp_path / "a", tmp_path / "b"], path)
    shard_of(tmp_path / "a", "rewards").unlink()
    with pytest.raises(EpistoreError, match="missing"):
        epistore.merge([tmp_path / "a"], path)
    assert not path.exists()


def test_add_field_touches_no_other_file(path):
    _, episodes = make_store(path, [2, 3, 4], per_part=2)
    before = files_of(path / "parts")
    store = epistore.add_field(
        path, "features/sum", lambda e: e["actions"].sum(1), fields="actions"
    )
    assert files_of(path / "parts").items() >= before.items()
    expected = [Expected(e | {"features/sum": e["actions"].sum(1)}) for e in episodes]
    assert_holds(store, expected)
    assert store.windows(2)[8]["features/sum"].tolist() == [4006.25, 0]
    assert_holds(epistore.ingest([expected[0].fields], path, append=True), [*expected, expected[0]])
    epistore.clean(path)
    epistore.verify(path)


@pytest.mark.parametrize(
    ("name", "compute", "message"),
    [
        ("actions", lambda e: e["rewards"], "already has"),
        ("actions/x", lambda e: e["rewards"], "both a field and a group"),
        ("../x", lambda e: e["rewards"], "Zarr path"),
        ("x", lambda e: np.ones(2), "episode 1.*3 rows"),
        ("x", lambda e: np.eye(len(e["rewards"])), "episode 1.*fields differ"),
    ],
)
def test_a_failed_add_field_changes_nothing(path, name, compute, message):
    make_store(path, [2, 3], per_part=1)
    before = files_of(path)
    with pytest.raises(EpistoreError, match=message):
        epistore.add_field(path, name, compute)
    assert files_of(path) == before


def test_an_empty_snapshot_stays_empty_when_the_store_is_replaced(path):
    epistore.Writer(path).close()
    address = pickle.dumps(epistore.open(path))
    epistore.ingest([episode(0, 3)], path, overwrite=True)
    assert (len(pickle.loads(address)), dict(pickle.loads(address).fields)) == (0, {})


def test_a_store_stands_for_its_path_and_a_view_does_not(path, tmp_path):
    store, _ = make_store(path, [1, 2, 3])
    assert len(epistore.merge([store, store], tmp_path / "merged")) == 6
    assert len(epistore.stage(store, tmp_path / "staged")) == 3
    for view in (store.select([0, 1]), store.select([2, 1, 0])):
        for use in (epistore.compact, epistore.verify, lambda v: epistore.merge(v, tmp_path / "m")):
            with pytest.raises(EpistoreError, match="view"):
                use(view)
    assert epistore.compact(store, drop=[0]).seq_lengths.tolist() == [2, 3]
    with pytest.raises(EpistoreError, match="changed since it was opened"):
        epistore.compact(store, drop=[0])
    assert "x" in epistore.add_field(store, "x", lambda episode: episode["rewards"]).fields
    assert epistore.clean(store) > 0
    epistore.verify(store)


def test_verify_decodes_only_when_asked(path, monkeypatch):
    monkeypatch.setattr("epistore.core.rows.clean_jpeg_shape", lambda file: (16, 16, 3))
    file = encoded(episode(0, 1, size=16)["frames/top"][0])
    write(path, [{"frames/top": [file, file[:100]]}])
    epistore.verify(path)
    with pytest.raises(EpistoreError, match="frames/top"):
        epistore.verify(path, decode=True)
