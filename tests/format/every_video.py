"""How the frozen store in `format2.zarr` was made. Neither may ever change."""

from contextlib import closing
from pathlib import Path

import numpy as np

import epistore
from epistore.io.file import File
from epistore.sources.containers.video import Video
from tests.sources.videos import write_video

FROZEN = Path(__file__).with_name("format2.zarr")
ENCODINGS = {
    "h264": {"x264-params": "keyint=4:bframes=2:b-adapt=0:scenecut=0:open-gop=1:qp=10"},
    "hevc": {"codec": "libx265", "x265-params": "keyint=4:log-level=none:info=0:qp=10"},
    "av1": {"codec": "libsvtav1", "g": "2", "crf": "10"},
    "vp9": {"codec": "libvpx-vp9", "g": "4", "crf": "10"},
    "mpeg4": {"codec": "mpeg4", "g": "4", "bf": "2"},
}
POSITIONS = [2, 3, 3, 5, 6]
"""Of each episode's steps in its video: a start between keyframes, a repeat and a gap."""


def frames(number):
    """Flat greys, 20 levels apart."""
    levels = 40 + 20 * np.arange(8) + 4 * number
    return np.broadcast_to(levels[:, None, None, None], (8, 64, 64, 3)).astype(np.uint8)


def make(path, scratch):
    """One episode for each codec."""
    with epistore.Writer(path, codec="keep") as writer:
        for number, (name, options) in enumerate(ENCODINGS.items()):
            write_video(scratch / f"{name}.mp4", frames(number), **options)
            with closing(Video(File.on_disk(scratch / f"{name}.mp4"))) as video:
                writer.add({"frames/top": video.rows(POSITIONS), "actions": np.array(POSITIONS)})
