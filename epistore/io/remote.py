"""From the URL of a file, a folder or a glob to its files, and to the files beside those."""

import glob
import hashlib
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import PurePosixPath
from urllib.parse import unquote

from epistore.core.errors import SourceError
from epistore.io.drivers import remote_path
from epistore.io.file import File
from epistore.io.path import Driver, RemotePath, or_anonymously
from epistore.io.transfer import MissingError, RefusedError
from epistore.io.url import Url, UrlPath, is_url


def remote_files(url: str) -> list[File]:
    """The file at a URL, or all files below it, whatever they are called."""
    return [file for _, files in Servers().resolve(url) for file in files]


def local_path(source: str) -> str | None:
    """The path, if the source is one or is a `file://` URL."""
    found = re.match(r"file://(?:localhost(?=/))?", source, re.I)
    return unquote(source[found.end() :]) if found else None if is_url(source) else source


class Servers:
    """What one ingest has learnt of the servers that it was pointed at. Nothing is asked twice."""

    def __init__(self, enters: Callable[[str], bool] = lambda folder: True) -> None:
        """`enters` tells by a subfolder's path whether it is worth the requests to list it."""
        self._enters = enters
        self._named: dict[PurePosixPath, tuple[Driver, Url]] = {}
        """For each folder, the driver and credentials of a URL that the user gave in it."""
        self._files: dict[str, File | None] = {}
        self._folders: dict[PurePosixPath, list[File] | None] = {}

    def resolve(self, source: str) -> list[tuple[PurePosixPath, list[File]]]:
        """Each file or folder that a URL stands for, with the files at or below it."""
        named = remote_path(source)
        driver, url, path = named.driver, named.url, UrlPath(str(named))
        try:
            try:
                driver, files = or_anonymously(driver, lambda d: self._at_or_below(d, url))
                matches = {path: files} if files else {}
            except RefusedError:
                if not glob.has_magic(url.name):
                    raise
                matches = {}
            if not matches and glob.has_magic(url.name):
                driver, matches = or_anonymously(driver, lambda d: self._matching(d, url))
        except MissingError as error:
            raise SourceError(str(error)) from None
        if not matches:
            raise SourceError(f"{url}: it holds no files, or does not list them. Check the URL.")
        for folder in (path, *path.parents[:-2]):
            self._named.setdefault(folder, (driver, url))
        return list(matches.items())

    def find(self, path: PurePosixPath) -> File | None:
        if str(path) not in self._files and self._listed(path) is None:
            self._files[str(path)] = None
            # Without the right to list, or under a signature, what is not there is "forbidden".
            with suppress(RefusedError):
                if (access := self._access_to(path)) and (remote := access[0].stat(access[1])):
                    self._remember([remote])
        return self._files.get(str(path))

    def below(self, folder: PurePosixPath) -> list[File] | None:
        """All files below a folder, or None if it cannot be listed."""
        if (files := self._listed(folder)) is not None:
            return [file for file in files if file.address.startswith(f"{folder}/")] or None
        if folder not in self._folders and (access := self._access_to(folder)):
            self._folders[folder] = None
            with suppress(RefusedError):
                self._folders[folder] = (
                    self._remember(access[0].walk(access[1], self._wants)) or None
                )
        return self._folders.get(folder)

    def _at_or_below(self, driver: Driver, url: Url) -> list[File]:
        refusal = None
        try:
            if url.path and not url.path.endswith("/") and (remote := driver.stat(url)):
                return self._remember([remote])
        except RefusedError as error:
            if isinstance(error, MissingError) or url.is_web:
                raise
            refusal = error  # the right to list a prefix is not the right to ask for it as a key
        files = self._remember(driver.walk(url, self._wants))
        if refusal and not files:
            raise refusal
        self._folders[UrlPath(url.address)] = files or None
        return files

    def _matching(self, driver: Driver, url: Url) -> dict[UrlPath, list[File]]:
        from fsspec.utils import glob_translate

        parts = url.name.strip("/").split("/")
        fixed = next(at for at, part in enumerate(parts) if glob.has_magic(part))
        folder = url.at("/".join(parts[:fixed]))
        pattern = re.compile(glob_translate("/".join(parts[fixed:])))

        def match(name: str) -> PurePosixPath | None:
            paths = (*PurePosixPath(name).parents[-2::-1], PurePosixPath(name))
            return next((path for path in paths if pattern.match(str(path))), None)

        def wanted(name: str) -> bool:
            if (path := match(name)) is None:
                return name.endswith("/") and leads_to_a_match(name)
            # As on disk, a wildcard passes over hidden names.
            is_visible = all(part[0] != "." or part in parts for part in path.parts)
            return is_visible and self._wants(name.removeprefix(f"{path}/"))

        def leads_to_a_match(subfolder: str) -> bool:
            start = "/".join(parts[fixed : fixed + subfolder.count("/")])
            return "**" in start or bool(re.match(glob_translate(start), subfolder.rstrip("/")))

        matches: dict[UrlPath, list[File]] = {}
        for file in self._remember(driver.walk(folder, wanted)):
            inner = match(file.address.removeprefix(f"{folder.address}/")) or ""
            matches.setdefault(UrlPath(folder.address, inner), []).append(file)
        return matches

    def _wants(self, name: str) -> bool:
        return not name.endswith("/") or self._enters(name)

    def _remember(self, remotes: list[RemotePath]) -> list[File]:
        files = [File(r.url.address, r.size, _stamp(str(r.version)), r) for r in remotes]
        self._files.update((file.address, file) for file in files)
        return files

    def _listed(self, path: PurePosixPath) -> list[File] | None:
        """The files of a listed folder that holds the path: [] inside a file, None if unlisted."""
        for each in (path, *path.parents):
            if (files := self._folders.get(each)) is not None:
                return files
            if self._files.get(str(each)) is not None:
                return []
        return None

    def _access_to(self, path: PurePosixPath) -> tuple[Driver, Url] | None:
        for folder in (path, *path.parents):
            if folder in self._named:
                driver, url = self._named[folder]
                return driver, url.at("/".join(path.parts[2:]))
        return None


def _stamp(version: str) -> int:
    return int.from_bytes(hashlib.sha256(version.encode()).digest()[:6])  # exact in any JSON
