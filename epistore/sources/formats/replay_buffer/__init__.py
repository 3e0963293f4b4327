"""Diffusion Policy's and UMI's replay buffers: Zarr v2 arrays of steps, and where episodes end."""
