"""Where a loader is and in which order it goes on, and how that is saved."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Annotated, Any, Self

import msgspec
import numpy as np
from msgspec import Meta, Struct

from epistore.core.errors import StoreError, UsageError
from epistore.core.progress import log_note
from epistore.core.rows import Array
from epistore.loading.ordering import Ordering
from epistore.loading.ranks import Ranks
from epistore.sampling.lanes import Lanes
from epistore.sampling.order import Order, Resumed
from epistore.sampling.renumbering import Renumbering
from epistore.sampling.sampler import NO_SAMPLES
from epistore.sampling.schedule import EpochPosition, Schedule, ScheduledBatch
from epistore.sampling.weights import (
    WEIGHTED_BATCHES,
    WeightedOrder,
    Weights,
    checked_weights,
    on_host,
)

Number = Annotated[int, Meta(ge=0)]
Positive = Annotated[int, Meta(ge=1, le=2**26)]


class SavedState(Struct, frozen=True, omit_defaults=True):
    """What `Loader.state_dict` holds. This is a stored format: later releases read earlier ones."""

    epoch: Number
    consumed: Number
    seed: int
    shuffle: bool
    data: str
    """A digest of the samples, from `sampling.identity`."""
    episodes: list[Number] | None = None
    """How many episodes each store had, so that the state is recognised after an append."""
    lanes: tuple[Positive, Positive, Number] | None = None
    """The `Lanes` of this epoch's order, if it is that of a shuffle buffer."""
    weighted: bool = False

    @classmethod
    def parse(cls, state: Mapping[str, Any]) -> Self:
        if not isinstance(state, Mapping) or not {"epoch", "consumed", "data"} <= state.keys():
            raise UsageError("this is not a Loader's state. Pass what state_dict() returned.")
        try:
            return msgspec.convert(dict(state), cls)
        except msgspec.ValidationError as error:
            raise UsageError(f"this state is damaged: {error}.") from error

    def as_json_values(self) -> dict[str, Any]:
        values: dict[str, Any] = msgspec.to_builtins(self)
        return values | ({} if self.lanes is None else {"lanes": list(self.lanes)})


class Cursor:
    """A loader's position, and the samples and order of its present and next epoch."""

    def __init__(
        self,
        ordering: Ordering,
        ranks: Ranks,
        shuffle: bool,
        seed: int,
        drop_last: bool | None,
        weights: Weights | None,
    ) -> None:
        self.position = EpochPosition(0, 0)
        self.ordering = ordering
        """The samples of the present epoch."""
        self.weights = weights
        self.latest_indices: tuple[Array, Array] = (NO_SAMPLES.indices, NO_SAMPLES.indices)
        """The latest batch's indices, and the same renumbered by any `refresh` since then.
        With these, `set_weights` still takes that batch's "window"."""
        self.next_ordering = ordering
        """The samples of the next epoch, which has more if `refresh` found new episodes."""
        self._committed = ordering.sampler
        """A sampler of all episodes that this rank has seen. Other ranks may have seen fewer."""
        self._ranks, self._shuffle, self._seed, self._drop_last = ranks, shuffle, seed, drop_last
        self._resumed: tuple[int, Lanes | None] | None = None
        """The epoch and lanes of a loaded state. That epoch ends in the order that it began in."""
        self._read_ids()

    def can_go_on_with(self, ordering: Ordering) -> bool:
        """Whether a loop that began with these samples may go on after a `refresh`.

        It may if episodes were only appended, and there are no weights.
        """
        return ordering is self.next_ordering or (
            self.weights is None
            and ordering.sampler.histories() == self.next_ordering.sampler.histories()
        )

    def start_epoch(self, epoch: int) -> None:
        self.position, self.ordering = EpochPosition(epoch, 0), self.next_ordering

    def lanes(self) -> Lanes | None:
        """The lanes of the present epoch. None if it is not in the order of a shuffle buffer."""
        if self._resumed is not None and self._resumed[0] == self.position.epoch:
            return self._resumed[1]
        return self._usual_lanes()

    def schedule(self) -> Schedule:
        (rank, world_size), ordering = self._ranks.get(), self.ordering
        order: Order
        if self.weights is not None:
            ahead = WEIGHTED_BATCHES * ordering.batch_size if world_size == 1 else 0
            order = WeightedOrder(self.weights, self._seed, ahead)
        else:
            order = ordering.order(self._shuffle, self._seed, self._usual_lanes())
            if self.lanes() != self._usual_lanes():
                begun = ordering.order(self._shuffle, self._seed, self.lanes())
                order = Resumed(self.position.epoch, begun, order)
        sizes = ordering.count, ordering.batch_size
        return Schedule(order, *sizes, self._seed, rank, world_size, self._drop_last, self._shuffle)

    def batches(self, is_endless: bool) -> Iterator[ScheduledBatch]:
        """The batches from the present position on, to the end of the epoch or without end.

        Even endless ones stop at the end of this epoch if the next has more episodes.
        """
        if not is_endless:
            return self.schedule().epoch(self.position)
        if self.ordering is self.next_ordering:
            return self.schedule().forever(self.position)
        return replace(self.schedule(), drop_last=True).epoch(self.position)

    def refresh(self) -> int:
        """Take in what was committed. Returns how many samples are new.

        Episodes that were only added wait for the next epoch, unless there are weights.
        """
        if self.weights is not None and len(self._committed.episode_counts()) > 1:
            raise UsageError("refresh() cannot go with weights on a mix, whose windows would move.")
        self._committed, before = self._committed.refreshed(), self.next_ordering
        only_added = int(self._committed.histories() == before.sampler.histories())
        # The ranks take only the episodes that all of them have seen.
        *counts, only_added = self._ranks.minima([*self._committed.episode_counts(), only_added])
        if not only_added:
            now = before.with_sampler(self._committed.with_first_episodes(counts))
            # If another rank looked just before a commit, all take it in at their next call.
            return self._switch_to(now) if self._ranks.agree_on(now.digest) else 0
        if counts != before.sampler.episode_counts():
            self.next_ordering = before.with_sampler(self._committed.with_first_episodes(counts))
            if self.weights is not None:  # draws with replacement need no new epoch
                self.weights.grow(self.next_ordering.count)
                self.ordering = self.next_ordering
                self._read_ids()
        return self.next_ordering.count - before.count

    def set_weights(self, indices: Any, weights: Any) -> None:
        if self.weights is None:
            raise UsageError(
                "this Loader has no weights. Make it with weights=np.ones(len(windows))."
            )
        served, now = self.latest_indices
        if served is not now and np.array_equal(on_host(indices), served):
            values = np.broadcast_to(checked_weights(weights).reshape(-1), now.shape)
            indices, weights = now[now >= 0], values[now >= 0]
        self.weights.set(indices, weights)

    def state(self) -> dict[str, Any]:
        return SavedState(
            *self.position,
            seed=self._seed,
            shuffle=self._shuffle,
            data=self.ordering.digest,
            episodes=self.ordering.sampler.episode_counts(),
            lanes=self.lanes(),
            weighted=self.weights is not None,
        ).as_json_values()

    def load(self, state: Mapping[str, Any]) -> None:
        saved = SavedState.parse(state)
        ordering = self._ordering_when(saved.episodes)
        if saved.data != ordering.digest:
            raise UsageError(
                "this state was saved from other data: the episodes, fields, windows or weights "
                "differ. Build the same windows as before, or start without the state."
            )
        if saved.weighted != (self.weights is not None):
            had = "with" if saved.weighted else "without"
            raise UsageError(f"this state is of a Loader {had} weights. Make this one alike.")
        if saved.consumed > ordering.count:
            raise UsageError(f"this state is damaged: an epoch has no position {saved.consumed}.")
        if ordering is not self.next_ordering:
            log_note("episodes were added since the state was saved; the next epoch has them too")
        self._seed, self._shuffle = saved.seed, saved.shuffle
        self.position = EpochPosition(saved.epoch, saved.consumed)
        self.ordering = self.next_ordering if saved.weighted else ordering
        self._resumed = saved.epoch, saved.lanes and Lanes(*saved.lanes)

    def _switch_to(self, now: Ordering) -> int:
        """Change to these samples in mid-epoch, since dropped episodes must not be served.

        The epoch goes on from the same share of the way. Returns how many samples are new.
        """
        before, (epoch, consumed) = self.next_ordering, self.position
        self.position = EpochPosition(epoch, consumed * now.count // max(1, self.ordering.count))
        self.ordering = self.next_ordering = now
        if self.weights is not None:
            renumbering = Renumbering(before.sampler, now.sampler)
            self.weights.renumber(renumbering.new_indices, now.count)
            served, latest = self.latest_indices
            self.latest_indices = served, np.where(latest < 0, -1, renumbering.new_indices(latest))
            return renumbering.added
        if len(now.sampler.episode_counts()) == 1:
            with suppress(StoreError):  # `clean` has deleted what the earlier ids are read from
                return Renumbering(before.sampler, now.sampler).added
        return max(0, now.count - before.count)

    def _read_ids(self) -> None:
        """Read the ids that weights follow now, since `clean` may delete their files later."""
        for episodes in self.next_ordering.sampler.stores() if self.weights is not None else ():
            episodes.ids()

    def _ordering_when(self, then: list[int] | None) -> Ordering:
        """The ordering from when each store had `then` episodes, or else `next_ordering`."""
        now = self.next_ordering.sampler.episode_counts()
        if then is None or then == now or len(then) != len(now) or any(map(int.__gt__, then, now)):
            return self.next_ordering
        return self.next_ordering.with_sampler(self.next_ordering.sampler.with_first_episodes(then))

    def _usual_lanes(self) -> Lanes | None:
        """The lanes for this loader's own settings, which a loaded state's may differ from."""
        choice = self.ordering.lane_choice
        return choice.lanes(self._ranks.get()[1]) if choice and self._shuffle else None
