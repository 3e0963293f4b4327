"""Google Cloud Storage, by its JSON API.

gcsfs gives only the endpoint and the credentials: its own requests have no timeout, ignore
Retry-After, and lose the bytes of an answer that breaks off.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from urllib.parse import quote, urlencode

from epistore.core.extras import require
from epistore.io.drivers.http import range_header, read_json, request
from epistore.io.path import Answer, Driver, RemotePath
from epistore.io.transfer import MissingError, compressed, retried
from epistore.io.url import Url


@dataclass(frozen=True)
class Gcs(Driver):
    is_anonymous: bool = False

    def anonymous(self) -> Driver | None:
        return None if self.is_anonymous else Gcs(is_anonymous=True)

    @contextmanager
    def get(self, path: RemotePath, start: int, stop: int | None) -> Iterator[Answer]:
        address, headers = self._call(path.url, path.url.path, alt="media")
        headers["Range"] = range_header(start, stop)
        address = address.replace("/storage/v1/", "/download/storage/v1/", 1)
        with request(address, headers) as (answer, response):
            if response.headers.get("x-goog-stored-content-encoding") == "gzip":
                raise compressed("gzip")
            yield answer._replace(version=response.headers.get("x-goog-generation", path.version))

    def stat(self, url: Url) -> RemotePath | None:
        try:
            item, _ = read_json(url, *retried(url, lambda: self._call(url, url.path)))
        except MissingError:
            return None  # a folder is no object, so only a listing tells whether it exists
        return RemotePath(self, url, int(item["size"]), item["generation"])

    def walk(self, folder: Url, wanted: Callable[[str], bool]) -> list[RemotePath]:
        query, items = {"prefix": (prefix := folder.child("").path)}, []
        while True:
            page, _ = read_json(folder, *retried(folder, lambda: self._call(folder, "", **query)))
            items += page.get("items", [])
            if "nextPageToken" not in page:
                break
            query["pageToken"] = page["nextPageToken"]
        return [
            RemotePath(self, folder.at(item["name"]), int(item["size"]), item["generation"])
            for item in items
            if not item["name"].endswith("/") and wanted(item["name"].removeprefix(prefix))
        ]

    def _call(self, url: Url, name: str, **query: str) -> tuple[str, dict[str, str]]:
        """The address and the headers that ask for an object, or without a name for a listing."""
        options = {"token": "anon"} if self.is_anonymous else {}
        # The package's default class first asks, by gRPC, what only a bucket's owner may know.
        system = require("gcsfs.core", "gcs", url).GCSFileSystem(**options)
        if payer := system.requester_pays:
            query["userProject"] = payer if isinstance(payer, str) else system.project
        headers: dict[str, str] = {}
        system.credentials.apply(headers)
        address = f"{system.base}b/{url.host}/o/{quote(name, safe='')}".rstrip("/")
        return f"{address}?{urlencode(query)}", headers
