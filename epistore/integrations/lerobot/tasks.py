"""LeRobot's tables of tasks and of subtasks, and the number that each step has in them."""

from collections.abc import Callable, Iterable
from itertools import pairwise

import numpy as np

from epistore.core.rows import Array
from epistore.reading.episodes import StoredEpisodes
from epistore.reading.timeline import Timeline

_BLOCK_STEPS = 2**16


class TextTable:
    """The tasks or the subtasks.

    Steps without a text have the empty one, since LeRobot finds a text by its position.
    """

    def __init__(
        self,
        episodes: StoredEpisodes,
        name: str,
        stored_numbers: Callable[[Array], Array] | None,
        without_gaps: bool,
    ) -> None:
        """`stored_numbers` gives the source's number of each `index`, if the store has those."""
        self._bounds = np.concatenate([[0], np.cumsum(episodes.lengths)])
        self._starts, texts = _runs(Timeline(episodes, name), self._bounds)
        sources = [0] * len(texts)
        if stored_numbers is not None:
            sources = stored_numbers(self._starts).astype(np.int64).tolist()
        pairs = list(dict.fromkeys(zip(sources, texts, strict=True)))
        self.texts: dict[int, str] = dict(sorted(pairs))
        """The texts by number. The source's numbers are kept if each stands for one text."""
        if not len(pairs) == len(self.texts) == len(set(self.texts.values())):
            self.texts = dict(enumerate(dict.fromkeys(texts)))
        elif without_gaps:
            self.texts = dict(enumerate(self.texts.values()))
        numbers = {text: number for number, text in self.texts.items()}
        self._numbers = np.array([numbers[text] for text in texts], np.int64)

    def numbers(self, indices: Array) -> Array:
        """The number of the text at each of these values of `index`."""
        numbers: Array = self._numbers[self._starts.searchsorted(indices, side="right") - 1]
        return numbers

    def runs(self, episode: int) -> list[tuple[int, str]]:
        """Each step at which a text begins, with that text."""
        ends = self._bounds[episode : episode + 2]
        runs = slice(*self._starts.searchsorted(ends))
        texts = (self.texts[number] for number in self._numbers[runs].tolist())
        return list(zip((self._starts[runs] - ends[0]).tolist(), texts, strict=True))

    def of_episode(self, episode: int) -> list[str]:
        return list(dict.fromkeys(text for _, text in self.runs(episode)))


def _runs(timeline: Timeline, bounds: Array) -> tuple[Array, list[str]]:
    """The `index` at which each run of one text begins, and the texts. No run spans episodes."""
    blocks: Iterable[Array] = [bounds[:-1]]
    if timeline.changes:
        edges = pairwise([*range(0, bounds[-1], _BLOCK_STEPS), bounds[-1]])
        blocks = (np.arange(*each) for each in edges)
    starts: list[int] = []
    texts: list[str] = []
    for indices in blocks:
        episodes = bounds.searchsorted(indices, side="right") - 1
        steps = indices - bounds[episodes]
        values = timeline.at(episodes, steps)
        begins = (steps == 0) | np.append(True, values[1:] != values[:-1])
        for index, step, value in zip(indices[begins], steps[begins], values[begins], strict=True):
            if step == 0 or str(value or "") != texts[-1]:  # a run may go on from the last block
                starts.append(index)
                texts.append(str(value or ""))
    return np.array(starts), texts
