"""Recording two cameras in real time, many short episodes, and changing a label."""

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
    shutil.rmtree(folder)
    targets = [
        Target("behind real time at the last step: s", late, at_most=1 / _FPS),
        Target("99th percentile of `add`: ms", slow * 1e3, at_most=5),
        Target("ending and committing the episode: s", ending),
        Target("peak memory: MB", memory / 1e6, at_most=500),
        Target(f"{episodes} short episodes, each committed: files", files),
        Target("their disk space / their values", size),
        Target("changing a label: ms", few * 1e3),
        Target("that with ten times the frames / that", many / few, at_most=_SAME),
    ]
    about = f"Two 640x480 cameras at {_FPS} Hz are recorded as `h264` for {steps / _FPS:.0f} s."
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
