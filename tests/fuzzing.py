"""Mutation fuzzing of the parsers written here. Only `EpistoreError` may come out of them.

Run as a program, since it caps the memory of its process and a crash must not take pytest along.
"""

import argparse
import itertools
import pickle
import random
import re
import resource
import shutil
import signal
import struct
import tempfile
import time
from collections import Counter, OrderedDict, deque
from pathlib import Path

import numpy as np
import psutil

import epistore
from epistore.format.array_file import crc32c
from epistore.io.file import File
from epistore.sources.containers.pickles import unpickle
from epistore.sources.containers.tfrecord import masked_crc, read_records
from tests.format.every_kind import FROZEN
from tests.stores import record_of, shard_of

SECONDS_PER_CASE = 20
SPARE_MEMORY = 2**30
NUMBERS = [0, 1, -1, 2, 255, 2**16, 2**31 - 1, 2**31, 2**32, 2**40, 2**63 - 1, -(2**63)]
VALUES = [*map(str, [*NUMBERS, 2**70]), "null", "true", "1.5", "[]", "{}", '""', '"../x"', "[[0]]"]


def mutate(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 1, 2, 5])):
        at, size = rng.randrange(len(data) + 1), rng.choice([1, 2, 4, 8])
        other = rng.randrange(len(data) + 1)
        data[at : at + rng.choice([0, size, size, size, len(data) * (rng.random() < 0.2)])] = (
            rng.choice(
                [
                    rng.randbytes(size),
                    struct.pack("<q", rng.choice(NUMBERS))[:size],
                    bytes(byte ^ 1 << rng.randrange(8) for byte in data[at : at + size]),
                    data[other : other + rng.choice([size, 40])],
                ]
            )
        )
    return bytes(data)


def mutate_json(data, rng):
    """Mostly still JSON, so that the mutation reaches what lies behind the JSON parser."""
    if rng.random() < 0.2:
        return mutate(data, rng)
    tokens = list(re.finditer(rb'-?\d+|"[^"]*"(?!:)|true|false|null|\[[\d,]*\]', data))
    token = rng.choice(tokens)
    value = rng.choice([rng.choice(VALUES).encode(), rng.choice(tokens)[0]])
    return data[: token.start()] + value + data[token.end() :]


def tfrecords(folder, rng):
    def framed(payload, length=None):
        header = struct.pack("<q", len(payload) if length is None else length)
        checks = [struct.pack("<I", masked_crc(part)) for part in (header, payload)]
        return header + checks[0] + payload + checks[1]

    whole = b"".join(framed(rng.randbytes(size)) for size in (0, 5, 300, 40))
    while True:
        lying = whole + framed(b"short", rng.choice(NUMBERS))  # a false length with a true checksum
        (folder / "x.tfrecord").write_bytes(mutate(rng.choice([whole, whole, lying]), rng))
        yield lambda: list(read_records(File.on_disk(folder / "x.tfrecord")))


def pickles(folder, rng):
    arrays = [
        np.arange(6.0).reshape(2, 3).T,
        np.array(["a", 1], object),
        np.float32(2),
        np.ones(2, ">i2"),
    ]
    value = [OrderedDict(a=arrays, b=(1, None, b"x", "y", 2.5, 10**30)), {"again": arrays}]
    value += [argparse.Namespace(obs=arrays), deque([1])]  # read without their classes
    seeds = [pickle.dumps(value, protocol) for protocol in range(6)]
    while True:
        yield lambda: unpickle(mutate(rng.choice(seeds), rng), "fuzz.pkl")


def shards(folder, rng):
    """Chunks and their index. Half of the time the index's checksum is made right again."""
    root = small_store(folder)
    files = [
        shard_of(root, name, part) for part in range(4) for name in ("frames/top", "words/ends")
    ]
    files += [
        shard_of(root, name) for name in ("seq_lengths", "points/bytes", "episode/attrs/bytes")
    ]

    def mutate_shard(data):
        if rng.random() < 0.5:
            return mutate(data, rng)
        chunks = next(
            n
            for n in (1, 2, 3, 4, 5)
            if crc32c(data[-4 - 16 * n : -4]).to_bytes(4, "little") == data[-4:]
        )
        index = mutate(data[-4 - 16 * chunks : -4], rng).ljust(16 * chunks)[: 16 * chunks]
        return data[: -4 - 16 * chunks] + index + crc32c(index).to_bytes(4, "little")

    return cases_of(root, files, mutate_shard, rng)


def records(folder, rng):
    """The commit record, and the metadata of parts and arrays."""
    root = small_store(folder)
    nodes = sorted((root / record_of(root)["parts"][1]["path"]).rglob("zarr.json"))
    files = [root / "zarr.json"] * 2 * len(nodes) + nodes
    return cases_of(root, files, lambda data: mutate_json(data, rng), rng)


def small_store(folder):
    return Path(shutil.copytree(FROZEN, folder / "store"))


def cases_of(root, files, change, rng):
    def read():
        store = epistore.open(root)
        for index in rng.sample(range(len(store)), min(2, len(store))):
            store.read(index), store.attrs(index), store.final(index)
        store.windows(2, fields="*")[:]

    while True:
        file = rng.choice(files)
        data = file.read_bytes()
        file.write_bytes(change(data))
        yield read if rng.random() < 0.8 else lambda: epistore.verify(root)
        file.write_bytes(data)


def too_slow(*_):
    raise SystemExit(f"a case took over {SECONDS_PER_CASE} s")


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--cases", type=int, help="per parser")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="per parser")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    epistore.open(FROZEN).read(0)  # loads the libraries, which the cap is not about
    cap = psutil.Process().memory_info().vms + SPARE_MEMORY
    resource.setrlimit(resource.RLIMIT_AS, (cap, resource.getrlimit(resource.RLIMIT_AS)[1]))
    signal.signal(signal.SIGALRM, too_slow)
    for target in (tfrecords, pickles, shards, records):
        outcomes, deadline = Counter(accepted=0, refused=0), time.monotonic() + options.seconds
        with tempfile.TemporaryDirectory() as folder:
            cases = target(Path(folder), random.Random(options.seed))
            for number, case in enumerate(itertools.islice(cases, options.cases)):
                signal.alarm(SECONDS_PER_CASE)
                try:
                    case()
                    outcomes["accepted"] += 1
                except epistore.EpistoreError:
                    outcomes["refused"] += 1
                except BaseException as error:
                    error.add_note(f"{target.__name__}, seed {options.seed}, case {number}")
                    raise
                if time.monotonic() > deadline:
                    break
        print(f"{target.__name__}: {outcomes['accepted']} accepted, {outcomes['refused']} refused")


if __name__ == "__main__":
    main()
