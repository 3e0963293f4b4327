"""`RemotePath` as a `ReadablePath`, and how requests meet redirects, rate limits and stalls."""

import base64
import email.utils
import gc
import multiprocessing
import os
import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import fsspec
import numpy as np
import pytest

import epistore
from epistore.io.drivers import remote_path
from epistore.io.remote import remote_files
from epistore.io.transfer import TransferError
from tests.expected import assert_holds
from tests.servers import Server
from tests.sources.builders import lerobot
from tests.stores import npz_source

DATA = np.random.default_rng(0).bytes(300_000)


@pytest.fixture(params=["s3", "web", "gcs", "hub"])
def server(request):
    server = request.getfixturevalue(request.param)
    server.lacks = ["index"]
    return server


@pytest.fixture
def source(tmp_path):
    (tmp_path / "source/a b").mkdir(parents=True)
    (tmp_path / "source/a b/data").write_bytes(DATA)
    (tmp_path / "source/empty").touch()
    return tmp_path / "source"


def downloads(server):
    """The requests since the last call, without the Hub's redirects."""
    requests, server.requests = server.requests, []
    return [request for request in requests if not request.path.startswith("/datasets/")]


def test_a_whole_file_is_one_request(server, source):
    url = server.upload(source)
    root = pickle.loads(pickle.dumps(remote_path(url)))
    assert str(root / "a b" / "data") == f"{url}/a b/data"
    assert (root / "a b/data").read_bytes() == DATA
    assert len(downloads(server)) == 1
    assert (root / "empty").read_bytes() == b""
    faults = iter(["short", "short", "drop", "drop"])
    server.fault = lambda request: next(faults, None)
    assert (root / "a b/data").read_bytes() == DATA


def test_each_read_of_a_stream_is_one_request_for_its_bytes(server, source):
    root = remote_path(server.upload(source))
    with (root / "a b/data").open("rb", buffering=0) as stream:
        assert stream.seek(0, os.SEEK_END) == len(DATA)
        assert len(downloads(server)) == 1
        for start in (200_000, 4):
            rows = np.empty((500, 10), "int32")
            stream.seek(start)
            assert stream.readinto(rows) == rows.nbytes
            assert rows.tobytes() == DATA[start : start + rows.nbytes]
            assert [request.sent for request in downloads(server)] == [rows.nbytes]
    with (root / "empty").open("rb", buffering=0) as stream:
        assert (stream.seek(0, os.SEEK_END), stream.read()) == (0, b"")


def test_a_missing_file_is_not_found(server, source):
    path = remote_path(server.upload(source)) / "nothing"
    with pytest.raises(FileNotFoundError, match="nothing"):
        path.read_bytes()
    with pytest.raises(FileNotFoundError, match="nothing"):
        path.open("rb", buffering=0)


def test_a_file_that_changes_between_two_reads_is_an_error(server, source):
    url = server.upload(source)
    with (remote_path(url) / "a b/data").open("rb", buffering=0) as stream:
        assert stream.read(10) == DATA[:10]
        (source / "a b/data").write_bytes(DATA[::-1])
        os.utime(source / "a b/data", (0, 0))
        if url.startswith("s3"):
            server.put({f"{url}/a b/data": DATA[::-1]})
        with pytest.raises(TransferError, match="changed while it was being read"):
            stream.read(10)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_threads_and_forked_processes_share_a_path(server, source):
    path = remote_path(server.upload(source)) / "a b/data"

    def check(start):
        with path.open("rb", buffering=0) as stream:
            stream.seek(start)
            assert stream.read(1000) == DATA[start : start + 1000]

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(check, range(8)))
    child = multiprocessing.get_context("fork").Process(target=check, args=(9,), daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0
    check(10)


def test_a_public_bucket_is_read_without_the_credentials_that_it_refuses(s3, source):
    s3.fault = lambda request: 403 if "authorization" in request.headers else None
    assert (remote_path(s3.upload(source, public=True)) / "a b/data").read_bytes() == DATA


def test_any_file_system_of_fsspec_has_paths():
    fsspec.filesystem("memory").pipe("/paths/data", DATA)
    path = remote_path("memory://paths") / "data"
    with path.open("rb", buffering=0) as stream:
        assert stream.read() == path.read_bytes() == DATA
    fsspec.filesystem("memory").rm("/paths/data")
    with pytest.raises(FileNotFoundError):
        path.read_bytes()


@pytest.mark.parametrize("kind", ["seconds", "date", "quota"])
def test_a_server_is_left_alone_for_as_long_as_it_asks(server, source, pauses, kind):
    path = remote_path(server.upload(source)) / "a b/data"
    headers = {
        "seconds": {"Retry-After": "200"},
        "date": {"Retry-After": email.utils.formatdate(time.time() + 200, usegmt=True)},
        "quota": {"RateLimit": '"resolvers";r=0;t=200'},
    }
    faults = iter([(429, headers[kind])])
    server.fault = lambda request: next(faults, None)
    assert path.read_bytes() == DATA
    assert pauses == [pytest.approx(200, abs=30)]


def test_a_request_to_wait_for_hours_is_an_error(web, source, pauses):
    web.fault = lambda request: (503, {"Retry-After": "7200"})
    with pytest.raises(TransferError, match="wait 7200 s"):
        (remote_path(web.upload(source)) / "empty").read_bytes()
    assert not pauses


@pytest.mark.parametrize("fault", [500, "drop", (429, {"RateLimit": '"api";r=0;t=9'})])
def test_a_hub_listing_that_fails_on_a_later_page_is_whole(hub, tmp_path, pauses, fault):
    npz_source(tmp_path, range(10))
    faults = iter([fault])
    hub.fault = lambda request: next(faults, None) if "cursor" in request.query else None
    assert len(remote_files(hub.upload(tmp_path))) == 10
    assert pauses == [9 if isinstance(fault, tuple) else 0]


def test_a_redirect_is_followed_once_and_again_when_it_has_expired(hub, source):
    (file,) = remote_files(f"{hub.upload(source)}/a b/data")
    for signature in ("sig=1", "sig=2"):
        hub.signature, hub.requests = signature, []
        for start in range(5):
            assert file.location.read_range(start, start + 9) == DATA[start : start + 9]
        assert sum(request.path.startswith("/datasets/") for request in hub.requests) == 1


def test_a_login_does_not_follow_a_redirect_to_another_site(web, source):
    target = f"{web.upload(source)}/a%20b/data"
    with Server() as front:
        front.fault = lambda request: (302, {"Location": target})
        with remote_path(front.url.replace("//", "//me:word@") + "/x").open() as stream:
            assert b"".join(stream.read(9) for _ in range(5)) == DATA[:45]
    assert ["authorization" in request.headers for request in front.requests] == [True, True]
    assert not any("authorization" in request.headers for request in web.requests)


def test_the_hub_is_asked_once_for_each_file(hub, tmp_path, path, monkeypatch):
    monkeypatch.setattr("tests.sources.stand_ins.PAGE", 1000)
    monkeypatch.setattr("epistore.io.pages.PAGE_BYTES", 2**8)  # so that a file takes many ranges
    expected = lerobot.build(tmp_path / "robot")
    assert_holds(epistore.ingest(hub.upload(tmp_path / "robot"), path, workers=1), expected)
    resolved = [request.path for request in hub.requests if request.path.startswith("/datasets/")]
    assert len(resolved) == len(set(resolved))
    assert len(resolved) < sum(request.path.startswith("/cdn/") for request in hub.requests)
    assert sum(request.path.startswith("/api/") for request in hub.requests) == 2


def test_a_listing_waits_for_as_long_as_the_server_asks(server, source, pauses):
    url, faults, server.lacks = server.upload(source), iter([(429, {"Retry-After": "7"})]), []
    server.fault = lambda request: next(faults, None)
    assert [file.name for file in remote_files(f"{url}/a b/")] == ["data"]
    assert pauses == [7]


@pytest.mark.parametrize("name", ["web", "gcs", "hub"])
def test_a_server_that_stalls_is_given_up_on(request, source, monkeypatch, name):
    server, over = request.getfixturevalue(name), threading.Event()
    monkeypatch.setattr("epistore.io.transfer.TIMEOUT_SECONDS", 0.02)
    url = server.upload(source)
    server.watch = lambda request: over.wait() and 503
    request.addfinalizer(over.set)
    for ask in (lambda: remote_files(f"{url}/"), (remote_path(url) / "empty").read_bytes):
        with pytest.raises(TransferError, match="6 attempts.*Timeout"):
            ask()


def test_a_netrc_entry_serves_only_where_no_login_is_given(web, hub, source, tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login saved password word\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    for server, login, sent in [
        (web, "", "Basic " + base64.b64encode(b"saved:word").decode()),
        (web, "me:other@", "Basic " + base64.b64encode(b"me:other").decode()),
        (hub, "token@", "Bearer token"),
    ]:
        server.requests.clear()
        (file,) = remote_files(server.upload(source).replace("//", f"//{login}") + "/a b/data")
        assert file.read() == DATA
        assert {request.headers["authorization"] for request in server.requests} == {sent}


def test_the_collector_is_paused_until_the_last_of_two_reads_ends(web, source):
    files = [remote_files(f"{web.upload(source)}/a b/data")[0] for _ in range(2)]
    arrived, gates = threading.Semaphore(0), [threading.Event(), threading.Event()]
    waiting = iter(gates)

    def hold(request):
        gate = next(waiting)
        arrived.release()
        gate.wait()

    web.fault, reads, states = hold, [], []
    with ThreadPoolExecutor(2) as pool:
        for file in files:
            reads.append(pool.submit(file.head, 4))
            arrived.acquire()
        for gate, read in zip(gates, reads, strict=True):
            gate.set()
            states.append((read.result(), gc.isenabled()))
    assert states == [(DATA[:4], False), (DATA[:4], True)]
