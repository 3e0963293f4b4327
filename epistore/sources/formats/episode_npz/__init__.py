"""One `.npz` file per episode, and DreamerV3's chunks."""

from epistore.sources.formats.episode_npz.format import EpisodeNpz

__all__ = ["EpisodeNpz"]
