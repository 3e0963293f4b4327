import json
import shutil
import tarfile

import numpy as np
import pytest

import epistore
from epistore.core.errors import SourceError, UsageError
from tests.expected import Expected, assert_holds
from tests.sources.builders.maze import build, play, write


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "maze").mkdir()
    return tmp_path / "maze"


def pack(folder, archive, pattern):
    with tarfile.open(folder / archive, "w:gz") as tar:
        for entry in sorted(folder.glob(pattern)):
            tar.add(entry, entry.name)
            shutil.rmtree(entry) if entry.is_dir() else entry.unlink()


def edit(folder, number, change):
    lines = (folder / "dataset.jsonl").read_text().splitlines()
    lines[number - 1] = change(json.loads(lines[number - 1]))
    write(folder / "dataset.jsonl", lines)


@pytest.mark.parametrize("tables_packed", [False, True])
@pytest.mark.parametrize("images_packed", [False, True])
@pytest.mark.parametrize("named", ["folder", "pair", "table", "zip"])
def test_packed_unpacked_or_half(folder, path, tables_packed, images_packed, named):
    episodes = build(folder)
    if tables_packed:
        pack(folder, "dataset.tar.gz", "*.jsonl")
    if images_packed:
        pack(folder, "images.tar.gz", "images")
    table, images = sorted(folder.iterdir())
    zipped = shutil.make_archive(folder, "zip", folder)
    source = {"folder": folder, "pair": [images, table], "table": table, "zip": zipped}[named]
    assert_holds(epistore.ingest(source, path), episodes)


def test_each_archive_unpacked_into_a_folder_of_its_own(folder, path):
    episodes = build(folder)
    (folder / "dataset").mkdir()
    (folder / "dataset.jsonl").rename(folder / "dataset" / "dataset.jsonl")
    (folder / "images").rename(folder / "inner")
    (folder / "images").mkdir()
    (folder / "inner").rename(folder / "images" / "images")
    assert_holds(epistore.ingest(folder, path), episodes)


def test_neighbouring_datasets_never_share_images(folder, path):
    build(folder / "a")
    (folder / "b").mkdir()
    shutil.copy(folder / "a" / "dataset.jsonl", folder / "b")
    with pytest.raises(SourceError, match="b/dataset.jsonl: its lines name images"):
        epistore.ingest(folder, path)
    assert len(epistore.ingest(folder, path, drop="frames")) == 8


def test_many_units_give_the_same(folder, path, monkeypatch):
    monkeypatch.setattr("epistore.sources.formats.maze._UNIT_BYTES", 1)
    episodes = build(folder)
    assert_holds(epistore.ingest(folder, path), episodes)


@pytest.mark.parametrize("names", [("all_routes", "single_route"), ("long", "short")])
def test_overlapping_splits_demand_a_choice(folder, path, names):
    (a, _), (b, episode) = play(folder / "images", 2, 0), play(folder / "images", 3, 5)
    write(folder / f"{names[0]}.jsonl", a + b)
    write(folder / f"{names[1]}.jsonl", b)
    with pytest.raises(UsageError, match=f"--split: {names[0]}, {names[1]}"):
        epistore.ingest(folder, path)
    assert_holds(epistore.ingest(folder, path, split=names[1]), [episode])


def test_disjoint_splits_are_all_taken_and_tagged(folder, path):
    write(folder / "eval.jsonl", play(folder / "images", 2, 0)[0])
    write(folder / "train.jsonl", play(folder / "images", 3, 5)[0])
    store = epistore.ingest(folder, path)
    assert [store.attrs(i)["splits"] for i in range(len(store))] == [["eval"], ["train"]]


def test_the_last_line_can_be_the_final_observation(folder, path):
    episodes = [
        Expected(
            {name: rows[:-1] for name, rows in episode.fields.items()},
            {"frames/image": episode.fields["frames/image"][-1]},
        )
        for episode in build(folder)
    ]
    assert_holds(epistore.ingest(folder, path, options={"last_line": "final"}), episodes)


def test_a_table_without_images(folder, path):
    steps = [([0, 1], False), ([2, 3], True), ([4, 5], 0), ([6, 7], 1), ([8, 9.5], 1.0)]
    lines = [{"obs": o, "actions": [1, 0], "rewards": 1, "episode_starts": s} for o, s in steps]
    lines[4] |= {"rewards": 1.5, "actions": [0.5, 0]}
    store = epistore.ingest(write(folder / "teacher.jsonl", lines), path)
    keys = {"observations": "obs", "actions": "actions", "rewards": "rewards"}
    episodes = [
        Expected(
            {name: np.array([line[key] for line in run], np.float32) for name, key in keys.items()},
            attrs={"incomplete": True if run[0] is lines[0] else None},
        )
        for run in (lines[:1], lines[1:3], lines[3:4], lines[4:])
    ]
    assert_holds(store, episodes)


def test_a_maze_that_changes_within_an_episode_is_a_field(folder, path):
    episodes = build(folder)
    edit(folder, 2, lambda line: line | {"maze": "other"})
    store = epistore.ingest(folder, path)
    assert store.read(0)["maze"][1] == "other"
    assert store.read(1)["maze"].tolist() == [episodes[1].attrs["maze"]] * 2


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda line: json.dumps(line)[:-30], "not valid JSON"),
        (lambda line: line | {"obs": "999.npy"}, "999.jpg is missing"),
        (lambda line: line | {"obs": None}, "not an image's name"),
        (lambda line: line | {"rewards": None}, "rewards is not numbers.*a null"),
        (lambda line: line | {"actions": "up"}, "actions is text"),
        (lambda line: line | {"episode_starts": "0"}, "a flag is 0 or 1"),
        (lambda line: {k: v for k, v in line.items() if k != "actions"}, "actions is missing"),
    ],
)
@pytest.mark.parametrize("number", [7, 9])
def test_a_bad_line_is_named_or_its_episode_skipped(folder, path, change, cause, number):
    episodes = build(folder)
    edit(folder, number, change)
    with pytest.raises(SourceError, match=f"dataset.jsonl, line {number}: .*{cause}"):
        epistore.ingest(folder, path)
    # Without a legible flag on line 7, the episode before it may be the damaged one.
    is_illegible = number == 7 and cause == "a flag is 0 or 1"
    store = epistore.ingest(folder, path, skip_bad=True)
    assert store.seq_lengths.tolist() == ([4, 1, 3] if is_illegible else [4, 2, 3])
    assert_holds(store.select([0, 2]), [episodes[0], episodes[3]])


def test_a_corrupt_image_is_named_and_not_read_when_dropped(folder, path):
    build(folder)
    (folder / "images" / "13.jpg").write_bytes(b"\xff\xd8")
    with pytest.raises(SourceError, match="13.jpg, named by .*line 8"):
        epistore.ingest(folder, path)
    assert len(epistore.ingest(folder, path, drop="frames")) == 4


def test_a_split_cut_within_its_first_line_is_not_passed_over(folder, path):
    build(folder)
    (folder / "val.jsonl").write_text('{"obs": "17.npy", "actions": 1, "rew')
    with pytest.raises(SourceError, match=r"val\.jsonl, line 1: not valid JSON"):
        epistore.ingest(folder, path)
