"""Which rank a Loader takes itself for, and which share of a node's cores."""

import json
import socket
import subprocess
import sys

import numpy as np
import pytest

from epistore import Loader
from epistore.core import machine
from tests.stores import write


@pytest.fixture
def windows(path):
    return write(path, [{"x": np.arange(31)}]).windows(1)


def steps(loader):
    return [step for batch in loader for step in batch["step"].tolist() if step >= 0]


@pytest.mark.parametrize("batch_size", [3, 8, 128])
def test_without_a_shuffle_the_ranks_serve_every_window(windows, batch_size):
    ranks = [Loader(windows, batch_size, False, rank=r, world_size=4, numpy=True) for r in range(4)]
    assert sorted(step for rank in ranks for step in steps(rank)) == list(range(31))
    assert len({len(list(rank)) for rank in ranks}) == 1


def test_torchruns_variables_give_the_rank_unless_it_is_given(windows, monkeypatch):
    expected = steps(Loader(windows, 4, rank=1, world_size=2, numpy=True))
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert steps(Loader(windows, 4, numpy=True)) == expected
    assert len(steps(Loader(windows, 4, world_size=1, numpy=True))) == 31


def test_only_several_tasks_of_a_bare_srun_get_a_note(windows, monkeypatch, caplog):
    monkeypatch.setenv("SLURM_NTASKS", "7")  # as in a batch script, which is one task
    steps(Loader(windows, 4, numpy=True))
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "7")
    steps(Loader(windows, 4, rank=0, world_size=7, numpy=True))
    assert not caplog.text
    assert len(steps(Loader(windows, 4, numpy=True))) == 31
    assert caplog.text.count("srun started 7 tasks") == 1


def test_an_initialised_jax_gives_the_rank(windows, path):
    script = """if True:
        import sys, jax, epistore
        address, rank = sys.argv[2], int(sys.argv[3])
        loader = epistore.Loader(epistore.open(sys.argv[1]).windows(1), 4, numpy=True)
        alone = {"coordinator_bind_address": address, "cluster_detection_method": "deactivate"}
        jax.distributed.initialize(address, 2, rank, **alone)
        print([step for batch in loader for step in batch["step"].tolist()])
    """
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    commands = [[sys.executable, "-c", script, path, address, rank] for rank in "01"]
    ranks = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for command in commands]
    found = [json.loads(rank.communicate()[0].splitlines()[-1]) for rank in ranks]
    assert found == [steps(Loader(windows, 4, rank=r, world_size=2, numpy=True)) for r in (0, 1)]


SRUN = {"SLURM_STEP_TASKS_PER_NODE": "2(x2),4", "SLURM_NODEID": "2", "SLURM_CPUS_ON_NODE": "48"}


@pytest.mark.parametrize(
    ("allowed", "variables", "cgroup", "files", "expected"),
    [
        (64, {}, "0::/", {"cpu.max": "max 100000"}, 64),
        (64, {"LOCAL_WORLD_SIZE": "8"}, "0::/", {}, 8),
        (48, SRUN, "0::/", {}, 12),
        (12, SRUN, "0::/", {}, 12),
        (48, SRUN | {"LOCAL_WORLD_SIZE": "4"}, "0::/", {}, 12),
        (48, {"SLURM_TASKS_PER_NODE": "48"}, "0::/", {}, 48),
        (64, {}, "0::/job/step", {"job/cpu.max": "550000 100000", "job/step/cpu.max": "max 1"}, 6),
        (
            64,
            {"LOCAL_WORLD_SIZE": "2"},
            "5:memory:/a\n4:cpu,cpuacct:/docker/abc",
            {"cpu,cpuacct/cpu.cfs_quota_us": "800000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            4,
        ),
        (3, {}, "1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 3),
        (2, {"LOCAL_WORLD_SIZE": "8"}, "0::/", {}, 1),
    ],
)
def test_a_rank_gets_its_share_of_the_cores(
    tmp_path, monkeypatch, allowed, variables, cgroup, files, expected
):
    for name, text in {"own": cgroup, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(machine, "CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(allowed)), raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert machine.cores_of_this_rank() == expected
