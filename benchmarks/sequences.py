"""Dreamer's batches: sequences of 64 small frames that run on across episodes."""

import epistore
from benchmarks import footage, limits, ours
from benchmarks.data import Data
from benchmarks.report import Section, Target, table_of
from benchmarks.serving import CORES, LOADER
from benchmarks.trial import Workload


class Sequences(ours.Loader):
    commits = 8

    def batches(self):
        return epistore.Loader(self.store().sequences(self.window), self.batch).forever()


def sequences(options):
    episodes = footage.episodes(footage.clip(options.footage, 64, 64), options.scaled(200), 500)
    workload = Workload(Data.write(options.work / "sequences", episodes), 64, 16, options.seconds)
    entries = ("limit: np.take", limits.Take, 1, CORES), (LOADER, Sequences)
    limit, loader = workload.in_turns(*entries, rounds=options.rounds)
    about = f"{workload.data.bounds[-1]:,} raw frames in 8 parts, batch 16."
    targets = [Target("Loader / limit", loader.rate / limit.rate, 0.9)]
    return Section("Sequences of 64 frames of 64x64", about, targets, table_of([limit, loader]))
