"""`repair`: with the record's backup, and with nothing but parts as 0.1 left them."""

import json
import os
import shutil

import numpy as np
import pytest
from typer.testing import CliRunner

import epistore
from epistore import EpistoreError
from epistore.cli.app import app
from tests.expected import Expected, assert_holds, contents, files_of
from tests.stores import episode, flip_bit, make_store, npz_source, record_of, shard_of, write

CHANGES = {
    "none": lambda path: None,
    "compact": lambda path: epistore.compact(path, drop=[1]),
    "add_field": lambda path: epistore.add_field(path, "x", lambda e: e["rewards"] * 2),
    "overwrite": lambda path: epistore.ingest([{"other": np.ones(2)}], path, overwrite=True),
    "edit": lambda path: epistore.edit(
        path, trim={1: slice(1)}, rename={"actions": "a"}, names={"a": ["x", "y"]}, fps=5
    ),
    "merge": lambda path: epistore.merge([path], path, append=True),
}


def mixed_store(path, codec="auto"):
    episodes = []
    for n in range(4):
        fields = episode(n, n + 2, size=16) | {
            "words": ["é"] * (n + 2),
            "masks": [n != 1] * (n + 2),
        }
        episodes.append(Expected(fields, {"observations": np.ones(3)} if n else {}, {"n": n}))
    return write(path, episodes, codec, per_part=1)


def as_by_0_1(folders):
    """0.1 does not say in a part when it wrote it."""
    for document in (folder / "zarr.json" for folder in folders):
        content = json.loads(document.read_text())
        written = content["attributes"]["epistore"].pop("written", None)
        if written:
            document.write_text(json.dumps(content))
            os.utime(document, (written, written))


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("codec", ["auto", "h264"])
def test_the_record_comes_back_as_it_was(path, change, codec):
    mixed_store(path, codec)
    CHANGES[change](path)
    record = record_of(path)
    for is_cleaned in (False, True):
        if is_cleaned:
            epistore.clean(path)
        (path / "zarr.json").unlink()
        epistore.repair(path)
        assert record_of(path) == record


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: b"[]", lambda data: data.replace(b'"steps":2', b'"steps":3')],
    ids=["empty", "no group", "a wrong number"],
)
def test_the_error_names_repair_which_keeps_the_damaged_file(path, damage):
    before = contents(mixed_store(path))
    (path / "zarr.json").write_bytes(damaged := damage((path / "zarr.json").read_bytes()))
    with pytest.raises(EpistoreError, match="damaged.*`epistore repair`"):
        epistore.open(path)
    done = CliRunner().invoke(app, ["repair", str(path)])
    assert "rebuilt, with 4 episodes" in done.output
    assert_holds(epistore.open(path), before)
    epistore.clean(path)
    assert [file.read_bytes() for file in path.glob("set-aside/*.json")] == [damaged]


def test_an_ingest_is_still_known_afterwards(path, tmp_path, small_tasks):
    expected = npz_source(tmp_path / "source", range(3))
    epistore.ingest(tmp_path / "source", path, workers=1)
    (path / "zarr.json").unlink()
    epistore.repair(path)
    expected += npz_source(tmp_path / "source", [3])
    assert_holds(epistore.ingest(tmp_path / "source", path, workers=1, append=True), expected)


def test_a_part_that_was_never_committed_is_set_aside(path, tmp_path):
    before = contents(make_store(path, [2, 3])[0])
    make_store(tmp_path / "other", [4])
    shutil.copytree(tmp_path / "other/parts", path / "parts", dirs_exist_ok=True)
    (path / "zarr.json").unlink()
    assert_holds(epistore.repair(path), before)
    epistore.clean(path)
    assert len(list(path.glob("set-aside/*/actions"))) == 1


def test_an_intact_a_newer_or_a_busy_store_is_left_alone(path, caplog):
    make_store(path, [2])
    before = files_of(path)
    epistore.repair(path)
    epistore.repair(path, set_aside=True)
    assert "nothing was changed" in caplog.text
    assert files_of(path) == before
    with epistore.Writer(path, append=True):
        (path / "zarr.json").write_bytes(b"")
        with pytest.raises(EpistoreError, match="another writer"):
            epistore.repair(path)
    (path / "zarr.json").write_bytes(before["zarr.json"][0].replace(b'"format":1', b'"format":9'))
    with pytest.raises(EpistoreError, match="Upgrade"):
        epistore.repair(path)


@pytest.mark.parametrize("is_cleaned", [False, True])
@pytest.mark.parametrize("change", ["none", "compact", "add_field", "overwrite"])
def test_without_a_backup_the_parts_are_the_evidence(path, change, is_cleaned, caplog):
    mixed_store(path)
    CHANGES[change](path)
    if is_cleaned:
        epistore.clean(path)
    before = contents(epistore.open(path))
    as_by_0_1(path.glob("parts/*-*"))
    shutil.rmtree(path / "backup")
    (path / "zarr.json").unlink()
    assert_holds(epistore.repair(path), before)
    assert "cannot be known" in caplog.text
    epistore.verify(path)


def test_video_is_recognised_without_a_backup(path):
    before = contents(mixed_store(path, "h264"))
    shutil.rmtree(path / "backup")
    (path / "zarr.json").unlink()
    assert_holds(epistore.repair(path), before)
    assert record_of(path)["format"] == 3


def test_what_0_1_appended_since_the_backup_is_found(path):
    make_store(path, [2, 3], per_part=1)
    backup, parts = (path / "backup/zarr.json").read_bytes(), set(path.glob("parts/*-*"))
    before = contents(epistore.ingest([episode(2, 4)], path, append=True))
    as_by_0_1(set(path.glob("parts/*-*")) - parts)
    (path / "backup/zarr.json").write_bytes(backup)
    (path / "zarr.json").unlink()
    assert_holds(epistore.repair(path), before)


@pytest.mark.parametrize("codec", ["raw", "h264"])
def test_damaged_parts_are_set_aside_and_their_intact_episodes_stay(path, codec, caplog):
    store, _ = make_store(path, [4] * 6, codec, per_part=2, size=16)
    before = contents(store)
    flip_bit(shard_of(path, "frames/top", part=0), 30)
    shard_of(path, "actions", part=1).unlink()
    parts = files_of(path / record_of(path)["parts"][0]["path"])
    assert len(epistore.repair(path)) == 6
    assert "--set-aside" in caplog.text
    assert_holds(epistore.repair(path, set_aside=True), [before[1], *before[4:]])
    assert "moved up: 0, 2, 3" in caplog.text
    epistore.clean(path)
    epistore.verify(path)
    assert parts in [files_of(folder) for folder in path.glob("set-aside/*")]
