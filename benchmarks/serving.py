"""Shuffled windows from a warm cache: epistore, the limit and the peers in turn."""

import numpy as np

import epistore
from benchmarks import footage, limits, lossy_peers, ours, peers
from benchmarks.data import Data
from benchmarks.report import Section, Target
from benchmarks.trial import Workload
from epistore.core.machine import usable_cores

CORES = usable_cores()
LOADER, STOCK = "epistore Loader", "epistore in a DataLoader"
LIMIT, MEMMAP = "limit: np.take", "np.memmap"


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


def exact_peers(workload):
    return [
        workload.run(name, reader, 0, CORES)
        for name, reader in (
            (MEMMAP, peers.Memmap),
            ("TorchRL", peers.TorchRl),
            ("h5py", peers.H5py),
            ("zarr-python", peers.Zarr),
            ("torch.load per episode", peers.TorchLoad),
        )
    ]


def best(results):
    return max(result.rate for result in results)


def variants(loader, view, mix):
    return [
        Target("through a view / whole store", view.rate / loader.rate, 0.9),
        Target("two-store mix / one store", mix.rate / loader.rate, 0.85),
    ]


VARIANTS = (f"{LOADER} (a view)", ours.View), (f"{LOADER} (a mix of two)", ours.Mix)


def frames(options):
    workload = camera_workload(options)
    entries = (LIMIT, limits.Take, CORES), (LOADER, ours.Loader), (STOCK, ours.Stock, 2)
    own = workload.in_turns(*entries, (STOCK, ours.Stock, 8), *VARIANTS, rounds=options.rounds)
    limit, loader, *stock, view, mix = own
    others = exact_peers(workload)
    if options.lossy_peers:
        others.append(workload.run("stable-worldmodel, lossy JPEG", lossy_peers.Lance, 0, CORES))
        others.append(workload.run("LeRobot, lossy AV1", lossy_peers.LeRobot, 0, CORES))
    memmap = [workload.run(f"{MEMMAP} (same DataLoader)", peers.Memmap, n) for n in (2, 8)]
    short = [
        workload.run(f"{name} (short epochs)", reader, 2)
        for name, reader in ((STOCK, ours.StockShortEpochs), (MEMMAP, peers.MemmapShortEpochs))
    ]
    targets = [
        Target("Loader / limit", loader.rate / limit.rate, 0.85),
        Target("Loader / best peer", loader.rate / best(others), 5),
    ]
    for ours_in, theirs_in, wanted in zip(stock, memmap, (0.8, 0.7), strict=True):
        label = f"DataLoader, {ours_in.workers} workers"
        targets.append(Target(f"{label} / limit", ours_in.rate / limit.rate, wanted))
        targets.append(Target(f"{label} / np.memmap in it", ours_in.rate / theirs_in.rate, 5))
    targets.append(Target("short epochs, 2 workers / limit", short[0].rate / limit.rate))
    about = (
        f"{workload.data.bounds[-1]:,} raw frames, batch 32. A short epoch is one pass over them, "
        "after which the DataLoader starts its workers anew."
    )
    targets += variants(loader, view, mix)
    return Section("8 frames of 224x224", about, targets, own + others + memmap + short)


def vectors(options):
    workload = vector_workload(options)
    entries = (
        (LIMIT, limits.Take, 1),
        ("np.take, drawing its indices", limits.TakeAndDraw, 1),
        (LOADER, ours.Loader),
        (f"{LOADER} (64 commits)", ours.ManyCommits),
    )
    # More rounds than elsewhere, since these rates vary most from one to the next.
    own = workload.in_turns(*entries, *VARIANTS, rounds=3 * options.rounds)
    limit, drawing, loader, commits, view, mix = own
    others = [workload.run(STOCK, ours.Stock, 0, CORES), *exact_peers(workload)]
    targets = [
        Target("Loader / limit", loader.rate / limit.rate),
        Target("Loader / np.take, drawing its indices", loader.rate / drawing.rate, 0.9),
        Target("DataLoader / np.take, drawing its indices", others[0].rate / drawing.rate, 0.35),
        Target("Loader / TorchRL", loader.rate / others[2].rate, 2),
        Target("64 commits / one commit", commits.rate / loader.rate, 0.5),
        *variants(loader, view, mix),
    ]
    about = f"{workload.data.bounds[-1]:,} steps, batch 256. Only epistore also makes masks."
    return Section("20 steps of 17 + 6 floats", about, targets, own + others)


def jpeg(options):
    workload = jpeg_workload(options)
    entries = ("limit: simplejpeg", limits.SimpleJpeg, CORES), (LOADER, ours.Jpeg)
    limit, loader = workload.in_turns(*entries, rounds=options.rounds)
    tf_data = workload.run("tf.data over RLDS", peers.TfData)
    targets = [
        Target("Loader / limit", loader.rate / limit.rate, 0.85),
        Target("Loader / tf.data", loader.rate / tf_data.rate),
    ]
    about = "Batch 32. tf.data shuffles within a buffer of 1,000 windows and decodes less exactly."
    return Section("4 JPEG frames of 360x640", about, targets, [limit, loader, tf_data])


def pusht(options):
    if options.pusht is None:
        return None
    store = epistore.ingest(options.pusht, options.work / "pusht.zarr")
    camera = next(name for name in store.fields if name.startswith("frames/"))
    read = (store.read(index) for index in range(options.scaled(len(store))))
    episodes = ({"frames/top": each[camera], "actions": each["actions"]} for each in read)
    workload = Workload(Data.write(options.work / "pusht", episodes), 8, 32, options.seconds)
    entries = (f'{LOADER}, codec="auto"', ours.Auto), (f'{LOADER}, codec="raw"', ours.Loader)
    auto, raw = workload.in_turns(*entries, rounds=options.rounds)
    others = exact_peers(workload)
    stored = epistore.open(workload.prepare(ours.Auto))
    pairs = enumerate(workload.data.episodes())
    exact = [np.array_equal(stored.read(i)["frames/top"], e["frames/top"]) for i, e in pairs]
    targets = [
        Target("share of episodes that are bit-exact", np.mean(exact), 1),
        Target("raw size / auto size", raw.disk / auto.disk, 5),
        Target("auto / best peer on raw data", auto.rate / best(others), 1),
    ]
    about = f"Diffusion Policy's PushT set, {store.fields[camera]}, 8 a window, batch 32."
    return Section("Real PushT frames", about, targets, [auto, raw, *others])
