"""Naming remote sources: folders, globs, neighbours, credentials, and what stays secret."""

import base64
import os
import sys
import traceback

import fsspec
import pytest

import epistore
from epistore import EpistoreError
from epistore.io.remote import remote_files
from epistore.io.url import shown
from tests.expected import assert_holds, files_of
from tests.sources.builders import lerobot, rlds
from tests.stores import npz_source


@pytest.fixture(params=["s3", "web", "gcs", "hub"])
def server(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def source(tmp_path):
    (tmp_path / "source").mkdir()
    return tmp_path / "source"


def test_files_folders_globs_and_lists(server, source, tmp_path):
    first, second = npz_source(source / "a", range(11)), npz_source(source / "a b", [20, 21])
    npz_source(source / "a" / ".cache", [30])
    npz_source(source / "a" / "store", [31])
    (source / "a/store/parts").mkdir()
    (source / "a/store/parts/zarr.json").write_text("{}")
    (source / "a/._1.npz").write_bytes((source / "a/1.npz").read_bytes())
    url = server.upload(source)
    cases = {
        ("a",): first,
        ("a b/",): second,
        ("a/3.npz",): first[3:4],
        ("a/*1*.npz",): [first[1], first[10]],
        ("**/2*.npz",): [second[0], second[1], first[2]],
        ("a[ ]*",): second,
        ("a b", "a/0.npz"): [*second, first[0]],
    }
    for number, (names, expected) in enumerate(cases.items()):
        urls = [f"{url}/{name}" for name in names]
        assert_holds(epistore.ingest(urls, tmp_path / str(number)), expected)
    assert {str(file) for file in remote_files(f"{url}/a")} == {
        f"{url}/{path.relative_to(source)}" for path in (source / "a").rglob("*") if path.is_file()
    }
    for name in ("b", "a/99.npz", "a/*.h5"):
        with pytest.raises(EpistoreError, match="no such file|holds no files"):
            epistore.ingest(f"{url}/{name}", tmp_path / "missing")


def test_a_named_file_finds_its_dataset_around_it(server, source, tmp_path):
    expected = lerobot.build(source / "robot")
    url = f"{server.upload(source)}/robot"
    assert_holds(epistore.ingest(url, tmp_path / "all"), expected)
    store = epistore.ingest(f"{url}/data/chunk-000/file-001.parquet", tmp_path / "one")
    assert_holds(store, expected[3:])


def test_a_shard_finds_its_features_where_nothing_can_be_listed(web, source, path):
    expected = rlds.build(source)
    web.lacks = ["index"]
    shard = f"{web.upload(source)}/0.1.0/toy-val.tfrecord-00000-of-00001"
    assert_holds(epistore.ingest(shard, path), expected[4:])
    assert any(r.path.endswith("features.json") and r.sent > 256 for r in web.requests)


def test_append_takes_new_files_and_refuses_changed_ones(server, source, path):
    expected = npz_source(source, range(3))
    url = server.upload(source)

    def publish(number, **options):
        episodes = npz_source(source, [number], **options)
        os.utime(source / f"{number}.npz", (number, number))
        if url.startswith("s3"):
            server.put({f"{url}/{number}.npz": (source / f"{number}.npz").read_bytes()})
        server.sha = f"{number:040}"
        return episodes

    epistore.ingest(url, path)
    assert_holds(epistore.ingest(url, path), expected)
    expected += publish(3)
    assert_holds(epistore.ingest(url, path, append=True), expected)
    publish(1, length=5, width=2)  # of the same size
    assert len({file.size for file in remote_files(url)}) == 1
    with pytest.raises(EpistoreError, match="1.npz: it has changed"):
        epistore.ingest(url, path, append=True)


def test_a_listing_of_many_pages_is_whole(s3, source):
    url = s3.upload(source)
    s3.put({f"{url}/{number}": b"" for number in range(1030)})
    s3.put({f"{url}/folder/": b"", f"{url}-other": b"x"})
    s3.fault = lambda request: 503 if len(s3.requests) == 2 else None
    assert sorted(int(file.name) for file in remote_files(f"{url}/")) == list(range(1030))
    assert sum("continuation-token" in request.query for request in s3.requests) == 2


@pytest.mark.parametrize("keys", ["none", "refused", "anonymous"])
def test_a_public_bucket_needs_no_credentials(s3, source, path, monkeypatch, keys):
    expected = npz_source(source, range(2))
    url = s3.upload(source, public=True)
    s3.fault = lambda request: 403 if "authorization" in request.headers else None
    if keys == "none":
        monkeypatch.delenv("AWS_ACCESS_KEY_ID")
        monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    store = epistore.ingest(url.replace("//", "//anonymous@") if keys == "anonymous" else url, path)
    assert_holds(store, expected)
    assert store.attrs(0)["source"] == f"{url}/0.npz"
    assert any("authorization" in r.headers for r in s3.requests) == (keys == "refused")


@pytest.mark.parametrize("kind", ["password", "signature", "keys", "token"])
def test_secrets_reach_the_server_and_nothing_else(request, source, path, caplog, kind):
    caplog.set_level("INFO")
    expected = npz_source(source, range(2))
    server = request.getfixturevalue({"keys": "s3", "token": "hub"}.get(kind, "web"))
    plain = server.upload(source)
    secret = "hun" + "ter"  # a traceback quotes the lines of this test

    def credentials(number):
        word = f"{secret}{number}"
        return {
            "password": (f"me:{word}/%40@", "", base64.b64encode(f"me:{word}/@".encode()).decode()),
            "signature": ("", f"?sig={word}%2F+x", f"sig={word}%2F+x"),
            "keys": (f"{word}:{word}/+@", "", f"Credential={word}/"),
            "token": (f"{word}@", "", f"Bearer {word}"),
        }[kind]

    def url(number, name=""):
        login, query, _ = credentials(number)
        return plain.replace("//", f"//{login}") + name + query

    def admit(number):
        sign = credentials(number)[2]
        server.fault = lambda r: None if sign in f"{r.headers} {r.query}" else 403

    for number in (1, 2):  # signed anew, it is still the same source
        admit(number)
        assert_holds(epistore.ingest(url(number), path), expected)
    said = [repr(remote_files(url(2))), repr(remote_files(url(2))[0].location)]
    for failing in (url(1), url(2, "/9.npz"), url(2).replace("://", "x://")):
        with pytest.raises(EpistoreError) as caught:
            epistore.ingest(failing, path, overwrite=True)
        said += traceback.format_exception(caught.value)
        error = caught.value
        while error := error.__context__:
            said.append(repr(error))
    assert secret not in "".join(said) + caplog.text
    assert not any(secret.encode() in content for content, _ in files_of(path).values())


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("https://me:a@b@host:8/x%20y.h5?sig=1#z", "https://host:8/x y.h5"),
        ("https://me:a/b?c#d@host/x", "https://host/x"),
        ("https://host:8/a@b?mail=c@d", "https://host:8/a@b"),
        ("http://[::1]:8/a@b", "http://[::1]:8/a@b"),
        ("s3://KEY:12/b+c@bucket/x?.npz?region=r", "s3://bucket/x?.npz"),
        ("hf://datasets/owner/name@v2.1/x", "hf://datasets/owner/name@v2.1/x"),
        ("GCS://bucket", "gs://bucket"),
        ("folder/x?.npz", "folder/x?.npz"),
    ],
)
def test_what_is_shown_of_a_url(url, expected):
    assert shown(url) == expected


def test_urls_that_differ_only_in_their_query_are_not_taken_for_one(web, source, path):
    npz_source(source, [0])
    url = f"{web.upload(source)}/0.npz"
    web.fault = lambda request: os.utime(source / "0.npz", (0, int(request.query)))
    with pytest.raises(EpistoreError, match="two different files"):
        epistore.ingest([f"{url}?1", f"{url}?2"], path)


def test_a_listed_file_that_is_refused_does_not_pass_for_missing(web, source, path):
    lerobot.build(source)
    web.fault = lambda request: 403 if request.path.endswith(".mp4") else None
    with pytest.raises(EpistoreError, match=r"\.mp4: access is refused"):
        epistore.ingest(f"{web.upload(source)}/data", path, skip_bad=True)


def test_a_file_url_is_a_path(tmp_path, path):
    expected = npz_source(tmp_path / "a b", range(2))
    epistore.ingest(tmp_path / "a b", path)
    assert_holds(epistore.ingest((tmp_path / "a b").as_uri(), path), expected)


@pytest.mark.parametrize(
    ("scheme", "module", "extra"),
    [("s3", "s3fs", "s3"), ("gs", "gcsfs.core", "gcs"), ("hf", "huggingface_hub", "hf")],
)
def test_a_missing_driver_names_its_extra(path, monkeypatch, scheme, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(EpistoreError, match=rf"pip install 'epistore\[{extra}\]'"):
        epistore.ingest(f"{scheme}://datasets/owner/name", path)


def test_options_in_a_buckets_url_are_not_passed_over(s3, path):
    with pytest.raises(EpistoreError, match="AWS_ENDPOINT_URL"):
        epistore.ingest("s3://bucket/data?endpoint_override=elsewhere", path)
    assert not s3.requests


def test_another_file_system_of_fsspec(source, path):
    expected = npz_source(source, range(3))
    memory = fsspec.filesystem("memory")
    memory.put(str(source), "/bucket/runs", recursive=True)
    try:
        assert_holds(epistore.ingest("memory://bucket/runs/*.npz", path, limit=2), expected[:2])
        assert_holds(epistore.ingest("memory://bucket/runs", path, append=True), expected)
    finally:
        memory.rm("/bucket", recursive=True)
    with pytest.raises(EpistoreError, match="its driver is missing.*adlfs"):
        epistore.ingest("az://container/runs", path, overwrite=True)
    with pytest.raises(EpistoreError, match="no s33://. Did you mean 's3'"):
        epistore.ingest("s33://bucket/runs", path, overwrite=True)
