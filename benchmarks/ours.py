"""epistore's readers."""

import numpy as np

import epistore
from benchmarks.limits import jpeg
from benchmarks.reader import LONG_EPOCH, Reader


class Loader(Reader):
    stores_in = "raw.zarr"
    modules = ("torch",)
    codec = "raw"
    commits = 1

    def write(self):
        every = -(-(len(self.data.bounds) - 1) // self.commits)
        with epistore.Writer(self.path, codec=self.codec) as writer:
            for count, episode in enumerate(self.episodes(), 1):
                writer.add(episode)
                if count % every == 0:
                    writer.commit()

    def episodes(self):
        return self.data.episodes()

    def store(self):
        return epistore.open(self.path)

    def windows(self, store):
        """Without padding, so that as many bytes are copied as for the peers. Masks are made."""
        return store.windows(self.window, pad=None)

    def batches(self):
        windows = self.windows(self.store())
        loader = epistore.Loader(windows, self.batch, workers=self.workers)
        return loader.forever()


class Auto(Loader):
    stores_in = "auto.zarr"
    codec = "auto"


class Jpeg(Auto):
    stores_in = "jpeg.zarr"

    def episodes(self):
        for episode in self.data.episodes():
            yield episode | {"frames/top": list(map(jpeg, episode["frames/top"]))}


class ManyCommits(Loader):
    stores_in = "commits.zarr"
    commits = 64


class View(Loader):
    def store(self):
        store = super().store()
        return store.select(np.random.default_rng(0).permutation(len(store))).split(0.1)[0]


class Mix(Loader):
    def windows(self, store):
        halves = {"a": store.shard(0, 2), "b": self.store().shard(1, 2)}
        windows = {name: Loader.windows(self, half) for name, half in halves.items()}
        return epistore.mix(windows, {"a": 0.3, "b": 0.7})


class Stock(Loader):
    def store(self):
        store = super().store()
        repeats = -(-LONG_EPOCH // store.seq_lengths.sum())
        return store.select(np.tile(np.arange(len(store)), repeats))

    def batches(self):
        return self.from_dataloader(self.windows(self.store()))


class StockShortEpochs(Stock):
    store = Loader.store
