"""Each file of scenarios runs in a sealed place, where its tests share one cluster.

Those files are not named `test_*`, so that nothing else collects them.
"""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import epistore
from epistore.core.errors import UsageError
from tests.on_ray import sealed
from tests.stores import make_store, npz_source


def run_sealed(name, tmp_path):
    if obstacle := sealed.obstacle():
        pytest.skip(f"Ray needs a network namespace of its own, and none can be made: {obstacle}")
    file = Path(__file__).with_name(f"{name}.py")
    command = sealed.command(file, "--quiet", "--exitfirst", f"--basetemp={tmp_path}/sealed")
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert not re.search(r"\d+ skipped", done.stdout), done.stdout


@pytest.mark.parametrize("name", ["ingesting", "datasets"])
def test_scenarios(name, tmp_path):
    run_sealed(name, tmp_path)


def test_rllib_learns_from_a_store(samples, tmp_path):
    run_sealed("cloning", tmp_path)


def test_a_missing_ray_names_its_extra(monkeypatch, tmp_path, path):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.setitem(sys.modules, "ray.data", None)
    npz_source(tmp_path / "source", [0])
    with pytest.raises(UsageError, match=r"epistore\[ray\]"):
        epistore.ingest(tmp_path / "source", path, executor="ray")
    assert not path.exists()
    with pytest.raises(UsageError, match=r"epistore\[ray\]"):
        epistore.ray_dataset(make_store(path, [2])[0])


def test_an_unknown_executor_is_refused(path):
    with pytest.raises(UsageError, match="Did you mean 'ray'"):
        epistore.ingest("source", path, executor="rays")
