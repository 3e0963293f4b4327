"""From URLs to files: a file, a folder or a glob, and later what lies beside them."""

import glob
import hashlib
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import TypeVar
from urllib.parse import unquote

from epistore.core.errors import SourceError, UsageError
from epistore.io.drivers.driver import Driver, Remote
from epistore.io.file import File
from epistore.io.transfer import MissingError, RefusedError
from epistore.io.url import BUCKETS, Url, UrlPath, is_url, shown

__all__ = ["Servers", "is_url", "local_path", "remote_files", "shown"]

T = TypeVar("T")


def remote_files(url: str) -> list[File]:
    """The file at a URL, or all files below it, whatever they are called."""
    if (path := local_path(url)) is not None:
        paths = [Path(path)] if Path(path).is_file() else sorted(Path(path).rglob("*"))
        return [File.on_disk(each) for each in paths if each.is_file()]
    return [file for _, files in Servers().resolve(url) for file in files]


def local_path(source: str) -> str | None:
    """The path, if the source is one or is a `file://` URL."""
    found = re.match(r"file://(?:localhost(?=/))?", source, re.I)
    return unquote(source[found.end() :]) if found else None if is_url(source) else source


class Servers:
    """What one ingest has learnt of the servers that it was pointed at. Nothing is asked twice."""

    def __init__(self) -> None:
        self._named: dict[PurePosixPath, tuple[Driver, Url]] = {}
        """By folder, the credentials of a URL that was named in or below it."""
        self._files: dict[str, File | None] = {}
        self._folders: dict[PurePosixPath, list[File] | None] = {}

    def resolve(self, source: str) -> list[tuple[PurePosixPath, list[File]]]:
        """Each file or folder that a URL stands for, with the files at or below it."""
        url = Url.parse(source)
        driver, path = _driver(url), UrlPath(url.address)
        try:
            try:
                driver, files = _with_fallback(driver, lambda d: self._at_or_below(d, url))
                matches = {path: files} if files else {}
            except RefusedError:
                if not glob.has_magic(url.name):
                    raise
                matches = {}
            if not matches and glob.has_magic(url.name):
                driver, matches = _with_fallback(driver, lambda d: self._matching(d, url))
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
                if (way := self._way_to(path)) and (remote := way[0].stat(way[1])):
                    self._remember([remote])
        return self._files.get(str(path))

    def below(self, folder: PurePosixPath) -> list[File] | None:
        """None if the folder cannot be listed."""
        if (files := self._listed(folder)) is not None:
            return [file for file in files if file.address.startswith(f"{folder}/")] or None
        if folder not in self._folders and (way := self._way_to(folder)):
            self._folders[folder] = None
            with suppress(RefusedError):
                self._folders[folder] = self._remember(way[0].walk(way[1], _any)) or None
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
        files = self._remember(driver.walk(url, _any))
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
            path = match(name)  # as on disk, a wildcard passes over hidden names
            return path is not None and all(p[0] != "." or p in parts for p in path.parts)

        matches: dict[UrlPath, list[File]] = {}
        for file in self._remember(driver.walk(folder, wanted)):
            inner = match(file.address.removeprefix(f"{folder.address}/")) or ""
            matches.setdefault(UrlPath(folder.address, inner), []).append(file)
        return matches

    def _remember(self, remotes: list[Remote]) -> list[File]:
        files = [File(r.url.address, r.size, _stamp(r.version), r) for r in remotes]
        self._files.update((file.address, file) for file in files)
        return files

    def _listed(self, path: PurePosixPath) -> list[File] | None:
        """All files of a folder around the path, if they are known. None lie below an archive."""
        for each in (path, *path.parents):
            if (files := self._folders.get(each)) is not None:
                return files
            if self._files.get(str(each)) is not None:
                return []
        return None

    def _way_to(self, path: PurePosixPath) -> tuple[Driver, Url] | None:
        for folder in (path, *path.parents):
            if folder in self._named:
                driver, url = self._named[folder]
                return driver, url.at("/".join(path.parts[2:]))
        return None


def _driver(url: Url) -> Driver:
    if url.is_web:
        from epistore.io.drivers.web import Web

        return Web()
    if url.query:
        raise UsageError(
            f"{url}: options after a '?' are not read. Leave them out, and give an endpoint or "
            "a region in the environment, such as in AWS_ENDPOINT_URL."
        )
    if url.scheme == "hf":
        from epistore.io.drivers.hub import Hub

        return Hub()
    if url.scheme not in BUCKETS:
        from epistore.io.drivers.other import Other

        return Other()
    from epistore.io.drivers.buckets import S3, Gcs

    return (S3 if url.scheme == "s3" else Gcs)(is_anonymous=url.login == "anonymous")


def _with_fallback(driver: Driver, ask: Callable[[Driver], T]) -> tuple[Driver, T]:
    """A public bucket may refuse credentials that are stale or for elsewhere, and needs none."""
    try:
        return driver, ask(driver)
    except RefusedError as error:
        if isinstance(error, MissingError) or (anonymous := driver.anonymous()) is None:
            raise
    return anonymous, ask(anonymous)


def _any(name: str) -> bool:
    return True


def _stamp(version: str) -> int:
    return int.from_bytes(hashlib.sha256(version.encode()).digest()[:6])  # exact in any JSON
