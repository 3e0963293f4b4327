"""Web servers, whose folders are index pages."""

import base64
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from html.parser import HTMLParser
from urllib.parse import unquote, urljoin

from epistore.core.errors import SourceError
from epistore.io.drivers.http import configured_credentials, range_header, request
from epistore.io.path import Answer, Driver, RemotePath
from epistore.io.threads import in_parallel
from epistore.io.transfer import PageError, RefusedError, TransferError, retried, sent_a_page
from epistore.io.url import Url

_PROBES_AT_ONCE = 8
_MAX_DEPTH = 32
_MANY_FILES = 2000


class Web(Driver):
    @contextmanager
    def get(self, path: RemotePath, start: int, stop: int | None) -> Iterator[Answer]:
        url, (headers, query) = path.url, configured_credentials()
        if path.has_ranges:
            headers["Range"] = range_header(start, stop)
        if url.login:
            user, _, password = map(unquote, url.login.partition(":"))
            login = base64.b64encode(f"{user}:{password}".encode()).decode()
            headers["Authorization"] = f"Basic {login}"
        query = "&".join(filter(None, (url.query, query)))
        address = f"{url.site}/{url.path}" + (f"?{query}" if query else "")
        with request(address, headers, path.version) as (answer, _):
            yield answer

    def stat(self, url: Url) -> RemotePath | None:
        try:
            file, page = RemotePath(self, url).probe()
        except PageError:
            with suppress(RefusedError):
                if self._links(url):  # a folder, to whose name the server adds no slash
                    return None
            raise
        return None if page else file

    def walk(self, folder: Url, wanted: Callable[[str], bool]) -> list[RemotePath]:
        files: dict[str, RemotePath] = {}
        links, start = self._links(folder), len(folder.child("").name)
        try:
            for _ in range(_MAX_DEPTH):
                links = [link for link in links if wanted(link.name[start:])]
                folders = [link for link in links if link.path.endswith("/")]
                others = [link for link in links if not link.path.endswith("/")]
                if len(files) < _MANY_FILES <= (count := len(files) + len(others)):
                    logging.getLogger("epistore").warning(
                        f"{folder}: it holds {count:,} files or more, and a web server must be "
                        "asked for each. An archive, a subfolder or a glob is listed sooner"
                    )
                paths = [RemotePath(self, url) for url in others]
                for file, page in in_parallel(RemotePath.probe, paths, _PROBES_AT_ONCE):
                    # Some pages link to a folder without its slash, which a redirect then adds.
                    if Url.parse(page).name.endswith(f"{file.url.name.rpartition('/')[2]}/"):
                        folders += [file.url] if wanted(f"{file.url.name[start:]}/") else []
                    else:
                        files[file.url.name] = file
                if not folders:
                    return list(files.values())
                pages = in_parallel(self._links, folders, _PROBES_AT_ONCE)
                links = [link for links in pages for link in links]
        except RefusedError as error:  # it is listed, so it must not pass for absent
            raise TransferError(str(error)) from None
        raise SourceError(
            f"{folder}: its folders are nested over {_MAX_DEPTH} deep, as links in a cycle are. "
            "Name the files, or a folder without the cycle."
        )

    def _links(self, folder: Url) -> list[Url]:
        """What an index page links to below itself. Nothing else is followed."""

        def fetch() -> tuple[str, bytes]:
            with self.get(RemotePath(self, folder.child(""), has_ranges=False), 0, None) as answer:
                return answer.page, b"".join(answer.chunks) if answer.page else b""

        base, page = retried(folder, fetch)
        parser = _LinkParser()
        parser.feed(page.decode(errors="replace"))
        here = Url.parse(base).child("")
        found: dict[str, Url] = {}
        for link in (Url.parse(urljoin(base, href)) for href in parser.hrefs):
            name = link.name.removeprefix(here.name)
            is_below = link.site == here.site and link.name.startswith(here.name)
            if is_below and name and ".." not in name.split("/"):
                query = folder.query or link.query
                found.setdefault(name, replace(folder.child(name), query=query))
        is_elsewhere = base and here.name.split("/")[-2:] != folder.child("").name.split("/")[-2:]
        if not found and (is_elsewhere or parser.asks_for_password):
            raise sent_a_page(folder)  # or it would pass for an empty folder
        return list(found.values())


class _LinkParser(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.hrefs: list[str] = []
        self.asks_for_password = False

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.hrefs += [value for key, value in attrs if (tag, key) == ("a", "href") and value]
        self.asks_for_password |= ("type", "password") in attrs
