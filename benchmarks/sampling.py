"""What relative actions, normalising and goals cost, against doing without or doing it by hand."""

import numpy as np

import epistore
from benchmarks import ours, serving
from benchmarks.data import Data
from benchmarks.reader import Reader
from benchmarks.report import Section, Target, table_of
from benchmarks.trial import Workload

DISCOUNT = 0.99
CHANCES = {"value": (0.2, 0.5, 0.3, DISCOUNT), "actor": (0, 1, 0, None)}
"""HIQL's two goals."""


class PlainMix(ours.Loader):
    def windows(self, store):
        halves = {"a": store.shard(0, 2), "b": self.store().shard(1, 2)}
        windows = {name: self.source(half) for name, half in halves.items()}
        return epistore.mix(windows, {"a": 0.3, "b": 0.7})

    def source(self, half):
        return ours.Loader.windows(self, half)


class RelativeMix(PlainMix):
    def source(self, half):
        width = half.fields["actions"].shape[-1]
        relative = epistore.Relative({"actions": "observations"}, dims=range(width - 1))
        windows = super().source(half).map(relative)
        methods = {"actions": "quantile", "observations": "quantile"}
        return windows.map(epistore.Normalizer.fit(windows, methods))


class GoalLoader(ours.Loader):
    def batches(self):
        goals = {name: epistore.Goals(*chances) for name, chances in CHANCES.items()}
        transitions = self.store().transitions(goals=goals)
        return epistore.Loader(transitions, self.batch, workers=self.workers, numpy=True).forever()


class NumpyGoals(Reader):
    """The steps of OGBench's sampler, which its package does not include, on arrays in memory."""

    def batches(self):
        arrays = {name: np.array(values) for name, values in self.data.arrays().items()}
        observations, lasts = arrays["observations"], self.data.bounds[1:] - 1
        random, count = np.random.default_rng(0), len(observations)
        while True:
            now = random.integers(count, size=self.batch)
            batch = {name: values[now] for name, values in arrays.items()}
            batch["next"] = observations[np.minimum(now + 1, count - 1)]
            goals = {n: self.goals(random, now, lasts, *each) for n, each in CHANCES.items()}
            batch |= {name: observations[steps] for name, steps in goals.items()}
            reached = (goals["value"] == now).astype(float)
            yield batch | {"masks": 1 - reached, "rewards": reached - 1}

    def goals(self, random, now, lasts, current, future, _, discount):
        last = lasts[lasts.searchsorted(now)]
        if discount is None:
            share = random.random(self.batch)
            later = np.round(np.minimum(now + 1, last) * share + last * (1 - share)).astype(int)
        else:
            later = np.minimum(now + random.geometric(1 - discount, self.batch), last)
        anywhere = random.integers(lasts[-1] + 1, size=self.batch)
        other = np.where(random.random(self.batch) < future / (1 - current), later, anywhere)
        return np.where(random.random(self.batch) < current, now, other)


def relative_mix(options):
    camera = serving.camera_workload(options).data
    episodes = (episode | {"observations": episode["actions"] / 2} for episode in camera.episodes())
    workload = Workload(Data.write(options.work / "robots", episodes), 8, 32, options.seconds)
    entries = ("a plain mix", PlainMix), ("with Relative and a normaliser", RelativeMix)
    plain, changed = workload.in_turns(*entries, rounds=options.rounds)
    return Section(
        "A mix with relative actions",
        "Two sources, each with its own statistics. Windows of 8 frames of 224x224, batch 32.",
        [Target("with Relative and a normaliser / plain", changed.rate / plain.rate, 0.9)],
        table_of([plain, changed]),
    )
