"""The TensorFlow rim."""

from collections.abc import Iterator
from typing import Any

from epistore.core.errors import UsageError
from epistore.core.extras import require
from epistore.loading.loader import Loader
from epistore.sampling.samples import Samples


def tf_dataset(windows: Samples, batch_size: int, **options: Any) -> Any:
    """Batches as a `tf.data.Dataset` with a full element spec. Each pass is the next epoch.

    `options` are the Loader's: shuffle, seed, workers, rank, world_size and drop_last.
    """
    tf = require("tensorflow", "tensorflow", "tf_dataset")
    if "transform" in options or getattr(windows, "_is_customised", False):
        raise UsageError("a transform would not match the element spec. Use the dataset's `map`.")
    loader = Loader(windows, batch_size, numpy=True, **options)
    rows = batch_size if loader._schedule.has_full_batches else None
    spec = {
        key: tf.TensorSpec(
            (rows, *field.shape), tf.string if field.dtype.hasobject else field.dtype
        )
        for key, field in windows._layout.items()
    }

    def batches() -> Iterator[Any]:
        yield from loader

    return tf.data.Dataset.from_generator(batches, output_signature=spec)
