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
    """The samples of a batch, by index. The epoch and seed decide goals and a mix's repeats."""

    indices: Array
    epochs: Array | int = 0
    """One epoch for each sample, or one for all."""
    seed: int = 0

    def only(self, chosen: Array) -> "Draw":
        epochs = self.epochs if isinstance(self.epochs, int) else self.epochs[chosen]
        return Draw(self.indices[chosen], epochs, self.seed)


NO_SAMPLES = Draw(np.zeros(0, np.int64))


def served_field(field: Field, steps: tuple[int, ...] = (), offsets: Array | None = None) -> Field:
    """The type of a stored field in a sample, where it has the axes `steps` in front."""
    flat = None if offsets is None else tuple(offsets.reshape(-1).tolist())
    return Field(field.array_dtype, steps + field.array_shape, names=field.names, offsets=flat)


class Sampler(ABC):
    """A numbered set of samples, which can plan a batch of any of them."""

    layout: dict[str, Field]
    """The dtype and shape of each key of one sample."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def plan(self, draw: Draw) -> Plan:
        """The plan of a batch. Planning reads no field but masks, end flags and rewards."""

    @abstractmethod
    def episode_ends(self) -> Array:
        """For each episode, the index after its last sample. A mix may list an episode again."""

    @abstractmethod
    def identity(self) -> bytes:
        """Bytes that are equal for the same samples of the same data. See the module `identity`."""

    def steps_before(self, key: str) -> int:
        """How many of a key's steps come before the anchor. All, if they are aligned right."""
        return 0

    def implied_keys(self) -> set[str]:
        """The keys of text and ragged fields that are served by default, which `identity` omits."""
        return set()

    def varies_by_epoch(self) -> bool:
        """Whether one index gives other samples in other epochs."""
        return False

    def quotas(self) -> list[int] | None:
        """For a mix with `exact`, each source's samples in an epoch. Otherwise None."""
        return None

    @abstractmethod
    def stores(self) -> list[Episodes]:
        """The episodes of each store that it reads. Only a mix has more than one."""

    @abstractmethod
    def with_episodes(self, stores: Sequence[Episodes]) -> "Sampler":
        """The same kind of samples, of other episodes of the same stores."""

    def episode_counts(self) -> list[int]:
        return [len(episodes.lengths) for episodes in self.stores()]

    def histories(self) -> list[object]:
        """Each store's `Episodes.history`, which changes when episodes are dropped or edited."""
        return [episodes.history for episodes in self.stores()]

    def refreshed(self) -> "Sampler":
        """This sampler for the episodes that each store has now, or itself if they are the same."""
        stores = [episodes.refreshed() for episodes in self.stores()]
        now = [(len(episodes.lengths), episodes.history) for episodes in stores]
        is_same = now == list(zip(self.episode_counts(), self.histories(), strict=True))
        return self if is_same else self.with_episodes(stores)

    def with_first_episodes(self, episode_counts: Sequence[int]) -> "Sampler":
        """This sampler as it was when each store had only so many episodes."""
        if list(episode_counts) == self.episode_counts():
            return self
        stores = zip(self.stores(), episode_counts, strict=True)
        return self.with_episodes([episodes.only(np.arange(size)) for episodes, size in stores])

    def gather(self, draw: Draw, allocate: Allocate = fresh) -> Batch:
        """Plan a batch and carry the plan out, all on this thread."""
        return PendingBatch(self.plan(draw), allocate).finish()

    def gather_only(self, draw: Draw, keys: Collection[str]) -> Batch:
        return PendingBatch(self.plan(draw).only(keys)).finish()

    def __getstate__(self) -> dict[str, Any]:
        """Pickles and copies leave out the cached properties, which are derived again."""
        return {
            name: value
            for name, value in vars(self).copy().items()  # a Loader's threads may add to it
            if not isinstance(getattr(type(self), name, None), cached_property)
        }


class SamplerWrapper(Sampler):
    """A sampler that serves the samples of another, with other keys or values."""

    source: Sampler

    @abstractmethod
    def with_source(self, source: Sampler) -> Sampler:
        """A wrapper that makes the same change to another source."""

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

    def with_episodes(self, stores: Sequence[Episodes]) -> Sampler:
        return self.with_source(self.source.with_episodes(stores))
