"""Delivery to a GPU, and how much of a real training step is spent waiting for data."""

import time
from importlib.util import find_spec
from itertools import chain, repeat
from pathlib import Path

import epistore
from benchmarks import footage
from benchmarks.data import warm
from benchmarks.isolated import isolated
from benchmarks.report import Section, Target
from epistore.core.machine import usable_cores
from examples.action_chunks import CHUNK, Act

CAMERAS = ("top", "left", "right")
_EPISODES, _STEPS = 200, 133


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


def resnet18():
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
    return nn.Sequential(*stem, *map(Block, widths, widths[1:]))


class Torchcodec:
    """The same windows from the source's files, as LeRobot reads them. Decoders are kept open."""

    def __init__(self, source, store, frames):
        self.source, self.frames, self.decoders = Path(source), frames, {}
        self.actions = epistore.open(store).windows({"actions": CHUNK})

    def __len__(self):
        return len(self.actions)

    def __getitem__(self, index):
        from torchcodec.decoders import VideoDecoder

        item = dict(self.actions[index])
        steps = [max(0, int(item["step"]) - back) for back in reversed(range(self.frames))]
        for camera in CAMERAS:
            file = self.source / f"observation.images.{camera}" / f"{item['episode']}.mp4"
            if file not in self.decoders:
                self.decoders[file] = VideoDecoder(
                    file, dimension_order="NHWC", seek_mode="approximate"
                )
            item[f"frames/{camera}"] = self.decoders[file].get_frames_at(steps).data
        return item


def batches_from(reader, source, store, batch, frames, device):
    from torch.utils.data import DataLoader

    if reader == "torchcodec":
        options = {"num_workers": usable_cores() - 1, "pin_memory": device == "cuda"}
        stock = DataLoader(
            Torchcodec(source, store, frames), batch, True, drop_last=True, **options
        )
        epochs = chain.from_iterable(repeat(stock))
        return ({k: v.to(device, non_blocking=True) for k, v in each.items()} for each in epochs)
    windows = epistore.open(store).windows({"frames/*": range(1 - frames, 1), "actions": CHUNK})
    return epistore.Loader(windows, batch, device=device, shuffle_buffer=reader).forever()


def time_lost(reader, source, store, batch, frames, seconds):
    """The step's time with a batch that is already there, and the share that loading adds."""
    import torch

    torch.backends.cudnn.benchmark = True
    policy = Act(2, width=512, layers=4, backbone=resnet18()).cuda()
    batches = batches_from(reader, source, store, batch, frames, "cuda")

    def loss_of(batch):
        cameras, actions = [batch[f"frames/{camera}"] for camera in CAMERAS], batch["actions"]
        with torch.autocast("cuda", torch.bfloat16):
            return policy.loss(cameras, actions[:, :1], actions, batch["masks/actions"])[0]

    loss_of(ready := next(batches))  # the lazy layers take their shapes
    optimizer = torch.optim.AdamW(policy.parameters(), 1e-5, fused=True)

    def step(batch):
        optimizer.zero_grad()
        loss_of(batch).backward()
        optimizer.step()

    step(ready)
    alone = seconds_per_batch(repeat(ready), step, seconds)
    return alone, 1 - alone / seconds_per_batch(batches, step, 4 * seconds)


def gpu(options):
    import torch

    if not torch.cuda.is_available():
        return None
    raw, clip = options.work / "gpu_raw.zarr", footage.clip(options.footage, 224, 224)
    epistore.ingest(
        footage.episodes(clip, options.scaled(128), 125), raw, codec="raw", overwrite=True
    )
    warm(raw)
    rates = isolated(delivery, raw, options.seconds)
    targets = [
        Target("GB/s, a bare pinned copy", rates["pinned copy"] / 1e9),
        Target("Loader / pinned copy", rates["Loader"] / rates["pinned copy"], 0.9),
        Target("resident=True / pinned copy", rates["resident"] / rates["pinned copy"]),
    ]
    shape = {"episodes": _EPISODES, "steps": _STEPS, "cameras": CAMERAS}
    data = (
        footage.lerobot_source(options, "av1", **shape),
        footage.kept_store(options, "av1", **shape),
    )
    readers = {"Loader": None, 'Loader with shuffle_buffer="8GB"': "8GB"}
    if find_spec("torchcodec"):
        readers["DataLoader with torchcodec"] = "torchcodec"
    for batch, frames in ((16, 1), (64, 2)):
        label = f"batch {batch}, {frames} a window"
        for name, reader in readers.items():
            step, lost = isolated(time_lost, reader, *data, batch, frames, options.seconds)
            goal = None if reader == "torchcodec" else 0.02
            targets.append(Target(f"{label}: share of the time lost, {name}", lost, at_most=goal))
        targets.append(Target(f"{label}: ms a training step", 1e3 * step))
    about = (
        f"{torch.cuda.get_device_name()}, {usable_cores()} cores, torch {torch.__version__}. "
        "Copies are batches of 32 windows of 8 raw frames. The training step is ACT with a "
        "ResNet-18 in bfloat16, on three 640x480 cameras of AV1. The time lost is measured against "
        "the same step on a batch that is already on the GPU."
    )
    return Section("On a GPU", about, targets)
