"""LeRobot's language columns. Each step has a list of messages, which a store holds as JSON text.

`language_events` has what is said at that step. `language_persistent` repeats all of an episode's
lasting messages, each with the time from which it holds until the next of its style.
"""

from typing import Any

import numpy as np

from epistore.core.rows import Array

PERSISTENT, EVENTS = "language_persistent", "language_events"

Message = dict[str, Any]

# Times are float32, and were rounded apart from those of the steps.
_SLACK_SECONDS = 1e-4


def timed_messages(cell: object, seconds: Array) -> list[tuple[int, Message]]:
    """The messages in the order of time, each with the first of these steps at which it holds.

    `seconds` are the steps' times. A message from after the last step gets `len(seconds)`.
    """
    messages = [
        each
        for each in (cell if isinstance(cell, list) else [])
        if isinstance(each, dict) and isinstance(each.get("timestamp"), int | float)
    ]
    messages.sort(key=lambda each: each["timestamp"])
    times = [each["timestamp"] - _SLACK_SECONDS for each in messages]
    steps = np.maximum.accumulate(seconds, dtype=float).searchsorted(times).tolist()
    return list(zip(steps, messages, strict=True))


def subtasks_of(messages: list[tuple[int, Message]], length: int) -> Array:
    """The subtask at each step, or "" where there is none."""
    texts = np.full(length, "", object)
    for step, message in messages:
        if message.get("style") == "subtask":
            texts[step:] = str(message.get("content") or "")
    return texts
