"""HTTP requests, for web servers, the Hub and Google Cloud Storage."""

import itertools
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from typing import Any
from urllib.parse import quote, urlencode

import aiohttp
from fsspec.asyn import sync
from fsspec.implementations.http import HTTPFileSystem
from yarl import URL

from epistore.io import transfer
from epistore.io.drivers.redirects import headers_for
from epistore.io.path import Answer

CHUNK_BYTES = 2**20
_RANGE = re.compile(r"bytes (?:([0-9]+)-[0-9]+|\*)/([0-9]+|\*)")
_KEPT = "%/:?@!$&'()*+,;=[]~"  # escaping these again would break a signature
_CREDENTIALS = ("auth", "cookies", "headers", "params")
_HTML = re.compile(rb"<(?:!doctype html|html|head|body|meta|script|form)\b", re.I)
_SUFFIXES = {"gzip": (".gz", ".tgz"), "deflate": (), "br": (".br",), "zstd": (".zst", ".zstd")}
_UNDONE = ("gzip", "deflate")  # the compressions for which aiohttp needs no further package

_systems: dict[int, Any] = {}


def never_collected(system: Any) -> Any:
    """A forked child must not close the connections of a file system that it inherits.

    It shares their epoll set with its parent, whose next answers would then go unnoticed.
    """
    return _systems.setdefault(id(system), system)


def range_header(start: int, stop: int | None) -> str:
    return f"bytes={start}-{'' if stop is None else stop - 1}"


def compression_of(name: str, content_encoding: str) -> str:
    """The Content-Encoding, if it names a compression that the server added.

    It is "" where the file's suffix says that the compression is the file's own.
    """
    for word in re.findall("[a-z]+", content_encoding := content_encoding.lower()):
        if word in _SUFFIXES and not name.lower().endswith(_SUFFIXES[word]):
            return content_encoding
    return ""


def configured_credentials() -> tuple[dict[str, str], str]:
    """The headers and the query that fsspec's configuration has for web servers."""
    system, headers = _system(), dict[str, str]()
    for options in (system.client_kwargs, system.kwargs):
        headers |= {name.title(): value for name, value in dict(options.get("headers", ())).items()}
        if cookies := dict(options.get("cookies", ())):
            headers["Cookie"] = "; ".join(f"{name}={value}" for name, value in cookies.items())
        if login := options.get("auth"):
            headers["Authorization"] = login.encode()
    return headers, urlencode(system.kwargs.get("params", ()), doseq=True)


@contextmanager
def request(
    address: str, headers: Mapping[str, str], version: str | None = None
) -> Iterator[tuple[Answer, Any]]:
    """One GET, as an `Answer` and as aiohttp's response.

    For a given `version` of a file, a redirect is followed once and then gone to directly.
    """
    system = _system()
    site, target = re.split(r"(?<![:/])(?=/|$)", address, maxsplit=1)
    url = URL(site + quote(target, _KEPT), encoded=True)
    redirect = _redirect(url, version) if version else []
    response = sync(system.loop, _send, system, url, headers, redirect)
    try:
        chunks = iter(lambda: sync(system.loop, response.content.read, CHUNK_BYTES), b"")
        yield _answer(response, url, chunks), response
    finally:
        system.loop.call_soon_threadsafe(response.release)


def read_json(place: object, address: str, headers: Mapping[str, str]) -> tuple[Any, str]:
    """An answer of an API, and the address of its next page if a Link header gives one."""

    def read() -> tuple[Any, str]:
        with request(address, headers) as (answer, response):
            following = response.links.get("next", {}).get("url", "")
            return json.loads(b"".join(answer.chunks)), str(following)

    return transfer.retried(place, read)


@lru_cache(maxsize=4096)
def _redirect(url: URL, version: str) -> list[URL]:
    """A list that holds where this file was last redirected to, if anywhere."""
    return []


async def _send(system: Any, url: URL, headers: Mapping[str, str], redirect: list[URL]) -> Any:
    seconds = transfer.TIMEOUT_SECONDS
    timeout = aiohttp.ClientTimeout(sock_connect=seconds, sock_read=seconds)
    options = {"timeout": timeout, **_without_credentials(system.kwargs)}
    sent, session = {"Accept-Encoding": "identity", **headers}, await system.set_session()
    for target in (*redirect, url):
        redirect.clear()
        response = await session.get(target, **options | headers_for(url, sent))
        if response.status not in (400, 401, 403, 404, 410):  # as when a signature has expired
            break
        response.release()
    if response.url != url and response.ok:
        redirect[:] = [response.url]
    if response.ok and _compression(response, url) in _UNDONE:
        # A range of compressed bytes cannot be unpacked, so ask for all of them.
        response.release()
        sent.pop("Range", None)
        options |= headers_for(url, sent) | {"auto_decompress": True}
        response = await session.get(response.url, **options)
    return response


def _compression(response: Any, url: URL) -> str:
    return compression_of(url.name, response.headers.get("Content-Encoding", ""))


def _answer(response: Any, url: URL, chunks: Iterator[bytes]) -> Answer:
    found = _RANGE.fullmatch(response.headers.get("Content-Range", ""))
    start, size = 0, response.content_length
    if response.status == 416:  # the file is empty, or no longer as long
        size, chunks = int(found[2]) if found and found[2] != "*" else 0, iter(())
    elif response.status == 206:
        if not (found and found[1]):
            raise transfer.ShortReadError
        start, size = int(found[1]), None if found[2] == "*" else int(found[2])
    elif response.status != 200:
        response.raise_for_status()
        raise transfer.WrongAnswerError(
            f"the server answered HTTP {response.status} and not with the file, as servers do that "
            "admit only browsers or are still preparing it. Try later, or download it first."
        )
    if (compression := _compression(response, url)) in _UNDONE:
        size = None
    elif compression:
        raise transfer.compressed(compression)
    tag = response.headers.get("ETag", "").removeprefix("W/")
    version = "empty" if size == 0 else tag or response.headers.get("Last-Modified", "")
    # Some servers call every file HTML, so the first bytes decide.
    head = next(chunks, b"") if "html" in response.content_type and not start else b""
    page = str(response.url) if head.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<") else ""
    if page and _HTML.search(head, endpos=4096) and not _should_be_a_page(url, response.url):
        raise transfer.WrongPageError
    chunks = itertools.chain([head], chunks)
    return Answer(chunks, start, size, version, response.status == 206, page)


def _should_be_a_page(asked: URL, answered: URL) -> bool:
    """Whether it is a folder, to whose name a redirect may add the slash, or is named as a page."""
    is_folder = not asked.name or answered.path.endswith(f"/{asked.name}/")
    return is_folder or asked.suffix.lower() in (".htm", ".html", ".xhtml", ".md")


def _without_credentials(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in _CREDENTIALS}


def _system() -> Any:
    return never_collected(HTTPFileSystem(get_client=_client))


async def _client(**options: Any) -> aiohttp.ClientSession:
    defaults = {"trust_env": True, "auto_decompress": False, "requote_redirect_url": False}
    options = {"read_bufsize": CHUNK_BYTES, **defaults, **_without_credentials(options)}
    return aiohttp.ClientSession(**options)
