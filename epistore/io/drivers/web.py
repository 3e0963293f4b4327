"""Web servers, whose folders are index pages."""

import base64
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from html.parser import HTMLParser
from urllib.parse import unquote, urljoin

from epistore.core.errors import SourceError
from epistore.io.drivers.http import range_header, request
from epistore.io.path import Answer, Driver, RemotePath
from epistore.io.transfer import RefusedError, TransferError, retried
from epistore.io.url import Url

_PROBES_AT_ONCE = 8
_MAX_DEPTH = 32


class Web(Driver):
    @contextmanager
    def get(self, path: RemotePath, start: int, stop: int | None) -> Iterator[Answer]:
        url, headers = path.url, {"Range": range_header(start, stop)} if path.has_ranges else {}
        if url.login:
            user, _, password = map(unquote, url.login.partition(":"))
            login = base64.b64encode(f"{user}:{password}".encode()).decode()
            headers["Authorization"] = f"Basic {login}"
        address = f"{url.site}/{url.path}" + (f"?{url.query}" if url.query else "")
        with request(address, headers, path.version) as (answer, _):
            yield answer

    def stat(self, url: Url) -> RemotePath | None:
        file, page = RemotePath(self, url).probe()
        return None if page else file

    def walk(self, folder: Url, wanted: Callable[[str], bool]) -> list[RemotePath]:
        files: dict[str, RemotePath] = {}
        links, start = self._links(folder), len(folder.child("").name)
        pool = ThreadPoolExecutor(_PROBES_AT_ONCE)
        try:
            for _ in range(_MAX_DEPTH):
                folders = [link for link in links if link.path.endswith("/")]
                others = [u for u in links if not u.path.endswith("/") and wanted(u.name[start:])]
                for file, page in pool.map(lambda url: RemotePath(self, url).probe(), others):
                    # Some pages link to a folder without its slash, which a redirect then adds.
                    if Url.parse(page).name.endswith(f"{file.url.name.rpartition('/')[2]}/"):
                        folders.append(file.url)
                    else:
                        files[file.url.name] = file
                if not folders:
                    return list(files.values())
                links = [link for links in pool.map(self._links, folders) for link in links]
        except RefusedError as error:  # it is listed, so it must not pass for absent
            raise TransferError(str(error)) from None
        finally:
            pool.shutdown(cancel_futures=True)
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
        return list(found.values())


class _LinkParser(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.hrefs: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.hrefs += [value for key, value in attrs if (tag, key) == ("a", "href") and value]
