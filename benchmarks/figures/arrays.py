"""Exact frames and vectors in the page cache, through epistore and the peers that keep them so."""

import epistore
from benchmarks import footage, limits, ours, peers
from benchmarks.data import Data
from benchmarks.report import Section, Table
from benchmarks.serving import CORES, camera_workload, vector_workload
from benchmarks.trial import Trial, Workload, median_rates

_NONE_OR_ALL = [0, CORES]
_PEERS = {
    "`np.memmap`": (peers.Memmap, _NONE_OR_ALL),
    "TorchRL": (peers.TorchRl, _NONE_OR_ALL),
    "h5py": (peers.H5py, _NONE_OR_ALL),
    "zarr-python": (peers.Zarr, [CORES]),
    "`torch.load` per episode": (peers.TorchLoad, [CORES]),
}
_OWN = {
    "epistore `raw`": (ours.Loader, [None]),
    "epistore `raw`, DataLoader": (ours.Stock, _NONE_OR_ALL),
    "epistore `auto`": (ours.Auto, [None]),
    "the limit: a bare copy": (limits.Take, [1, CORES]),
}


def arrays(options):
    workloads = {
        "8 frames of 224x224": camera_workload(options),
        "2 frames of 640x480": _large_frames(options),
        "8 PushT frames": options.pusht and _pusht(options),
        "20 steps of vectors": vector_workload(options),
    }
    workloads = {title: workload for title, workload in workloads.items() if workload}
    readers = _PEERS | _OWN
    trials = {
        (name, title): Trial(workload, reader, workers)
        for title, workload in workloads.items()
        for name, (reader, workers) in readers.items()
    }
    rates = median_rates(trials, options.rounds)

    def cell(name, title):
        ratio = rates[name, title] / max(rates[peer, title] for peer in _PEERS)
        return f"{rates[name, title]:,.0f}" + (f" ({ratio:.1f}x)" if name in _OWN else "")

    def shrinkage(workload):
        return f"{workload.size_of(ours.Auto) / workload.size_of(ours.Loader):.2f}"

    rows = [(name, *(cell(name, title) for title in workloads)) for name in readers]
    rows.append(("size of `auto` / `raw`", *map(shrinkage, workloads.values())))
    about = (
        "Windows a second from the page cache, and in brackets the ratio to the fastest peer. "
        f"Batches have {', '.join(str(each.batch) for each in workloads.values())} windows, in the "
        "order of the columns. PushT's frames are 96x96, and a step of vectors is 17 + 6 floats. "
        "Only epistore also makes masks."
    )
    return Section("Exact frames and vectors", about, table=Table(("reader", *workloads), rows))


def _large_frames(options):
    episodes = footage.episodes(footage.clip(options.footage, 480, 640), options.scaled(20), 50)
    return Workload(Data.write(options.work / "large_frames", episodes), 2, 16, options.seconds)


def _pusht(options):
    store = epistore.ingest(options.pusht, options.work / "pusht.zarr")
    camera = next(name for name in store.fields if name.startswith("frames/"))
    read = (store.read(index) for index in range(options.scaled(len(store))))
    episodes = ({"frames/top": each[camera], "actions": each["actions"]} for each in read)
    return Workload(Data.write(options.work / "pusht", episodes), 8, 32, options.seconds)
