"""Delivery to a GPU, and how much of a real training step is spent waiting for data."""

import time
from itertools import repeat

import numpy as np

import epistore
from benchmarks import footage
from benchmarks.data import warm
from benchmarks.isolated import isolated
from benchmarks.report import Section, Target
from epistore.core.machine import usable_cores

BATCH = 64


def seconds_per_batch(batches, step, seconds):
    import torch

    for duration in (seconds, 2 * seconds):  # the first round warms up
        torch.cuda.synchronize()
        start, count = time.perf_counter(), 0
        while time.perf_counter() - start < duration:
            step(next(batches))
            count += 1
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / count


def delivery(path, seconds):
    """Bytes per second of a bare pinned copy, and of loaders."""
    import torch

    windows = epistore.open(path).windows(8, pad=None)
    pinned = torch.from_numpy(windows[range(32)]["frames/top"]).pin_memory()
    target = pinned.cuda()
    contenders = {"pinned copy": (repeat(pinned), target.copy_)}
    for name, options in {"Loader": {}, "resident": {"resident": True}}.items():
        contenders[name] = epistore.Loader(windows, 32, device="cuda", **options).forever(), id
    return {
        name: pinned.nbytes / seconds_per_batch(batches, step, seconds)
        for name, (batches, step) in contenders.items()
    }


def resnet18(outputs):
    from torch import nn

    def conv(before, after, size, stride):
        convolution = nn.Conv2d(before, after, size, stride, size // 2, bias=False)
        return nn.Sequential(convolution, nn.BatchNorm2d(after))

    class Block(nn.Module):
        def __init__(self, before, after):
            super().__init__()
            stride = after // before
            self.path = nn.Sequential(
                conv(before, after, 3, stride), nn.ReLU(), conv(after, after, 3, 1)
            )
            self.skip = conv(before, after, 1, stride) if stride > 1 else nn.Identity()

        def forward(self, x):
            return (self.path(x) + self.skip(x)).relu()

    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    stem = conv(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, outputs)
    return nn.Sequential(*stem, *map(Block, widths, widths[1:]), *head)


def waiting(path, shuffle_buffer, seconds):
    """The step's time with a batch that is already there, and the share that loading adds."""
    import torch

    torch.backends.cudnn.benchmark = True
    model = resnet18(32).cuda().to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step(batch):
        with torch.autocast("cuda", torch.bfloat16):
            features = model(epistore.float_frames(batch["frames/top"].flatten(0, 1)))
            actions = features.reshape(BATCH, 2, 16, 2).mean(1)
            loss = torch.nn.functional.mse_loss(actions, batch["actions"])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    windows = epistore.open(path).windows({"frames/top": [-1, 0], "actions": 16}, resize=(224, 224))
    batches = epistore.Loader(
        windows, BATCH, device="cuda", shuffle_buffer=shuffle_buffer
    ).forever()
    step(ready := next(batches))
    alone = seconds_per_batch(repeat(ready), step, seconds)
    return alone, 1 - alone / seconds_per_batch(batches, step, 2 * seconds)


def stores(options):
    raw, video = options.work / "gpu_raw.zarr", options.work / "gpu_video.zarr"
    if not video.exists():
        small, large = (footage.clip(options.footage, *size) for size in ((224, 224), (480, 640)))
        epistore.ingest(footage.episodes(small, options.scaled(128), 125), raw, codec="raw")
        part = epistore.ingest(footage.episodes(large, 8, 125), f"{video}.part", codec="h264")
        epistore.merge([part] * options.scaled(64), video)
    warm(raw)
    return raw, video


def gpu(options):
    import torch

    if not torch.cuda.is_available():
        return None
    raw, video = stores(options)
    rates = isolated(delivery, raw, options.seconds)
    targets = [
        Target("GB/s, a bare pinned copy", rates["pinned copy"] / 1e9),
        Target("Loader / pinned copy", rates["Loader"] / rates["pinned copy"], 0.9),
        Target("resident=True / pinned copy", rates["resident"] / rates["pinned copy"]),
    ]
    runs = {
        "raw 224x224 frames": (raw, None),
        "640x480 h264 video, full shuffle": (video, None),
        '640x480 h264 video, shuffle_buffer="2GB"': (video, "2GB"),
    }
    results = {name: isolated(waiting, *run, options.seconds) for name, run in runs.items()}
    targets.append(Target("ms a training step", 1e3 * np.median([r[0] for r in results.values()])))
    targets += [Target(f"share spent waiting: {name}", r[1]) for name, r in results.items()]
    about = (
        f"{torch.cuda.get_device_name()}, {usable_cores()} cores, torch {torch.__version__}. "
        "Copies are batches of 32 windows of 8 raw frames. The training step is a ResNet-18 in "
        f"bfloat16 on {BATCH} windows of 2 frames at 224x224. Its waiting is measured against the "
        "same step on a batch that is already on the GPU."
    )
    return Section("On a GPU", about, targets)
