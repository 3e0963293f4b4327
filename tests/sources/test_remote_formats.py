"""Every format from every kind of server, against what it gives from disk."""

import importlib
import shutil

import pytest

import epistore
from epistore.sources.registry import formats
from tests.expected import assert_holds
from tests.servers import s3, web  # noqa: F401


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


@pytest.mark.parametrize("kind", ["s3", "web", "web without ranges"])
def test_a_folder_and_its_archives_give_what_they_do_on_disk(sample, tmp_path, request, kind):
    root, episodes = sample
    server = request.getfixturevalue(kind.split()[0])
    server.lacks = kind.split()[2:]
    url = server.upload(root)
    local = sources(epistore.ingest(root / "set", tmp_path / "local"))
    for name in ("set", "set.zip", "set.tar", "set.tar.gz"):
        store = epistore.ingest(f"{url}/{name}", tmp_path / name, workers=1)
        assert_holds(store, episodes)
        assert sources(store) == [s.replace(f"{root}/set", f"{url}/{name}") for s in local]
