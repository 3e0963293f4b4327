"""The peers that store lossy pixels. They pin another torch, so they have their own environment."""

import numpy as np

from benchmarks.reader import Reader

_FPS = 10


class LeRobot(Reader):
    """Its defaults: AV1 video, decoded by torchcodec to float32."""

    stores_in = "lerobot"
    modules = ("lerobot.datasets.lerobot_dataset",)

    def write(self):
        from lerobot.datasets.lerobot_dataset import LeRobotDataset

        shape = tuple(self.data.fields["frames/top"][1])
        features = {
            "observation.image": {
                "dtype": "video",
                "shape": shape,
                "names": ["height", "width", "channels"],
            },
            "action": {"dtype": "float32", "shape": (2,), "names": None},
        }
        dataset = LeRobotDataset.create(
            "local/bench", _FPS, features, self.path, image_writer_threads=2
        )
        for episode in self.data.episodes():
            for frame, action in zip(episode["frames/top"], episode["actions"], strict=True):
                dataset.add_frame({"observation.image": frame, "action": action, "task": "push"})
            dataset.save_episode()
        dataset.finalize()

    def batches(self):
        from lerobot.datasets.lerobot_dataset import LeRobotDataset

        times = dict.fromkeys(
            ["observation.image", "action"], (np.arange(self.window) / _FPS).tolist()
        )
        dataset = LeRobotDataset(
            "local/bench", self.path, delta_timestamps=times, video_backend="torchcodec"
        )
        return self.from_dataloader(dataset, persistent_workers=self.workers > 0)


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
