"""Writing the data and video files of some consecutive episodes. One thread does each such run."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from epistore.core.rows import Array, Rows
from epistore.core.video import EncodedVideo
from epistore.integrations.lerobot.export.footage import copied, encoded, keyframe_steps
from epistore.integrations.lerobot.export.mp4 import Mp4File
from epistore.integrations.lerobot.export.tables import write_steps
from epistore.integrations.lerobot.meta_folder import CHUNK_FILES, file_address
from epistore.integrations.lerobot.statistics import (
    Stats,
    feature_stats,
    pixel_stats,
    sampled_pixels,
)
from epistore.integrations.lerobot.steps import ServedSteps

DATA_PATHS = {
    "2.1": "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
    "3.0": "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
}
VIDEO_PATHS = {
    "2.1": "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
    "3.0": "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
}

# Decoding every frame for its statistics would take far longer than copying it.
_STEPS_PER_SAMPLED_FRAME = 64
_MAX_STEPS_ALL_SAMPLED = 200
_POOLED_PIXELS = 2**20


@dataclass
class WrittenRun:
    """What the metadata needs to know of a run of episodes."""

    places: list[dict[str, Any]] = field(default_factory=list)
    """For each episode, the columns of the v3.0 episode table that say where it lies."""
    stats: list[dict[str, Stats]] = field(default_factory=list)
    pixels: dict[str, list[Array]] = field(default_factory=dict)
    """For each camera, this run's share of a sample of the whole dataset."""
    encoded: Counter[str] = field(default_factory=Counter)
    """For each camera, how many frames could not be copied."""


class RunWriter:
    def __init__(self, root: Path, steps: ServedSteps, version: str) -> None:
        self._root, self._steps, self._version = root, steps, version
        self._videos: dict[str, tuple[int, Mp4File]] = {}
        """Each camera's open file, which is numbered after its first episode."""
        self._written = WrittenRun()

    def write(self, number: int, episodes: range, report: Callable[[int], None]) -> WrittenRun:
        """Write a run of episodes.

        In v3.0, `number` is that of its data file. `report` is told the steps of each episode that
        is done.
        """
        try:
            for episode in episodes:
                self._episode(episode, number)
                report(len(self._steps.indices_of(episode)))
        finally:
            for _, file in self._videos.values():
                file.close()
        if self._version == "3.0":
            first, stop = self._steps.bounds[[episodes.start, episodes.stop]].tolist()
            write_steps(self._path(DATA_PATHS, number), self._steps, range(first, stop))
        return self._written

    def _episode(self, episode: int, data_file: int) -> None:
        steps, indices = self._steps, self._steps.indices_of(episode)
        place: dict[str, Any] = {f"data/{k}": v for k, v in file_address(data_file).items()}
        stats = {}
        for name in steps.tables.keys() & steps.episodes.fields.keys():
            checked_rows(steps, name, episode)
        for key, feature in steps.features.items():
            rows = checked_rows(steps, feature.name, episode) if feature.name else np.empty(0)
            if feature.dtype == "video":
                place |= self._video(key, episode, rows)
            if feature.is_camera:
                stats[key] = self._camera_stats(key, indices, rows)
            elif feature.has_statistics:
                stats[key] = feature_stats(steps, key, indices)
        if self._version == "2.1":
            write_steps(self._path(DATA_PATHS, episode), steps, indices)
        self._written.places.append(place)
        self._written.stats.append(stats)

    def _video(self, key: str, episode: int, rows: Rows) -> dict[str, Any]:
        fps, is_v3 = self._steps.fps, self._version == "3.0"
        footage = (isinstance(rows, EncodedVideo) and copied(rows, fps)) or encoded(rows, fps)
        self._written.encoded[key] += footage.encoded
        if key in self._videos and not (is_v3 and self._videos[key][1].takes(footage)):
            self._videos.pop(key)[1].close()
        if key not in self._videos:
            path, shape = self._path(VIDEO_PATHS, episode, key), self._steps.features[key].shape
            self._videos[key] = episode, Mp4File(path, footage, shape, fps)
        number, file = self._videos[key]
        first = file.frames
        file.write(footage)
        times = {"from_timestamp": first / fps, "to_timestamp": (first + len(rows)) / fps}
        return {f"videos/{key}/{k}": v for k, v in {**file_address(number), **times}.items()}

    def _camera_stats(self, key: str, indices: range, rows: Rows) -> Stats:
        chosen = np.arange(len(indices))
        if len(self._steps) > _MAX_STEPS_ALL_SAMPLED:
            if isinstance(rows, EncodedVideo) and len(keyframes := keyframe_steps(rows)):
                chosen = keyframes
            count = min(len(chosen), math.ceil(len(indices) / _STEPS_PER_SAMPLED_FRAME))
            chosen = _spread(chosen, count)
        pixels = sampled_pixels(self._steps, key, indices.start + chosen)
        if len(pixels):
            share = math.ceil(_POOLED_PIXELS * len(indices) / len(self._steps))
            self._written.pixels.setdefault(key, []).append(_spread(pixels, share))
        return pixel_stats(self._steps.features[key], pixels, len(indices))

    def _path(self, templates: dict[str, str], number: int, camera: str = "") -> Path:
        v2 = {"episode_chunk": number // CHUNK_FILES, "episode_index": number}
        template = templates[self._version]
        return self._root / template.format(video_key=camera, **v2, **file_address(number))


def checked_rows(steps: ServedSteps, name: str, episode: int) -> Rows:
    """An episode's rows, checked.

    An export has no checksums, so damage that got into it would never be found.
    """
    part, number = steps.episodes.snapshot.locate(int(steps.episodes.indices[episode]))
    part.check_episode(name, number)
    return part.episode_rows(name, number)


def _spread(values: Array, count: int) -> Array:
    """The middle ones of `count` equal stretches."""
    spread: Array = values[(2 * np.arange(count) + 1) * len(values) // (2 * count)]
    return spread
