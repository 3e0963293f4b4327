"""Running `epistore view`, and a real browser on its page. The benchmark uses this too."""

import shutil
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass

from playwright.sync_api import sync_playwright

# Chromium is to talk to loopback only.
_QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost",
]
LAPTOP = {"width": 1366, "height": 768}


@contextmanager
def chromium():
    """The system's, or else the one of `playwright install chromium`."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=_QUIET)
        yield browser
        browser.close()


@dataclass
class Viewer:
    process: subprocess.Popen
    address: str


@contextmanager
def viewing(store, *options, before=(), **settings):
    """`before` is a command that runs the rest, and `settings` go to `Popen`."""
    command = [*before, sys.executable, "-m", "epistore", "view", store, *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **settings) as process:
        try:
            address = process.stdout.readline().strip()
            assert address.startswith("http://127.0.0.1:")
            yield Viewer(process, address)
        finally:
            process.terminate()
