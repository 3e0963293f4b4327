"""What windows, transitions and mixes have in common: they turn indices into a batch's plan."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from epistore.core.caching import cached_property
from epistore.core.fields import Field
from epistore.core.rows import Array
from epistore.sampling.episodes import Episodes
from epistore.sampling.plan import Allocate, Batch, PendingBatch, Plan, fresh


class Draw(NamedTuple):
    """Some samples, as an order drew them. Plain indexing counts as epoch 0 with seed 0."""

    indices: Array
    epochs: Array | int = 0
    """One for each sample, or one for all."""
    seed: int = 0

    def only(self, chosen: Array) -> "Draw":
        epochs = self.epochs if isinstance(self.epochs, int) else self.epochs[chosen]
        return Draw(self.indices[chosen], epochs, self.seed)


NO_SAMPLES = Draw(np.zeros(0, np.int64))


def served(field: Field, steps: tuple[int, ...] = (), offsets: Array | None = None) -> Field:
    """A stored field as a key of a sample, with these axes of steps."""
    flat = None if offsets is None else tuple(offsets.reshape(-1).tolist())
    return Field(field.array_dtype, steps + field.array_shape, names=field.names, offsets=flat)


class Sampler(ABC):
    layout: dict[str, Field]
    """The dtype and shape of each key of one sample."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def plan(self, draw: Draw) -> Plan:
        """This reads masks, end flags and rewards where it needs them, and no other field."""

    @abstractmethod
    def episode_ends(self) -> Array:
        """Where each stretch of indices ends whose samples are neighbours in one episode."""

    @abstractmethod
    def identity(self) -> bytes:
        """Equal for the same samples of the same data, wherever the store lies. See `identity`."""

    def steps_before(self, key: str) -> int:
        """How many of a key's steps come before the anchor. All, if they are aligned right."""
        return 0

    def implied_keys(self) -> set[str]:
        """Those of text and ragged fields that nobody named, which `identity` leaves out."""
        return set()

    def varies_by_epoch(self) -> bool:
        """Whether one index gives other samples in other epochs."""
        return False

    def quotas(self) -> list[int] | None:
        """The sizes of the consecutive ranges of indices that each batch holds in proportion."""
        return None

    def stores(self) -> list[Episodes]:
        """The episodes of each store that it reads."""
        return []

    def over(self, stores: Sequence[Episodes]) -> "Sampler":
        """The same kind of samples, over other episodes of the same stores."""
        return self

    def sizes(self) -> list[int]:
        return [len(episodes.lengths) for episodes in self.stores()]

    def histories(self) -> list[object]:
        return [episodes.history for episodes in self.stores()]

    def refreshed(self) -> "Sampler":
        """Over the episodes that each store has now, or itself if they are the same."""
        stores = [episodes.refreshed() for episodes in self.stores()]
        now = [(len(episodes.lengths), episodes.history) for episodes in stores]
        is_same = now == list(zip(self.sizes(), self.histories(), strict=True))
        return self if is_same else self.over(stores)

    def shortened(self, sizes: Sequence[int]) -> "Sampler":
        """As it was when each store had only so many episodes."""
        if list(sizes) == self.sizes():
            return self
        stores = zip(self.stores(), sizes, strict=True)
        return self.over([episodes.only(np.arange(size)) for episodes, size in stores])

    def gather(self, draw: Draw, allocate: Allocate = fresh) -> Batch:
        return PendingBatch(self.plan(draw), allocate).finish()

    def gather_only(self, draw: Draw, keys: Collection[str]) -> Batch:
        return PendingBatch(self.plan(draw).only(keys)).finish()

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

    def episode_ends(self) -> Array:
        return self.source.episode_ends()

    def steps_before(self, key: str) -> int:
        return self.source.steps_before(key) if key in self.source.layout else 0

    def implied_keys(self) -> set[str]:
        return self.source.implied_keys()

    def varies_by_epoch(self) -> bool:
        return self.source.varies_by_epoch()

    def quotas(self) -> list[int] | None:
        return self.source.quotas()

    def stores(self) -> list[Episodes]:
        return self.source.stores()

    def over(self, stores: Sequence[Episodes]) -> Sampler:
        return self.around(self.source.over(stores))
