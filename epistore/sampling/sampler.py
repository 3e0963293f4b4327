"""What windows, transitions and mixes have in common: they turn indices into a batch."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from epistore.core.caching import cached_property
from epistore.core.fields import Field
from epistore.core.rows import Array
from epistore.core.slots import Slots, Values
from epistore.sampling.episodes import Episodes

Batch = dict[str, Array]
Allocate = Callable[[str, tuple[int, ...], np.dtype[Any]], Array]
"""Gives an uninitialised array for a key of the batch."""


def _directly(values: Values) -> Values:
    return values


class Draw(NamedTuple):
    """Some samples, as an order drew them. Plain indexing counts as epoch 0 with seed 0."""

    indices: Array
    epochs: Array | int = 0
    """One for each sample, or one for all."""
    seed: int = 0
    through: Callable[[Values], Values] = _directly
    """What to read a field through. A loader with a shuffle buffer puts that in between."""

    def only(self, chosen: Array) -> "Draw":
        epochs = self.epochs if isinstance(self.epochs, int) else self.epochs[chosen]
        return Draw(self.indices[chosen], epochs, self.seed, self.through)


class Need(NamedTuple):
    values: Values
    slots: Slots
    samples: Array | None = None
    """Which samples of the draw the slots belong to, if not all."""


def fresh(key: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    return np.empty(shape, dtype)


def empty_batch(layout: Mapping[str, Field], keys: Iterable[str], count: int) -> Batch:
    return {key: np.empty((count, *layout[key].shape), layout[key].dtype) for key in keys}


def served(field: Field, steps: tuple[int, ...] = ()) -> Field:
    """A stored field as a key of a sample, with these axes of steps."""
    return Field(field.array_dtype, steps + field.array_shape, names=field.names)


class PartialBatch(dict[str, Array]):
    """Holds only the keys that are wanted, and at least one. Writes to any other go nowhere."""

    def __init__(self, layout: Mapping[str, Field], arrays: Batch) -> None:
        super().__init__(arrays)
        self._layout = layout

    def __missing__(self, key: str) -> Array:
        return empty_batch(self._layout, [key], len(next(iter(self.values()))))[key]


class Sampler(ABC):
    layout: dict[str, Field]
    """The dtype and shape of each key of one sample."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def fill(self, draw: Draw, out: Batch, at: Array | None = None) -> None:
        """Write sample b of the draw to row b of each array of `out`, or to row `at[b]`.

        If `out` is a `PartialBatch`, the fields that it lacks are not read.
        """

    @abstractmethod
    def needs(self, draw: Draw) -> Iterator[Need]:
        """The rows near their anchors that `fill` will read, so that they can be fetched ahead."""

    @abstractmethod
    def episode_ends(self) -> Array:
        """Where each stretch of indices ends whose samples are neighbours in one episode."""

    @abstractmethod
    def identity(self) -> bytes:
        """Equal for the same samples of the same data, wherever the store lies. See `identity`."""

    def steps_before(self, key: str) -> int:
        """How many of a key's steps come before the anchor. All, if they are aligned right."""
        return 0

    def quotas(self) -> list[int] | None:
        """The sizes of the consecutive ranges of indices that each batch holds in proportion."""
        return None

    def stores(self) -> list[Episodes]:
        """The episodes of each store that it reads."""
        return []

    def over(self, stores: Sequence[Episodes]) -> "Sampler":
        """The same kind of samples, where each store has gained or lost episodes at its end."""
        return self

    def sizes(self) -> list[int]:
        return [len(episodes.lengths) for episodes in self.stores()]

    def refreshed(self) -> "Sampler":
        """Over the episodes that each store has now, or itself if none was committed.

        The samples of a store keep their indices. In a mix they move with their source's range.
        """
        stores = [episodes.refreshed() for episodes in self.stores()]
        return self if [len(each.lengths) for each in stores] == self.sizes() else self.over(stores)

    def shortened(self, sizes: Sequence[int]) -> "Sampler":
        """As it was when each store had only so many episodes."""
        if list(sizes) == self.sizes():
            return self
        stores = zip(self.stores(), sizes, strict=True)
        return self.over([episodes.only(np.arange(size)) for episodes, size in stores])

    def gather(self, draw: Draw, allocate: Allocate = fresh) -> Batch:
        count = len(draw.indices)
        out = {key: allocate(key, (count, *f.shape), f.dtype) for key, f in self.layout.items()}
        if count:
            self.fill(draw, out)
        return out

    def gather_only(self, draw: Draw, keys: Iterable[str]) -> Batch:
        out = empty_batch(self.layout, keys, len(draw.indices))
        if len(draw.indices):
            self.fill(draw, PartialBatch(self.layout, out))
        return out

    def __getstate__(self) -> dict[str, Any]:
        """Whatever is cached is left out, and derived again from the store."""
        return {
            name: value
            for name, value in vars(self).copy().items()  # a Loader's threads may add to it
            if not isinstance(getattr(type(self), name, None), cached_property)
        }


class Wrapper(Sampler):
    """The samples of another sampler, with other keys or values."""

    source: Sampler

    @abstractmethod
    def around(self, source: Sampler) -> Sampler:
        """The same change to another source."""

    def __len__(self) -> int:
        return len(self.source)

    def needs(self, draw: Draw) -> Iterator[Need]:
        return self.source.needs(draw)

    def episode_ends(self) -> Array:
        return self.source.episode_ends()

    def steps_before(self, key: str) -> int:
        return self.source.steps_before(key) if key in self.source.layout else 0

    def quotas(self) -> list[int] | None:
        return self.source.quotas()

    def stores(self) -> list[Episodes]:
        return self.source.stores()

    def over(self, stores: Sequence[Episodes]) -> Sampler:
        return self.around(self.source.over(stores))
