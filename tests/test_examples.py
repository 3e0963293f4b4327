"""The scripts in `examples` run as they stand."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import epistore
from epistore.demo.pushing import write_dataset

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    def with_gripper(episode):
        return {**episode, "actions": np.pad(episode["actions"], [(0, 0), (0, 1)])}

    folder = tmp_path_factory.mktemp("examples")
    write_dataset(folder / "pusht_dataset", episodes=12)
    for name, transform in {"plain": None, "rl": for_rl, "wider": with_gripper}.items():
        epistore.ingest(folder / "pusht_dataset", folder / f"{name}.zarr", transform=transform)
    return folder


def for_rl(episode):
    moves = (episode["actions"] - episode["states"][:, :2]) / 9
    rewards = -np.abs(episode["states"][:, 2:4] - 256).sum(axis=1)
    return {"observations": episode["states"], "actions": moves, "rewards": rewards}


def run(folder, *arguments):
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize(
    ("script", "stores"),
    [
        ("diffusion_policy", ["plain.zarr"]),
        ("action_chunks", ["plain.zarr"]),
        ("world_model", ["pendulums.zarr"]),
        ("decision_transformer", ["rl.zarr"]),
    ],
)
def test_an_example_learns(folder, script, stores):
    assert_learns(folder, script, stores)


def test_the_mix_of_three_real_robots_learns(tmp_path, samples):
    robots = ["v21_agilex", "v30_cosmos_bridge", "v30_cosmos_fractal"]
    for name in robots:
        epistore.ingest(samples / "lerobot" / name, tmp_path / name, resize=(120, 160), workers=0)
    assert_learns(tmp_path, "robot_mix", robots)


def test_act_learns_from_the_kept_video_of_a_real_robot(tmp_path, samples):
    epistore.ingest(samples / "lerobot/v21_agilex", tmp_path / "robot", codec="keep", workers=0)
    assert_learns(tmp_path, "action_chunks", ["robot"])


def test_goal_reaching_learns_in_a_real_maze(tmp_path, samples):
    options = {"ends": "none", "max_steps": 1000}
    epistore.ingest(samples / "d4rl/maze2d_umaze", tmp_path / "maze", options=options, workers=0)
    assert_learns(tmp_path, "goal_reaching", ["maze"])


def assert_learns(folder, script, stores):
    printed = run(folder, ROOT / "examples" / f"{script}.py", *stores, 100)
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", printed)]
    assert len(losses) == 100
    assert np.mean(losses[-10:]) < 0.7 * np.mean(losses[:10])
