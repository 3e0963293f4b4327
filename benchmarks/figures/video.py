"""The same video through LeRobot's readers, and through epistore with each codec."""

import shutil
import time
from dataclasses import replace
from functools import partial
from itertools import islice

import epistore
from benchmarks import lossy_peers
from benchmarks.data import size_of, warm
from benchmarks.figures import chart
from benchmarks.isolated import isolated
from benchmarks.lossy_peers import ACTION_STEPS, episodes_of_clip
from benchmarks.past_memory import BUFFER, epoch
from benchmarks.report import Section, Table
from benchmarks.serving import CORES
from benchmarks.trial import Trial, median_rates
from benchmarks.video import CAMERA, Kept, psnr, video_workload

_WINDOWS = 1, 2, 8
_COMPARED_EPISODES = 4


class H264(Kept):
    stores_in, codec = "h264.zarr", "h264"


class Jpeg(Kept):
    stores_in, codec = "jpeg.zarr", "jpeg"


class Default(Kept):
    stores_in, codec = "auto.zarr", "auto"


class LeRobotItems(Kept):
    """The items that `lossy_peers.LeRobotVideo` asks LeRobot for, in the same DataLoader."""

    def batches(self):
        store = epistore.open(self.path)
        steps = {"observation.images.top": self.window, "action": ACTION_STEPS}
        fps = store.attrs(0)["fps"]
        times = {key: [step / fps for step in range(count)] for key, count in steps.items()}
        dataset = epistore.lerobot_dataset(store, delta_timestamps=times, return_uint8=True)
        return self.from_dataloader(dataset, persistent_workers=True)


def _buffered(workload, reader):
    return lambda: isolated(
        epoch, workload.prepare(reader), workload.window, workload.batch, BUFFER, None, 2
    )["rate"]


_PEERS = {
    "`LeRobotDataset`": (lossy_peers.LeRobotVideo, partial(Trial, workers=[CORES])),
    "`StreamingLeRobotDataset`": (lossy_peers.LeRobotStreaming, partial(Trial, workers=[0, CORES])),
    "LeRobot on Lance": (lossy_peers.LeRobotLance, partial(Trial, workers=[CORES])),
}
_OWN = {
    "epistore `keep`, `lerobot_dataset`": (LeRobotItems, partial(Trial, workers=[CORES])),
    "epistore `keep`": (Kept, Trial),
    "epistore `keep`, shuffle buffer": (Kept, _buffered),
    "epistore `h264`": (H264, Trial),
    "epistore `h264`, shuffle buffer": (H264, _buffered),
    "epistore `jpeg`": (Jpeg, Trial),
    "epistore `auto`": (Default, Trial),
}


def video(options):
    if not options.lossy_peers:
        return None
    workload, readers = video_workload(options), _PEERS | _OWN
    # A worker's shared buffers must all have been used before the clock starts.
    workloads = [
        replace(workload, window=window, seconds=options.seconds * max(1, window // 3))
        for window in _WINDOWS
    ]
    trials = {
        (name, each.window): trial(each, reader)
        for each in workloads
        for name, (reader, trial) in readers.items()
    }
    rates = median_rates(trials, options.rounds)
    sizes = {name: size_of(workload.prepare(reader)) for name, (reader, _) in readers.items()}

    def cell(name, window):
        ratio = rates[name, window] / max(rates[peer, window] for peer in _PEERS)
        return f"{rates[name, window]:,.0f}" + (f" ({ratio:.1f}x)" if name in _OWN else "")

    head = "reader", "MB on disk", *(f"{n} frame{'s' * (n > 1)}" for n in _WINDOWS)
    rows = [(n, f"{sizes[n] / 1e6:,.0f}", *(cell(n, w) for w in _WINDOWS)) for n in readers]
    about = (
        f"Windows a second, and in brackets the ratio to the fastest of LeRobot's readers. LeRobot "
        f"{lossy_peers.LEROBOT} wrote {workload.data.bounds[-1]:,} frames of 640x480 with its "
        f"default encoding (AV1, a keyframe every 2). A window has {ACTION_STEPS} actions, and a "
        f"batch {workload.batch} windows. The streaming reader shuffles within a pool of episodes, "
        f"and the shuffle buffer within {BUFFER}. The other rows are fully shuffled."
    )
    points = {name.replace("`", ""): (sizes[name], rates[name, 2]) for name in readers}
    return Section("Video", about, table=Table(head, rows), draw=partial(chart.draw, points))


def codecs(options):
    if not options.lossy_peers:
        return None
    workload, rows = video_workload(options), []
    source, scratch = workload.prepare(lossy_peers.LeRobot), options.work / "codec.zarr"
    originals = list(islice(episodes_of_clip(workload.data), _COMPARED_EPISODES))
    for codec in ("auto", "keep", "h264", "jpeg"):
        warm(source)
        seconds, size = isolated(_ingest, source, scratch, codec), size_of(scratch)
        (stored_as,) = epistore.info(scratch)["fields"][CAMERA]["codecs"]
        name = f"`auto`, which chose `{stored_as}`" if codec == "auto" else f"`{codec}`"
        figures = size / 1e6, size / size_of(source), psnr(scratch, originals), seconds
        rows.append((name, *map(str.format, ["{:,.0f}", "{:.2f}", "{:.1f}", "{:.0f}"], figures)))
        shutil.rmtree(scratch)
    head = "`--codec`", "MB on disk", "size / source", "PSNR in dB", "seconds to ingest"
    about = (
        "One ingest of that LeRobot folder with each codec. PSNR is against the frames that "
        "LeRobot was given, so the figure of the exact codecs, `auto` and `keep`, is the source's."
    )
    return Section("Codecs", about, table=Table(head, rows))


def _ingest(source, target, codec):
    start = time.perf_counter()
    epistore.ingest(source, target, codec=codec, overwrite=True)
    return time.perf_counter() - start
