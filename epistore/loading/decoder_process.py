"""A process that decodes frames for a Loader, straight into memory that it shares with it.

It is a fresh interpreter that imports neither torch nor the user's script. It takes the messages
below from a socket, one at a time, and answers each `Decode` with None or with the error. Later
messages refer to a memory or a reader by its number.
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
    """Map some shared memory. Its file descriptor follows on the socket."""

    number: int
    size: int


class AddReader(NamedTuple):
    """Keep a pickled `FieldReader`."""

    number: int
    pickled: bytes


class Forget(NamedTuple):
    """Drop a memory or a reader."""

    number: int


class SharedArray(NamedTuple):
    """An array within the memory of this number."""

    memory: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype[Any]


class Decode(NamedTuple):
    """Carry out reads of one field. Each is a `Read` with a `SharedArray` as its `out`."""

    reader: int
    reads: list[tuple[Slots, SharedArray, Array | None]]


def serve(channel: socket.socket) -> None:
    connection = Connection(os.dup(channel.fileno()))
    known: dict[int, Any] = {}
    while True:
        match connection.recv():
            case AddMemory(number, size):
                [file] = socket.recv_fds(channel, 1, 1)[1]
                known[number] = map_shared(file, size)
                os.close(file)
            case AddReader(number, pickled):
                known[number] = pickled
            case Forget(number):
                del known[number]
            case Decode() as message:
                connection.send(_decode(message, known))


def _decode(message: Decode, known: dict[int, Any]) -> Exception | None:
    try:
        if isinstance(known[message.reader], bytes):  # unpickled here, where a failure is answered
            known[message.reader] = pickle.loads(known[message.reader])
        reads = [
            Read(slots, np.ndarray(a.shape, a.dtype, known[a.memory], a.offset, a.strides), at)
            for slots, a, at in message.reads
        ]
        known[message.reader].gather(*reads)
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
