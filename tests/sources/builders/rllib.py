"""RLlib's rows, packed as Ray packs them."""

import base64
import json
import pickle

import lz4.frame
import numpy as np

from tests.expected import Expected


def pack(value):
    return base64.b64encode(lz4.frame.compress(pickle.dumps(value, 5))).decode("ascii")


def episode(eps_id, length, done=True):
    """An episode's columns under RLlib's names."""
    rng = np.random.default_rng([length, *str(eps_id).encode()])
    observations = rng.normal(size=(length + 1, 3)).astype(np.float32)
    return {
        "obs": observations[:-1],
        "new_obs": observations[1:],
        "actions": rng.integers(4, size=length),
        "rewards": rng.normal(size=length).astype(np.float32),
        "terminateds": (np.arange(length) == length - 1) & done,
        "truncateds": np.zeros(length, bool),
        "eps_id": np.full(length, eps_id),
        "t": np.arange(length),
    }


def part(columns, start, stop=None):
    return {key: values[start:stop] for key, values in columns.items()}


def without(columns, *keys):
    return {key: values for key, values in columns.items() if key not in keys}


def row(*parts, packed=("obs", "new_obs")):
    """A SampleBatch of the parts, one after another."""
    columns = {key: np.concatenate([each[key] for each in parts]) for key in parts[0]}
    cells = {k: pack(v) if k in packed else v.tolist() for k, v in columns.items()}
    return {"type": "SampleBatch", **cells}


def write(file, rows):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("".join(f"{r if isinstance(r, str) else json.dumps(r)}\n" for r in rows))
    return file


def expected(columns, incomplete=None, **attrs):
    names = {"obs": "observations", "terminateds": "terminated", "truncateds": "truncated"}
    fields = {names.get(k, k): v for k, v in without(columns, "new_obs", "eps_id").items()}
    final = {"observations": columns["new_obs"][-1]} if "new_obs" in columns else {}
    if "eps_id" in columns:
        attrs["eps_id"] = columns["eps_id"][0].item()
    return Expected(fields, final, {"incomplete": incomplete, **attrs})


def build(folder):
    a, b, c, d = (episode(10**18 + number, length) for number, length in enumerate((4, 7, 3, 5)))
    name = "output-2024-01-01_00-00-0{}_worker-{}_{}.json".format
    write(folder / name(0, 1, 0), [row(part(a, 0, 2), part(b, 0, 3)), row(part(a, 2))])
    write(folder / name(1, 2, 0), [row(d)])
    write(folder / name(2, 1, 1), [row(part(b, 3), c)])
    return [expected(each) for each in (a, b, c, d)]
