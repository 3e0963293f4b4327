"""Servers that are reached through fsspec: S3, and any other kind that it knows."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

import fsspec
from fsspec.asyn import sync

from epistore.core.errors import UsageError, suggest
from epistore.core.extras import require
from epistore.io.drivers.http import CHUNK_BYTES, never_collected, range_header
from epistore.io.path import Answer, Driver, RemotePath
from epistore.io.threads import THREADS
from epistore.io.transfer import retried, status_of
from epistore.io.url import Url

# Each file system has its own word for what tells one version of a file from another.
_VERSION_KEYS = ("etag", "ETag", "mtime", "last_modified", "modify", "created")


class FileSystem(Driver):
    def stat(self, url: Url) -> RemotePath | None:
        system, key = retried(url, lambda: self._system(url))
        info = retried(url, lambda: system.info(key))
        is_file = info["type"] == "file"
        return RemotePath(self, url, info["size"], self._version(info)) if is_file else None

    def walk(self, folder: Url, wanted: Callable[[str], bool]) -> list[RemotePath]:
        system, key = retried(folder, lambda: self._system(folder))
        prefix = key.rstrip("/") + "/"
        found = retried(folder, lambda: system.find(prefix, detail=True))
        # Consoles mark a folder with an empty object whose key ends in a slash.
        names = [k.removeprefix(prefix) for k in found if k.startswith(prefix) and k[-1] != "/"]
        infos = ((name, found[prefix + name]) for name in filter(wanted, names))
        return [RemotePath(self, folder.child(n), i["size"], self._version(i)) for n, i in infos]

    @contextmanager
    def get(self, path: RemotePath, start: int, stop: int | None) -> Iterator[Answer]:
        system, key = self._system(path.url)
        data = system.cat_file(key, start, stop)
        system.invalidate_cache()
        info = system.info(key)  # fsspec's common interface gives no version with the bytes
        yield Answer([data], start, info["size"], self._version(info))

    def _system(self, url: Url) -> tuple[Any, str]:
        """The file system, of which fsspec keeps one in each process, and its name for the URL."""
        if url.scheme not in (known := fsspec.available_protocols()):
            raise UsageError(f"{url}: fsspec has no {url.scheme}://. {suggest(url.scheme, known)}")
        try:
            fsspec.get_filesystem_class(url.scheme)
        except ImportError as error:
            raise UsageError(f"{url}: its driver is missing. {error}") from None
        login = f"{url.login}@" if url.login else ""
        system, key = fsspec.url_to_fs(f"{url.scheme}://{login}{url.host}/{url.path}")
        return never_collected(system), key

    def _version(self, info: dict[str, Any]) -> str:
        version = next(filter(None, map(info.get, _VERSION_KEYS)), "")
        return str(version.timestamp() if hasattr(version, "timestamp") else version)


@dataclass(frozen=True)
class S3(FileSystem):
    is_anonymous: bool = False

    def anonymous(self) -> Driver | None:
        return None if self.is_anonymous else S3(is_anonymous=True)

    @contextmanager
    def get(self, path: RemotePath, start: int, stop: int | None) -> Iterator[Answer]:
        system, _ = self._system(path.url)
        where = {"Bucket": path.url.host, "Key": path.url.path, **system.req_kw}
        try:
            reply = system.call_s3("get_object", Range=range_header(start, stop), **where)
        except OSError as error:
            if status_of(error) != 416:  # the file is empty, or no longer as long
                raise
            reply = system.call_s3("get_object", **where)
        body, span = reply["Body"], reply.get("ContentRange") or f" 0-/{reply['ContentLength']}"
        start, size = int(span.split()[-1].partition("-")[0]), int(span.partition("/")[2])
        try:
            chunks = iter(lambda: sync(system.loop, body.read, CHUNK_BYTES), b"")
            yield Answer(chunks, start, size, self._version(reply))
        finally:
            system.loop.call_soon_threadsafe(body.close)

    def _system(self, url: Url) -> tuple[Any, str]:
        key, _, secret = map(unquote, url.login.partition(":"))
        login = {"key": key, "secret": secret} if secret else {}
        options: dict[str, Any] = {"anon": True} if self.is_anonymous else login
        # botocore's own 10 connections would make most threads of a fetch wait.
        configured = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
        options["config_kwargs"] = {"max_pool_connections": 2 * THREADS, **configured}
        system = require("s3fs", "s3", url).S3FileSystem(use_listings_cache=False, **options)
        system.retries = 1  # botocore retries below it, and we do above
        return never_collected(system), f"{url.host}/{url.path}"

    def _version(self, info: dict[str, Any]) -> str:
        return str(info.get("ETag") or info["LastModified"]).strip('"')
