"""Handing batches to a trainer: datasets, the Loader, buffers, devices and frameworks."""
