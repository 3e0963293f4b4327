"""The fields `scores/<name>/<column>` as LeRobot's files `scores/<name>.parquet`."""

import json
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from epistore.core.fields import FLAG
from epistore.core.lerobot_keys import IS_SCORED, SCORE_FORMAT, SCORE_KEYS, SCORES
from epistore.format import disk
from epistore.integrations.lerobot.export.episodes import checked_rows
from epistore.integrations.lerobot.export.tables import column_of, type_of
from epistore.integrations.lerobot.steps import ServedSteps


def move_scores(
    root: Path, steps: ServedSteps, repo_id: str | None, note: Callable[[str], None]
) -> None:
    """Write the score files, and take their columns out of the features."""
    scores: dict[str, dict[str, str]] = defaultdict(dict)
    for key, feature in steps.features.items():
        match (feature.name or "").split("/", 2):
            case [group, name, column] if group == SCORES and column not in SCORE_KEYS:
                scores[name][column] = key
    for name, keys in scores.items():
        about = _about(steps, name)
        dataset = {"repo_id": repo_id or about.get("repo_id")}
        dataset |= {"total_episodes": len(steps.episodes), "total_frames": len(steps)}
        if repo_id is None:
            note(
                f"LeRobot loads the score {name} only under the repo_id that its file states, "
                f"which is {dataset['repo_id'] or 'missing'}. Set it with --repo-id"
            )
        marks = {"dataset": dataset, "info": about.get("info") or {}}
        texts = {f"lerobot.scores.{key}": json.dumps(value) for key, value in marks.items()}
        _write(root / SCORES / f"{name}.parquet", steps, keys, SCORE_FORMAT | texts)
        for key in keys.values():
            del steps.features[key]


def _write(path: Path, steps: ServedSteps, keys: dict[str, str], marks: dict[str, str]) -> None:
    """`keys` has the feature of each column. A step that is not scored gets no row."""
    features = steps.features
    for episode in range(len(steps.episodes)):
        for key in keys.values():
            checked_rows(steps, str(features[key].name), episode)
    columns = {key: key for key in SCORE_KEYS} | keys
    has_flags = IS_SCORED in keys and features[keys[IS_SCORED]].field == FLAG
    flags = columns.pop(IS_SCORED) if has_flags else None
    schema = pa.schema({name: type_of(features[key]) for name, key in columns.items()}, marks)
    step_bytes = sum(features[key].field.step_bytes for key in columns.values())
    disk.make_folder(path.parent)
    with pq.ParquetWriter(path, schema) as writer:
        for place in steps.blocks(range(len(steps)), step_bytes):
            arrays = [column_of(steps, key, *place) for key in columns.values()]
            table = pa.Table.from_arrays(arrays, schema=schema)
            writer.write_table(table.filter(steps.read(flags, *place)[:, 0]) if flags else table)


def _about(steps: ServedSteps, name: str) -> dict[str, Any]:
    """What the source's file said of itself, if the score came from one."""
    for attrs in steps.episodes.all_attrs():
        match attrs.get(SCORES):
            case dict(scores) if isinstance(about := scores.get(name), dict):
                return about
    return {}
