"""How a batch asks for values: which rows it wants, and where they are to go."""

from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np

from epistore.core.fields import Field
from epistore.core.rows import Array

_ROW_BITS = 40


class Slots:
    """The rows that each sample wants. A slot is one step's place in a sample.

    Slot k of sample b is row `rows[b, k]` of part `parts[b]`. Where samples run on into other
    episodes, `parts` has an entry for each slot instead. A slot that is not `real` is padding, and
    reads as zeros. If `real` is None, all slots are real. Real rows must exist: nothing checks that
    later.
    """

    are_kept = False
    """Whether the caller keeps these rows for good. Their checksums are then checked at once,
    since no later read would come to report damage."""

    def __init__(self, parts: Array, rows: Array, real: Array | None = None) -> None:
        self.parts = parts
        self.real = real
        self._rows = rows

    def __len__(self) -> int:
        return len(self.parts)

    @property
    def rows(self) -> Array:
        return self._rows

    @property
    def width(self) -> int:
        """How many slots each sample has."""
        return int(self._rows.shape[1])

    def keys(self) -> Array:
        """A number for each slot's row that no other row of its field has, or -1 for padding."""
        parts = self.parts[:, None] if self.parts.ndim == 1 else self.parts
        keys: Array = self.rows + (parts << _ROW_BITS)
        return keys if self.real is None else np.where(self.real, keys, -1)

    @staticmethod
    def of_keys(keys: Array, are_kept: bool = False) -> "Slots":
        """The reverse of `keys`: one sample of one slot for each key."""
        slots = Slots(keys >> _ROW_BITS, (keys & (2**_ROW_BITS - 1))[:, None])
        slots.are_kept = are_kept
        return slots

    def only(self, samples: Array) -> "Slots":
        """The slots of some of the samples."""
        real = None if self.real is None else self.real[samples]
        return Slots(self.parts[samples], self.rows[samples], real)

    def within_episodes(self) -> "Slots":
        """These slots. If samples span episodes, each slot is made a sample of its own."""
        if self.parts.ndim == 1:
            return self
        real = None if self.real is None else self.real.reshape(-1, 1)
        return Slots(self.parts.reshape(-1), self.rows.reshape(-1, 1), real)

    def consecutive(self) -> "ConsecutiveRows | None":
        """These slots as ranges of rows, which are faster to copy. None if they are not ranges."""
        return None


class ConsecutiveRows(NamedTuple):
    """Each sample wants consecutive rows from its `first_rows` on, unless it has padding."""

    first_rows: Array
    padded: Array
    """The samples that have padding, and so are not ranges."""
    padded_slots: Slots


class Read(NamedTuple):
    """A request for rows: sample b of `slots` goes to `out[b]`, or with `at` to `out[at[b]]`."""

    slots: Slots
    out: Array
    at: Array | None = None

    def only(self, samples: Array) -> "Read":
        return Read(self.slots.only(samples), self.out, positions_in(self.at, samples))


class FieldValues(Protocol):
    """Whatever can read the rows of one field: a store, or a robot's latest steps."""

    @property
    def field(self) -> Field: ...

    def gather(self, *reads: Read) -> None:
        """Carry out reads. Those that are given together decode a row that they share once."""


class ReadCost(NamedTuple):
    """What it takes to read a row of a field at random."""

    lead_in: float
    """How many earlier rows must be decoded on average, as in video."""
    stored_bytes: float
    cache_size: int | None = None
    """For a store that is fetched an episode at a time, the room for what was fetched."""


@runtime_checkable
class StoredValues(FieldValues, Protocol):
    """Values that come from a store, and so are worth fetching ahead and buffering."""

    def will_need(self, slots: Slots) -> None:
        """Start fetching what these slots need, without waiting for it."""

    def cost(self) -> ReadCost: ...

    def needs_decoding(self, parts: Array) -> bool:
        """Whether rows of these parts are decoded or resized, going by a few of them."""


def take(values: FieldValues, slots: Slots) -> Array:
    """Read these slots into a new array of (samples, slots, *shape of a step)."""
    out = np.empty(slots.rows.shape + values.field.array_shape, values.field.array_dtype)
    values.gather(Read(slots, out))
    return out


def positions_in(at: Array | None, samples: Array) -> Array:
    """The positions in `Read.out` of some of a read's samples, given its `at`."""
    return samples if at is None else at[samples]


def positions_or_all(at: Array | None) -> Array | slice:
    """A read's `at` as an index into its `out`."""
    return slice(None) if at is None else at
