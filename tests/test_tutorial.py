"""The tutorial runs from top to bottom as it is written, and prints what it says.

To test an installed epistore, set EPISTORE_TUTORIAL_PYTHON to the `python` of its environment.
"""

import doctest
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import pytest

from tests import tutorial


def reader_environment():
    installed = os.environ.get("EPISTORE_TUTORIAL_PYTHON")
    programs = Path(installed or sys.executable).absolute().parent
    # No screen, so that `view` opens no browser. An installed epistore must not see the checkout.
    hidden = {"DISPLAY", "WAYLAND_DISPLAY", "BROWSER", *(["PYTHONPATH"] if installed else [])}
    inherited = {name: value for name, value in os.environ.items() if name not in hidden}
    return inherited | {"PATH": f"{programs}:{os.defpath}", "OMP_NUM_THREADS": "1"}


def run(command, **settings):
    done = subprocess.run(command, capture_output=True, text=True, **settings)
    assert done.returncode == 0, done.stderr
    return done.stdout


def view(command, **settings):
    """Fetch the page, wait for the bad episode to head the list, and press Ctrl-C."""

    def fetch(path, request=None):
        body = None if request is None else json.dumps(request).encode()
        with build_opener(ProxyHandler({})).open(address + path, body) as reply:
            return reply.read().decode()

    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **settings) as server:
        try:
            address = server.stdout.readline().strip()
            files = re.findall(r'(?:src|href)="([\w/.-]+)"', fetch(""))
            assert files
            assert all(map(fetch, files))
            in_order = json.loads(fetch("api/listing", {"sort": "episode"}))["ids"]
            assert len(in_order) == 60
            while "spike" not in json.loads(fetch("api/overview", {}))["checks"]["kinds"]:
                time.sleep(0.2)  # the checks run in the background
            assert json.loads(fetch("api/listing", {}))["ids"][0] == in_order[7]
        finally:
            server.send_signal(signal.SIGINT)
    assert server.returncode == 0
    return f"{address}\n"


@pytest.mark.timeout(900)  # it starts seven programs, which is slow on a busy machine
def test_the_tutorial_leads_to_a_policy_that_works(tmp_path):
    settings = {"cwd": tmp_path, "env": reader_environment()}
    for language, file, text in tutorial.blocks():
        if language != "console":
            (tmp_path / file).write_text(text)
            continue
        command, shown = text.removeprefix("$ ").split("\n", 1)
        if command == "python run.py":  # the page says that it needs no store
            shutil.rmtree(tmp_path / "demos.zarr")
        start = view if command.startswith("epistore view") else run
        printed = start(shlex.split(command), **settings)
        assert doctest.OutputChecker().check_output(shown or "...", printed, doctest.ELLIPSIS), (
            f"{command} printed:\n{printed}"
        )
    assert printed.endswith("reached 20 of 20 targets\n")
