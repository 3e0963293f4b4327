"""What it costs to read the episodes of a store, and how much of that `info` does by default."""

import numpy as np

from epistore.core.rows import Array
from epistore.format.codecs import VIDEO
from epistore.format.column import Column
from epistore.inspection.checks.footage import SAMPLE_FRAMES
from epistore.reading.cached.snapshot import CachedSnapshot
from epistore.reading.view import View, episodes_of

# Without --all, at most this much is read of each field, and as much again to confirm duplicates.
BUDGET_BYTES = 2**30
# Of a store on a server, at most this much is fetched for each of those.
FETCH_BYTES = 2**25
# Fixed costs, as the bytes that could be read in the same time: of locating one step, and of
# starting to read one episode on its own.
STEP_COST = 128
EPISODE_COST = 2**18
# Each frame of video that is decoded counts this many times, as it is slower than a copy.
_VIDEO_COST = 2


def affordable(costs: Array, budget: float) -> int:
    """How many items, taken in order, fit in the budget. At least one is always taken."""
    return max(1, int(np.count_nonzero(np.cumsum(costs) <= budget)))


def frame_costs(store: View, name: str, skim: bool) -> Array:
    """For each episode, the cost in bytes of reading a camera's frames, or only a few of them."""
    parts, _ = episodes_of(store).locations(slice(None))
    columns, lengths = columns_of(store, name), store.seq_lengths
    lead_ins = np.array([column.lead_in for column in columns])[parts]
    weights = np.array([_VIDEO_COST if c.codec is VIDEO else 1 for c in columns])[parts]
    frames = np.minimum(lengths, SAMPLE_FRAMES * (1 + lead_ins)) if skim else lengths
    costs: Array = frames * weights * store.fields[name].step_bytes + EPISODE_COST
    return costs


def fetch_costs(store: View, name: str) -> Array:
    """For each episode, what fetching a field of it takes from `BUDGET_BYTES`. On disk, nothing.

    An episode's field is fetched whole, and small ones come with their neighbours'.
    """
    snapshot = episodes_of(store).snapshot
    columns = columns_of(store, name) if isinstance(snapshot, CachedSnapshot) else []
    if sum(column.size for column in columns) <= FETCH_BYTES:
        return np.zeros(len(store))
    parts, _ = episodes_of(store).locations(slice(None))
    step_bytes = np.array([column.size / column.rows for column in columns])[parts]
    fetched: Array = np.maximum(store.seq_lengths * step_bytes, EPISODE_COST)
    return fetched * (BUDGET_BYTES / FETCH_BYTES)


def columns_of(store: View, name: str) -> list[Column]:
    return episodes_of(store).snapshot.each_part(lambda part: part.column(name))
