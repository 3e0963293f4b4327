from contextlib import ExitStack

import pytest
from playwright.sync_api import expect

from tests.viewer.driving import LAPTOP, chromium, viewing

# Only a failing test waits this long. A busy machine takes most of a minute to give the findings.
_PATIENCE_MS = 200_000
expect.set_options(timeout=_PATIENCE_MS)


@pytest.fixture(scope="package")
def browser():
    """Not for the whole session: while it lives, this thread can run no other event loop."""
    with chromium() as browser:
        yield browser


@pytest.fixture
def serve():
    with ExitStack() as servers:
        yield lambda store, *options, **settings: servers.enter_context(
            viewing(store, "--no-browser", *options, **settings)
        )


@pytest.fixture
def visit(browser, serve):
    """Opens an address in a new tab. The page must throw nothing, and ask no other server."""
    context, faults = browser.new_context(viewport=LAPTOP), []
    context.set_default_timeout(_PATIENCE_MS)
    context.on("weberror", lambda error: faults.append(error.error))
    context.on("request", lambda r: r.url.startswith("http://127.0.0.1:") or faults.append(r.url))

    def visit(address):
        page = context.new_page()
        page.goto(address)
        return page

    yield visit
    context.close()
    assert not faults
