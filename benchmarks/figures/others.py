"""Workloads that have a peer of their own."""

from dataclasses import replace

from benchmarks import lossy_peers, ours, peers, sampling, small_rows
from benchmarks.isolated import isolated
from benchmarks.report import Section, Table
from benchmarks.serving import CORES, camera_workload, jpeg_workload, vector_workload
from benchmarks.trial import Trial, median_rates
from benchmarks.video import Kept, video_workload


def others(options):
    def compared(what, peer, workload, own, theirs, workers=(None,)):
        trials = {"own": Trial(workload, own), "peer": Trial(workload, theirs, workers)}
        rates = median_rates(trials, options.rounds)
        return what, peer, rates["own"], rates["peer"]

    jpeg = jpeg_workload(options)
    found = [compared("4 JPEG frames of 360x640", "tf.data on RLDS", jpeg, ours.Jpeg, peers.TfData)]
    if options.lossy_peers:
        what, frames = "8 JPEG frames of 224x224", camera_workload(options)
        found.append(
            compared(what, "stable-worldmodel", frames, ours.Jpeg, lossy_peers.Lance, [0, CORES])
        )
        what = "2 frames of 640x480 H.264, a keyframe every 250"
        video, peer = video_workload(options, long_groups=True), lossy_peers.LeRobotLongGroups
        found.append(compared(what, "`LeRobotDataset`", video, Kept, peer, [CORES]))
    store = small_rows.rl_store(options)
    rates = isolated(small_rows.time_transitions, store, options.seconds)
    found += [("transitions", peer, rates["epistore"], rates[peer]) for peer in ("cpprb", "NumPy")]
    rates = isolated(small_rows.time_priorities, store, options.seconds)
    found.append(("prioritised transitions", "cpprb", rates["epistore"], rates["cpprb"]))
    what, steps = "transitions with HIQL's two goals", replace(vector_workload(options), window=1)
    found.append(compared(what, "NumPy", steps, sampling.GoalLoader, sampling.NumpyGoals))
    rows = [
        (what, peer, f"{theirs:,.0f}", f"{own:,.0f} ({own / theirs:.1f}x)")
        for what, peer, own, theirs in found
    ]
    about = (
        "Samples a second. tf.data shuffles within 1,000 windows, and decodes less exactly. "
        "Transitions have 17 + 6 floats, in batches of 256, and their peers hold them in memory "
        "and draw with replacement. Priorities are set anew for each batch."
    )
    head = "sample", "peer", "the peer's speed", "epistore"
    return Section("Other workloads", about, table=Table(head, rows, text_columns=2))
