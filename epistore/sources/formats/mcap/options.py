"""What a user can say of a recording, and how topics and their fields are named."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Literal

from epistore.core.episode import checked_fps
from epistore.core.errors import UsageError
from epistore.sources.source import Format


@dataclass(frozen=True)
class McapOptions(Format):
    fps: float | None = None
    """The rate of the grid. An ingest sets it to its own `fps`."""
    actions: tuple[str, ...] = ()
    """Each is a topic or `topic.field`, or a glob of those. Several are joined into one vector."""
    observations: tuple[str, ...] = ()
    rewards: tuple[str, ...] = ()
    """A step has the sum of those from its time until the next step's."""
    topics: tuple[str, ...] = ()
    """What else is stored, under its own name. By default all, unless `observations` is given."""
    samples: tuple[str, ...] = ()
    """Topics or fields of which every message is kept, in the step that it precedes."""
    sample_blocks: tuple[str, ...] = ()
    """Like `samples`, for an array that holds many samples in each message, as audio does."""
    joints: tuple[str, ...] = ()
    """The order of joints. By default it is that of the first recording."""
    clock: Literal["log", "publish", "header"] = "log"
    sort: bool = False
    """Whether times that fall mean a file that is out of order, and not a clock that was set."""
    max_age: float | None = None
    """The seconds after which a topic counts as silent. By default that follows from its rate."""
    hold: tuple[str, ...] = ()
    """Topics that are published only when they change, and so are never silent."""
    episodes: Literal["file", "folder"] | None = None
    """What one recording is, where no metadata.yaml says so."""

    def __post_init__(self) -> None:
        if self.fps is not None:
            checked_fps(self.fps)
        if self.max_age is not None and not 0 < self.max_age < math.inf:
            raise UsageError(f"max_age takes a number of seconds above 0, not {self.max_age}.")

    @property
    def roles(self) -> dict[str, tuple[str, ...]]:
        given = {
            "observations": self.observations,
            "actions": self.actions,
            "rewards": self.rewards,
        }
        return {role: patterns for role, patterns in given.items() if patterns}


def field_pattern(pattern: str, topic: str) -> str | None:
    """What a pattern asks of this topic: a field, "" for all of it, or None for nothing."""
    pattern, topic = pattern.strip().lstrip("/"), topic.lstrip("/")
    # A topic may have dots of its own, so each dot is tried as the end of it.
    for end in [*(at for at, letter in enumerate(pattern) if letter == "."), len(pattern)]:
        if fnmatchcase(topic, pattern[:end]):
            return pattern[end + 1 :]
    return None


def is_named(topic: str, patterns: Iterable[str]) -> bool:
    return any(field_pattern(pattern, topic) is not None for pattern in patterns)
