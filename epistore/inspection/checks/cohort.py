"""A cohort: some episodes of one task and robot, which are checked against each other.

Its valid steps lie end to end as rows, so that a check is a few array operations for them all.
Nothing is kept from one cohort to the next, so memory does not grow with the store.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from epistore.core.caching import cached_property
from epistore.core.errors import counted
from epistore.core.fields import Field
from epistore.core.rows import Array
from epistore.inspection.finding import Finding, severity
from epistore.inspection.roles import is_camera, is_clock, is_gripper, motion_fields
from epistore.inspection.wording import dimension_names, of_dimensions

MIN_PEERS = 5
"""Fewer episodes do not tell what is usual."""

_DEFAULT_FPS = 10
_MAX_VALUES = 2**22
_MAX_EPISODES, _MAX_EPISODES_WITH_CAMERAS = 2048, 256
# What a row costs apart from its values: its step, its episode and its cameras' motion.
_VALUES_PER_ROW = 8
# A task with fewer episodes is compared with the other rare tasks of its robot.
_MIN_OF_A_TASK = 8
# A dimension with less than this share of its field's range only trembles, as an unused arm does.
_NOISE = 0.003


class Setup(NamedTuple):
    """What episodes must share to be peers."""

    robot: str | None
    fps: float | None
    task: str | None

    @classmethod
    def of(cls, attrs: Mapping[str, Any]) -> "Setup":
        robot, fps, task = attrs.get("robot_type"), attrs.get("fps"), attrs.get("task")
        return cls(
            None if robot is None else str(robot),
            fps if isinstance(fps, int | float) and 0 < fps < math.inf else None,
            None if task is None else str(task),
        )


class CohortFields:
    """The fields that a cohort needs, and how many episodes it can hold."""

    def __init__(self, fields: Mapping[str, Field]) -> None:
        self.fields = fields
        self.actions, self.state = motion_fields(fields)
        self.clocks = [name for name, field in fields.items() if is_clock(name, field)]
        self.cameras = [name for name, field in fields.items() if is_camera(name, field)]
        self.signals = [*self.actions, *self.state, *self.clocks]
        self._width = _VALUES_PER_ROW + sum(math.prod(fields[n].shape) for n in self.signals)

    def load(self, episodes: int, steps: int) -> float:
        """How many cohorts that many episodes and steps would fill."""
        most = _MAX_EPISODES_WITH_CAMERAS if self.cameras else _MAX_EPISODES
        size = steps * self._width / _MAX_VALUES
        # Long episodes get up to four times the room, so that they still have peers.
        return max(episodes / most, size / 4, min(size, episodes / (2 * MIN_PEERS)))

    def cohorts(
        self, episodes: Array, setups: Sequence[Setup], lengths: Array
    ) -> Iterator[tuple[Setup, Array]]:
        """Each cohort's setup and episodes. `setups` and `lengths` are by episode number.

        Peers that fill several cohorts are cut in the order given.
        """
        counts = Counter(setups[episode] for episode in episodes.tolist())
        shared = {s: s if n >= _MIN_OF_A_TASK else s._replace(task=None) for s, n in counts.items()}
        peers: defaultdict[Setup, list[int]] = defaultdict(list)
        for episode in episodes.tolist():
            peers[shared[setups[episode]]].append(episode)
        for setup, group in peers.items():
            count = math.ceil(self.load(len(group), int(lengths[group].sum())))
            for some in np.array_split(np.array(group), min(count, len(group))):
                yield setup, np.sort(some)


class Cohort:
    """The valid steps of some peers, end to end.

    An episode is named by its position here, and `numbers` has its number in the store.

    `values` has a row for each dimension of the actions and then of the state, which the checks
    call a curve. Dimensions that hardly change are left out.
    """

    def __init__(
        self,
        layout: CohortFields,
        setup: Setup,
        numbers: Array,
        lengths: Array,
        masks: Array,
        signals: Mapping[str, Array],
    ) -> None:
        """`masks` and each of `signals` hold all steps of the episodes, end to end."""
        self.fields = layout.fields
        self._fps = setup.fps
        self.second = min(max(5, round(setup.fps or _DEFAULT_FPS)), 100)
        """The steps in a second, within what is enough to judge by and cheap to search."""
        owners = np.repeat(np.arange(len(numbers)), lengths)
        steps = np.arange(len(masks)) - np.repeat(np.cumsum(lengths) - lengths, lengths)
        moving = [name for name in (*layout.actions, *layout.state) if name in signals]
        curves = [(n, at) for n in moving for at in range(math.prod(self.fields[n].shape))]
        values, known = _curves([signals[name] for name in moving], masks)
        rows = slice(None) if known.all() else known
        values = np.ascontiguousarray(values[:, rows])
        low, high = values.min(axis=1, initial=np.inf), values.max(axis=1, initial=-np.inf)
        ranges = _usual_ranges(values)
        names = np.array([name for name, _ in curves], str)
        widest = np.array([ranges[names == name].max() for name in names])
        grippers = np.array([is_gripper(name, self.fields[name], at) for name, at in curves], bool)
        changes = high - low > np.where(grippers, 0, _NOISE * widest)
        self.values: Array = values if changes.all() else values[changes]
        self.low: Array = low[changes]
        self.high: Array = high[changes]
        self.ranges: Array = ranges[changes]
        """How far each curve ranges, apart from outliers."""
        self.curves = [curve for curve, kept in zip(curves, changes, strict=True) if kept]
        """The field and the dimension of each curve."""
        self.is_gripper: Array = grippers[changes]
        self.is_action = np.array([name in layout.actions for name, _ in self.curves], bool)
        self.clocks = {n: signals[n].reshape(-1)[rows] for n in layout.clocks if n in signals}
        self.steps: Array = steps[rows]
        present = np.flatnonzero(np.bincount(owners[rows]))
        self.numbers: Array = numbers[present]
        self.lengths: Array = lengths[present]
        self.counts: Array = np.bincount(owners[rows])[present]
        """The rows of each episode. An episode that has none is left out."""
        self.starts: Array = np.cumsum(self.counts) - self.counts
        self.owners: Array = np.repeat(np.arange(len(present)), self.counts)
        self.follows: Array = np.diff(self.steps, prepend=-2) == 1
        """Whether a row is the step after the row before it."""
        self.follows[self.starts] = False

    def __len__(self) -> int:
        return len(self.numbers)

    @property
    def has_peers(self) -> bool:
        return len(self) >= MIN_PEERS

    @cached_property
    def usual_length(self) -> float:
        return float(np.median(self.counts))

    @cached_property
    def moment(self) -> int:
        """The fewest steps that a lasting fault has: a second, or less in short episodes."""
        return max(3, min(self.second, int(self.usual_length) // 3))

    @cached_property
    def turns(self) -> Array:
        """For each curve that is an angle and wraps round, a full turn. For any other, 0."""
        turns = np.zeros(len(self.values))
        for turn in (2 * np.pi, 360):
            may_wrap = (self.high - self.low > 0.9 * turn) & (self.ranges < 1.01 * turn)
            for curve in np.flatnonzero(may_wrap):
                before, after = self.values[curve, :-1], self.values[curve, 1:]
                is_turn = np.abs(np.abs(after - before) / turn - 0.95) < 0.051
                # It wraps from one end of 0..turn to the other, or of -turn/2..turn/2.
                middles = (before + after)[is_turn & self.follows[1:]] / turn
                if np.any(np.minimum(np.abs(middles), np.abs(middles - 1)) < 0.1):
                    turns[curve] = turn
        return turns

    @cached_property
    def moves(self) -> Array:
        """By curve, the change on the way into each row. It is 0 where no step precedes it."""
        moves = np.empty_like(self.values)
        np.subtract(self.values[:, 1:], self.values[:, :-1], out=moves[:, 1:])
        moves[:, ~self.follows] = 0
        for curve in np.flatnonzero(self.turns):
            moves[curve] -= np.round(moves[curve] / self.turns[curve]) * self.turns[curve]
        return moves

    @cached_property
    def speeds(self) -> Array:
        speeds: Array = np.abs(self.moves)
        return speeds

    def runs(self, flags: Array) -> tuple[Array, Array]:
        """The first and the stop row of each run of flagged rows that follow each other."""
        joined = flags[1:] & flags[:-1] & self.follows[1:]
        starts = np.flatnonzero(flags & ~np.r_[False, joined])
        return starts, np.flatnonzero(flags & ~np.r_[joined, False]) + 1

    def sums(self, values: Array) -> Array:
        """By episode, the sum of its rows."""
        sums: Array = np.add.reduceat(values, self.starts, axis=-1, dtype=np.float64)
        return sums

    def usual(self, by_episode: Array) -> Array:
        """What three episodes in four stay within, so a quarter may be faulty. Without peers, 0."""
        ranked = np.sort(by_episode, axis=-1)
        usual: Array = ranked[..., (len(self) - 1) * 3 // 4] * self.has_peers
        return usual

    def usual_greatest(self, rows: Array, sizes: Array) -> float:
        """How large the largest of some events is in a usual episode. Each starts at a row."""
        greatest = np.zeros(len(self))
        np.maximum.at(greatest, self.owners[rows], sizes)
        return float(self.usual(greatest))

    def rows_of(self, episode: int) -> slice:
        return slice(int(self.starts[episode]), int(self.starts[episode] + self.counts[episode]))

    def duration(self, steps: int) -> str:
        return counted(steps, "step") + (f" ({steps / self._fps:,.1f} s)" if self._fps else "")

    def finding(
        self,
        kind: str,
        rows: slice,
        excess: float,
        message: str,
        about: str | Sequence[int] | None = None,
    ) -> Finding:
        """`about` is a field or some curves, of which those in the first one's field count.

        The message then goes on from that subject.
        """
        field, dimensions, names = about if isinstance(about, str) else None, [], []
        if about is not None:
            if not isinstance(about, str):
                field = self.curves[about[0]][0]
                dimensions = sorted(at for n, at in (self.curves[c] for c in about) if n == field)
            assert field is not None
            names = dimension_names(self.fields[field], dimensions)
            message = f"{of_dimensions(field, self.fields[field], dimensions)} {message}"
        episode = int(self.numbers[self.owners[rows.start]])
        start, stop = int(self.steps[rows.start]), int(self.steps[rows.stop - 1]) + 1
        return Finding(
            kind, episode, start, stop, message, severity(kind, excess), field, dimensions, names
        )


def spread(values: Array) -> tuple[float, float]:
    """The median, and a standard deviation that outliers do not inflate."""
    middle = np.median(values)
    return float(middle), 1.48 * float(np.median(np.abs(values - middle)))


def _usual_ranges(values: Array) -> Array:
    if not values.size:
        return np.zeros(len(values))
    some = np.sort(values[:, :: values.shape[1] // 500 + 1])
    margin = some.shape[1] // 50
    ranges: Array = some[:, -1 - margin] - some[:, margin]
    return ranges


def _curves(signals: Sequence[Array], masks: Array) -> tuple[Array, Array]:
    """The signals as one array by dimension, and the steps at which they are valid and finite."""
    flat = [np.empty((0, len(masks))), *(s.reshape(len(masks), -1).T for s in signals)]
    values = np.empty((sum(map(len, flat)), len(masks)), np.float32)
    np.concatenate(flat, out=values, casting="unsafe")
    if (finite := np.isfinite(values)).all():
        return values, masks
    # A dimension that is often missing is given up, and of any other the steps that lack it.
    often = np.count_nonzero(~finite & masks, axis=1) > np.count_nonzero(masks) / 5
    values[often] = 0
    return values, masks & finite[~often].all(axis=0)
