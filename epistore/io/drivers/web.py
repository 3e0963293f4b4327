"""Web servers, whose folders are index pages."""

import base64
import re
import zlib
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from html.parser import HTMLParser
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, urljoin

import aiohttp
import yarl
from fsspec.asyn import sync
from fsspec.implementations.http import HTTPFileSystem

from epistore.core.errors import SourceError
from epistore.io.drivers.driver import CHUNK_BYTES, Chunks, Driver, Remote, Wanted
from epistore.io.transfer import RefusedError, TransferError, changed, retried
from epistore.io.url import Url

_TIMEOUT = aiohttp.ClientTimeout(total=None, sock_connect=30, sock_read=60)
_PROBES_AT_ONCE = 8
_MAX_DEPTH = 32
_CHECKSUM = "crc32:"
_RANGE = re.compile(r"bytes (?:([0-9]+)-[0-9]+|\*)/([0-9]+|\*)")
_KEPT = "%/:?@!$&'()*+,;=[]~"  # escaping these again would break a signature


class Answer(NamedTuple):
    url: str
    """Where the redirects led."""
    start: int
    size: int | None
    """Of the whole file."""
    version: str
    has_ranges: bool
    is_page: bool
    chunks: Iterator[bytes]

    def between(self, start: int, stop: int) -> Iterator[bytes]:
        """A range of the file, also from a server that sends more than was asked for."""
        if (at := self.start) > start:
            raise ConnectionError
        for chunk in self.chunks:
            yield chunk[max(0, start - at) : stop - at]
            if (at := at + len(chunk)) >= stop:
                return


class Web(Driver):
    def stat(self, url: Url) -> Remote | None:
        file, page = self._probe(url)
        return None if page else file

    def walk(self, folder: Url, wanted: Wanted) -> list[Remote]:
        files: list[Remote] = []
        links, start = _links(folder), len(folder.joined("").name)
        pool = ThreadPoolExecutor(_PROBES_AT_ONCE)
        try:
            for _ in range(_MAX_DEPTH):
                folders = [link for link in links if link.path.endswith("/")]
                others = [u for u in links if not u.path.endswith("/") and wanted(u.name[start:])]
                for file, page in pool.map(self._probe, others):
                    # Some pages link to a folder without its slash, which a redirect then adds.
                    if unquote(page).endswith(f"/{file.url.name.rpartition('/')[2]}/"):
                        folders.append(file.url)
                    else:
                        files.append(file)
                if not folders:
                    return list({file.url.name: file for file in files}.values())
                links = [link for links in pool.map(_links, folders) for link in links]
        except RefusedError as error:  # it is listed, so it must not pass for absent
            raise TransferError(str(error)) from None
        finally:
            pool.shutdown(cancel_futures=True)
        raise SourceError(
            f"{folder}: its folders are nested over {_MAX_DEPTH} deep, as links in a cycle are. "
            "Name the files, or a folder without the cycle."
        )

    def get(self, file: Remote, start: int, stop: int) -> Chunks:
        with request(file.url, f"{start}-{stop - 1}" if file.has_ranges else None) as answer:
            is_counted = file.version.startswith(_CHECKSUM)
            if answer.size not in (None, file.size) or not (
                is_counted or answer.version == file.version
            ):
                raise changed(file.url)
            yield from _checked(file, answer) if is_counted else answer.between(start, stop)

    def _probe(self, url: Url) -> tuple[Remote, str]:
        """The file, and where it was found if it is a web page.

        It asks by GET, since a URL is signed for one method and some servers know no other.
        """

        def probe() -> tuple[Remote, str]:
            with request(url, "0-255") as answer:
                head = next(answer.chunks, b"")
                is_page = answer.is_page and head.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<")
                page = answer.url.partition("?")[0] if is_page else ""
                if answer.size is not None and answer.version:
                    return Remote(self, url, answer.size, answer.version, answer.has_ranges), page
            size = checksum = 0
            with request(url) as answer:  # nothing else tells its size, or one version from another
                for chunk in answer.chunks:
                    size, checksum = size + len(chunk), zlib.crc32(chunk, checksum)
            return Remote(self, url, size, f"{_CHECKSUM}{checksum}", has_ranges=False), page

        return retried(url, probe)


@contextmanager
def request(
    url: Url, span: str | None = None, headers: Mapping[str, str] | None = None
) -> Iterator[Answer]:
    system = HTTPFileSystem(get_client=_client)
    options = {"timeout": _TIMEOUT, **system.kwargs}
    sent = {"Accept-Encoding": "identity", **options.pop("headers", {}), **(headers or {})}
    if span:
        sent["Range"] = f"bytes={span}"
    if url.login:
        user, _, password = map(unquote, url.login.partition(":"))
        sent["Authorization"] = "Basic " + base64.b64encode(f"{user}:{password}".encode()).decode()
    target = quote(f"/{url.path}?{url.query}" if url.query else f"/{url.path}", _KEPT)

    async def send() -> Any:
        session = await system.set_session()
        return await session.get(yarl.URL(url.site + target, encoded=True), headers=sent, **options)

    response = sync(system.loop, send)
    size: int | None
    try:
        found = _RANGE.fullmatch(response.headers.get("Content-Range", ""))
        if response.status == 416:  # the file is empty, or no longer as long
            start, size, chunks = 0, int(found[2]) if found and found[2] != "*" else 0, iter(())
        else:
            response.raise_for_status()
            chunks = iter(lambda: sync(system.loop, response.content.read, CHUNK_BYTES), b"")
            start, size = 0, response.content_length
        if response.status == 206:
            if not (found and found[1]):
                raise ConnectionError
            start, size = int(found[1]), None if found[2] == "*" else int(found[2])
        tag = response.headers.get("ETag", "").removeprefix("W/")
        version = "empty" if size == 0 else tag or response.headers.get("Last-Modified", "")
        is_page = response.content_type == "text/html"
        yield Answer(
            str(response.url), start, size, version, response.status == 206, is_page, chunks
        )
    finally:
        system.loop.call_soon_threadsafe(response.release)


async def _client(**options: Any) -> aiohttp.ClientSession:
    defaults = {"trust_env": True, "auto_decompress": False, "requote_redirect_url": False}
    return aiohttp.ClientSession(**{"read_bufsize": CHUNK_BYTES, **defaults, **options})


def _checked(file: Remote, answer: Answer) -> Iterator[bytes]:
    """All of a file that is known by its checksum. The last chunk waits for the comparison."""
    size, checksum, last = 0, 0, b""
    for chunk in answer.chunks:
        yield last
        size, checksum, last = size + len(chunk), zlib.crc32(chunk, checksum), chunk
        if size > file.size:
            raise changed(file.url)
    if size == file.size and f"{_CHECKSUM}{checksum}" != file.version:
        raise changed(file.url)
    yield last


def _links(folder: Url) -> list[Url]:
    """What an index page links to below itself. Nothing else is followed."""

    def fetch() -> tuple[str, bytes]:
        with request(folder.joined("")) as answer:
            return answer.url, b"".join(answer.chunks) if answer.is_page else b""

    base, page = retried(folder, fetch)
    parser = _LinkParser()
    parser.feed(page.decode(errors="replace"))
    here = Url.parse(base)
    found: dict[str, Url] = {}
    for link in (Url.parse(urljoin(base, href)) for href in parser.hrefs):
        name = link.name.removeprefix(here.joined("").name)
        is_below = link.site == here.site and link.name.startswith(here.joined("").name)
        if is_below and name and ".." not in name.split("/"):
            below = folder.joined(quote(name))
            found.setdefault(name, replace(below, query=folder.query or link.query))
    return list(found.values())


class _LinkParser(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.hrefs: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.hrefs += [value for key, value in attrs if (tag, key) == ("a", "href") and value]
