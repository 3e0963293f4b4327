"""A store of one episode of kept video."""

import numpy as np
import zarr

import epistore
from tests.sources.videos import write_video


def kept_store(source, path, frames, keyframe_distance):
    """The camera is "frames/camera_0"."""
    buffer = zarr.open_group(source / "replay_buffer.zarr", mode="w", zarr_format=2)
    buffer["data/action"] = np.arange(len(frames), dtype=float)
    buffer["meta/episode_ends"] = np.array([len(frames)])
    options = {"x264-params": f"keyint={keyframe_distance}:scenecut=0"}
    write_video(source / "videos/0/0.mp4", frames, **options)
    return epistore.ingest(source, path, codec="keep")
