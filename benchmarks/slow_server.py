"""A stand-in for a bucket: a web server on loopback, in its own process, that answers late."""

import http.server
import multiprocessing
import re
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

LATENCY = 0.02


class Served(NamedTuple):
    url: str
    counts: Any

    def take_counts(self):
        """The requests answered and the bytes sent since the last call."""
        with self.counts.get_lock():
            counts, self.counts[:] = self.counts[:], [0, 0]
        return counts


@contextmanager
def served(folder):
    context = multiprocessing.get_context("spawn")
    ports, counts = context.Queue(), context.Array("q", 2)
    process = context.Process(target=_serve, args=(folder, ports, counts), daemon=True)
    process.start()
    try:
        yield Served(f"http://127.0.0.1:{ports.get(timeout=120)}", counts)
    finally:
        process.terminate()
        process.join()


def _serve(folder, ports, counts):
    server = _Server(("127.0.0.1", 0), _Handler)
    server.folder, server.counts = Path(folder), counts
    ports.put(server.server_port)
    server.serve_forever()


class _Server(http.server.ThreadingHTTPServer):
    request_queue_size = 512


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):  # a reader may exit while it is fetching ahead
            super().handle()

    def do_GET(self):
        time.sleep(LATENCY)
        path = self.server.folder / self.path.lstrip("/")
        if ".." in path.parts or not path.is_file():
            self.send_error(404)
            return
        status = path.stat()
        first, last = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"]).groups()
        start, stop = int(first), min(int(last or status.st_size) + 1, status.st_size)
        with self.server.counts.get_lock():
            self.server.counts[0] += 1
            self.server.counts[1] += stop - start
        self.send_response_only(206)
        self.send_header("Content-Range", f"bytes {start}-{stop - 1}/{status.st_size}")
        self.send_header("Content-Length", stop - start)
        self.send_header("ETag", f'"{status.st_mtime_ns}"')
        self.end_headers()
        with path.open("rb") as file:
            self.connection.sendfile(file, start, stop - start)

    def log_message(self, *_):
        pass
