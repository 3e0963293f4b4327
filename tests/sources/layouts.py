"""The same episodes, arranged in every layout and saved in every container, by plain code."""

import json
import pickle

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from epistore.core.episode import flatten


def _joined(episodes):
    return {key: np.concatenate([each[key] for each in episodes]) for key in episodes[0]}


def _lengths(episodes):
    return np.array([len(next(iter(each.values()))) for each in episodes])


def _marked(mark):
    """One table, with what `mark` makes of the episodes' lengths."""
    return lambda episodes: [_joined(episodes) | mark(_lengths(episodes))]


def _padded(episodes):
    def pad(rows):
        return np.concatenate([rows, np.zeros((20 - len(rows), *rows.shape[1:]), rows.dtype)])

    stacked = {key: np.stack([pad(each[key]) for each in episodes]) for key in episodes[0]}
    return [stacked | {"lengths": _lengths(episodes)}]


def _steps(episode):
    return [dict(zip(episode, row, strict=True)) for row in zip(*episode.values(), strict=True)]


# Each gives the content of each file.
LAYOUTS = {
    "files": lambda episodes: episodes,
    "flags": _marked(lambda n: {}),
    "starts": _marked(lambda n: {"episode_starts": np.isin(np.arange(n.sum()), n.cumsum() - n)}),
    "ids": _marked(lambda n: {"episode_id": np.repeat(np.arange(len(n)), n)}),
    "start rows": _marked(lambda n: {"traj_starts": n.cumsum() - n}),
    "end rows": _marked(lambda n: {"episode_ends": n.cumsum()}),
    "lengths": _marked(lambda n: {"traj_lengths": n}),
    "padded": _padded,
    "numbered": lambda es: [{f"{k}_{n}": v for n, e in enumerate(es) for k, v in e.items()}],
    "by array": lambda es: [{k: {f"episode_{n}": e[k] for n, e in enumerate(es)} for k in es[0]}],
    "groups": lambda episodes: [{"data": {f"run_{n}": e for n, e in enumerate(episodes)}}],
    "items": lambda episodes: [episodes],
    "ragged": lambda episodes: [{key: [each[key] for each in episodes] for key in episodes[0]}],
    "steps": lambda episodes: [_steps(_joined(episodes))],
    "items of steps": lambda episodes: [[_steps(each) for each in episodes]],
}


def _mapped(change, value):
    if isinstance(value, dict):
        return {key: _mapped(change, item) for key, item in value.items()}
    return [_mapped(change, item) for item in value] if isinstance(value, list) else change(value)


def _as_array(value):
    return np.array([*value, None], object)[:-1] if isinstance(value, list) else value


def _npz(path, content):
    np.savez(path, **{key: _as_array(value) for key, value in content.items()})


def _npy(path, content):
    for key, value in flatten(content).items():
        (path / f"hopper_{key}").parent.mkdir(parents=True, exist_ok=True)
        np.save(path / f"hopper_{key}.npy", _as_array(value))


def _hdf5(path, content):
    with h5py.File(path.with_suffix(".h5"), "w") as file:
        file.update(flatten(content))


def _pickle(path, content):
    path.with_suffix(".pkl").write_bytes(pickle.dumps(content))


def _torch(path, content):
    torch.save(_mapped(torch.tensor, content), path.with_suffix(".pt"))


def _json(path, content):
    path.with_suffix(".json").write_text(json.dumps(_mapped(lambda v: v.tolist(), content)))


def _json_lines(path, content):
    rows = _steps(_mapped(lambda v: v.tolist(), content))
    path.with_suffix(".jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def _parquet(path, content):
    table = pa.table(_mapped(lambda v: v.tolist(), content))
    pq.write_table(table, path.with_suffix(".parquet"), row_group_size=2)


def _csv(path, content):
    columns = {}
    for key, rows in content.items():
        wide = {f"{key}_{n}": column for n, column in enumerate(rows.T)}
        columns |= wide if rows.ndim == 2 else {key: rows}
    pd.DataFrame(columns).to_csv(path.with_suffix(".csv"))


_BY_ROW = ("files", "flags", "starts", "ids")
_BY_ARRAY = (*_BY_ROW, "start rows", "end rows", "lengths", "padded", "numbered")
CONTAINERS = {
    "npz": (_npz, (*_BY_ARRAY, "ragged")),
    "npy": (_npy, (*_BY_ARRAY, "ragged", "by array")),
    "hdf5": (_hdf5, (*_BY_ARRAY, "groups", "by array")),
    "pickle": (_pickle, LAYOUTS),
    "torch": (_torch, LAYOUTS),
    "json": (_json, LAYOUTS),
    "json lines": (_json_lines, (*_BY_ROW, "padded", "ragged")),
    "parquet": (_parquet, (*_BY_ROW, "padded", "ragged")),
    "csv": (_csv, _BY_ROW),
}
