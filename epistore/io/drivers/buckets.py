"""S3 and Google Cloud Storage."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import unquote

from fsspec.asyn import sync

from epistore.core.extras import require
from epistore.io.drivers.driver import CHUNK_BYTES, Chunks, Driver, Remote, Wanted
from epistore.io.transfer import changed, retried
from epistore.io.url import Url


@dataclass(frozen=True)
class _Bucket(Driver):
    is_anonymous: bool = False

    @abstractmethod
    def _system(self, url: Url) -> Any:
        """The file system, of which fsspec keeps one in each process."""

    @abstractmethod
    def _version(self, info: dict[str, Any]) -> str: ...

    def anonymous(self) -> Driver | None:
        return None if self.is_anonymous else replace(self, is_anonymous=True)

    def stat(self, url: Url) -> Remote | None:
        info = retried(url, lambda: self._system(url).info(f"{url.host}/{url.path}"))
        is_file = info["type"] == "file"
        return Remote(self, url, info["size"], self._version(info)) if is_file else None

    def walk(self, folder: Url, wanted: Wanted) -> list[Remote]:
        prefix = f"{folder.host}/{folder.path}".rstrip("/") + "/"
        found = retried(folder, lambda: self._system(folder).find(prefix, detail=True))
        # Consoles mark a folder with an empty object whose key ends in a slash.
        keys = (key for key in found if key.startswith(prefix) and not key.endswith("/"))
        infos = {key.removeprefix(prefix): found[key] for key in keys}
        return [
            Remote(self, folder.joined(name), info["size"], self._version(info))
            for name, info in infos.items()
            if wanted(name)
        ]


class S3(_Bucket):
    def _system(self, url: Url) -> Any:
        key, _, secret = map(unquote, url.login.partition(":"))
        login = {"key": key, "secret": secret} if secret else {}
        options = {"anon": True} if self.is_anonymous else login
        system = require("s3fs", "s3", url).S3FileSystem(use_listings_cache=False, **options)
        system.retries = 1  # botocore retries below it, and we do above
        return system

    def _version(self, info: dict[str, Any]) -> str:
        return str(info.get("ETag") or info["LastModified"]).strip('"')

    def get(self, file: Remote, start: int, stop: int) -> Chunks:
        url, span = file.url, f"{start}-{stop - 1}"
        system = self._system(url)
        answer = system.call_s3(
            "get_object", Bucket=url.host, Key=url.path, Range=f"bytes={span}", **system.req_kw
        )
        body, expected = answer["Body"], f"bytes {span}/{file.size}"
        try:
            is_whole = (start, stop, answer.get("ContentLength")) == (0, file.size, file.size)
            is_range = is_whole or answer.get("ContentRange") == expected
            if self._version(answer) != file.version or not is_range:
                raise changed(url)
            while chunk := sync(system.loop, body.read, CHUNK_BYTES):
                yield chunk
        finally:
            system.loop.call_soon_threadsafe(body.close)


class Gcs(_Bucket):
    def _system(self, url: Url) -> Any:
        options = {"token": "anon"} if self.is_anonymous else {}
        # The package's default class first asks, by gRPC, what only a bucket's owner may know.
        core = require("gcsfs.core", "gcs", url)
        return core.GCSFileSystem(use_listings_cache=False, **options)

    def _version(self, info: dict[str, Any]) -> str:
        return str(info["generation"])

    def get(self, file: Remote, start: int, stop: int) -> Chunks:
        system = self._system(file.url)
        media = system.url(f"{file.url.host}/{file.url.path}")
        headers, data = system.call("GET", media, headers={"Range": f"bytes={start}-{stop - 1}"})
        if headers.get("x-goog-generation", file.version) != file.version:
            raise changed(file.url)
        if len(data) > stop - start or (start and "Content-Range" not in headers):
            raise ValueError("the range was ignored, as it is for an object that is stored gzipped")
        yield data
