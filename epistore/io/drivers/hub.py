"""Repositories on the Hugging Face Hub.

Files are listed at one commit and read from it over plain HTTP, so a push in the meantime changes
nothing, and workers make no calls to the Hub's API, which is rationed.
"""

from dataclasses import dataclass
from typing import Any

from epistore.core.errors import UsageError
from epistore.core.extras import require
from epistore.io.drivers.driver import Chunks, Driver, Remote, Wanted
from epistore.io.drivers.web import request
from epistore.io.transfer import changed, retried
from epistore.io.url import Url


class Hub(Driver):
    def stat(self, url: Url) -> Remote | None:
        def stat() -> Remote | None:
            commit, path = _pinned(url)
            info = _system(url).info(commit.path(path))
            return commit.file(url, info) if info["type"] == "file" else None

        return retried(url, stat)

    def walk(self, folder: Url, wanted: Wanted) -> list[Remote]:
        def walk() -> list[Remote]:
            commit, path = _pinned(folder)
            prefix = commit.path(path) + "/"
            found = _system(folder).find(commit.path(path), detail=True)
            infos = {k.removeprefix(prefix): found[k] for k in found if k.startswith(prefix)}
            return [commit.file(folder.joined(n), info) for n, info in infos.items() if wanted(n)]

        return retried(folder, walk)

    def get(self, file: Remote, start: int, stop: int) -> Chunks:
        assert isinstance(file, _HubFile)
        login = require("huggingface_hub.utils", "hf", file.url).build_hf_headers
        headers = login(token=_system(file.url).token)
        with request(Url.parse(file.download), f"{start}-{stop - 1}", headers) as answer:
            if answer.size not in (None, file.size):
                raise changed(file.url)
            yield from answer.between(start, stop)


@dataclass(frozen=True, slots=True, kw_only=True, repr=False)
class _HubFile(Remote):
    download: str


@dataclass(frozen=True)
class _Commit:
    kind: str
    repository: str
    sha: str

    def path(self, inner: str) -> str:
        prefix = "" if self.kind == "model" else f"{self.kind}s/"
        return f"{prefix}{self.repository}@{self.sha}/{inner}".rstrip("/")

    def file(self, url: Url, info: dict[str, Any]) -> Remote:
        download = require("huggingface_hub", "hf", url).hf_hub_url(
            self.repository,
            info["name"].removeprefix(self.path("") + "/"),
            repo_type=self.kind,
            revision=self.sha,
            endpoint=_system(url).endpoint,
        )
        return _HubFile(Hub(), url, info["size"], info["blob_id"], download=download)


def _system(url: Url) -> Any:
    token = url.login.rpartition(":")[2]
    return require("huggingface_hub", "hf", url).HfFileSystem(**({"token": token} if token else {}))


def _pinned(url: Url) -> tuple[_Commit, str]:
    """The commit that a URL's branch is at now, and the path within it."""
    system = _system(url)
    place = system.resolve_path(f"{url.host}/{url.path}".rstrip("/"))
    if not hasattr(place, "repo_id"):
        raise UsageError(f"{url}: only repositories are read. Write hf://datasets/OWNER/NAME.")
    api = require("huggingface_hub", "hf", url).HfApi(endpoint=system.endpoint, token=system.token)
    info = api.repo_info(place.repo_id, revision=place.revision, repo_type=place.repo_type)
    return _Commit(place.repo_type, place.repo_id, info.sha), place.path_in_repo
