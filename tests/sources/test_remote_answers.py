"""Servers that redirect, that answer with something other than the file, or that are not there."""

import gzip
import re
import shutil
import warnings
import zlib

import aiohttp
import fsspec
import pytest

import epistore
from epistore.io.drivers import remote_path
from epistore.io.remote import remote_files
from epistore.io.transfer import ATTEMPTS, TransferError
from tests.expected import assert_holds
from tests.servers import Server, Web, ranged
from tests.stores import cli, make_store, npz_source

HTML = {"Content-Type": "text/html; charset=utf-8"}
SIGN_IN = 200, HTML, b'<!DOCTYPE html><form><input type="password"></form>'
OTHER_SIGN_IN = 200, HTML, b"\n<html><body>Continue with your institution</body></html>"


@pytest.fixture
def source(tmp_path):
    return tmp_path / "source"


def secrets_in(server, secret="hunter"):
    return [r for r in server.requests if secret in f"{r.headers} {r.query}"]


def is_download_of(request, name):
    """On the Hub this is the request after the redirect."""
    is_api = request.path.startswith(("/datasets/", "/storage/"))
    return request.method == "GET" and request.path.endswith(name) and not is_api


# Redirects


def basic_auth():
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        return aiohttp.BasicAuth("me", "hunter")


@pytest.mark.parametrize(
    ("setting", "secret"),
    [
        ({"client_kwargs": {"headers": {"authorization": "Bearer hunter"}}}, "Bearer hunter"),
        ({"headers": {"Cookie": "session=hunter"}}, "session=hunter"),
        ({"headers": {"X-Api-Key": "hunter"}}, "hunter"),
        ({"client_kwargs": {"headers": {"X-Api-Key": "hunter"}}}, "hunter"),
        ({"cookies": {"session": "hunter"}}, "session=hunter"),
        ({"client_kwargs": {"cookies": {"session": "hunter"}}}, "session=hunter"),
        ({"client_kwargs": {"auth": basic_auth()}}, "Basic bWU6aHVudGVy"),
        ({"params": {"key": "hunter"}}, "key=hunter"),
        ({"auth": basic_auth()}, "Basic bWU6aHVudGVy"),
    ],
)
def test_configured_credentials_go_to_the_named_site_alone(web, source, setting, secret):
    npz_source(source, [0])
    target = f"{web.upload(source)}/0.npz"
    fsspec.config.conf["http"] = setting
    with Server() as front:
        front.fault = lambda request: (302, {"Location": target})
        with remote_path(f"{front.url}/0.npz").open() as stream:  # later reads skip the redirect
            assert (
                b"".join(stream.read(9) for _ in range(4)) == (source / "0.npz").read_bytes()[:36]
            )
    assert secrets_in(front, secret) == front.requests != []
    assert len(web.requests) == 5
    assert not secrets_in(web, secret)


@pytest.mark.parametrize("name", ["gcs", "hub"])
def test_credentials_for_web_servers_do_not_go_to_a_cloud(request, source, path, name):
    server, expected = request.getfixturevalue(name), npz_source(source, [0])
    fsspec.config.conf["http"] = {"client_kwargs": {"headers": {"Authorization": "hunter"}}}
    assert_holds(epistore.ingest(server.upload(source), path), expected)
    assert not secrets_in(server)


@pytest.mark.parametrize("name", ["s3", "gcs", "hub"])
def test_a_clouds_token_does_not_follow_a_redirect(request, web, source, monkeypatch, name):
    npz_source(source, [0])
    server = request.getfixturevalue(name)
    url, target = f"{server.upload(source)}/0.npz", f"{web.upload(source)}/0.npz"
    monkeypatch.setenv("AWS_SESSION_TOKEN", "hunter")
    monkeypatch.setenv("HF_TOKEN", "hunter")
    if name == "gcs":
        from google.oauth2.credentials import Credentials

        fsspec.config.conf["gs"] = {"token": Credentials("hunter"), "project": "mine"}
    server.fault = lambda request: (307, {"Location": target})
    assert remote_path(url).read_bytes() == (source / "0.npz").read_bytes()
    assert secrets_in(server) == server.requests != []
    assert web.requests
    assert not secrets_in(web)
    assert not secrets_in(web, "authorization")


def test_a_mirror_of_the_hub_is_asked_for_every_page_itself(hub, web, source, monkeypatch):
    npz_source(source, range(10))
    monkeypatch.setenv("HF_TOKEN", "hunter")
    hub.linked_as = web.url
    assert len(remote_files(hub.upload(source))) == 10
    assert not web.requests


# Answers that are not the file


@pytest.mark.parametrize("name", ["web", "gcs", "hub"])
@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (202, "HTTP 202"),
        (204, "HTTP 204"),
        (304, "HTTP 304"),
        (SIGN_IN, "web page"),
        ((200, HTML | {"Content-Length": None}, OTHER_SIGN_IN[2]), "web page"),
        ((200, {"Content-Encoding": "br"}, b"packed"), "Content-Encoding: br"),
    ],
)
def test_a_wrong_answer_is_named_and_not_skipped(request, source, path, name, answer, cause):
    server = request.getfixturevalue(name)
    npz_source(source, range(2))
    url = server.upload(source)
    server.fault = lambda request: answer if is_download_of(request, "1.npz") else None
    for named in (url, [f"{url}/0.npz", f"{url}/1.npz"]):
        with pytest.raises(TransferError, match=f"1.npz: .*{cause}"):
            epistore.ingest(named, path, skip_bad=True, overwrite=True)


@pytest.mark.parametrize("is_redirected", [True, False])
@pytest.mark.parametrize("named", ["", "/b", "/b/1.npz"])
def test_a_folder_behind_a_sign_in_page_is_not_empty(web, source, path, named, is_redirected):
    npz_source(source, [0]), npz_source(source / "b", [1])
    answer = (302, {"Location": "/accounts/login/?next=b"}) if is_redirected else SIGN_IN
    pages = {"/accounts/login/": OTHER_SIGN_IN}
    web.fault = lambda r: answer if re.search("/b(/|$)", r.path) else pages.get(r.path)
    with pytest.raises(TransferError, match=r"/b\S*: .*web page"):
        epistore.ingest(web.upload(source) + named, path, skip_bad=True)


def test_a_store_behind_a_sign_in_page_is_not_called_damaged(web, s3, tmp_path):
    web.fault = s3.fault = lambda request: SIGN_IN
    with pytest.raises(TransferError, match="web page"):
        epistore.open(f"{web.url}/store.zarr", cache=tmp_path)
    with pytest.raises(TransferError, match="not an S3 server"):
        epistore.open("s3://bucket/store.zarr", cache=tmp_path)


def test_pages_beside_the_data_and_data_that_is_called_html_are_read(web, source, path):
    expected = npz_source(source, range(2))
    (source / "about.html").write_bytes(SIGN_IN[2])
    (source / "arm.urdf").write_bytes(b"<robot/>")
    plain = web.answer

    def all_as_html(request):
        status, headers, body = plain(request)
        return status, headers | HTML, body

    web.answer = all_as_html
    assert_holds(epistore.ingest(web.upload(source), path), expected)


@pytest.mark.parametrize("has_ranges", [True, False])
@pytest.mark.parametrize(
    ("name", "compress"), [("gzip", gzip.compress), ("deflate", zlib.compress)]
)
def test_a_web_server_that_compresses_everything_is_read(
    web, source, tmp_path, name, compress, has_ranges
):
    expected = npz_source(source, range(2), length=500)
    stored = make_store(tmp_path / "served", [3, 4], "raw")[0]
    plain, web.lacks = web.answer, ["ranges"]

    def compressing(request):
        status, headers, body = plain(request)
        headers, body = headers | {"Content-Encoding": name}, compress(body)
        is_ranged = has_ranges and status == 200
        return ranged(request, body, headers) if is_ranged else (status, headers, body)

    web.answer = compressing
    assert_holds(epistore.ingest(web.upload(source), tmp_path / "store", skip_bad=True), expected)
    fetched = epistore.open(web.upload(tmp_path / "served"), cache=tmp_path / "cache")
    assert fetched.read(1)["actions"].tolist() == stored.read(1)["actions"].tolist()


def test_a_gzipped_object_in_s3_is_named_unless_its_name_says_so(s3, source, tmp_path):
    expected, url = npz_source(source, [0]), s3.upload(tmp_path / "nothing")
    shutil.make_archive(tmp_path / "all", "gztar", source)
    contents = {
        f"{url}/0.npz": gzip.compress((source / "0.npz").read_bytes()),
        f"{url}/all.tar.gz": (tmp_path / "all.tar.gz").read_bytes(),
    }
    s3.put(contents, ContentEncoding="gzip")
    with pytest.raises(TransferError, match="0.npz: .*Content-Encoding: gzip"):
        epistore.ingest(f"{url}/0.npz", tmp_path / "a", skip_bad=True)
    assert_holds(epistore.ingest(f"{url}/all.tar.gz", tmp_path / "b"), expected)


# Servers that are not there


@pytest.mark.parametrize("name", ["web", "s3", "gcs", "hub"])
def test_a_refused_connection_is_reported_after_one_pause(
    request, monkeypatch, tmp_path, pauses, name
):
    request.getfixturevalue(name)
    with Web() as gone:
        pass
    monkeypatch.setenv("AWS_ENDPOINT_URL", gone.url)
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", gone.url)
    if name == "hub":
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", gone.url)
    monkeypatch.setattr("epistore.io.transfer._sites_that_answered", set())
    site = {"web": gone.url, "s3": "s3://b", "gcs": "gs://b", "hub": "hf://datasets/a/b"}[name]
    for call in (epistore.ingest, epistore.stage):
        pauses.clear()
        with pytest.raises(TransferError, match="cannot be reached .Connection refused"):
            call(f"{site}/x.zarr", tmp_path / "store")
        assert len(pauses) == 1


def test_a_server_that_has_answered_is_given_time_to_come_back(web, pauses):
    with Web() as server:
        server.fault = lambda request: (200, {"ETag": "1", "Connection": "close"}, b"data")
        (file,) = remote_files(f"{server.url}/0.npz")
    with pytest.raises(TransferError, match="Connection refused"):
        file.read()
    assert len(pauses) == ATTEMPTS - 1


# Listing a web server


def test_a_walk_stays_out_of_stores_hidden_folders_and_what_a_glob_cannot_match(web, source, path):
    expected = npz_source(source, range(2))
    npz_source(source / ".git", [7])
    make_store(source / "old.zarr", [3, 4], "raw")
    url = web.upload(source)
    assert "2 episodes" in cli("info", url).stdout
    assert not [r for r in web.requests if re.search(r"\.git|parts/\w+-", r.path)]
    web.requests.clear()
    assert_holds(epistore.ingest(f"{url}/*.npz", path), expected)
    assert not [r for r in web.requests if "old.zarr" in r.path]


def test_a_store_of_any_name_is_ingested_without_listing_its_parts(web, source, path):
    stored = make_store(source, [3, 4], "raw")[0]
    store = epistore.ingest(web.upload(source), path)
    assert store.read(1)["actions"].tolist() == stored.read(1)["actions"].tolist()
    assert not [r for r in web.requests if re.search(r"parts/.+/$", r.path)]


def test_a_store_with_a_damaged_record_is_not_walked(web, source):
    make_store(source, [3], "raw")
    record = source / "zarr.json"
    record.write_text(record.read_text().replace('"steps":3', '"steps":4'))
    assert "fails its checksum" in cli("info", web.upload(source)).stderr
    assert {request.path.rpartition("/")[2] for request in web.requests} == {"zarr.json"}
