"""S3 and the servers that speak its protocol, through s3fs."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from types import SimpleNamespace
from typing import Any
from urllib.parse import unquote

import fsspec
from fsspec.asyn import sync

from epistore.core.extras import require
from epistore.io.drivers.file_systems import FileSystem
from epistore.io.drivers.http import CHUNK_BYTES, compression_of, never_collected, range_header
from epistore.io.drivers.redirects import headers_for
from epistore.io.path import Answer, Driver, RemotePath
from epistore.io.threads import THREADS
from epistore.io.transfer import WrongAnswerError, compressed, status_of
from epistore.io.url import Url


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
        body = reply["Body"]
        try:
            if compression := compression_of(path.url.path, reply.get("ContentEncoding", "")):
                raise compressed(compression)
            if not (reply.get("ETag") or reply.get("LastModified")):
                raise WrongAnswerError("what answered is not an S3 server. Check the endpoint.")
            span = reply.get("ContentRange") or f" 0-/{reply['ContentLength']}"
            start, size = int(span.split()[-1].partition("-")[0]), int(span.partition("/")[2])
            chunks = iter(lambda: sync(system.loop, body.read, CHUNK_BYTES), b"")
            yield Answer(chunks, start, size, self._version(reply))
        finally:
            system.loop.call_soon_threadsafe(body.close)

    def _system(self, url: Url) -> tuple[Any, str]:
        s3fs = require("s3fs", "s3", url)
        key, _, secret = map(unquote, url.login.partition(":"))
        login = {"key": key, "secret": secret} if secret else {}
        options: dict[str, Any] = {"anon": True} if self.is_anonymous else login
        options["config_kwargs"] = {
            "max_pool_connections": 2 * THREADS,  # with botocore's 10, most threads would wait
            "retries": {"mode": "standard"},  # 3 attempts within each of ours, not 5
            **fsspec.config.conf.get("s3", {}).get("config_kwargs", {}),
            "http_session_cls": _session_class(),
        }
        system = s3fs.S3FileSystem(use_listings_cache=False, **options)
        system.retries = 1  # botocore retries below it, and we do above
        return never_collected(system), f"{url.host}/{url.path}"

    def _version(self, info: dict[str, Any]) -> str:
        return str(info.get("ETag") or info["LastModified"]).strip('"')


@cache
def _session_class() -> type:
    """aiobotocore follows a redirect to any site, with the session token of temporary keys."""
    from aiobotocore.httpsession import AIOHTTPSession

    class Session(AIOHTTPSession):  # type: ignore[misc]
        async def _get_session(self, proxy_url: str | None) -> SimpleNamespace:
            session = await super()._get_session(proxy_url)

            def request(method: str, url: Any, headers: Any, **options: Any) -> Any:
                return session.request(method, url, **headers_for(url, headers), **options)

            return SimpleNamespace(request=request)

    return Session
