"""The peers that store lossy pixels. They pin another torch, so they have their own environment."""

import os

import numpy as np

from benchmarks.reader import Reader

LEROBOT = "0.7.1"
ACTION_STEPS = 16
_FPS = 30
_REPOSITORY, _CAMERA = "local/bench", "observation.images.top"


def episodes_of_clip(data):
    """For data too large to keep as flat frames: each step holds its frame's number in a clip."""
    clip = np.load(data.folder / "clip.npy", mmap_mode="r")
    for episode in data.episodes():
        yield {"frames/top": clip[episode["frame"]], "actions": episode["actions"]}


class LeRobot(Reader):
    """Its default encoding, AV1 with a keyframe every 2, decoded by torchcodec.

    It returns uint8, as its own trainer asks it to, which is faster than its default of float32.
    """

    stores_in = "lerobot"
    modules = ("lerobot.datasets.lerobot_dataset",)
    encoding = ()
    context = None

    def episodes(self):
        return self.data.episodes()

    def action_steps(self):
        return self.window

    def write(self):
        from lerobot.configs import RGBEncoderConfig
        from lerobot.datasets.lerobot_dataset import LeRobotDataset

        shape = next(self.episodes())["frames/top"].shape[1:]
        features = {
            _CAMERA: {"dtype": "video", "shape": shape, "names": ["height", "width", "channels"]},
            "action": {"dtype": "float32", "shape": (2,), "names": None},
        }
        dataset = LeRobotDataset.create(
            _REPOSITORY,
            _FPS,
            features,
            self.path,
            rgb_encoder=RGBEncoderConfig(**dict(self.encoding)),
            streaming_encoding=True,  # the same encoder, without a PNG file for each frame first
            encoder_drop_on_full=False,
        )
        for episode in self.episodes():
            for frame, action in zip(episode["frames/top"], episode["actions"], strict=True):
                dataset.add_frame({_CAMERA: frame, "action": action, "task": "push"})
            dataset.save_episode()
        dataset.finalize()

    def settings(self):
        steps = {_CAMERA: self.window, "action": self.action_steps()}
        times = {name: (np.arange(count) / _FPS).tolist() for name, count in steps.items()}
        return {"delta_timestamps": times, "video_backend": "torchcodec", "return_uint8": True}

    def batches(self):
        from lerobot.datasets.lerobot_dataset import LeRobotDataset

        dataset = LeRobotDataset(_REPOSITORY, self.path, **self.settings())
        workers = {"persistent_workers": True, "multiprocessing_context": self.context}
        return self.from_dataloader(dataset, **(workers if self.workers else {}))


class LeRobotVideo(LeRobot):
    """For the benchmarks of video."""

    def episodes(self):
        return episodes_of_clip(self.data)

    def action_steps(self):
        return ACTION_STEPS


class LeRobotStreaming(LeRobotVideo):
    """The reader of `lerobot-train --dataset.streaming=true`, here on local files."""

    modules = ()  # LeRobot reads HF_LEROBOT_HOME as it is imported

    def batches(self):
        os.environ["HF_LEROBOT_HOME"] = str(self.data.folder / "lerobot_home")  # for its index
        from lerobot.datasets import StreamingLeRobotDataset
        from torch.utils.data import DataLoader

        shards = max(1, self.workers)
        dataset = StreamingLeRobotDataset(
            _REPOSITORY, self.path, repeat=True, max_num_shards=shards, **self.settings()
        )
        return iter(DataLoader(dataset, self.batch, num_workers=self.workers))


class LeRobotLongGroups(LeRobotVideo):
    """H.264 with B-frames and a keyframe every 250, as FFmpeg writes it unless told otherwise."""

    encoding = (("vcodec", "h264"), ("g", 250), ("crf", 23), ("preset", "veryfast"))


class LeRobotLance(LeRobotVideo):
    """LeRobot's Lance back end, converted from the dataset that `LeRobotVideo` wrote."""

    stores_in = "lerobot_lance"
    context = "forkserver"  # Lance does not survive a fork

    def write(self):
        from lerobot_lancedb.convert import convert

        convert(self.path, root=self.data.folder / LeRobot.stores_in)


class Lance(Reader):
    """stable-worldmodel's default format: a JPEG per frame in a Lance table."""

    stores_in = "swm"
    modules = ("stable_worldmodel.data.formats.lance",)

    def write(self):
        from stable_worldmodel.data.formats.lance import LanceWriter

        self.path.mkdir()
        with LanceWriter(self.path / "data.lance") as writer:
            writer.write_episodes(
                {"pixels": list(episode["frames/top"]), "action": list(episode["actions"])}
                for episode in self.data.episodes()
            )

    def batches(self):
        from stable_worldmodel.data.formats.lance import LanceDataset

        dataset = LanceDataset(
            self.path / "data.lance", num_steps=self.window, keys_to_cache=["action"]
        )
        return self.from_dataloader(dataset, persistent_workers=self.workers > 0)
