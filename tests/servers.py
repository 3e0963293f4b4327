"""Servers on 127.0.0.1 that a test can fill, watch and make fail.

`s3` is SeaweedFS behind a proxy, and `web` a plain web server; both have
`upload(folder) -> url`, a list of `requests`, and a `fault` that is asked about each request.
"""

import email.utils
import hashlib
import html
import http.client
import http.server
import itertools
import os
import re
import shutil
import sys
import threading
import time
import urllib.parse
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests import seaweedfs

_numbers = itertools.count()


@dataclass
class Request:
    method: str
    path: str
    query: str
    headers: dict
    sent: int = 0
    """The bytes of the answer's body."""


class Server(http.server.ThreadingHTTPServer):
    """`fault(request)` may give a status to answer with (alone, with headers, or with those and a
    body), "drop" to close the connection half-way through the body, or "short" to send half of it
    as if that were all."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = []
        self.fault = lambda request: None

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    @property
    def sent(self):
        return sum(request.sent for request in self.requests)

    def watch(self, request):
        """Records the request, and gives the fault to meet it with."""
        self.requests.append(request)
        return self.fault(request)

    def answer(self, request):
        """The status, the headers and the body."""
        raise NotImplementedError

    def handle_error(self, *args):
        if not isinstance(sys.exception(), ConnectionError):  # a client may hang up
            super().handle_error(*args)


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        path, _, query = self.path.partition("?")
        request = Request(
            self.command, path, query, {k.lower(): v for k, v in self.headers.items()}
        )
        fault = self.server.watch(request)
        fault = (fault, {}) if isinstance(fault, int) else fault
        is_status = isinstance(fault, tuple)
        status, headers, body = (*fault, b"")[:3] if is_status else self.server.answer(request)
        length = len(body) // 2 if fault == "short" else len(body)
        headers = {"Content-Length": length, **headers}
        self.close_connection = fault == "drop" or headers["Content-Length"] is None
        self.send_response_only(status)
        for name, value in headers.items():
            if value is not None:
                self.send_header(name, value)
        self.end_headers()
        body = body[: len(body) // 2] if fault in ("drop", "short") else body
        request.sent = len(body)
        self.wfile.write(body)

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *_):
        pass


def ranged(request, data, headers):
    """The answer to a request for some or all of `data`."""
    found = re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers.get("range", ""))
    if not found:
        return 200, headers, data
    start, stop = int(found[1]), min(int(found[2] or len(data)) + 1, len(data))
    if start >= len(data):
        return 416, {"Content-Range": f"bytes */{len(data)}"}, b""
    span = {"Content-Range": f"bytes {start}-{stop - 1}/{len(data)}"}
    return 206, headers | span, data[start:stop]


class Folders(Server):
    """Serves folders from where they lie, so a change to one shows at once."""

    def __init__(self):
        super().__init__()
        self.folders = {}

    def add(self, folder):
        name = f"set{next(_numbers)}"
        self.folders[name] = Path(folder)
        return name


class Web(Folders):
    """`lacks` may hold "ranges", "length", "version" and "index". It never answers HEAD."""

    lacks = ()

    def upload(self, folder):
        return f"{self.url}/{self.add(folder)}"

    def answer(self, request):
        name, _, rest = urllib.parse.unquote(request.path[1:]).partition("/")
        if request.method != "GET":
            return 405, {}, b""
        if name not in self.folders or not (path := self.folders[name] / rest).exists():
            return 404, {}, b""
        if path.is_dir():
            return self._index(request, path)
        status = path.stat()
        headers = {"Content-Length": None} if "length" in self.lacks else {}
        if "version" not in self.lacks:
            headers["ETag"] = f'"{hashlib.md5(str(status.st_mtime_ns).encode()).hexdigest()}"'
            headers["Last-Modified"] = email.utils.formatdate(status.st_mtime, usegmt=True)
        data = path.read_bytes()
        return (200, headers, data) if "ranges" in self.lacks else ranged(request, data, headers)

    def _index(self, request, folder):
        if "index" in self.lacks:
            return 403, {}, b""
        if not request.path.endswith("/"):
            return 301, {"Location": f"{request.path}/?{request.query}".rstrip("?")}, b""
        names = [urllib.parse.quote(path.name) + "/" * path.is_dir() for path in folder.iterdir()]
        links = (f'<a href="{html.escape(n)}">x</a>' for n in ["../", "?C=N;O=D", "/", *names])
        return 200, {"Content-Type": "text/html"}, f"<html>{''.join(links)}</html>".encode()


class S3(Server):
    """Passes each request on to SeaweedFS. `put` goes there directly."""

    def __init__(self, port, client):
        super().__init__()
        self._port, self._client = port, client

    def upload(self, folder, public=False):
        url = f"s3://{seaweedfs.BUCKET}/{f'{seaweedfs.PUBLIC}/' * public}set{next(_numbers)}"
        files = (path for path in Path(folder).rglob("*") if path.is_file())
        self.put({f"{url}/{path.relative_to(folder)}": path.read_bytes() for path in files})
        return url

    def put(self, contents, **options):
        def put_one(url):
            bucket, key = url.removeprefix("s3://").split("/", 1)
            self._client.put_object(Bucket=bucket, Key=key, Body=contents[url], **options)

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(put_one, contents))

    def answer(self, request):
        connection = http.client.HTTPConnection("127.0.0.1", self._port)
        try:
            target = f"{request.path}?{request.query}".rstrip("?")
            connection.request(request.method, target, headers=request.headers)
            response = connection.getresponse()
            own = ["connection", "transfer-encoding"] + ["content-length"] * (
                request.method == "GET"
            )
            headers = {k.title(): v for k, v in response.getheaders() if k.lower() not in own}
            return response.status, headers, response.read()
        finally:
            connection.close()


def keep_to_loopback(monkeypatch):
    """No proxy, no configuration of this machine's, and no waiting between attempts."""
    import fsspec.config

    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setenv("NO_PROXY", "*")
    monkeypatch.setenv("NETRC", os.devnull)
    monkeypatch.setattr(fsspec.config, "conf", {})
    monkeypatch.setattr("epistore.io.transfer.FIRST_PAUSE_SECONDS", 0)


@pytest.fixture
def pauses(monkeypatch):
    """The seconds of each pause between attempts, none of which is waited for."""
    pauses = []
    clock = SimpleNamespace(sleep=pauses.append, time=time.time)
    monkeypatch.setattr("epistore.io.transfer.time", clock)
    return pauses


@pytest.fixture
def web(monkeypatch):
    keep_to_loopback(monkeypatch)
    with Web() as server:
        yield server


@pytest.fixture(scope="session")
def s3_backend(tmp_path_factory):
    if not shutil.which("weed"):
        pytest.skip("needs SeaweedFS, which tools/test installs where there is micromamba")
    with seaweedfs.running(tmp_path_factory.mktemp("seaweedfs")) as backend:
        yield backend


@pytest.fixture
def s3(s3_backend, monkeypatch):
    import s3fs

    keep_to_loopback(monkeypatch)
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    settings = {
        "EC2_METADATA_DISABLED": "true",  # or botocore asks the cloud's metadata address for keys
        "ACCESS_KEY_ID": "testing",
        "SECRET_ACCESS_KEY": "testing",
        "DEFAULT_REGION": "us-east-1",
        "CONFIG_FILE": os.devnull,
        "SHARED_CREDENTIALS_FILE": os.devnull,
        "MAX_ATTEMPTS": "1",
    }
    for name, value in settings.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    with S3(*s3_backend) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        s3fs.S3FileSystem.clear_instance_cache()
        yield server
        s3fs.S3FileSystem.clear_instance_cache()
