"""Damage is an error that names it: never zeros, a bus error, or a way out of the store."""

import shutil

import numpy as np
import pytest

import epistore
from epistore import EpistoreError
from tests.expected import assert_holds, contents, files_of
from tests.format.every_kind import FROZEN
from tests.stores import cli, edit_record, episode, flip_bit, make_store, record_of, shard_of, write


@pytest.mark.parametrize("codec", ["raw", "zstd", "lz4", "jpeg"])
@pytest.mark.parametrize("keep", [None, 0, 0.5, 0.999], ids=["gone", "empty", "half", "most"])
@pytest.mark.parametrize("when", ["before open", "after open"])
def test_a_missing_or_cut_file_is_an_error_on_read(path, codec, keep, when):
    store, _ = make_store(path, [9, 9], codec, per_part=1, size=64)
    store.read(0)
    shard = shard_of(path, "frames/top", part=1)
    data = shard.read_bytes()
    shard.unlink() if keep is None else shard.write_bytes(data[: int(len(data) * keep)])
    store = epistore.open(path) if when == "before open" else store
    for read in (lambda: store.read(1), lambda: store[1], lambda: store.windows(2)[[0, 12]]):
        with pytest.raises(EpistoreError, match=str(shard)):
            read()
    assert store.read(0)["frames/top"].any()
    assert store.read(1, fields=["actions"])["actions"].any()


@pytest.mark.parametrize("codec", ["raw", "zstd"])
def test_a_file_cut_after_it_was_mapped_is_an_error_and_a_deleted_one_is_still_read(path, codec):
    store, episodes = make_store(path, [9, 9], codec, per_part=1, size=64)
    store.windows(2)[:]
    shard_of(path, "frames/top", part=0).unlink()
    shard_of(path, "frames/top", part=1).write_bytes(b"")
    assert (store.read(0)["frames/top"] == episodes[0]["frames/top"]).all()
    for read in (lambda: store[1], lambda: store.windows(2)[12], lambda: store.windows(2)[:]):
        with pytest.raises(EpistoreError, match="cut off while"):
            read()


def test_verify_notices_the_loss_of_any_file_and_a_flipped_bit_in_any_byte_range(path):
    shutil.copytree(FROZEN, path)
    folders = {record_of(path)["parts"][0]["path"], record_of(path)["parts"][3]["path"]}
    folders.add(record_of(path)["parts"][0]["added"]["features"])
    for file in [f for folder in folders for f in (path / folder).rglob("*") if f.is_file()]:
        data = file.read_bytes()
        file.unlink()
        with pytest.raises(EpistoreError, match=str(file)):
            epistore.verify(path)
        for at in {0, len(data) // 2, len(data) - 1} if file.name == "0" else ():
            file.write_bytes(data)
            flip_bit(file, at)
            with pytest.raises(EpistoreError):
                epistore.verify(path)
        file.write_bytes(data)
    epistore.verify(path)


@pytest.mark.parametrize("codec", ["raw", "lz4", "jpeg"])
def test_verify_names_the_field_and_episode_and_compact_can_drop_it(path, codec):
    store, _ = make_store(path, [4] * 6, codec, per_part=3, size=32)
    before = contents(store)
    shard = shard_of(path, "frames/top", part=1)
    flip_bit(shard, (shard.stat().st_size - 12 * 16) // 2)
    done = cli("verify", path)
    assert done.returncode == 1
    assert "frames/top of episode 4:" in done.stderr
    assert "actions" not in done.stderr
    with pytest.raises(EpistoreError, match="checksum"):  # copying must not launder the damage
        epistore.compact(path)
    assert_holds(epistore.compact(path, drop=[4]), before[:4] + before[5:])
    epistore.verify(path)


def test_a_newer_format_is_refused_by_name(path):
    make_store(path, [2])
    edit_record(path, lambda record: record.update(format=4, parts="unheard of"))
    before = files_of(path)
    for use in (epistore.open, epistore.clean, lambda p: epistore.Writer(p, append=True)):
        with pytest.raises(EpistoreError, match="format version 4.*Upgrade"):
            use(path)
    assert files_of(path) == before


@pytest.mark.parametrize(
    "change",
    [
        lambda r, other: r["parts"][0].update(path=str(other)),
        lambda r, other: r["parts"][0].update(path=f"parts/../../other/parts/{other.name}"),
        lambda r, other: r["parts"][0].update(added={"actions": str(other)}),
        lambda r, other: r["fields"][0].update(name="../../../other"),
        lambda r, other: r["fields"][0].update(name="/etc"),
        lambda r, other: r["fields"][0].update(dtype="object"),
        lambda r, other: r["fields"][0].update(shape=[10**6] * 3),
        lambda r, other: r["parts"][0].update(steps=10**14),
        lambda r, other: r["parts"][0].update(episodes=10**14),
        lambda r, other: r["parts"].append(r["parts"][0]),
        lambda r, other: r.update(lineage="../.."),
        lambda r, other: r.update(ingests=["../.."]),
        lambda r, other: r.pop("parts"),
    ],
)
def test_a_record_cannot_lead_outside_the_store_or_claim_the_impossible(path, tmp_path, change):
    make_store(path, [2])
    make_store(tmp_path / "other", [2])
    other = tmp_path / "other" / record_of(tmp_path / "other")["parts"][0]["path"]
    edit_record(path, lambda record: change(record, other))
    before = files_of(tmp_path)
    for use in (lambda p: epistore.open(p).read(0), epistore.clean, epistore.verify):
        with pytest.raises(EpistoreError, match="damaged"):
            use(path)
    assert files_of(tmp_path) == before


def test_clean_deletes_nothing_when_the_record_names_a_wrong_part(path):
    make_store(path, [2])
    edit_record(path, lambda record: record["parts"][0].update(path="parts/0-0"))
    before = files_of(path)
    with pytest.raises(EpistoreError, match="missing"):
        epistore.clean(path)
    assert files_of(path) == before


def test_text_offsets_cannot_reach_other_bytes(path):
    write(path, [episode(0, 3) | {"words": ["a", "bb", "ccc"]}])
    ends = shard_of(path, "words/ends")
    ends.write_bytes(np.array([2**40, -5, 6]).tobytes() + ends.read_bytes()[24:])
    with pytest.raises(EpistoreError, match="offsets"):
        epistore.open(path).read(0)


def test_an_unknown_codec_is_newer_and_not_damage(path):
    make_store(path, [2], "zstd")
    metadata = path / record_of(path)["parts"][0]["path"] / "frames/top/zarr.json"
    metadata.write_text(metadata.read_text().replace('"zstd"', '"hologram"'))
    store = epistore.open(path)
    with pytest.raises(EpistoreError, match="hologram.*Upgrade") as caught:
        store.read(0)
    assert "damaged" not in str(caught.value)
    assert store.read(0, fields="rewards")["rewards"].tolist() == [1, 2]


def test_a_frame_that_does_not_decode_is_named_by_episode_and_step(path):
    store, _ = make_store(path, [2, 3, 4, 7], "h264", per_part=2)
    column = store._snapshot.parts[1].column("frames/top")
    content = bytearray(column.file.path.read_bytes())
    content[column.byte_range(0, 11)[1] - 1] ^= 1
    column.file.path.write_bytes(content)
    with pytest.raises(EpistoreError, match="frames/top of episode 3, step 6: .* does not decode"):
        epistore.open(path).read(3)
