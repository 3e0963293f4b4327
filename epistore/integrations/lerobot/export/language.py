"""LeRobot's language columns, true to the steps and the times of an export."""

import json
from typing import Any

import numpy as np
import pyarrow as pa

from epistore.core.errors import UsageError
from epistore.core.fields import TEXT
from epistore.core.lerobot_language import (
    EVENTS,
    PERSISTENT,
    Message,
    subtasks_of,
    timed_messages,
)
from epistore.core.rows import Array
from epistore.integrations.lerobot.features import ServedFeature
from epistore.integrations.lerobot.steps import ServedSteps

_TEXTS = [(key, pa.string()) for key in ("role", "content", "style")]
_REST = [("camera", pa.string()), ("tool_calls", pa.list_(pa.string()))]
TYPES = {
    PERSISTENT: pa.list_(pa.struct([*_TEXTS, ("timestamp", pa.float32()), *_REST])),
    EVENTS: pa.list_(pa.struct([*_TEXTS, *_REST])),
}


def declare_language(steps: ServedSteps) -> None:
    """Give the stored columns their own keys back, and let subtasks be messages.

    Only subtasks that came with a `subtask_index` go back as one: LeRobot 0.7 reads none.
    """
    for key, feature in list(steps.features.items()):
        if feature.name in TYPES and feature.field == TEXT:
            steps.features[feature.name] = steps.features.pop(key)._replace(dtype="language")
    if "subtask" in steps.tables and "subtask_index" not in steps.episodes.fields:
        del steps.features["subtask_index"]
        steps.features.setdefault(PERSISTENT, ServedFeature(None, TEXT, "language"))


def language_column(steps: ServedSteps, key: str, episodes: Array, at: Array) -> Any:
    """A language column's values, at one step of each of these episodes."""
    try:
        if key == EVENTS:
            cells = (_parsed(cell) for cell in steps.read(key, episodes, at)[:, 0])
            return pa.array([list(map(_as_row, cell)) for cell in cells], TYPES[key])
        distinct, places = np.unique(episodes, return_inverse=True)
        cells = (_persistent(steps, episode) for episode in distinct.tolist())
        return pa.array([list(map(_as_row, cell)) for cell in cells], TYPES[key]).take(places)
    except (json.JSONDecodeError, pa.ArrowException, TypeError, AttributeError) as error:
        raise UsageError(
            f"{steps.episodes.snapshot.root}: {key} does not hold LeRobot's messages as JSON "
            f"({error}). Give the field another name with `epistore edit --rename`."
        ) from error


def _persistent(steps: ServedSteps, episode: int) -> list[Message]:
    """The messages that hold at some step, each at the export's time of the first such step."""
    length, messages = len(steps.indices_of(episode)), []
    if steps.features[PERSISTENT].name is not None:
        [[cell]] = steps.read(PERSISTENT, np.array([episode]), np.array([[0]]))
        messages = _in_force(timed_messages(_parsed(cell), steps.source_times(episode)), length)
    if "subtask" in steps.tables:
        runs = steps.tables["subtask"].runs(episode)
        lengths = np.diff([*(step for step, _ in runs), length])
        if list(subtasks_of(messages, length)) != list(np.repeat([t for _, t in runs], lengths)):
            # They were labelled since. A message without content ends the one before it.
            messages = [pair for pair in messages if pair[1].get("style") != "subtask"]
            said = {"role": "assistant", "style": "subtask"}
            messages += [(step, said | {"content": text}) for step, text in runs if step or text]
    messages.sort(key=lambda pair: pair[0])
    return [message | {"timestamp": step / steps.fps} for step, message in messages]


def _in_force(messages: list[tuple[int, Message]], length: int) -> list[tuple[int, Message]]:
    """The messages, without any that come after the last step or are replaced within their step."""

    def slot(step: int, message: Message) -> tuple[Any, ...]:
        return step, *map(message.get, ("style", "role", "camera"))

    latest = {slot(*pair): pair[1]["timestamp"] for pair in messages}
    return [(at, m) for at, m in messages if at < length and m["timestamp"] == latest[slot(at, m)]]


def _parsed(cell: str) -> Any:
    return json.loads(cell or "null") or []


def _as_row(message: Message) -> Message:
    """LeRobot declares each call of a tool as JSON text, though it may write it as a struct."""
    if (calls := message.get("tool_calls")) is None:
        return message
    return message | {"tool_calls": [c if isinstance(c, str) else json.dumps(c) for c in calls]}
