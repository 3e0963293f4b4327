"""Video of 640x480 that LeRobot wrote: kept as it is and encoded anew, beside LeRobot itself."""

import importlib
import shutil
import time
from dataclasses import replace
from itertools import islice

import numpy as np

import epistore
from benchmarks import footage, lossy_peers
from benchmarks.data import Data, size_of, warm
from benchmarks.ingesting import decode_videos, timed
from benchmarks.isolated import isolated
from benchmarks.lossy_peers import ACTION_STEPS, episodes_of_clip
from benchmarks.reader import Reader
from benchmarks.report import Section, Target
from benchmarks.serving import CORES, LOADER, STOCK
from benchmarks.trial import Workload
from epistore.sources.registry import formats

_CAMERA = "frames/top"
_BATCH = 16
_COMPARED_EPISODES = 4


class Kept(Reader):
    """In a stock DataLoader, fully shuffled."""

    stores_in = "kept.zarr"
    modules = ("torch",)

    def write(self):
        epistore.ingest(self.data.folder / lossy_peers.LeRobot.stores_in, self.path, codec="keep")

    def windows(self):
        return epistore.open(self.path).windows({_CAMERA: self.window, "actions": ACTION_STEPS})

    def batches(self):
        return self.from_dataloader(self.windows(), persistent_workers=self.workers > 0)


class H264(Kept):
    """Encoded from the frames that LeRobot was given."""

    stores_in = "h264.zarr"

    def write(self):
        with epistore.Writer(self.path, codec="h264") as writer:
            for episode in episodes_of_clip(self.data):
                writer.add(episode)


class KeptInLoader(Kept):
    def batches(self):
        return epistore.Loader(self.windows(), self.batch, workers=self.workers).forever()


def video_workload(options, long_groups=False):
    """About 6,000 frames as a LeRobot dataset, which is written once under `options.work`.

    `workload.prepare(Kept)` gives its store. With `long_groups`, a keyframe comes every 250.
    """
    folder = options.work / ("video_long_groups" if long_groups else "video")
    if not (folder / "flat" / "about.json").exists():
        clip = footage.clip(options.footage, 480, 640)
        folder.mkdir(exist_ok=True)
        np.save(folder / "clip.npy", clip)
        count, length = (12, 490) if long_groups else (60, 100)
        numbered = footage.episodes(np.arange(len(clip)), options.scaled(count), length)
        Data.write(folder, ({"frame": e[_CAMERA], "actions": e["actions"]} for e in numbered))
    workload = Workload(Data(folder), 2, _BATCH, options.seconds)
    workload.prepare(lossy_peers.LeRobotLongGroups if long_groups else lossy_peers.LeRobotVideo)
    return workload


def video(options):
    if not options.lossy_peers:
        return None
    workload = video_workload(options)
    results, targets = [], _ingest_targets(workload) + _h264_targets(workload)
    for window in (1, 2, 8):
        # A worker's shared buffers must all have been used before the clock starts.
        each = replace(workload, window=window, seconds=options.seconds * max(1, window // 3))
        label = f"{window} a window"
        kept = each.run(f"{label}: {STOCK}, kept", Kept, CORES)
        h264 = each.run(f"{label}: {STOCK}, h264", H264, CORES)
        lerobot = each.run(f"{label}: LeRobot", lossy_peers.LeRobotVideo, CORES)
        results += [kept, h264, lerobot]
        targets += [
            Target(f"{label}: kept / LeRobot", kept.rate / lerobot.rate, 1.5),
            Target(f"{label}: h264 / LeRobot", h264.rate / lerobot.rate, 2.5),
        ]
    about = (
        f"{workload.data.bounds[-1]:,} frames, written by LeRobot 0.7.1 with its default encoding "
        f"(AV1, a keyframe every 2). Fully shuffled, batch {_BATCH}, with {ACTION_STEPS} actions."
    )
    return Section("Video of 640x480", about, targets, results)


def long_groups(options):
    if not options.lossy_peers:
        return None
    workload = video_workload(options, long_groups=True)
    kept = workload.run(f"{STOCK}, kept", Kept, CORES)
    loader = workload.run(f"{LOADER}, kept", KeptInLoader)
    lerobot = workload.run("LeRobot", lossy_peers.LeRobotLongGroups, CORES)
    targets = [*_ingest_targets(workload), Target("kept / LeRobot", kept.rate / lerobot.rate)]
    about = f"The same footage as H.264 with B-frames. Fully shuffled, 2 frames, batch {_BATCH}."
    return Section("Video with a keyframe every 250", about, targets, [kept, loader, lerobot])


def ingest_kept(source, target, workers=None, limit=None, trust_video=False):
    shutil.rmtree(target, ignore_errors=True)
    for untimed in ("pyarrow.parquet", "pandas"):
        importlib.import_module(untimed)
    formats()
    return timed(
        lambda: epistore.ingest(
            source, target, codec="keep", workers=workers, limit=limit, trust_video=trust_video
        )
    )


def _ingest_targets(workload):
    source = workload.prepare(lossy_peers.LeRobot)
    target, episodes = workload.data.folder / "ingested", len(workload.data.bounds) - 1
    warm(source)
    decoding, _ = isolated(decode_videos, source, target)
    seconds, _ = isolated(ingest_kept, source, target, None, None, True)
    whole, tenth = (
        isolated(ingest_kept, source, target, 1, limit)[1] for limit in (None, -(-episodes // 10))
    )
    shutil.rmtree(target)
    size = size_of(workload.prepare(Kept)) / size_of(source)
    return [
        Target("kept: store / source", size, at_most=1.05),
        Target(
            "kept and trusted: ingest speed / that of plain PyAV decoding", decoding / seconds, 3
        ),
        Target("kept: peak memory / that at a tenth of the episodes", whole / tenth, at_most=1.5),
    ]


def _h264_targets(workload):
    kept, h264 = workload.prepare(Kept), workload.prepare(H264)
    originals = list(islice(episodes_of_clip(workload.data), _COMPARED_EPISODES))
    start = time.process_time()
    with epistore.Writer(workload.data.folder / "timed.zarr", codec="h264") as writer:
        writer.add(originals[0])
    rate = len(originals[0][_CAMERA]) / (time.process_time() - start)
    shutil.rmtree(workload.data.folder / "timed.zarr")
    theirs, own = _psnr(kept, originals), _psnr(h264, originals)
    return [
        Target("h264: PSNR in dB", own),
        Target("h264: dB under LeRobot's encoding", theirs - own, at_most=2),
        Target("h264: size / that of LeRobot's", size_of(h264) / size_of(kept), at_most=2),
        Target("h264: frames encoded a second, on one core", rate, 30),
    ]


def _psnr(path, originals):
    store = epistore.open(path)
    errors = [
        np.square(found.astype(np.float32) - original).mean()
        for index, episode in enumerate(originals)
        for found, original in zip(store.read(index)[_CAMERA], episode[_CAMERA], strict=True)
    ]
    return 10 * np.log10(255**2 / np.mean(errors))
