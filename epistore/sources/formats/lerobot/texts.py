"""The task and the subtask of each step, from the steps' indices or their messages."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from epistore.core.lerobot_language import PERSISTENT, subtasks_of, timed_messages
from epistore.core.rows import Array, object_rows
from epistore.sources.containers.arrow import python_values
from epistore.sources.formats.lerobot.data_file import scalars
from epistore.sources.formats.lerobot.metadata import LeRobotMetadata
from epistore.sources.source import Request, SourceEpisode


@dataclass(frozen=True)
class TaskTexts:
    name: str
    """"task" or "subtask", which is the name of both the field and the attr."""
    by_index: Mapping[int, str]
    may_change: bool
    """Whether the metadata shows that the text changes within some episode. Then every episode gets
    the field, and otherwise only those that need it."""

    def fill(self, episode: SourceEpisode, table: Any, seconds: Array, request: Request) -> None:
        """Gives an episode the first step's text as an attr, all texts as `tasks` or `subtasks` if
        there are several, and the field if it needs one."""
        name, attrs = self.name, episode.attrs
        listed = attrs.pop(f"{name}s", None) or []
        listed = [listed] if isinstance(listed, str) else list(listed)
        texts = self._of_steps(table, seconds)
        if not any(texts):
            texts = [listed[0] if listed else attrs.get(name) or ""] * len(table)
            if not any(texts) and name == "task" and "task_index" in table.column_names:
                request.note(
                    "the metadata has no text for some episodes' task_index, so they have no task"
                )
        used = list(dict.fromkeys(filter(None, texts)))
        if len(every := used if len(used) > 1 else listed) > 1:
            attrs[f"{name}s"] = every
        changes = len(set(texts)) > 1
        if used:  # the attr stands in wherever the field is empty
            attrs[name] = texts[0] if all(texts) else None
        if name in episode.fields or not len(table):  # the dataset may have a column of that name
            return
        if (self.may_change or changes) and request.wants(name):
            episode.fields[name] = object_rows([str(text) for text in texts])
        elif changes:
            attrs[name] = None
            request.note(
                f"where the {name} changes within an episode, it is dropped with its field"
            )

    def _of_steps(self, table: Any, seconds: Array) -> list[Any]:
        if self.by_index and (indices := scalars(table, f"{self.name}_index")) is not None:
            return [self.by_index.get(index, "") for index in indices.tolist()]
        if self.name == "subtask" and PERSISTENT in table.column_names and len(table):
            [cell] = python_values(table[PERSISTENT][:1])
            return list(subtasks_of(timed_messages(cell, seconds), len(table)))
        return []


def texts_of(metadata: LeRobotMetadata) -> tuple[TaskTexts, ...]:
    tasks, subtasks = metadata.texts["task"], metadata.texts["subtask"]
    listed = (row.get("tasks") for row in metadata.episodes.values())
    return (
        TaskTexts("task", tasks, any(isinstance(each, list) and len(each) > 1 for each in listed)),
        TaskTexts("subtask", subtasks, bool(subtasks) or PERSISTENT in metadata.info.features),
    )
