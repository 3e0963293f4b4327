"""Any other file system that fsspec knows, such as Azure's, by fsspec's common interface."""

from typing import Any

import fsspec

from epistore.core.errors import UsageError, suggest
from epistore.io.drivers.driver import Chunks, Driver, Remote, Wanted
from epistore.io.transfer import changed, retried
from epistore.io.url import Url

# Each file system has its own word for what tells one version of a file from another.
_VERSION_KEYS = ("etag", "ETag", "mtime", "last_modified", "modify", "created")


class Other(Driver):
    def stat(self, url: Url) -> Remote | None:
        system, path = retried(url, lambda: _system(url))
        info = retried(url, lambda: system.info(path))
        return self._file(url, info) if info["type"] == "file" else None

    def walk(self, folder: Url, wanted: Wanted) -> list[Remote]:
        system, path = retried(folder, lambda: _system(folder))
        found = retried(folder, lambda: system.find(path, detail=True))
        infos = {key.removeprefix(f"{path.rstrip('/')}/"): info for key, info in found.items()}
        return [self._file(folder.joined(name), infos[name]) for name in filter(wanted, infos)]

    def get(self, file: Remote, start: int, stop: int) -> Chunks:
        system, path = _system(file.url)
        data = system.cat_file(path, start, stop)
        system.invalidate_cache()
        if self._file(file.url, system.info(path)) != file or len(data) > stop - start:
            raise changed(file.url)
        yield data

    def _file(self, url: Url, info: dict[str, Any]) -> Remote:
        version = next(filter(None, map(info.get, _VERSION_KEYS)), "")
        stamp = version.timestamp() if hasattr(version, "timestamp") else version
        return Remote(self, url, info["size"], str(stamp))


def _system(url: Url) -> tuple[Any, str]:
    if url.scheme not in (known := fsspec.available_protocols()):
        raise UsageError(f"{url}: fsspec has no {url.scheme}://. {suggest(url.scheme, known)}")
    try:
        fsspec.get_filesystem_class(url.scheme)
    except ImportError as error:
        raise UsageError(f"{url}: its driver is missing. {error}") from None
    login = f"{url.login}@" if url.login else ""
    system, path = fsspec.url_to_fs(f"{url.scheme}://{login}{url.host}/{url.path}")
    return system, path
