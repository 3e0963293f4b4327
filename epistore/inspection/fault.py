"""Something in the data that its user should know of before training."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

Kind = Literal[
    "unreadable",
    "incomplete",
    "non_finite",
    "constant",
    "black",
    "frozen",
    "duplicate",
    "split_leak",
]


@dataclass(frozen=True)
class Fault:
    """One entry of "warnings" in `epistore info --json`, so these names are a promise."""

    kind: Kind
    message: str
    field: str | None = None
    dimensions: Sequence[int] = ()
    """Indices into one step, flattened."""
    episodes: Sequence[int] = ()
    groups: Sequence[Sequence[int]] = ()
    """The episodes that equal each other."""
