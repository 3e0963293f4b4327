"""HTTP requests, for web servers, the Hub and Google Cloud Storage."""

import itertools
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from typing import Any
from urllib.parse import quote

import aiohttp
from fsspec.asyn import sync
from fsspec.implementations.http import HTTPFileSystem
from yarl import URL

from epistore.io import transfer
from epistore.io.path import Answer

CHUNK_BYTES = 2**20
_RANGE = re.compile(r"bytes (?:([0-9]+)-[0-9]+|\*)/([0-9]+|\*)")
_KEPT = "%/:?@!$&'()*+,;=[]~"  # escaping these again would break a signature


_systems: dict[int, Any] = {}


def never_collected(system: Any) -> Any:
    """A forked child must not close the connections of a file system that it inherits.

    It shares their epoll set with its parent, whose next answers would then go unnoticed.
    """
    return _systems.setdefault(id(system), system)


def range_header(start: int, stop: int | None) -> str:
    return f"bytes={start}-{'' if stop is None else stop - 1}"


@contextmanager
def request(
    address: str, headers: Mapping[str, str], version: str | None = None
) -> Iterator[tuple[Answer, Any]]:
    """One GET, as an `Answer` and as aiohttp's response.

    For a given `version` of a file, a redirect is followed once and then gone to directly.
    """
    system = never_collected(HTTPFileSystem(get_client=_client))
    site, target = re.split(r"(?<![:/])(?=/|$)", address, maxsplit=1)
    url = URL(site + quote(target, _KEPT), encoded=True)
    redirect = _redirect(url, version) if version else []
    response = sync(system.loop, _send, system, url, headers, redirect)
    try:
        chunks = iter(lambda: sync(system.loop, response.content.read, CHUNK_BYTES), b"")
        yield _answer(response, chunks), response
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
    options = {"timeout": aiohttp.ClientTimeout(sock_connect=seconds, sock_read=seconds)}
    options |= system.kwargs
    configured: Any = options.pop("headers", {})
    sent = {"Accept-Encoding": "identity", **configured, **headers}
    login = next((sent.pop(k) for k in reversed(list(sent)) if k.lower() == "authorization"), None)

    async def authorize(hop: Any, send: Any) -> Any:
        # Set this late because aiohttp refuses the header where `.netrc` has an entry too.
        if login and hop.url.origin() == url.origin():
            hop.headers["Authorization"] = login
        return await send(hop)

    session = await system.set_session()
    for target in (*redirect, url):
        redirect.clear()
        response = await session.get(target, headers=sent, middlewares=[authorize], **options)
        if response.status not in (400, 401, 403, 404, 410):  # as when a signature has expired
            break
        response.release()
    if response.url != url and response.ok:
        redirect[:] = [response.url]
    return response


def _answer(response: Any, chunks: Iterator[bytes]) -> Answer:
    found = _RANGE.fullmatch(response.headers.get("Content-Range", ""))
    start, size = 0, response.content_length
    if response.status == 416:  # the file is empty, or no longer as long
        size, chunks = int(found[2]) if found and found[2] != "*" else 0, iter(())
    elif response.status == 206:
        if not (found and found[1]):
            raise transfer.ShortReadError
        start, size = int(found[1]), None if found[2] == "*" else int(found[2])
    else:
        response.raise_for_status()
    tag = response.headers.get("ETag", "").removeprefix("W/")
    version = "empty" if size == 0 else tag or response.headers.get("Last-Modified", "")
    # Some servers call every file HTML, so the first bytes decide.
    head = next(chunks, b"") if response.content_type == "text/html" else b""
    page = str(response.url) if head.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<") else ""
    chunks = itertools.chain([head], chunks)
    return Answer(chunks, start, size, version, response.status == 206, page)


async def _client(**options: Any) -> aiohttp.ClientSession:
    defaults = {"trust_env": True, "auto_decompress": False, "requote_redirect_url": False}
    return aiohttp.ClientSession(**{"read_bufsize": CHUNK_BYTES, **defaults, **options})
