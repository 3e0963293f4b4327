"""Speed against size on disk, for each codec and each peer, on the same video."""

import math

import numpy as np

import epistore
from benchmarks import lossy_peers, peers, video
from benchmarks.data import size_of
from benchmarks.isolated import isolated
from benchmarks.lossy_peers import episodes_of_clip
from benchmarks.past_memory import BUFFER, epoch
from benchmarks.report import Section
from benchmarks.serving import CORES
from benchmarks.trial import Result

TITLE = "Speed against size"


class Raw(video.KeptInLoader):
    stores_in, codec = "raw.zarr", "raw"

    def write(self):
        epistore.ingest(episodes_of_clip(self.data), self.path, codec=self.codec)


class Jpeg(Raw):
    stores_in, codec = "jpeg.zarr", "jpeg"


class H264(video.H264, video.KeptInLoader):
    pass


class Memmap(peers.Memmap):
    stores_in = "memmap"

    def write(self):
        self.path.mkdir()
        with (self.path / "frames").open("wb") as file:
            file.writelines(episode["frames/top"].data for episode in episodes_of_clip(self.data))

    def open(self):
        frames = np.memmap(self.path / "frames", np.uint8, "r").reshape(-1, 480, 640, 3)
        return {"frames/top": np.asarray(frames), "actions": super().open()["actions"]}


def codecs(options):
    if not options.lossy_peers:
        return None
    workload = video.video_workload(options)
    readers = {"raw": Raw, "jpeg": Jpeg, "h264": H264, "keep": video.KeptInLoader}
    results = [workload.run(f"epistore {name}", reader) for name, reader in readers.items()]
    for name in ("h264", "keep"):
        path = workload.prepare(readers[name])
        found = isolated(epoch, path, workload.window, workload.batch, BUFFER, None, 2)
        label = f"epistore {name}, shuffle buffer"
        results.append(Result(label, None, found["rate"], None, None, None, size_of(path)))
    results += [
        workload.run("LeRobot", lossy_peers.LeRobotVideo, 0, CORES),
        workload.run("LeRobot, Lance", lossy_peers.LeRobotLance, CORES),
        workload.run("np.memmap", Memmap, 0, CORES),
    ]
    about = (
        f"{workload.data.bounds[-1]:,} frames of 640x480, 2 a window, batch {workload.batch}, "
        f"shuffled. The shuffle buffer is {BUFFER}, and is timed over two whole epochs."
    )
    return Section(TITLE, about, [], results)


def draw(path, section):
    from matplotlib.figure import Figure
    from matplotlib.ticker import FuncFormatter, LogLocator

    figure = Figure(figsize=(9, 4.6), layout="constrained")
    axes = figure.subplots()
    # Points of about the same size share a column, and its labels are stacked from the top down.
    lowest_label, line_spacing = {}, 1.18  # a factor, since the axis is logarithmic
    for result in sorted(section.results, key=lambda result: -result.rate):
        colour = "#1f6feb" if "epistore" in result.name else "#6e7781"
        size, is_right = result.disk / 1e6, result.disk > 1e9
        column = round(2 * math.log10(size) - 0.25)  # two columns for each power of ten
        lowest_label[column] = min(result.rate, lowest_label.get(column, math.inf) / line_spacing)
        axes.scatter(size, result.rate, 60, colour)
        axes.text(
            size / 1.1 if is_right else size * 1.1,
            lowest_label[column],
            f"{result.name}: {result.rate:,.0f}",
            ha="right" if is_right else "left",
            va="center",
            color=colour,
        )
    axes.set(xscale="log", yscale="log", xlabel="MB on disk", ylabel="shuffled windows per second")
    axes.set_title("The same 640x480 footage, two frames a window", loc="left")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.0f}"))
        axis.set_minor_formatter(FuncFormatter(lambda value, _: ""))
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
