"""Video of 640x480 that LeRobot wrote, and what it costs to keep it or to encode it anew."""

import importlib
import shutil
import time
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
from benchmarks.trial import Workload
from epistore.sources.registry import formats

CAMERA = "frames/top"
_BATCH = 16
_COMPARED_EPISODES = 4


class Kept(Reader):
    """A Loader on an ingest of the LeRobot folder, fully shuffled."""

    stores_in, codec = "kept.zarr", "keep"
    modules = ("torch",)

    def write(self):
        source = self.data.folder / lossy_peers.LeRobot.stores_in
        epistore.ingest(source, self.path, codec=self.codec)

    def batches(self):
        windows = epistore.open(self.path).windows({CAMERA: self.window, "actions": ACTION_STEPS})
        return epistore.Loader(windows, self.batch, workers=self.workers).forever()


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
        Data.write(folder, ({"frame": e[CAMERA], "actions": e["actions"]} for e in numbered))
    workload = Workload(Data(folder), 2, _BATCH, options.seconds)
    workload.prepare(lossy_peers.LeRobotLongGroups if long_groups else lossy_peers.LeRobotVideo)
    return workload


def writing_video(options):
    if not options.lossy_peers:
        return None
    workload = video_workload(options)
    about = (
        f"{workload.data.bounds[-1]:,} frames of 640x480. `kept` is an ingest of what LeRobot "
        "wrote, and `h264` is encoded from the frames that LeRobot was given."
    )
    return Section("Writing video", about, _ingest_targets(workload) + _h264_targets(workload))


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
    kept, h264 = workload.prepare(Kept), workload.data.folder / "encoded.zarr"
    originals = list(islice(episodes_of_clip(workload.data), _COMPARED_EPISODES))
    start = time.process_time()
    with epistore.Writer(h264, codec="h264") as writer:
        for episode in episodes_of_clip(workload.data):
            writer.add(episode)
    rate = workload.data.bounds[-1] / (time.process_time() - start)
    theirs, own, size = psnr(kept, originals), psnr(h264, originals), size_of(h264)
    shutil.rmtree(h264)
    return [
        Target("h264: PSNR in dB", own),
        Target("h264: dB under LeRobot's encoding", theirs - own, at_most=2),
        Target("h264: size / that of LeRobot's", size / size_of(kept), at_most=2),
        Target("h264: frames encoded a second, on one core", rate, 30),
    ]


def psnr(path, originals):
    store = epistore.open(path)
    errors = [
        np.square(found.astype(np.float32) - original).mean()
        for index, episode in enumerate(originals)
        for found, original in zip(store.read(index)[CAMERA], episode[CAMERA], strict=True)
    ]
    return 10 * np.log10(255**2 / np.mean(errors))
