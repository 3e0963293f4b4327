"""Every format from every kind of server, against what it gives from disk."""

import importlib
import itertools
import shutil

import pytest

import epistore
from epistore.io.transfer import TransferError
from epistore.sources.registry import formats
from tests.expected import assert_holds

NAMES = {
    "s3": ("set", "set.zip"),
    "web": ("set", "set.zip", "set.tar", "set.tar.gz"),
    "web without ranges": ("set",),
}


@pytest.fixture(scope="module", params=list(formats()))
def sample(request, tmp_path_factory):
    """A folder with the dataset as `set`, `set.zip`, `set.tar` and `set.tar.gz`; its episodes."""
    root = tmp_path_factory.mktemp("sample")
    folder = root / "set" / "mes données+1"
    folder.mkdir(parents=True)
    episodes = importlib.import_module(f"tests.sources.builders.{request.param}").build(folder)
    for kind in ("zip", "tar", "gztar"):
        shutil.make_archive(root / "set", kind, root / "set")
    return root, episodes


def sources(store):
    return [store.attrs(index)["source"] for index in range(len(store))]


@pytest.mark.parametrize("kind", list(NAMES))
def test_a_folder_and_its_archives_give_what_they_do_on_disk(sample, tmp_path, request, kind):
    root, episodes = sample
    server = request.getfixturevalue(kind.split()[0])
    server.lacks = kind.split()[2:]
    url = server.upload(root)
    local = sources(epistore.ingest(root / "set", tmp_path / "local"))
    for name in NAMES[kind]:
        store = epistore.ingest(f"{url}/{name}", tmp_path / name, workers=1)
        assert_holds(store, episodes)
        assert sources(store) == [s.replace(f"{root}/set", f"{url}/{name}") for s in local]


def test_a_failure_at_any_request_is_neither_damage_nor_skipped(sample, path, web, monkeypatch):
    """Small pages that are not kept bring a request into every corner of the parsers.

    The order of a replay buffer's checking threads decides which pages stay in so small a cache,
    and with that the number of requests. With one thread, each run makes the same ones.
    """
    monkeypatch.setattr("epistore.sources.formats.replay_buffer.fields._CHECKING_THREADS", 1)
    monkeypatch.setattr("epistore.io.pages.PAGE_BYTES", 2**12)
    monkeypatch.setattr("epistore.io.pages.CACHE_BYTES", 2**15)
    root, episodes = sample
    assert_holds(epistore.ingest(web.upload(root / "set"), path, workers=1), episodes)
    reads = len([request for request in web.requests if is_read(request)])
    for failing in range(0, reads, -(-reads // 5)):
        count = itertools.count()
        web.fault = lambda r, at=failing, n=count: 403 if is_read(r) and next(n) == at else None
        with pytest.raises(TransferError, match="access is refused"):
            epistore.ingest(
                web.upload(root / "set"), path, skip_bad=True, overwrite=True, workers=1
            )


def is_read(request):
    return request.headers.get("range", "bytes=0-255") != "bytes=0-255"
