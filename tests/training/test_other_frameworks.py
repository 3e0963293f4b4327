import json
import os
import socket
import subprocess
import sys

import numpy as np

import epistore
from tests.expected import Expected, assert_same
from tests.stores import episode, write

JOB = """
import json, os, sys
import torch, torch.distributed as distributed
import epistore

path, folder, batch_size = sys.argv[1:]
distributed.init_process_group("gloo")
loader = epistore.Loader(epistore.open(path).windows(1), int(batch_size), workers=2)
checkpoint = {"seen": []}
if resumed := os.path.exists(f"{folder}/checkpoint.json"):
    checkpoint = json.load(open(f"{folder}/checkpoint.json"))
    loader.load_state_dict(checkpoint["loader"])
for number, batch in enumerate(loader):
    gathered = [torch.empty_like(batch["x"]) for _ in range(distributed.get_world_size())]
    distributed.all_gather(gathered, batch["x"])
    checkpoint["seen"] += torch.cat(gathered).flatten().tolist()
    if distributed.get_rank() == 0:
        with open(f"{folder}/checkpoint.json", "w") as file:
            json.dump(checkpoint | {"loader": loader.state_dict()}, file)
    distributed.barrier()
    if number == 4 and not resumed:
        os.kill(os.getpid(), 9)
"""


def test_a_killed_two_process_job_resumes_on_one_and_sees_every_window_once(path, tmp_path):
    store = write(path, [{"x": rows} for rows in np.split(np.arange(211), [5, 60, 61])])
    (tmp_path / "job.py").write_text(JOB)

    def torchrun(processes, batch_size):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={processes}"]
        command += ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={port}"]
        command += [tmp_path / "job.py", path, tmp_path, str(batch_size)]
        loopback = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
        done = subprocess.run(command, env=os.environ | loopback, capture_output=True, text=True)
        assert (tmp_path / "checkpoint.json").exists(), done.stderr
        return done.returncode, json.loads((tmp_path / "checkpoint.json").read_text())["seen"]

    status, seen = torchrun(2, batch_size=8)
    assert status != 0
    assert len(seen) == 80
    status, seen = torchrun(1, batch_size=5)
    assert status == 0
    assert sorted(seen) == list(range(211))
    assert seen == next(iter(epistore.Loader(store.windows(1), 211)))["x"].flatten().tolist()


def test_tf_dataset_has_a_full_spec_and_the_loaders_batches(path):
    import tensorflow as tf

    episodes = [Expected(episode(n, 25, 48), attrs={"task": f"tâche {n}"}) for n in range(2)]
    windows = write(path, episodes).windows(4, attrs="task")
    dataset = epistore.tf_dataset(windows, 8, seed=1)
    assert dataset.element_spec["frames/top"] == tf.TensorSpec((None, 4, 48, 48, 3), tf.uint8)
    assert dataset.element_spec["task"] == tf.TensorSpec((None,), tf.string)
    exact = epistore.tf_dataset(windows, 8, drop_last=True)
    assert exact.element_spec["masks/actions"] == tf.TensorSpec((8, 4), tf.bool)
    loader = epistore.Loader(windows, 8, seed=1, numpy=True)
    for found, expected in zip([*dataset, *dataset], [*loader, *loader], strict=True):
        assert [task.decode() for task in found.pop("task").numpy()] == list(expected["task"])
        for key, values in found.items():
            assert_same(values.numpy(), expected[key])
