"""Servers that are reached through fsspec's common interface."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import fsspec

from epistore.core.errors import UsageError, suggest
from epistore.io.drivers.http import never_collected
from epistore.io.path import Answer, Driver, RemotePath
from epistore.io.transfer import retried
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
