"""The shuffle buffer, over whole epochs with its filling included."""

import os
import resource
import shutil
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from unittest import mock

import numpy as np

import epistore
from benchmarks import footage
from benchmarks.checksums import checking_from_disk
from benchmarks.data import evict, size_of
from benchmarks.isolated import isolated, peak_memory
from benchmarks.report import Section, Target
from benchmarks.serving import CORES

BUFFER = "2GB"


def epoch(path, frames, batch, shuffle_buffer, seconds=None, epochs=1):
    """Windows per second and bytes read from the disk, for some epochs or their first seconds."""
    import torch  # noqa: F401  (before the clock starts)

    memory = peak_memory()  # the shared buffers count in this process too
    blocks, start = resource.getrusage(resource.RUSAGE_SELF).ru_inblock, time.perf_counter()
    windows = epistore.open(path).windows({"frames/*": frames, "actions": 16})
    count = 0
    loader = epistore.Loader(windows, batch, shuffle_buffer=shuffle_buffer)
    for _ in range(epochs):
        last_start = time.perf_counter()
        for each in loader:
            count += len(each["step"])
            if seconds and time.perf_counter() - start > seconds:
                break
    read = 512 * (resource.getrusage(resource.RUSAGE_SELF).ru_inblock - blocks)
    return {
        "rate": count / (time.perf_counter() - start),
        "last_rate": len(windows) / (time.perf_counter() - last_start),
        "read": read,
        "gained": peak_memory() - memory,
    }


def decode_in_order(folder):
    """Frames per second when each core decodes all of the videos to RGB, front to back."""
    import av
    from av.video.reformatter import VideoReformatter

    def decode(_):
        count, reformatter = 0, VideoReformatter()
        for path in Path(folder).rglob("*.mp4"):
            with av.open(str(path)) as video:
                video.streams.video[0].codec_context.thread_count = 1
                for frame in video.decode(video=0):
                    reformatter.reformat(frame, format="rgb24", threads=1).to_ndarray()
                    count += 1
        return count

    start = time.perf_counter()
    with ThreadPoolExecutor(CORES) as pool:
        return sum(pool.map(decode, range(CORES))) / (time.perf_counter() - start)


def buffered_video(options):
    targets = []
    for label, encoding, frames, of_decoding in [
        ("AV1, 2 frames", "av1", 2, 0.75),
        ("AV1, 8 frames", "av1", 8, None),
        ("H.264 with a keyframe every 133, 2 frames", "h264", 2, 0.5),
    ]:
        source, path = (
            footage.lerobot_source(options, encoding),
            footage.kept_store(options, encoding),
        )
        ours = isolated(epoch, path, frames, 16, BUFFER, None, 2)
        in_order = isolated(decode_in_order, source)
        targets += [
            Target(f"{label}: windows/s", ours["rate"]),
            Target(f"{label}: / decoding in order", ours["rate"] / in_order, of_decoding),
            Target(f"{label}: the same, second epoch", ours["last_rate"] / in_order),
            Target(f"{label}: GB of memory gained", ours["gained"] / 1e9),
        ]
    about = (
        f'About 6,000 frames of kept 640x480 video in a Loader with `shuffle_buffer="{BUFFER}"`, '
        "batch 16. Two whole epochs, from opening the store and with the buffer empty. "
        "The first also pays for touching the buffer's memory, which is slow in a virtual machine."
    )
    return Section("Video through a shuffle buffer", about, targets)


def larger_than_memory(options):
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    wanted, path = 1.5 * memory * options.size, options.work / "large.zarr"
    if shutil.disk_usage(options.work).free < 1.1 * wanted:
        return None
    clip = footage.clip(options.footage, 224, 224)
    episodes = footage.episodes(clip, max(2, round(wanted / clip[0].nbytes / 300)), 300)
    try:
        epistore.ingest(episodes, path, codec="raw", overwrite=True)
        size = size_of(path)
        evict(path)
        buffered = isolated(epoch, path, 8, 32, BUFFER)
        # After that epoch the page cache is as full of the store as it would ever get.
        shuffled = isolated(epoch, path, 8, 32, None, 10 * options.seconds)
        checks = [
            t
            for size in (BUFFER, None)
            for t in checking_from_disk(path, size, 8 * options.seconds)
        ]
    finally:
        shutil.rmtree(path, ignore_errors=True)
    targets = [
        Target("windows/s, full shuffle", shuffled["rate"]),
        Target(f'windows/s, shuffle_buffer="{BUFFER}"', buffered["rate"]),
        Target("shuffle buffer / full shuffle", buffered["rate"] / shuffled["rate"], 3),
        Target("bytes read an epoch / bytes stored", buffered["read"] / size, at_most=1.5),
        *checks,
    ]
    about = (
        f"{size / 1e9:.0f} GB of raw 224x224 frames on {memory / 1e9:.0f} GB of memory, 8 a "
        "window, batch 32. The buffer starts with an empty page cache, and the full shuffle with a "
        "full one."
    )
    return Section("A raw store larger than memory", about, targets)


def train_on_pusht(path, seed, share):
    """The validation error in pixels, and the mean number of episodes in a batch."""
    import torch

    torch.manual_seed(seed)
    torch.set_num_threads(1)
    train, val = epistore.open(path).split(0.1)
    camera = next(name for name in train.fields if name.startswith("frames/"))
    state = next(name for name in train.fields if name.endswith("state"))
    offsets = {state: [-1, 0], "actions": 16}
    size = share and int(share * train.seq_lengths.sum() * train.fields[camera].step_bytes)
    windows = train.windows(offsets | {camera: [-1, 0]}, pad="edge")
    loader = epistore.Loader(windows, 64, seed=seed, shuffle_buffer=size)
    normalize = epistore.Normalizer.fit(train, {state: "zscore", "actions": "zscore"})
    linear, relu = torch.nn.Linear, torch.nn.ReLU()
    policy = torch.nn.Sequential(linear(10, 256), relu, linear(256, 256), relu, linear(256, 32))
    optimizer, epochs, mixed = torch.optim.AdamW(policy.parameters()), 5, []
    decay = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * len(loader))

    def predict(batch):
        return policy(torch.as_tensor(batch[state]).flatten(1)).reshape(-1, 16, 2)

    for batch in (normalize(batch) for _ in range(epochs) for batch in loader):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(predict(batch), batch["actions"]).backward()
        optimizer.step()
        decay.step()
        mixed.append(len(batch["episode"].unique()))
    held_out = val.windows(offsets, pad="edge")[:]
    actions = normalize.invert({"actions": predict(normalize(held_out)).detach().numpy()})
    error = np.linalg.norm(actions["actions"] - held_out["actions"], axis=-1).mean()
    return float(error), float(np.mean(mixed))


def train_with_seeds(path, share):
    return np.mean([train_on_pusht(path, seed, share) for seed in range(3)], axis=0).tolist()


def learning(options):
    if options.pusht is None:
        return None
    path = epistore.ingest(options.pusht, options.work / "pusht.zarr").path
    full, buffered = (isolated(train_with_seeds, path, share) for share in (None, 1 / 6))
    targets = [
        Target("validation error in pixels, full shuffle", full[0]),
        Target("validation error, buffer / full shuffle", buffered[0] / full[0], at_most=1.03),
        Target("episodes in a batch, buffer / full shuffle", buffered[1] / full[1], 0.8),
    ]
    about = (
        "An MLP predicts 16 actions from 2 states of PushT: batch 64, 5 epochs, the mean of 3 "
        "seeds. The windows also hold 2 frames, and the buffer has room for a sixth of all frames."
    )
    return Section("Learning with a shuffle buffer", about, targets)


def start_and_resume(path, is_traced):
    if is_traced:
        tracemalloc.start()
    times = [time.perf_counter()]
    store = epistore.open(path)
    times.append(time.perf_counter())
    loader = epistore.Loader(store.windows(2), 64, numpy=True, shuffle_buffer="10MB")
    next(iter(loader))
    times.append(time.perf_counter())
    state = loader.state_dict() | {"consumed": int(store.seq_lengths.sum()) // 2}
    windows = epistore.open(path).windows(2)
    loader = epistore.Loader(windows, 32, numpy=True, shuffle_buffer="10MB", rank=1, world_size=8)
    loader.load_state_dict(state)
    list(islice(loader, 1))
    times.append(time.perf_counter())
    return tracemalloc.get_traced_memory()[1] / len(store) if is_traced else np.diff(times).tolist()


def million_episodes(options):
    part, path = options.work / "tiny_frames.zarr", options.work / "million.zarr"
    if not path.exists():
        episode = {"frames/top": np.zeros((100, 2, 2, 3), np.uint8)}
        with mock.patch("epistore.format.disk.sync"):
            epistore.ingest([episode] * 10_000, part, overwrite=True)
            epistore.merge([part] * options.scaled(100), path)
    opening, first, resuming = isolated(start_and_resume, path, False)
    targets = [
        Target("seconds to open", opening, at_most=5),
        Target("seconds from there to the first batch", first, at_most=5),
        Target("seconds to save, open again, and resume on 8 ranks", resuming, at_most=5),
        Target("bytes of memory per episode, both loaders", isolated(start_and_resume, path, True)),
    ]
    about = f"{len(epistore.open(path)):,} episodes of 100 tiny frames, with a shuffle buffer."
    return Section("A million episodes", about, targets)
