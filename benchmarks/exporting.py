"""Exporting a store of kept video for LeRobot."""

import importlib
import shutil

import epistore
from benchmarks import lossy_peers
from benchmarks.data import size_of, warm
from benchmarks.ingesting import decode_videos, timed
from benchmarks.isolated import isolated
from benchmarks.report import Section, Target
from benchmarks.video import Kept, video_workload


def export_kept(store, target):
    shutil.rmtree(target, ignore_errors=True)
    for untimed in ("epistore.integrations.lerobot.export.folder", "pandas"):
        importlib.import_module(untimed)
    return timed(lambda: epistore.export(store, target))


def exporting(options):
    if not options.lossy_peers:
        return None
    workload = video_workload(options)
    source, target = workload.prepare(lossy_peers.LeRobot), workload.data.folder / "exported"
    warm(source)
    decoding, _ = isolated(decode_videos, source, target)
    seconds, _ = isolated(export_kept, workload.prepare(Kept), target)
    size = size_of(target) / size_of(source)
    shutil.rmtree(target)
    targets = [
        Target("speed / that of plain PyAV decoding", decoding / seconds, 3),
        Target("size / that of the source", size),
    ]
    return Section("Export", "Kept video of 640x480, as LeRobot v3.0.", targets)
