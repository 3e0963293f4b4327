"""A store in the place of LeRobot's dataset, and its export, on the set that `video` writes."""

import importlib
import shutil
from dataclasses import replace

import epistore
from benchmarks import lossy_peers
from benchmarks.data import size_of, warm
from benchmarks.ingesting import decode_videos, timed
from benchmarks.isolated import isolated
from benchmarks.report import Section, Target
from benchmarks.video import Kept, video_workload

# What `lerobot-train` gives its DataLoader unless it is told otherwise.
_BATCH, _WORKERS = 8, 4
_RAW_EPISODES = 15


class KeptItems(Kept):
    """The items that `lossy_peers.LeRobotVideo` asks LeRobot for."""

    def batches(self):
        store = epistore.open(self.path)
        steps = {"observation.images.top": self.window, "action": lossy_peers.ACTION_STEPS}
        fps = store.attrs(0)["fps"]
        times = {key: [step / fps for step in range(count)] for key, count in steps.items()}
        dataset = epistore.lerobot_dataset(store, delta_timestamps=times, return_uint8=True)
        return self.from_dataloader(dataset, persistent_workers=True)


class RawItems(KeptItems):
    stores_in = "raw_items.zarr"

    def write(self):
        source = self.data.folder / lossy_peers.LeRobot.stores_in
        epistore.ingest(source, self.path, codec="raw", limit=_RAW_EPISODES)


def export_kept(store, target):
    shutil.rmtree(target, ignore_errors=True)
    for untimed in ("epistore.integrations.lerobot.export.folder", "pandas"):
        importlib.import_module(untimed)
    return timed(lambda: epistore.export(store, target))


def lerobot(options):
    if not options.lossy_peers:
        return None
    workload = replace(video_workload(options), window=1, batch=_BATCH)
    theirs = workload.run("LeRobotDataset", lossy_peers.LeRobotVideo, _WORKERS)
    kept = workload.run("lerobot_dataset, kept", KeptItems, _WORKERS)
    raw = workload.run(f"lerobot_dataset, raw ({_RAW_EPISODES} episodes)", RawItems, _WORKERS)

    source, target = workload.prepare(lossy_peers.LeRobot), workload.data.folder / "exported"
    warm(source)
    decoding, _ = isolated(decode_videos, source, target)
    exporting, _ = isolated(export_kept, workload.prepare(Kept), target)
    size = size_of(target) / size_of(source)
    shutil.rmtree(target)
    targets = [
        Target("kept / LeRobot", kept.rate / theirs.rate, 1.5),
        Target("raw / LeRobot", raw.rate / theirs.rate, 5),
        Target(
            "export of kept video: speed / that of plain PyAV decoding", decoding / exporting, 3
        ),
        Target("export of kept video: size / that of the source", size),
    ]
    about = (
        f"LeRobot's items of one 640x480 frame and {lossy_peers.ACTION_STEPS} actions, as its "
        f"trainer asks for them: uint8, batch {_BATCH}, {_WORKERS} persistent workers."
    )
    return Section("In the place of LeRobot's dataset", about, targets, [theirs, kept, raw])
