"""Repositories on the Hugging Face Hub.

Files are listed at one commit and read from it, so a push in the meantime changes nothing.
huggingface_hub gives only the endpoint and the token: its own listings have no timeout, and
after a failure they keep the pages so far as if those were all.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any
from urllib.parse import quote, unquote

from epistore.core.errors import UsageError
from epistore.core.extras import require
from epistore.io.drivers.http import range_header, read_json, request
from epistore.io.path import Answer, Driver, RemotePath
from epistore.io.transfer import missing
from epistore.io.url import Url

_PLACE = re.compile(
    r"(?!buckets/)(?:(?P<kind>datasets|spaces|models)/)?+(?P<repository>[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>refs/(?:convert|pr)/[^/]+|[^/]+))?/?(?P<path>.*?)/*"
)


class Hub(Driver):
    def __init__(self) -> None:
        self._commits: dict[tuple[str, str], str] = {}
        """By repository and revision, the commit that the first listing found."""

    @contextmanager
    def get(self, path: RemotePath, start: int, stop: int | None) -> Iterator[Answer]:
        repository, revision, inner = _split(path.url)
        commit = self._commits.get((repository, revision))
        endpoint, headers = _account(path.url)
        address = f"{endpoint}/{repository.removeprefix('models/')}/resolve/{commit or revision}"
        headers["Range"] = range_header(start, stop)
        with request(f"{address}/{quote(inner)}", headers, path.version) as (answer, _):
            # At a commit nothing changes, and a download's ETag is not the version in a listing.
            yield answer._replace(version=path.version) if commit and path.version else answer

    def stat(self, url: Url) -> RemotePath | None:
        if not (inner := _split(url)[2]):
            return None
        for entry in self._tree(url, inner.rpartition("/")[0], recursive=False):
            if entry["path"] == inner:
                is_file = entry["type"] == "file"
                return RemotePath(self, url, entry["size"], entry["oid"]) if is_file else None
        raise missing(url)

    def walk(self, folder: Url, wanted: Callable[[str], bool]) -> list[RemotePath]:
        inner = _split(folder)[2]
        return [
            RemotePath(self, folder.child(name), entry["size"], entry["oid"])
            for entry in self._tree(folder, inner, recursive=True)
            if entry["type"] == "file" and wanted(name := entry["path"].removeprefix(f"{inner}/"))
        ]

    def _tree(self, url: Url, folder: str, recursive: bool) -> list[Any]:
        repository, revision, _ = _split(url)
        if self._commits and (repository, revision) not in self._commits:
            raise missing(url)  # a file's neighbours do not lie in another repository
        endpoint, headers = _account(url)
        api = f"{endpoint}/api/{repository}"
        if not self._commits:
            found, _ = read_json(url, f"{api}/revision/{revision}?expand=sha", headers)
            self._commits[repository, revision] = found["sha"]
        address = f"{api}/tree/{self._commits[repository, revision]}/{quote(folder, safe='')}"
        query, entries = f"recursive={recursive}", []
        while query:
            page, following = read_json(url, f"{address.rstrip('/')}?{query}", headers)
            entries += page
            # Only the query is taken: a mirror's link names another host, which gets no token.
            query = following.partition("?")[2]
        return entries


def _split(url: Url) -> tuple[str, str, str]:
    """The repository (`datasets/OWNER/NAME`), the escaped revision, and the path within it."""
    if not (found := _PLACE.fullmatch(f"{url.host}/{url.path}")):
        raise UsageError(f"{url}: only repositories are read. Write hf://datasets/OWNER/NAME.")
    revision = quote(unquote(found["revision"] or "main"), safe="")
    return f"{found['kind'] or 'models'}/{found['repository']}", revision, found["path"]


def _account(url: Url) -> tuple[str, dict[str, str]]:
    """The endpoint, and the headers that log in to it."""
    hub, token = require("huggingface_hub", "hf", url), url.login.rpartition(":")[2]
    # The package imports its submodules lazily, and does not offer them as attributes until then.
    constants, utils = (import_module(f"huggingface_hub.{n}") for n in ("constants", "utils"))
    if constants.HF_HUB_OFFLINE:
        raise UsageError(f"{url}: HF_HUB_OFFLINE is set. Unset it, or name a copy on disk.")
    system = hub.HfFileSystem(**({"token": token} if token else {}))
    return system.endpoint, utils.build_hf_headers(token=system.token)
