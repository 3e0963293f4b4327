"""Bytes from a server: failures on the way, how much is fetched, and what is left behind."""

import itertools
import json
import os
import pickle
import shutil
import tempfile

import numpy as np
import pytest

import epistore
from epistore.ingesting.plan import make_plan
from epistore.ingesting.settings import Settings
from epistore.io.listing import Listing
from epistore.io.pages import PAGE_BYTES
from epistore.io.remote import remote_files
from epistore.io.transfer import ATTEMPTS, TransferError
from tests.expected import Expected, assert_holds
from tests.servers import Web
from tests.sources.builders import lerobot, rlds
from tests.sources.hdf5_files import noise, write
from tests.stores import npz_source

DATA = np.random.default_rng(0).bytes(3_000_000)
LACKS = ["web", "web ranges", "web ranges length", "web ranges length version", "web version"]


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    (tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "scratch"))
    yield tmp_path / "scratch"
    assert not list((tmp_path / "scratch").iterdir())


@pytest.fixture
def source(tmp_path):
    (tmp_path / "source").mkdir()
    return tmp_path / "source"


@pytest.fixture(params=["s3", "hub", *LACKS])
def server(request):
    name, *lacks = request.param.split()
    server = request.getfixturevalue(name)
    server.lacks = lacks
    return server


def served(server, source):
    (source / "data").write_bytes(DATA)
    (file,) = remote_files(f"{server.upload(source)}/data")
    server.requests.clear()
    return file


def in_turn(*faults):
    """Meets the requests for data with these faults, and those after them with none."""
    faults = iter(faults)
    return lambda request: None if "/datasets/" in request.path else next(faults, None)


def test_any_range_can_be_read(server, source):
    file = pickle.loads(pickle.dumps(served(server, source)))
    rng = np.random.default_rng(1)
    with file.open() as stream:
        assert stream.seek(0, os.SEEK_END) == len(DATA)
        assert stream.read(1) == b""
        for start, count in rng.integers([len(DATA), 4 * PAGE_BYTES], size=(40, 2)).tolist():
            stream.seek(start)
            assert stream.read(count) == DATA[start : start + count]


def test_dropped_connections_short_answers_and_busy_servers_are_outlasted(server, source):
    file = served(server, source)
    server.fault = in_turn("drop", 503, "drop", 429, *["short"] * file.can_seek)
    assert file.read() == DATA


@pytest.mark.parametrize("name", ["s3", "web", "gcs"])
def test_a_read_goes_on_where_it_stopped_for_as_long_as_it_gains(request, source, name):
    server = request.getfixturevalue(name)
    file = served(server, source)
    server.fault = in_turn(*["short"] * 2 * ATTEMPTS)
    assert file.read() == DATA
    assert server.sent == len(DATA)


@pytest.mark.parametrize(
    ("status", "attempts", "message"),
    [(503, ATTEMPTS, "6 attempts .HTTP 503"), (403, 1, "credentials"), (404, 1, "no such file")],
)
def test_attempts_are_bounded_and_a_refusal_is_final(server, source, status, attempts, message):
    file = served(server, source)
    server.fault = lambda request: status
    with pytest.raises(TransferError, match=f"/data: .*{message}"):
        file.head(4)
    assert len(server.requests) == attempts


def test_a_file_that_never_arrives_whole_is_not_a_shorter_file(web, source):
    web.lacks = ["ranges", "length"]
    file = served(web, source)
    web.fault = lambda request: "drop"
    with pytest.raises(TransferError, match="ShortRead"):
        file.read()
    (cut,) = remote_files(str(file))  # nothing tells that it was cut while being measured
    web.fault = lambda request: None
    with pytest.raises(TransferError, match="changed"):
        cut.read()


def test_a_server_that_is_gone_is_named(web, path):
    with Web() as gone:
        pass
    with pytest.raises(TransferError, match=f"{gone.url}/x.h5: .*Connection refused"):
        epistore.ingest(f"{gone.url}/x.h5", path)


@pytest.mark.parametrize("kind", ["s3", "gcs", *LACKS])
def test_a_file_that_changes_in_mid_read_is_an_error(request, source, kind):
    server = request.getfixturevalue(kind.split()[0])
    server.lacks = kind.split()[1:]
    file = served(server, source)

    def fault(_):
        if len(server.requests) == 1:
            return "short" if file.can_seek else "drop"
        (source / "data").write_bytes(DATA[::-1])
        os.utime(source / "data", (0, 0))
        if kind == "s3":
            server.put({str(file): DATA[::-1]})
        return None

    server.fault = fault
    with pytest.raises(TransferError, match="changed while it was being read"):
        file.read()


def test_reading_in_order_takes_few_requests(server, source):
    with served(server, source).open() as stream:
        assert b"".join(iter(lambda: stream.read(1000), b"")) == DATA
    assert len([request for request in server.requests if request.sent]) <= 5
    assert server.sent == len(DATA)


def test_a_scratch_copy_is_removed_also_on_failure(web, source, scratch):
    file = served(web, source)
    web.fault = lambda request: 403
    with pytest.raises(TransferError), file.local():
        pass
    assert not list(scratch.iterdir())
    web.fault = lambda request: None
    with file.local() as copy:
        assert (copy.is_relative_to(scratch), copy.read_bytes()) == (True, DATA)


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar"])
@pytest.mark.parametrize("lacks", [[], ["ranges"]])
def test_a_member_is_read_where_the_planners_scratch_is_not(web, source, tmp_path, kind, lacks):
    (source / "long name ".ljust(120, "x")).write_bytes(DATA[:70_000])
    (source / "other").write_bytes(DATA[-100:])
    archive = shutil.make_archive(tmp_path / "served" / "x", kind, source)
    web.lacks = lacks
    with tempfile.TemporaryDirectory() as own:
        url = f"{web.upload(tmp_path / 'served')}/{os.path.basename(archive)}"
        sent = pickle.dumps(Listing.of([url], tmp_path / own).files)
    assert [file.read() for file in pickle.loads(sent)] == [DATA[:70_000], DATA[-100:]]


def test_an_interrupted_ingest_resumes_in_workers(s3, source, path, small_tasks):
    expected = npz_source(source, range(6), length=2000, width=20)
    url = s3.upload(source)
    s3.fault = lambda r: 403 if r.path.endswith("4.npz") and "=0-" in r.headers["range"] else None
    with pytest.raises(TransferError, match="4.npz: access is refused"):
        epistore.ingest(url, path, workers=2, skip_bad=True)
    count = itertools.count()
    s3.fault = lambda request: "drop" if next(count) % 3 == 2 else None
    assert_holds(epistore.ingest(url, path, workers=2), expected)


def planned(url, tmp_path):
    return make_plan(url, Settings(), tmp_path)


def test_planning_many_shards_reads_a_few(s3, source, tmp_path):
    episodes = [rlds.language_table_episode(number, 3)[0] for number in range(4)]
    (shard,) = rlds.write_dataset(source, rlds.language_table_features(), {"train": [episodes]})
    content = shard.read_bytes()
    shard.unlink()
    splits = [{"name": "train", "shardLengths": ["4"] * 1024}]
    (source / "dataset_info.json").write_text(json.dumps({"name": "toy", "splits": splits}))
    url = s3.upload(source)
    s3.put({f"{url}/toy-train.tfrecord-{number:05}-of-01024": content for number in range(1024)})
    assert len(planned(url, tmp_path).spans) == 1024
    assert len(s3.requests) < 12


@pytest.mark.parametrize("name", ["big.hdf5", "big.tar"])
def test_a_large_file_is_planned_from_its_metadata_and_fetched_once(
    web, source, tmp_path, monkeypatch, name
):
    monkeypatch.setattr("epistore.sources.conventions.units.UNIT_BYTES", 2**20)
    arrays, expected = {}, []
    for number in range(8):
        actions, image = (
            noise(50, 7, seed=number),
            noise(50, 128, 128, 3, dtype="uint8", seed=number),
        )
        arrays |= {f"data/demo_{number}/actions": actions, f"data/demo_{number}/obs/image": image}
        expected.append(Expected({"actions": actions, "frames/image": image}))
    write(source / "big.hdf5", arrays)
    shutil.make_archive(source / "big", "tar", source, "big.hdf5")
    size = (source / name).stat().st_size
    url = f"{web.upload(source)}/{name}"
    assert len(planned(url, tmp_path).spans) == 8
    assert web.sent < size / 10
    assert_holds(epistore.ingest(url, tmp_path / "store", workers=1), expected)
    assert web.sent < size * 1.01
    assert len(web.requests) < 60


def test_a_zip_is_planned_without_the_members_that_hold_the_bulk(web, source, tmp_path):
    lerobot.write_dataset(source / "robot", version=2)
    for video in source.rglob("*.mp4"):
        video.write_bytes(DATA)
    shutil.make_archive(source / "robot", "zip", source / "robot")
    for name in ("robot", "robot.zip"):
        web.requests.clear()
        assert len(planned(f"{web.upload(source)}/{name}", tmp_path).spans) == 4
        assert web.sent < len(DATA) / 5
