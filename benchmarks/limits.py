"""What no loader can beat: the bare copy or decode, with the indices known in advance."""

import itertools
import queue
import threading

import numpy as np
import simplejpeg

from benchmarks.reader import Reader
from epistore.loading.buffers import aligned_bytes


class Limit(Reader):
    def rows(self):
        starts = np.random.default_rng().choice(self.data.starts(self.window), (2000, self.batch))
        return itertools.cycle(starts[..., None] + np.arange(self.window))

    def batches(self):
        if self.workers == 1:
            yield from self.work()
        done = queue.SimpleQueue()
        for _ in range(self.workers):
            threading.Thread(target=lambda: any(map(done.put, self.work())), daemon=True).start()
        while True:
            yield done.get()


class Take(Limit):
    """`np.take` from a map into reused buffers."""

    def work(self):
        arrays = [np.asarray(array) for array in self.data.arrays().values()]
        outs = [buffer((self.batch, self.window, *a.shape[1:]), a.dtype) for a in arrays]
        for rows in self.rows():
            for array, out in zip(arrays, outs, strict=True):
                array.take(rows, axis=0, out=out, mode="clip")
            yield outs


class TakeAndDraw(Take):
    """`np.take` that also draws each batch's indices while it is timed, as any loader must."""

    def rows(self):
        random, starts = np.random.default_rng(), self.data.starts(self.window)
        offsets = np.arange(self.window)
        while True:
            yield starts[random.integers(len(starts), size=self.batch)][:, None] + offsets


class SimpleJpeg(Limit):
    """simplejpeg from memory into a reused buffer."""

    stores_in = "jpegs"

    def write(self):
        self.path.mkdir()
        for row, frame in enumerate(self.data.arrays()["frames/top"]):
            (self.path / f"{row}.jpg").write_bytes(jpeg(frame))

    def work(self):
        files = [(self.path / f"{row}.jpg").read_bytes() for row in range(self.data.bounds[-1])]
        out = buffer((self.batch * self.window, *self.data.fields["frames/top"][1]), np.uint8)
        for rows in self.rows():
            for row, frame in zip(rows.flat, out, strict=True):
                simplejpeg.decode_jpeg(files[row], buffer=frame)
            yield out


def buffer(shape, dtype):
    """Aligned as the Loader's are: a plain `np.empty` would make the limit easier to reach."""
    return aligned_bytes(np.prod(shape) * np.dtype(dtype).itemsize).view(dtype).reshape(shape)


def jpeg(frame):
    """At TensorFlow's default settings, as the frames of RLDS datasets are."""
    return simplejpeg.encode_jpeg(np.ascontiguousarray(frame), 95, colorsubsampling="420")
