"""Every write, sync and rename of each change is failed in turn, and cut off in turn."""

import itertools
import shutil
from contextlib import suppress
from dataclasses import dataclass

import pytest

import epistore
from epistore import EpistoreError
from tests.stores import flip_bit, npz_source, record, record_of, shard_of
from tests.writing.faulty_disk import FaultyDisk, full_at

pytestmark = pytest.mark.timeout(900)  # each test runs its change a few hundred times


@dataclass
class Change:
    name: str
    run: callable
    old: list | None
    new: list
    template: object

    def reset(self, path):
        shutil.rmtree(path, ignore_errors=True)
        if self.old is not None:
            shutil.copytree(self.template, path)

    def check_and_finish(self, path, allowed=None):
        """The store is the old one or the new one, and running the change again makes it new."""
        found = state(path)
        assert found in (allowed or (self.old, self.new))
        finished = finished_parts(path)
        if found != self.new:
            self.run(path)
            assert state(path) == self.new
        assert finished <= {part["path"] for part in record_of(path)["parts"]}


def state(path):
    """None if there is no store that opens."""
    try:
        store = epistore.open(path)
    except EpistoreError as error:
        assert "damaged" not in str(error)  # noqa: PT017
        return None
    epistore.verify(path)
    return [{k: v.tolist() for k, v in store.read(i).items()} for i in range(len(store))]


def finished_parts(path):
    pending = record_of(path)["pending"] if (path / "zarr.json").exists() else None
    results = pending["done"].values() if pending else ()
    return {part["path"] for result in results for part in result["parts"]}


INGESTS = ["ingest", "append", "overwrite"]
UPKEEP = ["compact", "merge", "add_field", "edit"]


@pytest.fixture(params=[*INGESTS, *UPKEEP, "writer", "recording"])
def change(request, tmp_path, small_tasks, monkeypatch):
    monkeypatch.setattr("epistore.ingesting.ingest._WORK_PER_COMMIT", 0)
    template, source = tmp_path / "template", tmp_path / "source"
    npz_source(tmp_path / "first", [1, 2])
    added = npz_source(source, [3, 4])
    epistore.ingest(tmp_path / "first", template, workers=1)

    def with_writer(path):
        with epistore.Writer(path, append=True) as writer:
            writer.add(added[0].fields)

    def recording(path):
        with epistore.Writer(path, append=True) as writer:
            record(writer, added[0])

    run = {
        "ingest": lambda path: epistore.ingest(source, path, workers=1),
        "append": lambda path: epistore.ingest(source, path, workers=1, append=True),
        "overwrite": lambda path: epistore.ingest(source, path, workers=1, overwrite=True),
        "compact": lambda path: epistore.compact(path),
        "merge": lambda path: epistore.merge([template], path),
        "add_field": lambda path: epistore.add_field(path, "x", lambda e: e["actions"] * 2),
        "writer": with_writer,
        "recording": recording,
        "edit": lambda path: epistore.edit(path, trim={0: slice(2)}, drop_fields="observations"),
    }[request.param]
    old = None if request.param in ("ingest", "merge") else state(template)
    change = Change(request.param, run, old, [], template)
    change.reset(tmp_path / "clean")
    run(tmp_path / "clean")
    change.new = state(tmp_path / "clean")
    return change


def test_a_full_disk_at_any_step(change, path, monkeypatch, caplog):
    step = 0
    while True:
        step += 1
        change.reset(path)
        disk = full_at(step, lasting=step % 2)
        caplog.clear()
        with monkeypatch.context() as patch:
            patch.setattr("epistore.format.disk.os", disk)
            try:
                change.run(path)
            except EpistoreError as error:
                assert "No space left" in str(error)  # noqa: PT017
                allowed = [change.old] if change.name in UPKEEP else [change.old, change.new]
            else:
                if disk.steps < step:
                    break
                assert "the change is made" in caplog.text, "a failed step went unnoticed"
                allowed = [change.new]
        change.check_and_finish(path, allowed)
    assert step > 40


def crashes_of(run, path, monkeypatch):
    """Copies of the store as a kill or a power cut would leave it, at each step of a change.

    Each is deleted once the caller has gone on to the next.
    """
    crashes = {}

    def crash(disk):
        for power_cut in (False, True):
            left = tuple(disk.left_by_a_crash(path, power_cut))
            if left not in crashes:  # many steps leave the same files
                crashes[left] = path.with_name(f"crash {disk.steps} {power_cut}")
                disk.copy_as_after_a_crash(path, crashes[left], power_cut)

    disk = FaultyDisk(crash)
    with monkeypatch.context() as patch:
        patch.setattr("epistore.format.disk.os", disk)
        run(path)
    assert not disk.unsynced_content | disk.unsynced_names | disk.unsynced_renames
    assert len(crashes) > 20
    for copy in crashes.values():
        yield copy
        shutil.rmtree(copy, ignore_errors=True)


def test_a_kill_or_a_power_cut_at_any_step(change, path, monkeypatch):
    change.reset(path)
    for copy in crashes_of(change.run, path, monkeypatch):
        change.check_and_finish(copy)
        epistore.clean(copy)
        assert state(copy) == change.new


def test_a_crash_while_parts_are_joined_and_then_a_lost_record(path, monkeypatch):
    monkeypatch.setattr("epistore.writing.joining._PARTS_PER_JOIN", 2)
    monkeypatch.setattr("epistore.writing.joining._GRACE_SECONDS", 0)

    def append(path, value=2):
        with epistore.Writer(path, append=True, join=True) as writer:
            writer.add({"x": [value]})

    append(path, 1)
    new = [{"x": [value], "masks": [True]} for value in (1, 2)]
    for copy in crashes_of(append, path, monkeypatch):
        assert (found := state(copy)) in (new[:1], new)
        (copy / "zarr.json").unlink()
        epistore.repair(copy)
        assert state(copy) in (found, new)


def test_a_repair_that_fails_or_is_cut_off_can_be_run_again(path, tmp_path, monkeypatch):
    template = epistore.ingest([{"x": [1]}, {"x": [2]}], tmp_path / "template").path
    flip_bit(shard_of(template, "x"), 0)
    (template / "zarr.json").write_bytes(b"{")

    def repair(path):
        epistore.repair(path, set_aside=True)

    def check_and_finish(path):
        repair(path)
        assert state(path) == [{"x": [2], "masks": [True]}]
        assert b"{" in [file.read_bytes() for file in path.glob("set-aside/*.json")]

    crashes = crashes_of(repair, shutil.copytree(template, path), monkeypatch)
    for copy in crashes:
        check_and_finish(copy)
    for step in itertools.count(1):
        copy, disk = shutil.copytree(template, tmp_path / f"full {step}"), full_at(step, True)
        with monkeypatch.context() as patch, suppress(EpistoreError):
            patch.setattr("epistore.format.disk.os", disk)
            repair(copy)
        check_and_finish(copy)
        shutil.rmtree(copy)
        if disk.steps < step:
            break
