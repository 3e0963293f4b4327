"""Recognising an ingest: by its files, its options and its transform, in any release."""

import dataclasses
import json
import os
import shutil

import numpy as np
import pytest

import epistore
from epistore import EpistoreError
from epistore.ingesting import plan
from epistore.io.file import File
from tests.expected import assert_holds, files_of
from tests.stores import npz_source
from tests.writing.faulty_disk import full_at


@pytest.fixture
def source(tmp_path):
    return tmp_path / "source"


def edit_receipts(path, change):
    for file in path.glob("ingests/*/zarr.json"):
        document = json.loads(file.read_text())
        change(document["attributes"]["epistore"])
        file.write_text(json.dumps(document))


def test_a_moved_source_is_not_appended_again_and_a_copy_is_noted(source, path, tmp_path, caplog):
    expected = npz_source(source, range(2))
    epistore.ingest(source, path)
    moved = source.rename(tmp_path / "moved")
    expected += npz_source(moved, [2])
    with pytest.raises(EpistoreError, match=r"moved/0.npz.*source/0.npz.*twice"):
        epistore.ingest(moved, path, append=True)
    assert_holds(epistore.ingest(moved / "2.npz", path, append=True), expected)
    epistore.ingest(shutil.copy2(moved / "2.npz", tmp_path), path, append=True)
    assert "if it is a copy" in caplog.text


def test_the_rest_of_a_file_that_was_divided_differently_is_not_appended(source, path):
    source.mkdir()
    np.savez(source / "a.npz", obs=np.arange(6), actions=np.arange(6), terminals=np.ones(6, bool))
    epistore.ingest(source, path, limit=2)
    edit_receipts(path, lambda r: r.update(units={f"{k} 0": v for k, v in r["units"].items()}))
    with pytest.raises(EpistoreError, match=r"a.npz.*divided differently.*twice"):
        epistore.ingest(source, path, append=True)


def test_a_file_that_was_skipped_is_appended_once_it_is_whole(source, path):
    expected = npz_source(source, range(3))
    whole = (source / "2.npz").read_bytes()
    (source / "2.npz").write_bytes(whole[:100])
    for append in (False, False, True):
        assert len(epistore.ingest(source, path, skip_bad=True, append=append)) == 2
    (source / "2.npz").write_bytes(whole)
    for _ in range(2):
        assert_holds(epistore.ingest(source, path, append=True), expected)


def test_an_iterable_that_is_appended_may_be_there_already(path, caplog):
    epistore.ingest([{"x": [1]}], path, append=True)
    assert not caplog.text
    epistore.ingest([{"x": [1]}], path, append=True)
    assert "already holds" in caplog.text


def test_what_a_receipt_lacks_has_its_default(source, path):
    def forget(receipt):
        del receipt["metadata"], receipt["failed"], receipt["settings"]["codec"]
        receipt["settings"]["options"].clear()

    npz_source(source, range(2))
    epistore.ingest(source, path)
    edit_receipts(path, forget)
    for append in (False, True):
        assert len(epistore.ingest(source, path, append=append)) == 2
    epistore.verify(path, source)
    with pytest.raises(EpistoreError, match="codec was 'auto'"):
        epistore.ingest(source, path, codec="raw")


def test_a_metadata_file_makes_another_ingest_but_lets_append_go_on(
    source, path, tmp_path, monkeypatch, caplog
):
    def with_metadata(*arguments, units_of=plan._units_of):
        settings, units = units_of(*arguments)
        files = (File.on_disk(tmp_path / "info"),)
        return settings, [dataclasses.replace(unit, metadata_files=files) for unit in units]

    expected = npz_source(source, [0])
    epistore.ingest(source, tmp_path / "earlier")
    (tmp_path / "info").write_text("1")
    monkeypatch.setattr(plan, "_units_of", with_metadata)
    for target in (path, tmp_path / "earlier"):
        assert_holds(epistore.ingest(source, target), expected)
    (tmp_path / "info").write_text("22")
    with pytest.raises(EpistoreError, match=r"changed: \S+/info"):
        epistore.ingest(source, path)
    for numbers in ([], [1]):
        caplog.clear()
        expected += npz_source(source, numbers)
        assert_holds(epistore.ingest(source, path, append=True), expected)
        assert "was not read again" in caplog.text


def seeing(value, log):
    def transform(episode):
        log.append(value)
        return episode

    return transform


@pytest.mark.parametrize(
    ("first", "second"), [([0, 1], [1, 2]), ({1}, {2}), (slice(1), slice(2)), ([[1]], [[2]])]
)
def test_an_edit_to_what_a_transform_sees_is_noticed_but_not_its_log(source, path, first, second):
    npz_source(source, [0])
    transform = seeing(first, [])
    for _ in range(2):
        epistore.ingest(source, path, transform=transform)
    with pytest.raises(EpistoreError, match="transform was"):
        epistore.ingest(source, path, transform=seeing(second, []))


def test_a_receipt_with_two_digests_of_its_transform_is_recognised(source, path):
    def add_weaker_digest(receipt):
        name, digest = receipt["settings"]["transform"].split()
        receipt["settings"]["transform"] = f"{name} 0123456789ab {digest}"

    npz_source(source, [0])
    epistore.ingest(source, path, transform=seeing([0], []))
    edit_receipts(path, add_weaker_digest)
    for append in (False, True):
        assert len(epistore.ingest(source, path, transform=seeing([0], []), append=append)) == 1
    with pytest.raises(EpistoreError, match="transform was"):
        epistore.ingest(source, path, transform=seeing([1], []))


def stopped_at_a_bad_file(source, path):
    expected = npz_source(source, range(3))
    (source / "2.npz").write_bytes(b"PK\3\4")
    with pytest.raises(EpistoreError, match="2.npz"):
        epistore.ingest(source, path, workers=1, append=True)
    return expected[:2]


def test_giving_up_an_ingest_frees_space_before_it_writes(source, path, small_tasks, monkeypatch):
    def full_disk(fd, data):
        raise OSError(28, os.strerror(28))

    stopped_at_a_bad_file(source, path)
    disk = full_at(0, lasting=False)
    disk.write = full_disk
    monkeypatch.setattr("epistore.format.disk.os", disk)
    assert epistore.clean(path, unfinished=True) > 0
    assert not list(path.iterdir())


def test_an_ingest_resumes_after_giving_it_up_was_cut_short(source, path, small_tasks, monkeypatch):
    expected = stopped_at_a_bad_file(source, path)
    with monkeypatch.context() as patch:
        patch.setattr("epistore.format.disk.os", full_at(1, lasting=True))
        with pytest.raises(EpistoreError):
            epistore.clean(path, unfinished=True)
    assert_holds(epistore.ingest(source, path, skip_bad=True, workers=1), expected)


def test_lack_of_memory_is_not_damage_and_is_never_skipped(source, path, monkeypatch):
    def exhausted(*_):
        raise MemoryError

    npz_source(source, [0])
    monkeypatch.setattr("epistore.writing.encoding.Encoder.encode", exhausted)
    with pytest.raises(EpistoreError, match="0.npz: out of memory"):
        epistore.ingest(source, path, skip_bad=True)


def test_control_codes_of_a_dataset_reach_no_terminal(path, caplog):
    epistore.ingest([{"\x1b[2J": np.ones(1), "x": [1]}], path, drop="*2J")
    assert "\\x1b[2J is dropped" in caplog.text
    before = files_of(path)
    with pytest.raises(EpistoreError, match=r"\\x1b") as caught:
        epistore.ingest([{"\x1b[2J": [1]}], path, keep="nothing", overwrite=True)
    assert "\x1b" not in str(caught.value)
    assert files_of(path) == before
