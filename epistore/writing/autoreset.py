"""Telling the calls on which a vector environment only resets from those on which it steps."""

from collections.abc import Mapping

import numpy as np

from epistore.core.errors import UsageError
from epistore.core.progress import log_note
from epistore.core.rows import Array, Rows, identical

Finals = Mapping[int, Mapping[str, Rows]]
"""For each environment whose episode ends, its final observation."""

# Whether the call after an end only resets. Gymnasium's `AutoresetMode` has the same three.
_MODES = {"next_step": True, "same_step": False, "disabled": False}
_ASK = "Pass autoreset=envs.metadata['autoreset_mode'], or 'next_step' or 'same_step'."


class ResetSteps:
    """Gymnasium resets on the call after an end, by default. That call ignores its action, starts
    from the final observation and gives no reward, so it is no step of any episode.
    """

    def __init__(self, count: int, autoreset: object) -> None:
        mode = str(getattr(autoreset, "name", autoreset)).lower()
        if autoreset is not None and mode not in _MODES:
            raise UsageError(f"autoreset cannot be {autoreset!r}. {_ASK}")
        self._count, self._is_told = count, autoreset is not None
        self._is_next_step = _MODES.get(mode)
        self._first: Mapping[str, Array] = {}
        self._ended: Finals = {}

    def find(self, rows: Mapping[str, Array], ending: Finals) -> Array:
        """For each environment, whether this call only resets it. Give every call, in order."""
        if self._ended and not self._is_told and self._is_next_step is not False:
            self._learn(rows, ending)
        is_reset = np.zeros(self._count, bool)
        is_reset[list(self._ended)] = bool(self._is_next_step)
        self._first, self._ended = self._first or rows, ending
        return is_reset

    def _learn(self, rows: Mapping[str, Array], ending: Finals) -> None:
        """Learn from the call after some ends whether such calls only reset."""
        rewards = rows.get("rewards", rows.get("reward"))
        may_be_reset = all(
            _is_in(final, rows, at)
            and (rewards is None or not rewards[at].any())
            and at not in ending
            for at, final in self._ended.items()
        )
        if not may_be_reset:
            if self._is_next_step:
                raise UsageError(f"this call after an end is no reset, unlike earlier ones. {_ASK}")
            self._is_next_step = False
        elif self._is_next_step is None and (rewards is None or not all(self._ended.values())):
            raise UsageError(
                "the call after an end may be a step or only the reset, and it takes both `final` "
                f"and rewards to tell. {_ASK}"
            )
        # A first observation is just what the next episode may start with in either mode.
        finals = [f for at, f in self._ended.items() if not _is_in(f, self._first, at)]
        if self._is_next_step is None and finals:
            if not any(_is_distinctive(np.asarray(v)) for final in finals for v in final.values()):
                raise UsageError(
                    "the call after an end starts from the final observation and has no reward. It "
                    f"may be only the reset, or an episode may start there by chance. {_ASK}"
                )
            self._is_next_step = True
            log_note("these environments reset on the call after an end, which is not stored")


def _is_in(final: Mapping[str, Rows], rows: Mapping[str, Array], environment: int) -> bool:
    return all(
        identical(last, rows[name][environment : environment + 1]) for name, last in final.items()
    )


def _is_distinctive(values: Array) -> bool:
    """Whether it is an image or has fractions, so that no episode starts with it by chance."""
    return values.ndim > 3 or (values.dtype.kind == "f" and bool((values % 1).any()))
