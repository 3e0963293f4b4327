"""Real signals to a real ingest."""

import signal
import subprocess
import sys
import time

import psutil
import pytest

import epistore
from tests.expected import assert_holds, files_of
from tests.processes import eventually, has_ended
from tests.stores import cli, npz_source, record_of

# An ingest in many tasks, whose workers wait at the last files until a gate opens.
SCRIPT = """
import os, sys, time
import epistore.ingesting.plan as plan
from epistore.cli.app import main
import epistore.ingesting.settings as settings

def gate(episode):
    while episode["actions"][0] >= 6 and not os.path.exists(os.environ["GATE"]):
        open(f"{os.environ['GATE']}-holds-{os.getpid()}", "w").close()
        time.sleep(0.02)
    return episode

plan.MIN_TASK_BYTES = 1
parse = settings.Settings.parse
settings.Settings.parse = lambda **options: parse(**options | {"transform": gate})
main()
"""


@pytest.mark.parametrize("how", ["kill", "ctrl-c", "terminate", "kill a worker"])
def test_an_ingest_ends_promptly_and_resumes(path, tmp_path, monkeypatch, how):
    expected = npz_source(tmp_path / "source", range(10))
    monkeypatch.setenv("GATE", str(tmp_path / "gate"))
    command = [sys.executable, "-c", SCRIPT, "ingest", tmp_path / "source", path, "--workers", "2"]
    with psutil.Popen(command, stderr=subprocess.PIPE, text=True) as ingest:
        # A worker that is still starting would answer its parent's death with a traceback.
        while len(list(tmp_path.glob("gate-holds-*"))) < 2 or not record_of(path)["parts"]:
            assert ingest.poll() is None
            time.sleep(0.02)
        children = ingest.children(recursive=True)
        workers = [child for child in children if (tmp_path / f"gate-holds-{child.pid}").exists()]
        assert len(workers) == 2
        if how == "kill a worker":
            workers[0].kill()
        else:
            signals = {"kill": signal.SIGKILL, "ctrl-c": signal.SIGINT, "terminate": signal.SIGTERM}
            ingest.send_signal(signals[how])
        errors = ingest.communicate()[1]
    assert ingest.returncode != 0
    assert "Traceback" not in errors
    assert how != "kill a worker" or "worker died" in errors
    assert eventually(lambda: all(map(has_ended, children)))

    assert "resume" in cli("info", path).stderr
    finished = {part["path"]: files_of(path / part["path"]) for part in record_of(path)["parts"]}
    (tmp_path / "gate").touch()
    assert "Resumed" in subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert_holds(epistore.open(path), expected)
    assert all(files_of(path / part) == files for part, files in finished.items())
    assert len(list(path.glob("parts/*-*"))) == len(record_of(path)["parts"])
    assert "Already done" in subprocess.run(command, capture_output=True, text=True).stdout
