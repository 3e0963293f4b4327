"""A process that decodes frames for a Loader, straight into memory that it shares with it.

It is a fresh interpreter that imports neither torch nor the user's script. It takes its orders
from a socket, one at a time, and answers each `Decode` with None or with the error.
"""

import os
import pickle
import socket
import sys
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np

from epistore.core.errors import EpistoreError
from epistore.core.machine import exit_with_parent
from epistore.core.rows import Array
from epistore.core.slots import Read, Slots
from epistore.io.shared_memory import map_shared


class AddMemory(NamedTuple):
    """Its file follows on the socket."""

    number: int
    size: int


class AddReader(NamedTuple):
    number: int
    pickled: bytes


class Forget(NamedTuple):
    number: int


class SharedArray(NamedTuple):
    memory: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype[Any]


class Decode(NamedTuple):
    """`Read`s of one field, each as its slots, its target and its places in that."""

    reader: int
    reads: list[tuple[Slots, SharedArray, Array | None]]


def serve(channel: socket.socket) -> None:
    orders = Connection(os.dup(channel.fileno()))
    known: dict[int, Any] = {}
    while True:
        match orders.recv():
            case AddMemory(number, size):
                [file] = socket.recv_fds(channel, 1, 1)[1]
                known[number] = map_shared(file, size)
                os.close(file)
            case AddReader(number, pickled):
                known[number] = pickled
            case Forget(number):
                del known[number]
            case Decode() as order:
                orders.send(_decode(order, known))


def _decode(order: Decode, known: dict[int, Any]) -> Exception | None:
    try:
        if isinstance(known[order.reader], bytes):  # unpickled here, where a failure is answered
            known[order.reader] = pickle.loads(known[order.reader])
        reads = [
            Read(slots, np.ndarray(a.shape, a.dtype, known[a.memory], a.offset, a.strides), at)
            for slots, a, at in order.reads
        ]
        known[order.reader].gather(*reads)
    except EpistoreError as error:
        return error
    except Exception as error:  # it may not pickle
        return EpistoreError(f"a decoding process failed: {error!r}.")
    return None


def main() -> None:
    channel, parent = map(int, sys.argv[1:])
    exit_with_parent(parent)
    if sys.platform == "linux":
        # So that being woken for a job does not take the core from the trainer that sent it.
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    with suppress(EOFError, ConnectionError):
        serve(socket.socket(fileno=channel))
    os._exit(0)
