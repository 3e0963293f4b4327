"""`Writer.vector`: many environments, one step at a time."""

import errno
import os
import threading
from contextlib import nullcontext

import gymnasium
import numpy as np
import psutil
import pytest
from gymnasium.vector import AutoresetMode

import epistore
from epistore import EpistoreError, Writer
from tests.expected import Expected, assert_holds
from tests.stores import python
from tests.writing.faulty_disk import FaultyDisk


class Witness(gymnasium.Wrapper):
    """Keeps what one environment really did, whatever the vector makes of it."""

    def __init__(self, name, episodes):
        super().__init__(gymnasium.make(name, max_episode_steps=12))
        self.episodes = episodes

    def reset(self, **arguments):
        self.seen, info = super().reset(**arguments)
        self.steps = []
        return self.seen, info

    def step(self, action):
        seen, reward, terminated, truncated, info = super().step(action)
        self.steps.append((self.seen, action, float(reward), terminated, truncated))
        self.seen = seen
        if terminated or truncated:
            names = "observations", "actions", "rewards", "terminated", "truncated"
            fields = dict(zip(names, map(np.array, zip(*self.steps, strict=True)), strict=True))
            self.episodes.append(Expected(fields, {"observations": seen}))
        return seen, reward, terminated, truncated, info


def play(path, name, mode, **options):
    """The episodes that ended."""
    episodes = []
    envs = gymnasium.vector.SyncVectorEnv(
        [lambda: Witness(name, episodes)] * 4, copy=False, autoreset_mode=mode
    )
    envs.action_space.seed(0)
    seen, _ = envs.reset(seed=0)
    with Writer(path) as writer, writer.vector(4, **options) as environments:
        for _ in range(60):
            step = {"observations": seen.copy(), "actions": envs.action_space.sample()}
            seen, rewards, terminated, truncated, info = envs.step(step["actions"])
            step |= {"rewards": rewards, "terminated": terminated, "truncated": truncated}
            final = {"observations": info.get("final_obs", seen)}
            environments.add(step, done=terminated | truncated, final=final)
    return episodes


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
@pytest.mark.parametrize(("name", "is_told"), [("CartPole-v1", False), ("FrozenLake-v1", True)])
@pytest.mark.parametrize("block", [1, 7])
def test_gymnasiums_episodes_are_stored_as_played(path, monkeypatch, mode, name, is_told, block):
    monkeypatch.setattr("epistore.writing.vector._BLOCK_STEPS", block)
    episodes = play(path, name, mode, autoreset=mode if is_told else None)
    store = epistore.open(path)
    assert len(episodes) > 12
    assert_holds(store.select(range(len(episodes))), episodes)
    assert all(store.attrs(i)["incomplete"] for i in range(len(episodes), len(store)))


def test_a_reset_that_cannot_be_told_from_a_step_is_asked_about(path):
    with pytest.raises(EpistoreError, match="autoreset="):
        play(path, "FrozenLake-v1", AutoresetMode.NEXT_STEP)


@pytest.mark.parametrize("final", [None, {"x": [0.5]}])
@pytest.mark.parametrize("rewards", [{}, {"rewards": [0.0]}])
def test_what_may_be_a_reset_is_never_stored_as_a_step(path, final, rewards):
    with Writer(path) as writer, writer.vector(1) as environments:
        environments.add({"x": [0.25]} | rewards, [True], final)
        is_clear = final and rewards
        with nullcontext() if is_clear else pytest.raises(EpistoreError, match="autoreset="):
            environments.add({"x": [0.5]} | rewards)
    assert epistore.open(path).seq_lengths.tolist() == [1]


def test_every_kind_of_value_with_attrs_for_each_environment(path):
    torch = pytest.importorskip("torch")
    state = torch.zeros(2, 3)
    writer = Writer(path, fps=30, ragged=["points"], names={"obs/arm": ["x", "y", "z"]})
    with writer, writer.vector(2, [{"task": "a"}, {"task": "b"}]) as environments:
        for t in range(3):
            step = {"obs": {"arm": state}, "words": [f"a{t}", f"b{t}"], "masks": [t != 1, True]}
            step["points"] = [np.ones(t), np.ones(t + 1)]
            environments.attrs[1]["step"] = t
            environments.add(step, torch.tensor([False, t == 1]), {"obs": {"arm": state + 9}})
            state += 1

    def expected(env, steps, final, **attrs):
        fields = {
            "obs/arm": np.array([[t] * 3 for t in steps], "f4"),
            "words": [f"{'ab'[env]}{t}" for t in steps],
            "points": [np.ones(t + env) for t in steps],
            "masks": np.array([t != 1 or env == 1 for t in steps]),
        }
        return Expected(fields, final, {"fps": 30, "task": "ab"[env]} | attrs)

    store = epistore.open(path)
    ended = expected(1, [0, 1], {"obs/arm": np.full(3, 10, "f4")}, step=1, incomplete=None)
    rest = [expected(0, [0, 1, 2], {}, incomplete=True), expected(1, [2], {}, step=2)]
    assert_holds(store, [ended, *rest])
    assert store.fields["obs/arm"].names == ("x", "y", "z")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([{"x": np.ones(3)}], "'x' needs a first axis of 2"),
        ([{"x": 1.0}], "'x' needs a first axis of 2"),
        ([{"x": np.ones(2, "f4")}], "float32"),
        ([{"x": np.ones(2)}, True], "one flag for each"),
        ([{"x": np.ones(2)}, [1, 0], {"x": np.ones(1)}], "final 'x' needs"),
        ([{"x": np.ones(2)}, [1, 0], {"y": np.ones(2)}], "not a field"),
    ],
)
def test_a_refused_step_leaves_the_episodes_as_they_were(path, arguments, message):
    with Writer(path) as writer, writer.vector(2) as environments:
        environments.add({"x": np.array([1.0, 2])})
        with pytest.raises(EpistoreError, match=f"step 1: .*{message}"):
            environments.add(*arguments)
        environments.add({"x": np.array([3.0, 4])}, done=[True, True])
    assert_holds(epistore.open(path), [Expected({"x": np.array([1.0, 3]) + n}) for n in (0, 1)])


def test_threads_and_open_files_do_not_grow_and_ctrl_c_keeps_every_step(path):
    threads, files = threading.active_count(), psutil.Process().num_fds()

    def interrupted():
        with Writer(path) as writer, writer.vector(1000, autoreset="same_step") as environments:
            for t in range(300):
                environments.add({"x": np.full(1000, t)}, done=np.arange(1000) == t)
            assert threading.active_count() <= threads + 1
            assert psutil.Process().num_fds() <= files + 10
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        interrupted()
    lengths = epistore.open(path).seq_lengths.tolist()
    assert lengths == [*range(1, 301), *range(299, 0, -1), *[300] * 700]


def test_a_kill_loses_only_the_last_seconds(path):
    script = """if True:
        import os, sys, time, epistore, epistore.writing.vector
        epistore.writing.vector._COMMIT_SECONDS = 0.05
        environments = epistore.Writer(sys.argv[1], append=True).vector(2)
        environments.add({"x": [1, 2]}, done=[True, False])
        while not len(epistore.open(sys.argv[1])):
            time.sleep(0.05)
        os._exit(0)
    """
    epistore.Writer(path).close()
    python(script, path)
    assert_holds(epistore.open(path), [Expected({"x": np.array([1])})])


def test_a_full_disk_is_raised_and_does_not_make_add_wait(path, monkeypatch):
    def full(disk):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def record():
        with Writer(path) as writer, writer.vector(2) as environments:
            monkeypatch.setattr("epistore.format.disk.os", FaultyDisk(full))
            for _ in range(5000):
                environments.add({"x": [1, 2]}, done=[True, True])

    with pytest.raises(EpistoreError, match="No space left"):
        record()
