"""LeRobot datasets, v2.0 to v3.0: steps in Parquet, cameras in it or in mp4 files beside it."""

from epistore.sources.formats.lerobot.format import LeRobot

__all__ = ["LeRobot"]
