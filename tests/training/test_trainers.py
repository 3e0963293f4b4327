"""A Loader that was made before the process group, under real trainers on two ranks."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import epistore
from tests.stores import write

# How many batches each rank had taken when a checkpoint was saved. An epoch has four.
CHECKPOINTS = {
    "lightning": {"whole": 0, "step=6": 6, "step=8": 8, "epoch=1": 8},
    "accelerate": {"whole": 0, "step=6": 6},
}


def run_two_ranks(trainer, folder):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
    shared |= {"WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2, "GROUP_RANK": 0, "HF_HUB_OFFLINE": 1}
    command = [sys.executable, Path(__file__).with_name("trainers.py"), trainer, folder]
    ranks = []
    try:
        for rank in range(2):
            own = shared | {"RANK": rank, "LOCAL_RANK": rank}
            environment = os.environ | {key: str(value) for key, value in own.items()}
            with (folder / f"{rank}.log").open("w") as log:
                ranks.append(subprocess.Popen(command, env=environment, stderr=log))
        for rank, process in enumerate(ranks):
            assert process.wait() == 0, (folder / f"{rank}.log").read_text()
    finally:
        for process in ranks:
            process.kill()


@pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface")
@pytest.mark.parametrize("trainer", CHECKPOINTS)
def test_ranks_share_each_epoch_and_a_resumed_run_goes_on_exactly(tmp_path, trainer):
    windows = write(tmp_path / "store", [{"x": np.arange(24)}]).windows(1)
    run_two_ranks(trainer, tmp_path)
    for rank in range(2):
        alone = epistore.Loader(windows, 3, seed=1, rank=rank, world_size=2)
        expected = [(epoch, batch["step"].tolist()) for epoch in range(3) for batch in alone]
        for run, done in CHECKPOINTS[trainer].items():
            seen = json.loads((tmp_path / f"{run}.{rank}.json").read_text())
            found = [(int(epoch), batch) for epoch, batches in seen.items() for batch in batches]
            assert found == expected[done:], run
