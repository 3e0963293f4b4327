"""The commit record: its checksum, keys of later releases, and what else the root group holds."""

import json
import os

import numpy as np
import pytest
import zarr

import epistore
from epistore import EpistoreError
from tests.stores import edit_record, make_store, record_of, write

MASKED = {"actions": np.arange(3), "masks": np.array([True, False, True])}


def test_no_flipped_bit_changes_what_the_record_says(path):
    write(path, [MASKED])
    data = (path / "zarr.json").read_bytes()
    for at in range(data.index(b'"epistore"'), len(data)):
        for bit in (1, 2, 16):
            (path / "zarr.json").write_bytes(data[:at] + bytes([data[at] ^ bit]) + data[at + 1 :])
            with pytest.raises(EpistoreError):
                epistore.open(path)


def test_without_a_checksum_it_opens_unless_a_key_is_unknown(path):
    write(path, [MASKED])
    edit_record(path, lambda record: None, checksum=False)
    assert epistore.open(path).read(0)["masks"].tolist() == [True, False, True]
    edit_record(path, lambda r: r["parts"][0].update(oasked=r["parts"][0].pop("masked")), False)
    with pytest.raises(EpistoreError, match="damaged.*oasked"):
        epistore.open(path)


def test_keys_of_a_later_release_are_passed_over(path):
    make_store(path, [2])
    edit_record(path, lambda record: (record.update(later=1), record["fields"][0].update(x=[2])))
    assert len(epistore.open(path)) == 1


def test_the_record_has_the_keys_that_the_format_page_requires(path):
    make_store(path, [2])
    assert record_of(path)["format"] == 1
    assert {"lineage", "complete", "fields", "parts", "ingests", "pending"} < set(record_of(path))


def test_the_users_attributes_survive_every_commit(path):
    write(path, [MASKED])
    zarr.open_group(path).attrs["robot"] = "arm 2"
    epistore.ingest([MASKED], path, append=True)
    epistore.clean(epistore.compact(path))
    assert json.loads((path / "zarr.json").read_text())["attributes"]["robot"] == "arm 2"


def test_an_attribute_that_is_set_between_a_writers_commits_survives(path):
    with epistore.Writer(path) as writer:
        for number in range(3):
            writer.add(MASKED | {"größe": np.arange(3)})
            writer.commit()
            if number == 0:
                zarr.open_group(path).attrs["robot"] = "arm 2"
    assert zarr.open_group(path).attrs["robot"] == "arm 2"
    assert len(epistore.open(path)) == 3


@pytest.mark.parametrize("is_noticed_early", [True, False])
def test_a_record_that_would_not_open_is_not_committed(path, is_noticed_early, monkeypatch):
    write(path, [MASKED])
    before = record_of(path)
    if not is_noticed_early:
        monkeypatch.setattr("epistore.core.episode.MAX_AXES", 99)
    with pytest.raises(EpistoreError, match="30"):
        epistore.add_field(path, "deep", lambda episode: np.ones((3,) + (1,) * 31))
    assert record_of(path) == before
    epistore.verify(path)


def test_merge_carries_files_of_any_name(path, tmp_path):
    make_store(path, [2])
    (path / record_of(path)["parts"][0]["path"] / "actions/index.bin").write_bytes(b"later")
    merged = epistore.merge([path], tmp_path / "merged").path
    assert [os.path.getsize(file) for file in merged.rglob("index.bin")] == [5]
