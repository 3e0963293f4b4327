"""From a view to batches on a device: windows, order, buffers, the Loader and the rims."""
