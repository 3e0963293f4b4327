"""What a batch holds. This needs only NumPy, and reads a store through `episodes.Episodes`.

Three questions are answered apart:

- Which samples come when: `order` and `schedule`.
- Which rows each sample holds: `anchors`, `window_rows` and `transition_rows`.
- Which values those rows have: a `Values`, from the store or from `computed`.

A `Sampler` joins the last two. Windows, transitions and mixes are samplers.
"""
