"""Handing batches to a trainer.

`datasets` has what users index, and `collate`, `items`, `epochs` and `shared_buffers` serve torch's
DataLoader. In the Loader, `cursor` says which samples come next, and `pipeline` makes their batches
with the help of `workers`, `decoders` and the `shuffle_buffer`.
"""
