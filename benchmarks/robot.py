"""What a Preprocessing adds to resizing, and Augment against torchvision."""

import statistics
import sys
import time
import types

import numpy as np
from PIL import Image

import epistore
from benchmarks import footage
from benchmarks.isolated import ROOT, isolated
from benchmarks.report import Section, Target
from epistore.core.machine import usable_cores

TORCHVISION = ROOT / ".venv-torchvision"
"""Where `tools/bench` puts it, without its own torch."""
CAMERAS = ["frames/top", "frames/left", "frames/right"]
SIZE, CROP, COLOR, BATCH = (224, 224), (216, 216), 0.3, 64


def in_turns(functions, seconds):
    """The median time of each. They take turns call by call, so that noise hits them all alike."""
    times, end = [], time.perf_counter() + seconds * len(functions)
    while len(times) < 4 or time.perf_counter() < end:
        times.append([])
        for function in functions:
            start = time.perf_counter()
            function()
            times[-1].append(time.perf_counter() - start)
    return [statistics.median(each) for each in zip(*times[1:], strict=True)]


def preprocessing(options):
    frames, random = footage.clip(options.footage, 480, 640)[:6], np.random.default_rng(0)
    sources = {}
    for name, width in (("two arms", 14), ("one arm", 7)):
        episode = {key: random.normal(size=(6, width)).astype("f4") for key in ("state", "actions")}
        path = options.work / f"preprocessing-{width}.zarr"
        store = epistore.ingest([episode | dict.fromkeys(CAMERAS, frames)], path, overwrite=True)
        offsets = {"frames/*": [-1, 0], "state": [-1, 0], "actions": 50}
        windows = store.windows(offsets, pad="edge", resize=SIZE).rename({"state": "joints"})
        windows = windows.map(epistore.Relative({"actions": "joints"}, range(width - 1)))
        methods = {"actions": "quantile", "joints": "quantile"}
        sources[name] = windows.map(epistore.Normalizer.fit(windows, methods))
    mixed = epistore.mix(sources, pad_to={"actions": 32, "joints": 32})
    robot = mixed.preprocessing("one arm", augment=epistore.Augment(CROP))
    step = dict(zip(CAMERAS, frames, strict=False)) | {"state": episode["state"][0]}
    chunk = np.zeros((50, 32), np.float32)

    def ours():
        robot.observe(step)
        robot.act({"actions": chunk})

    def pillow():
        for camera in CAMERAS:
            np.asarray(Image.fromarray(step[camera]).resize(SIZE, Image.Resampling.BILINEAR))

    own, peer = in_turns([ours, pillow], options.seconds)
    return Section(
        "A step on the robot",
        "Three cameras of 640x480 to 224x224, a history of two steps, and 50 relative, normalised "
        "actions in a mix of width 32. Pillow only resizes the three, from array to array.",
        [
            Target("observe and act, ms", own * 1e3),
            Target("observe and act / Pillow", own / peer, at_most=1.2),
        ],
    )


def augment(options):
    if not TORCHVISION.exists():
        return None
    file, targets = options.work / "augmented.npy", []
    count = options.scaled(BATCH)
    np.save(file, np.resize(footage.clip(options.footage, *SIZE), (count, 2, *SIZE, 3)))
    for threads in sorted({1, usable_cores()}):
        own, *peers = isolated(time_augmentations, file, threads, options.seconds)
        targets += [
            Target(f"Augment, windows/s, threads={threads}", count / own),
            Target(f"Augment / torchvision, threads={threads}", min(peers) / own, at_least=3),
        ]
    return Section(
        "Augmentation",
        f"Batches of {count} windows of two 224x224 frames on the CPU: a crop to 216x216, and "
        "brightness, contrast and saturation. torchvision's v2 RandomCrop and ColorJitter take a "
        "window at a time, as uint8, and count at the better of channels first and last.",
        targets,
    )


def time_augmentations(file, threads, seconds):
    import torch

    # Its compiled operators need the torch that it was built for, and its transforms use none.
    sys.modules["torchvision._meta_registrations"] = types.ModuleType("unused")
    sys.path.append(str(TORCHVISION))
    from torchvision.transforms import v2

    torch.set_num_threads(threads)
    frames = torch.from_numpy(np.load(file))
    ours = epistore.Augment(CROP, COLOR)
    theirs = v2.Compose([v2.RandomCrop(CROP), v2.ColorJitter(COLOR, COLOR, COLOR)])
    layouts = frames.movedim(-1, -3), frames.movedim(-1, -3).contiguous()
    peers = [lambda each=each: torch.stack([theirs(window) for window in each]) for each in layouts]
    return in_turns([lambda: ours({"frames/top": frames}), *peers], seconds)
