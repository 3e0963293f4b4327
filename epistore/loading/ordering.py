"""The order of a loader's samples, for the episodes that its stores held at one time."""

from collections.abc import Iterator, Sequence

import numpy as np

from epistore.core.caching import cached_property
from epistore.core.errors import UsageError
from epistore.core.hashing import key_of
from epistore.core.rows import Array
from epistore.core.sizes import size_of_at_least
from epistore.sampling.identity import digest_of
from epistore.sampling.lane_choice import LaneChoice
from epistore.sampling.lanes import LaneOrder, Lanes
from epistore.sampling.order import InProportion, Order, Shuffled, Unshuffled
from epistore.sampling.sampler import Sampler


class Ordering:
    """The samples that a loader serves, and what it needs to put them in order.

    It never changes: a `refresh` that finds other episodes makes a new one.
    """

    def __init__(
        self, sampler: Sampler, count: int, batch_size: int, buffer_bytes: int | None
    ) -> None:
        """`count` is the sampler's length, unless a user's subclass has one of its own."""
        self.sampler = sampler
        self.count = count
        self.batch_size = batch_size
        self._buffer_bytes = buffer_bytes
        choice = LaneChoice(sampler, buffer_bytes, batch_size) if buffer_bytes else None
        self.lane_choice = choice
        self.buffer_room = choice.room if choice and not choice.is_idle else None
        """The bytes to set aside for a shuffle buffer, if there is one and it has work to do."""

    def with_sampler(self, sampler: Sampler) -> "Ordering":
        """An ordering with the same settings for other samples."""
        return Ordering(sampler, len(sampler), self.batch_size, self._buffer_bytes)

    @cached_property
    def digest(self) -> str:
        """What a saved state recognises these samples by."""
        return digest_of(self.sampler.identity())

    def order(self, shuffle: bool, seed: int, lanes: Lanes | None) -> Order:
        ends = self.sampler.episode_ends() if lanes else np.array([self.count])
        if (quotas := self.sampler.quotas()) is None:
            return _order(ends, shuffle, seed, lanes)
        return InProportion(quotas, list(_orders_by_quota(quotas, ends, shuffle, seed, lanes)))

    def check_weights_can_apply(self) -> None:
        if self.sampler.quotas() is not None:
            raise UsageError("weights cannot go with a mix in exact proportion. Choose one.")
        if self.lane_choice is not None and not self.lane_choice.holds_everything:
            raise UsageError(
                "weights draw windows from anywhere, so they can go only with a shuffle_buffer "
                f'that holds everything, here "{size_of_at_least(self.lane_choice.total_bytes)}". '
                "Give that much, or leave it out."
            )


def _order(ends: Array, shuffle: bool, seed: int, lanes: Lanes | None) -> Order:
    if not shuffle:
        return Unshuffled()
    return Shuffled(int(ends[-1]), seed) if lanes is None else LaneOrder(ends, lanes, seed)


def _orders_by_quota(
    quotas: Sequence[int], ends: Array, shuffle: bool, seed: int, lanes: Lanes | None
) -> Iterator[Order]:
    """An order for each source of an exact mix, with that source's share of the lanes."""
    start = 0
    for number, quota in enumerate(quotas):
        own = np.append(ends[(start < ends) & (ends < start + quota)] - start, quota)
        share = lanes and lanes._replace(lanes=max(1, round(lanes.lanes * quota / sum(quotas))))
        yield _order(own, shuffle, key_of(seed, number), share)
        start += quota
