"""Recording cameras in real time, short episodes and many environments, and changing a label."""

import shutil
import time
from pathlib import Path

import numpy as np

import epistore
from benchmarks import footage
from benchmarks.isolated import isolated, peak_memory
from benchmarks.report import Section, Target

_FPS = 30
_SECONDS = 120
_CLIP_FRAMES = 60
_ENVIRONMENTS = 1024
_EPISODE_STEPS = 200
# The same time, but for noise. Copying the frames would make it 10.
_SAME = 2


def recording(options):
    folder = options.work / "recording"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    np.save(folder / "clip.npy", footage.clip(options.footage, 480, 640)[:_CLIP_FRAMES])
    steps, episodes = options.scaled(_SECONDS * _FPS), options.scaled(300)
    late, slow, ending, memory = isolated(two_cameras, folder, steps)
    files, size = _short_episodes(folder / "short.zarr", episodes)
    few, many = (_relabel(folder, options.scaled(100) * factor) for factor in (1, 10))
    length = options.scaled(1000)
    rounds = [
        [isolated(many_environments, folder, length, as_vector) for as_vector in (True, False)]
        for _ in range(options.rounds)
    ]
    (stepped, held), (whole, _) = np.median(rounds, axis=0)
    held_for_a_quarter = isolated(many_environments, folder, length // 4 + 1, True)[1]
    shutil.rmtree(folder)
    targets = [
        Target("behind real time at the last step: s", late, at_most=1 / _FPS),
        Target("99th percentile of `add`: ms", slow * 1e3, at_most=5),
        Target("ending and committing the episode: s", ending),
        Target("peak memory: MB", memory / 1e6, at_most=500),
        Target(f"{episodes} short episodes, each committed: files", files),
        Target("their disk space / their values", size),
        Target(
            f"{_ENVIRONMENTS:,} environments: million steps/s",
            _ENVIRONMENTS * length / stepped / 1e6,
        ),
        Target("their speed / that of writing the episodes whole", whole / stepped, 0.5),
        Target("their peak memory / that at a quarter", held / held_for_a_quarter, at_most=1.5),
        Target("changing a label: ms", few * 1e3),
        Target("that with ten times the frames / that", many / few, at_most=_SAME),
    ]
    about = (
        f"Two 640x480 cameras at {_FPS} Hz are recorded as `h264` for {steps / _FPS:.0f} s. The "
        f"environments have 17 observed numbers, 6 actions and episodes of {_EPISODE_STEPS} steps."
    )
    return Section("Recording", about, targets)


def two_cameras(folder, steps):
    clip, action = np.load(Path(folder, "clip.npy")), np.zeros(14, np.float32)
    there_and_back = [*clip, *clip[::-1]]
    laps = []
    with epistore.Writer(Path(folder, "cameras.zarr"), "h264", fps=_FPS) as writer:
        with writer.episode() as episode:
            start = time.perf_counter()
            for step in range(steps):
                top, wrist = (there_and_back[(step + n) % len(there_and_back)] for n in (0, 45))
                time.sleep(max(0, start + step / _FPS - time.perf_counter()))
                before = time.perf_counter()
                episode.add({"frames/top": top, "frames/wrist": wrist, "actions": action})
                laps.append((now := time.perf_counter()) - before)
        ending = time.perf_counter() - now
    return now - start - (steps - 1) / _FPS, np.percentile(laps, 99), ending, peak_memory()


def many_environments(folder, steps, as_vector):
    """The seconds and the peak memory. The environments' episodes end at different steps."""
    rng, path = np.random.default_rng(0), Path(folder, "environments.zarr")
    shutil.rmtree(path, ignore_errors=True)
    count = _ENVIRONMENTS if as_vector else _EPISODE_STEPS
    shapes = {"observations": (count, 17), "actions": (count, 6), "rewards": (count,)}
    values = {name: rng.random(shape, np.float32) for name, shape in shapes.items()}
    values |= {"terminated": np.zeros(count, bool), "truncated": np.zeros(count, bool)}
    last_steps = np.arange(_ENVIRONMENTS) % _EPISODE_STEPS
    edges = [[0, *range(last + 1, steps, _EPISODE_STEPS), steps] for last in last_steps]
    lengths = np.concatenate([np.diff(each) for each in edges]).tolist()
    start = time.perf_counter()
    with epistore.Writer(path) as writer:
        if as_vector:
            with writer.vector(_ENVIRONMENTS, autoreset="same_step") as environments:
                for step in range(steps):
                    done = last_steps == step % _EPISODE_STEPS
                    environments.add(values, done, {"observations": values["observations"]})
        else:
            for length in lengths:
                episode = {name: rows[:length] for name, rows in values.items()}
                writer.add(episode, final={"observations": values["observations"][0]})
    return time.perf_counter() - start, peak_memory()


def _short_episodes(path, episodes):
    values = np.random.default_rng(0).random((50, 30), np.float32)
    with epistore.Writer(path) as writer:
        for _ in range(episodes):
            with writer.episode() as episode:
                for row in values:
                    episode.add(
                        {"observations": row[:22], "actions": row[22:29], "rewards": row[29]}
                    )
    entries = list(path.rglob("*"))
    on_disk = sum(512 * entry.stat().st_blocks for entry in entries)
    return sum(entry.is_file() for entry in entries), on_disk / (episodes * values.nbytes)


def _relabel(folder, length):
    """The seconds for one label, in a store of ten episodes of that length."""
    frames = np.load(folder / "clip.npy", mmap_mode="r")[:, :96, :96]
    path = folder / f"labels of {length}.zarr"
    with epistore.Writer(path, "raw") as writer:
        for _ in range(10):
            writer.add({"frames/top": frames[np.arange(length) % len(frames)]})
    laps = []
    for label in range(5):
        start = time.perf_counter()
        epistore.edit(path, attrs={3: {"task": label}})
        laps.append(time.perf_counter() - start)
    return min(laps)
