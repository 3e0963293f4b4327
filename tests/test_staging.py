import errno
import json
import os
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import google_crc32c
import numpy as np
import pytest
import zarr

import epistore
from epistore import EpistoreError
from tests.expected import assert_holds, contents, files_of
from tests.format.every_kind import FROZEN
from tests.stores import cli, edit_record, episode, flip_bit, make_store, npz_source, shard_of


@pytest.fixture
def shared(tmp_path):
    return make_store(tmp_path / "shared.zarr", [40, 3, 25, 9], "raw", per_part=2, size=64)[0]


def shard_requests(server):
    return [r for r in server.requests if r.method == "GET" and r.path.endswith("/0")]


def assert_is_copy(copy, original):
    assert copy.path != original.path
    assert_holds(copy, contents(original))
    epistore.verify(copy.path)


def test_every_kind_of_field_is_copied_and_stock_zarr_reads_it(path):
    assert_is_copy(epistore.stage(FROZEN, path), epistore.open(FROZEN))
    assert "parts" in dict(zarr.open_group(path, mode="r").members())


@pytest.mark.parametrize("server", ["s3", "web"])
def test_a_store_on_a_server_is_fetched_once(request, server, shared, path):
    server = request.getfixturevalue(server)
    url = server.upload(shared.path)
    assert_is_copy(epistore.stage(url, path), shared)
    server.requests.clear()
    assert_is_copy(epistore.stage(url, path), shared)
    assert not shard_requests(server)


def test_of_many_ranks_one_copies(web, shared, path):
    url = web.upload(shared.path)
    epistore.stage(url, path.with_name("alone"))
    alone = sum(request.sent for request in shard_requests(web))
    web.requests.clear()
    script = "import epistore, sys; print(epistore.stage(*sys.argv[1:]).read(2)['actions'].sum())"
    command = [sys.executable, "-c", script, url, path]
    ranks = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(3)]
    with ThreadPoolExecutor() as pool:
        assert [len(s) for s in pool.map(epistore.stage, [url] * 2, [path] * 2)] == [4, 4]
    sums = {float(rank.communicate()[0]) for rank in ranks}
    assert sums == {shared.read(2)["actions"].sum()}
    assert sum(request.sent for request in shard_requests(web)) == alone


def test_an_interrupted_copy_does_not_open_and_goes_on_from_its_last_byte(web, path):
    original = make_store(path.with_name("big"), [3000], "raw", size=64)[0]
    url, size = web.upload(original.path), shard_of(original.path, "frames/top").stat().st_size
    write, room = os.write, [size // 2]

    def write_until_full(fd, data):
        room[0] -= len(data)
        if room[0] < 0:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(fd, data)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "write", write_until_full)
        with pytest.raises(EpistoreError, match="Free some space"):
            epistore.stage(url, path)
    with pytest.raises(EpistoreError, match="unfinished"):
        epistore.open(path)
    web.requests.clear()
    assert_is_copy(epistore.stage(url, path), original)
    assert web.sent < 0.7 * size


def test_damage_on_the_way_is_fetched_again_and_damage_at_the_source_is_named(shared, path):
    shard = shard_of(shared.path, "frames/top", 1)
    flip_bit(shard, 10)
    with pytest.raises(EpistoreError, match=rf"frames/top of episode 2: {shared.path}"):
        epistore.stage(shared.path, path)
    with pytest.raises(EpistoreError, match="unfinished"):
        epistore.open(path)
    leftover = path / shard.relative_to(shared.path)
    leftover.parent.mkdir(parents=True)
    shutil.copy(shard, leftover)
    flip_bit(shard, 10)
    assert_is_copy(epistore.stage(shared.path, path), shared)


def test_a_copy_that_was_purged_in_part_is_completed(shared, path):
    epistore.stage(shared.path, path)
    kept = shard_of(path, "actions", 0).stat()
    shard_of(path, "actions", 1).unlink()
    assert_is_copy(epistore.stage(shared.path, path), shared)
    assert shard_of(path, "actions", 0).stat().st_mtime_ns == kept.st_mtime_ns


def test_a_copy_follows_its_source_and_readers_keep_their_snapshot(shared, path):
    expected = contents(shared)
    address = pickle.dumps(epistore.stage(shared.path, path))
    with epistore.Writer(shared.path, append=True) as writer:
        writer.add(episode(9, 5, size=64))
    assert len(epistore.stage(shared.path, path)) == 5
    epistore.compact(shared.path, drop=[0])
    latest = epistore.add_field(shared.path, "ones", lambda e: np.ones(len(e["actions"])))
    assert_is_copy(epistore.stage(shared.path, path), latest)
    assert_holds(pickle.loads(address), expected)
    assert epistore.clean(path) > 0
    assert_is_copy(epistore.stage(shared.path, path), latest)


def test_the_command_copies_what_the_store_knows_of_its_source(tmp_path, path):
    npz_source(tmp_path / "source", range(3))
    original = epistore.ingest(tmp_path / "source", tmp_path / "shared")
    assert "3 episodes" in cli("stage", f"file://{original.path}", path).stdout
    assert len(epistore.ingest(tmp_path / "source", path, append=True)) == 3


@pytest.mark.parametrize("kind", ["folder", "file", "store", "appended", "inside"])
def test_only_a_staged_copy_is_ever_replaced(shared, path, tmp_path, kind):
    if kind == "folder":
        npz_source(path, [0])
        (path / "staged").mkdir()
    elif kind == "file":
        path.write_text("notes")
    elif kind == "store":
        make_store(path, [2])
    elif kind == "appended":
        epistore.stage(shared.path, path)
        with epistore.Writer(path, append=True) as writer:
            writer.add(episode(9, 5, size=64))
    before = files_of(tmp_path)
    with pytest.raises(EpistoreError):
        epistore.stage(shared.path, shared.path / "copy" if kind == "inside" else path)
    assert files_of(tmp_path) == before


def test_a_store_staged_to_itself_is_opened(shared):
    assert epistore.stage(shared.path, shared.path).path == shared.path


def test_what_is_no_whole_store_is_refused_by_its_url(web, shared, path):
    url = web.upload(shared.path)
    edit_record(shared.path, lambda record: record.update(complete=False))
    with pytest.raises(EpistoreError, match=f"^{url}: the store is unfinished"):
        epistore.stage(f"{url}?token=secret", path)
    with pytest.raises(EpistoreError, match="zarr.json"):
        epistore.stage(f"{url}/nowhere", path)
    assert not path.exists()


@pytest.mark.parametrize(
    "purged", ["zarr.json", "parts/zarr.json", "ingests/*/*", "staged/* parts/*/*/*", "**/*"]
)
def test_a_purge_may_take_the_records_of_a_copy_too(tmp_path, path, purged):
    npz_source(tmp_path / "source", range(3))
    original = epistore.ingest(tmp_path / "source", tmp_path / "shared")
    epistore.stage(original.path, path)
    files = [file for pattern in purged.split() for file in path.glob(pattern) if file.is_file()]
    assert files
    for file in files:
        file.unlink()
    assert_is_copy(epistore.stage(original.path, path), original)


def test_a_source_with_a_cut_receipt_is_named(tmp_path, path):
    npz_source(tmp_path / "source", range(3))
    original = epistore.ingest(tmp_path / "source", tmp_path / "shared").path
    os.truncate(next(original.glob("ingests/*/zarr.json")), 20)
    with pytest.raises(EpistoreError, match="shared: cannot be staged: ingests/"):
        epistore.stage(original, path)


@pytest.mark.parametrize("server", [None, "s3", "web"])
def test_files_of_any_name_are_carried_and_hidden_ones_are_not(request, server, shared, path):
    part = shard_of(shared.path, "actions").relative_to(shared.path).parts[:2]
    own, clutter = ["packets.bin", "more/index"], [".DS_Store", ".zarr.json.draft", ".git/HEAD"]
    for name in own + clutter:
        shared.path.joinpath(*part, name).parent.mkdir(exist_ok=True)
        shared.path.joinpath(*part, name).write_text(name)
    source = request.getfixturevalue(server).upload(shared.path) if server else shared.path
    assert_is_copy(epistore.stage(source, path), shared)
    assert [path.joinpath(*part, name).read_text() for name in own] == own
    assert not any(path.joinpath(*part, name).exists() for name in clutter)


@pytest.mark.parametrize("is_remote", [False, True])
def test_root_attributes_and_later_keys_of_the_record_are_carried(web, shared, path, is_remote):
    group = zarr.open_group(shared.path)
    record = {key: value for key, value in group.attrs["epistore"].items() if key != "crc32c"}
    text = json.dumps(record := record | {"later": 1}, sort_keys=True, separators=(",", ":"))
    group.attrs.update(
        licence="CC0", epistore=record | {"crc32c": google_crc32c.value(text.encode())}
    )
    assert_is_copy(
        epistore.stage(web.upload(shared.path) if is_remote else shared.path, path), shared
    )
    assert dict(zarr.open_group(path).attrs) == dict(group.attrs)


def test_a_source_that_grows_during_the_copy_gives_the_snapshot_of_the_start(web, shared, path):
    url, expected = web.upload(shared.path), contents(shared)
    zarr.open_group(shared.path).attrs["licence"] = "CC0"

    def append(request):
        if len(web.requests) > 1 and request.path == web.requests[0].path:
            with epistore.Writer(shared.path, append=True) as writer:
                writer.add(episode(9, 5, size=64))

    web.fault = append
    epistore.stage(url, path)
    assert len(epistore.open(shared.path)) == 5
    assert_holds(epistore.open(path), expected)
    assert zarr.open_group(path).attrs["licence"] == "CC0"
