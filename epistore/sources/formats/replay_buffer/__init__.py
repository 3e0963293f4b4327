"""Diffusion Policy's and UMI's replay buffers: Zarr v2 arrays of steps, and where episodes end."""

from epistore.sources.formats.replay_buffer.format import ReplayBuffer

__all__ = ["ReplayBuffer"]
