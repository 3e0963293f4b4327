"""A Loader's batches as a `tf.data.Dataset`."""

from collections.abc import Iterator
from typing import Any

from epistore.core.errors import UsageError
from epistore.core.extras import require
from epistore.loading.datasets import Dataset, has_own_getitem, sampler_of
from epistore.loading.loader import Loader, has_full_batches


def tf_dataset(windows: Dataset, batch_size: int, **options: Any) -> Any:
    """A Loader's batches as a `tf.data.Dataset` with a full element spec.

    Each pass is the next epoch. This needs the extra `epistore[tensorflow]`.

    Args:
        windows: Windows, sequences, transitions or a mix.
        batch_size: The samples in a batch, on each rank.
        **options: Arguments of `Loader`: `shuffle`, `seed`, `workers`, `rank`, `world_size`,
            `drop_last` and `shuffle_buffer`.

    Examples:
        >>> dataset = epistore.tf_dataset(store.windows({"actions": 16}), 64, drop_last=True)
        >>> dataset.element_spec["actions"].shape.as_list()
        [64, 16, 2]
    """
    tf = require("tensorflow", "tensorflow", "tf_dataset")
    if "transform" in options or (isinstance(windows, Dataset) and has_own_getitem(windows)):
        raise UsageError("a transform would not match the element spec. Use the dataset's `map`.")
    loader = Loader(windows, batch_size, numpy=True, **options)
    rows = batch_size if has_full_batches(loader) else None
    spec = {
        key: tf.TensorSpec(
            (rows, *field.shape), tf.string if field.dtype.hasobject else field.dtype
        )
        for key, field in sampler_of(windows).layout.items()
    }

    def batches() -> Iterator[Any]:
        yield from loader

    return tf.data.Dataset.from_generator(batches, output_signature=spec)
