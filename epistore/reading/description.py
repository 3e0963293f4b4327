"""What a store holds, as plain values."""

from collections import Counter
from typing import Any

import numpy as np

from epistore.format.part import FINAL
from epistore.reading.view import View


def describe(view: View) -> dict[str, Any]:
    snapshot, lengths = view._snapshot, view.seq_lengths
    spread = np.quantile(lengths, [0, 0.5, 1]).tolist() if len(view) else []
    return {
        "path": str(view.path),
        "format": snapshot.record.format,
        "episodes": len(view),
        "steps": int(lengths.sum()),
        "parts": len(snapshot.parts),
        "lengths": dict(zip(("min", "median", "max"), map(round, spread), strict=False)),
        "fields": {name: _describe_field(view, name) for name in view.fields},
    }


def count_attrs(view: View) -> dict[str, dict[str, int]]:
    """How many episodes each split and each task has. This reads every episode's attrs."""
    splits: Counter[str] = Counter()
    tasks: Counter[str] = Counter()
    for attrs in view._all_attrs():
        names = attrs.get("splits")
        splits.update(map(str, names) if isinstance(names, list) else ())
        tasks.update([str(attrs["task"])] if "task" in attrs else ())
    return {"splits": dict(splits), "tasks": dict(tasks.most_common())}


def _describe_field(view: View, name: str) -> dict[str, Any]:
    field, parts = view.fields[name], view._snapshot.parts
    columns = [part.column(name) for part in parts]
    finals = [part.column(f"{FINAL}/{name}") for part in parts if name in part.has_final]
    return {
        "kind": field.kind,
        "dtype": field.dtype.name,
        "shape": list(field.shape),
        "codecs": sorted({column.codec.name for column in columns}),
        "bytes": sum(column.size for column in (*columns, *finals)),
        "final": bool(finals),
    }
