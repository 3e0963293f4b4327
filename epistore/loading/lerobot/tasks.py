"""LeRobot's table of tasks, and the number that each step has in it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from epistore.core.errors import UsageError
from epistore.core.rows import Array


class Tasks:
    """An episode's task is `attrs["task"]`, unless it changes between steps as LeRobot's may."""

    def __init__(
        self, attrs: Sequence[dict[str, Any]], stored: Array | None, without_gaps: bool
    ) -> None:
        """`stored` is each episode's first `task_index`, if the store has LeRobot's own."""
        firsts = [0] * len(attrs) if stored is None else stored.tolist()
        used = [
            dict(zip(each["task_indices"], map(str, each["tasks"]), strict=True))
            if stored is not None and "task_indices" in each
            else {first: str(each.get("task") or "")}
            for each, first in zip(attrs, firsts, strict=True)
        ]
        pairs = list(dict.fromkeys(pair for each in used for pair in each.items()))
        self.texts: dict[int, str] = dict(sorted(pairs))
        """By `task_index`. The source's numbers are kept if each stands for one text."""
        if not len(pairs) == len(self.texts) == len(set(self.texts.values())):
            self.texts = dict(enumerate(dict.fromkeys(text for _, text in pairs)))
        elif without_gaps:
            self.texts = dict(enumerate(self.texts.values()))
        numbers = {text: number for number, text in self.texts.items()}
        self._numbers = [{old: numbers[text] for old, text in each.items()} for each in used]
        self._firsts = np.array([next(iter(each.values())) for each in self._numbers], np.int64)
        self.change_midway = any(len(each) > 1 for each in used)

    def of_episode(self, episode: int) -> list[str]:
        return [self.texts[number] for number in self._numbers[episode].values()]

    def numbers(self, episodes: Array, stored: Array | None) -> Array:
        """For a row of steps of each episode. `stored` is needed if tasks change midway."""
        numbers: Array = self._firsts[episodes, None]
        if stored is None:
            return numbers
        numbers = numbers.repeat(stored.shape[1], axis=1)
        for row, episode in enumerate(episodes.tolist()):
            if len(known := self._numbers[episode]) > 1:
                if unknown := set(stored[row].tolist()) - known.keys():
                    raise UsageError(
                        f"episode {episode} has the task_index {min(unknown)}, and its attrs have "
                        "no text for that. Add it to their task_indices and tasks."
                    )
                numbers[row] = [known[old] for old in stored[row].tolist()]
        return numbers
