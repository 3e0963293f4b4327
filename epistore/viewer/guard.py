"""Who may talk to the server.

Loopback is open to every user of the machine and to every web page in their browsers. So each
address starts with a secret token. It is not a cookie, which a browser would send to all other
ports of this machine too.
"""

import re
import secrets

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

# Any port, since a tunnel may give it another. Another name would be a page's own, pointed here.
_LOOPBACK = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:[0-9]+)?")
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def guard(token: str) -> Middleware:
    @web.middleware
    async def guarded(request: web.Request, handler: Handler) -> web.StreamResponse:
        host = request.headers.get("Host", "")
        if not _LOOPBACK.fullmatch(host):
            raise web.HTTPForbidden(text="Open this at 127.0.0.1 or localhost, through a tunnel.")
        if request.headers.get("Origin", f"http://{host}") != f"http://{host}":
            raise web.HTTPForbidden(text="Other pages may not use this server.")
        given = request.raw_path.removeprefix("/").partition("/")[0]
        if not secrets.compare_digest(given.encode(errors="replace"), token.encode()):
            raise web.HTTPForbidden(text="Open the whole address that `epistore view` printed.")
        reply = await handler(request)
        reply.headers.update(_HEADERS)
        reply.headers.setdefault("Cache-Control", "no-store")
        return reply

    return guarded
