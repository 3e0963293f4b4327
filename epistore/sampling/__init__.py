"""What a batch holds. This needs only NumPy, and reads a store through `episodes.Episodes`.

`order` and `schedule` say which samples come when. A `Sampler` turns those into a `Plan`, which
names the rows of each field. Windows, transitions and mixes are samplers.
"""
