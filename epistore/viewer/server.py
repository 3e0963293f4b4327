"""The HTTP side: the page's files, and a route for each of a review's methods."""

import asyncio
import json
import os
import secrets
import socket
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from epistore.core.errors import EpistoreError, UsageError
from epistore.viewer.changes import Change, ConflictError
from epistore.viewer.guard import guard
from epistore.viewer.listing import Filter
from epistore.viewer.review import (
    CurvesRequest,
    EmptyRequest,
    EpisodeRequest,
    EpisodesRequest,
    FramesRequest,
    Review,
)

_PAGE = Path(__file__).with_name("page")
# Rejecting a million episodes at once fits.
_MAX_REQUEST_BYTES = 2**28
# A browser makes six requests at a time. Each further thread would only hold memory.
_THREADS = 6

Request = TypeVar("Request")


def serve(review: Review, port: int, on_ready: Callable[[str], None]) -> None:
    """Serve the page until Ctrl-C or SIGTERM. `on_ready` is given its address."""
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        cause = os.strerror(error.errno or 0)
        raise UsageError(f"port {port} cannot be used ({cause}). Choose another.") from error
    token = secrets.token_hex(16)
    address = f"http://127.0.0.1:{listener.getsockname()[1]}/{token}/"
    web.run_app(
        _application(review, token),
        sock=listener,
        print=lambda _: on_ready(address),
        access_log=None,
        shutdown_timeout=5,
    )


def _application(review: Review, token: str) -> web.Application:
    threads = ThreadPoolExecutor(_THREADS)

    def route(answer: Callable[[Request], Any], kind: type[Request]) -> Handler:
        async def handle(request: web.Request) -> web.Response:
            body = await request.read() or json.dumps(dict(request.query)).encode()
            return await asyncio.wrap_future(threads.submit(_reply, answer, kind, body))

        return handle

    def file(path: Path) -> Handler:
        async def handle(_: web.Request) -> web.FileResponse:
            return web.FileResponse(path, headers={"Cache-Control": "private, max-age=3600"})

        return handle

    files = {str(path.relative_to(_PAGE)): path for path in _PAGE.rglob("*") if path.is_file()}
    calls = {
        "overview": route(review.overview, EmptyRequest),
        "listing": route(review.listing, Filter),
        "rows": route(review.rows, EpisodesRequest),
        "episode": route(review.episode, EpisodeRequest),
        "curves": route(review.curves, CurvesRequest),
        "frames": route(review.frames, FramesRequest),
        "save": route(review.save, Change),
    }
    application = web.Application(middlewares=[guard(token)], client_max_size=_MAX_REQUEST_BYTES)
    application.add_routes(
        [
            web.get(f"/{token}/", file(files["index.html"])),
            web.get(f"/{token}/thumbnail", route(review.thumbnail, EpisodeRequest)),
            *(web.get(f"/{token}/{name}", file(path)) for name, path in files.items()),
            *(web.post(f"/{token}/api/{name}", handler) for name, handler in calls.items()),
        ]
    )
    return application


def _reply(answer: Callable[[Request], Any], kind: type[Request], body: bytes) -> web.Response:
    """Answer one request.

    It is parsed with `json`, since msgspec refuses the lone surrogates that a dataset's text may
    have.
    """
    try:
        request = msgspec.convert(json.loads(body), kind)
    except ValueError as error:
        return web.Response(status=400, text=f"The request is not understood: {error}.")
    try:
        reply = answer(request)
    except ConflictError as error:
        conflict = {"error": str(error), "overwriting": msgspec.to_builtins(error.overwriting)}
        return web.json_response(conflict, status=409)
    except EpistoreError as error:
        return web.Response(status=400 if isinstance(error, UsageError) else 503, text=str(error))
    return web.Response(body=reply) if isinstance(reply, bytes) else web.json_response(reply)
