"""Keeping credentials from the other sites that a server redirects to.

aiohttp drops only Authorization and Cookie there, and not even those if its session holds them.
A secret may be in any header, such as X-Api-Key or X-Amz-Security-Token.
"""

from collections.abc import Mapping
from typing import Any

from yarl import URL

_HARMLESS = ("accept", "accept-encoding", "range", "user-agent")


def headers_for(url: URL, headers: Mapping[str, str]) -> dict[str, Any]:
    """aiohttp's options that send all of `headers` to the site of `url`, and few to any other."""
    harmless = {name: value for name, value in headers.items() if name.lower() in _HARMLESS}
    own_sites = _site(url), _site(url.with_scheme("https"))

    async def add_the_rest(hop: Any, send: Any) -> Any:
        if _site(hop.url) in own_sites:
            cookies_of_server = hop.headers.get("Cookie", "")
            hop.headers.update(headers)  # over the login that aiohttp took from `.netrc`
            if cookies_of_server not in hop.headers.get("Cookie", ""):
                hop.headers["Cookie"] = f"{cookies_of_server}; {hop.headers['Cookie']}"
        return await send(hop)

    return {"headers": harmless, "middlewares": [add_the_rest]}


def _site(url: URL) -> tuple[str, str, int | None]:
    return url.scheme, (url.raw_host or "").lower(), url.port
