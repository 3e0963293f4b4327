"""The peers that keep pixels exact, each used as its own docs advise."""

import pickle

import numpy as np

from benchmarks.data import short
from benchmarks.limits import jpeg
from benchmarks.reader import LONG_EPOCH, Reader


class PerWindow(Reader):
    """A map-style dataset that opens its file in each worker and slices one window at a time."""

    modules = ("torch",)

    def __len__(self):
        return max(len(self.starts), LONG_EPOCH)

    def __getitem__(self, index):
        self.arrays = self.arrays or self.open()
        start = self.starts[index % len(self.starts)]
        return {name: self.read(array, start) for name, array in self.arrays.items()}

    def read(self, array, start):
        return array[start : start + self.window]

    def batches(self):
        self.starts, self.arrays = self.data.starts(self.window).tolist(), None
        return self.from_dataloader(self)


class Memmap(PerWindow):
    def open(self):
        import warnings

        # The collate copies each slice anyway, so a copy before it would only slow this peer.
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return {name: np.asarray(array) for name, array in self.data.arrays().items()}


class H5py(PerWindow):
    """Contiguous datasets, which read fastest."""

    stores_in = "h5py"
    modules = ("torch", "h5py")

    def write(self):
        import h5py

        self.path.mkdir()
        with h5py.File(self.path / "data.h5", "w") as file:
            for name, array in self.data.arrays().items():
                file.create_dataset(short(name), data=array)

    def open(self):
        import h5py

        return dict(h5py.File(self.path / "data.h5").items())


class Zarr(PerWindow):
    """Uncompressed, with a chunk per frame and some thousand rows per chunk of vectors."""

    stores_in = "zarr"
    modules = ("torch", "zarr")

    def write(self):
        import zarr

        group = zarr.open_group(self.path, mode="w")
        for name, array in self.data.arrays().items():
            chunks = (1 if array.ndim == 4 else 1024, *array.shape[1:])
            group.create_array(short(name), data=np.asarray(array), chunks=chunks, compressors=None)

    def open(self):
        import zarr

        return dict(zarr.open_group(self.path, mode="r").arrays())


class TorchLoad(PerWindow):
    """One file per episode, loaded for each window, in DynaMo's layout. Frames stay uint8."""

    stores_in = "dynamo"

    def write(self):
        import torch

        (self.path / "obses").mkdir(parents=True)
        actions = []
        for number, episode in enumerate(self.data.episodes()):
            actions.append(torch.from_numpy(episode.pop("actions")))
            torch.save(torch.from_numpy(*episode.values()), self.file_of(number))
        padded = torch.nn.utils.rnn.pad_sequence(actions, batch_first=True)
        for name in ("abs_actions", "states"):
            torch.save(padded, self.path / f"{name}.pth")
        (self.path / "seq_lengths.pkl").write_bytes(pickle.dumps(list(map(len, actions))))

    def file_of(self, number):
        return self.path / "obses" / f"episode_{number:03d}.pth"

    def open(self):
        import torch

        return {"observed": None, "actions": torch.load(self.path / "abs_actions.pth")}

    def read(self, array, start):
        import torch

        number = np.searchsorted(self.data.bounds, start, side="right") - 1
        episode = torch.load(self.file_of(number)) if array is None else array[number]
        return super().read(episode, start - self.data.bounds[number]).clone()


class TorchRl(Reader):
    """Memory-mapped storage and a SliceSampler with cached bounds. Workers are prefetch threads."""

    stores_in = "torchrl"
    modules = ("torchrl.data",)

    def write(self):
        import torch
        from tensordict import TensorDict

        steps = {
            short(name): torch.from_numpy(np.array(a)) for name, a in self.data.arrays().items()
        }
        lengths = torch.from_numpy(np.diff(self.data.bounds))
        steps["episode"] = torch.repeat_interleave(lengths)
        TensorDict(steps, batch_size=[int(lengths.sum())]).memmap_(self.path)

    def batches(self):
        from tensordict import TensorDict
        from torchrl.data import ReplayBuffer, SliceSampler, TensorStorage

        buffer = ReplayBuffer(
            storage=TensorStorage(TensorDict.load_memmap(self.path)),
            sampler=SliceSampler(slice_len=self.window, traj_key="episode", cache_values=True),
            batch_size=self.batch * self.window,
            prefetch=self.workers or None,
        )
        while True:
            yield buffer.sample()


class TfData(Reader):
    """RLDS shards like Language Table's. Windows are shuffled in a buffer, before decoding."""

    stores_in = "rlds"
    modules = ("tensorflow",)
    episodes_per_shard = 10

    def write(self):
        import tensorflow as tf

        self.path.mkdir()
        episodes = [self.example(tf, episode) for episode in self.data.episodes()]
        for shard, at in enumerate(range(0, len(episodes), self.episodes_per_shard)):
            name = f"language_table-train.tfrecord-{shard:05d}"
            with tf.io.TFRecordWriter(str(self.path / name)) as writer:
                for example in episodes[at : at + self.episodes_per_shard]:
                    writer.write(example)

    @staticmethod
    def example(tf, episode):
        steps = np.arange(len(episode["actions"]))
        example = tf.train.Example()
        feature = example.features.feature
        feature["episode_id"].bytes_list.value.append(b"episode")
        feature["steps/observation/rgb"].bytes_list.value.extend(map(jpeg, episode["frames/top"]))
        for key in (
            "action",
            "observation/effector_translation",
            "observation/effector_target_translation",
        ):
            feature[f"steps/{key}"].float_list.value.extend(episode["actions"].flat)
        feature["steps/reward"].float_list.value.extend(steps * 0.0)
        sentence = list(b"push the red block to the blue one".ljust(512, b"\0"))
        feature["steps/observation/instruction"].int64_list.value.extend(sentence * len(steps))
        for key, step in (("is_first", 0), ("is_last", steps[-1]), ("is_terminal", steps[-1])):
            feature[f"steps/{key}"].int64_list.value.extend((steps == step).astype(int))
        return example.SerializeToString()

    @staticmethod
    def parsed(folder):
        import tensorflow as tf

        def parse(record):
            kinds = {"steps/observation/rgb": tf.string, "steps/action": tf.float32}
            spec = {
                k: tf.io.FixedLenSequenceFeature([], t, allow_missing=True)
                for k, t in kinds.items()
            }
            found = tf.io.parse_single_example(record, spec)
            return found["steps/observation/rgb"], tf.reshape(found["steps/action"], [-1, 2])

        shards = sorted(map(str, folder.iterdir()))
        records = tf.data.TFRecordDataset(shards, num_parallel_reads=tf.data.AUTOTUNE)
        return records.map(parse, tf.data.AUTOTUNE)

    def batches(self):
        import tensorflow as tf

        def windows(files, actions):
            rows = tf.signal.frame(tf.range(tf.shape(files)[0]), self.window, 1)
            return tf.data.Dataset.from_tensor_slices(
                (tf.gather(files, rows), tf.gather(actions, rows))
            )

        def decode(files, actions):
            return tf.stack([tf.io.decode_jpeg(files[at]) for at in range(self.window)]), actions

        dataset = self.parsed(self.path).repeat().flat_map(windows).shuffle(1000)
        dataset = dataset.map(decode, tf.data.AUTOTUNE).batch(self.batch)
        return iter(dataset.prefetch(tf.data.AUTOTUNE))
