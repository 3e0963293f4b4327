"""Shuffled windows from a warm cache: epistore against the limit."""

import numpy as np

from benchmarks import footage, limits, ours
from benchmarks.data import Data
from benchmarks.report import Section, Target, table_of
from benchmarks.trial import Workload
from epistore.core.machine import usable_cores

CORES = usable_cores()
LOADER, STOCK = "epistore Loader", "epistore in a DataLoader"
LIMIT = "limit: np.take"


def camera_workload(options):
    clip = footage.clip(options.footage, 224, 224)
    data = Data.write(options.work / "camera", footage.episodes(clip, options.scaled(64), 125))
    return Workload(data, 8, 32, options.seconds)


def jpeg_workload(options):
    clip = footage.clip(options.footage, 360, 640)
    data = Data.write(options.work / "jpeg", footage.episodes(clip, options.scaled(40), 40))
    return Workload(data, 4, 32, options.seconds)


def vector_workload(options):
    random = np.random.default_rng(0)
    episodes = (
        {
            "observations": random.standard_normal((1000, 17), np.float32),
            "actions": random.standard_normal((1000, 6), np.float32),
        }
        for _ in range(options.scaled(1000))
    )
    return Workload(Data.write(options.work / "vectors", episodes), 20, 256, options.seconds)


_VARIANTS = (f"{LOADER} (a view)", ours.View), (f"{LOADER} (a mix of two)", ours.Mix)


def _variant_targets(loader, view, mix):
    return [
        Target("through a view / whole store", view.rate / loader.rate, 0.9),
        Target("two-store mix / one store", mix.rate / loader.rate, 0.85),
    ]


def frames(options):
    workload = camera_workload(options)
    entries = (
        (LIMIT, limits.Take, CORES),
        (LOADER, ours.Loader),
        (STOCK, ours.Stock, 2),
        (STOCK, ours.Stock, 8),
        (f"{STOCK} (short epochs)", ours.StockShortEpochs, 2),
    )
    results = workload.in_turns(*entries, *_VARIANTS, rounds=options.rounds)
    limit, loader, two, eight, short, view, mix = results
    targets = [
        Target("Loader / limit", loader.rate / limit.rate, 0.85),
        Target("DataLoader, 2 workers / limit", two.rate / limit.rate, 0.8),
        Target("DataLoader, 8 workers / limit", eight.rate / limit.rate, 0.7),
        Target("short epochs, 2 workers / limit", short.rate / limit.rate),
        *_variant_targets(loader, view, mix),
    ]
    about = (
        f"{workload.data.bounds[-1]:,} raw frames, batch 32. A short epoch is one pass over them, "
        "after which the DataLoader starts its workers anew."
    )
    return Section("8 frames of 224x224", about, targets, table_of(results))


def vectors(options):
    workload = vector_workload(options)
    entries = (
        ("np.take, drawing its indices", limits.TakeAndDraw, 1),
        (LOADER, ours.Loader),
        (f"{LOADER} (64 commits)", ours.ManyCommits),
        (STOCK, ours.Stock, 0),
    )
    # More rounds than elsewhere, since these rates vary most from one to the next.
    results = workload.in_turns(*entries, *_VARIANTS, rounds=3 * options.rounds)
    drawing, loader, commits, stock, view, mix = results
    targets = [
        Target("Loader / np.take, drawing its indices", loader.rate / drawing.rate, 0.9),
        Target("DataLoader / np.take, drawing its indices", stock.rate / drawing.rate, 0.35),
        Target("64 commits / one commit", commits.rate / loader.rate, 0.5),
        *_variant_targets(loader, view, mix),
    ]
    about = f"{workload.data.bounds[-1]:,} steps, batch 256. Only epistore also makes masks."
    return Section("20 steps of 17 + 6 floats", about, targets, table_of(results))


def jpeg(options):
    entries = ("limit: simplejpeg", limits.SimpleJpeg, CORES), (LOADER, ours.Jpeg)
    limit, loader = results = jpeg_workload(options).in_turns(*entries, rounds=options.rounds)
    targets = [Target("Loader / limit", loader.rate / limit.rate, 0.85)]
    return Section("4 JPEG frames of 360x640", "Batch 32.", targets, table_of(results))
