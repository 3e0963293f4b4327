"""What a batch holds. This needs only NumPy, and reads a store through `episodes.Episodes`.

`order` and `schedule` say which samples come when. A `Sampler` turns those into a `Plan`, which
names the rows of each field. Windows, sequences, transitions and mixes are samplers, and goals,
`map` and `rename` wrap one sampler in another.
"""
