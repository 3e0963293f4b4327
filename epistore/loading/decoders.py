"""The trainer's end of the processes that decode for a Loader.

Decoding holds the interpreter's lock for much of its time, which the trainer needs to launch its
kernels. Here the trainer only sends row numbers. The pools of `multiprocessing` and loky are not
used, since they need a thread in the trainer, and named semaphores in /dev/shm.
"""

import os
import pickle
import socket
import subprocess
import sys
import threading
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from multiprocessing.connection import Connection

import numpy as np

from epistore.core.errors import EpistoreError
from epistore.core.rows import Array
from epistore.core.slots import Read, StoredValues
from epistore.io.shared_memory import new_shared_memory
from epistore.loading.decoder_process import AddMemory, AddReader, Decode, Forget, SharedArray

# With more, answers could fill the socket while the trainer waits to send, and both would hang.
_MAX_JOBS_PER_PROCESS = 128
# Once every process has so many jobs, none is given work ahead of need: a job that was sent cannot
# move to a process that falls idle.
_JOBS_WHEN_BUSY = 8
_START = "from epistore.loading.decoder_process import main; main()"


class DecodeJob:
    """Some reads that were sent to a process.

    It holds their targets, so that memory is not reused while the process may still write to it.
    """

    def __init__(self, process: "_Process", reads: Sequence[Read]) -> None:
        self._process, self._reads = process, reads
        self._error: Exception | None = None
        self.is_done = False

    def set_answer(self, error: Exception | None) -> None:
        self._error, self._reads, self.is_done = error, (), True

    def wait(self) -> Exception | None:
        """Returns the error that the process met, or None once it has written the rows."""
        while not self.is_done:
            self._process.take_answer(self)
        return self._error


class Decoders:
    """The decoding processes, which end with this object. One thread at a time may give work."""

    def __init__(self, processes: int) -> None:
        self._processes: list[_Process] = []
        weakref.finalize(self, _end_all, self._processes)
        self._processes.extend(_Process() for _ in range(processes))
        self._numbers = count()
        self._memories: dict[int, int] = {}
        """The number by which the processes know each memory, by its address here."""
        self._readers = weakref.WeakKeyDictionary[StoredValues, int]()
        self._forgotten = deque[int]()
        """The numbers of memories and readers that are gone here, and that the processes hold."""

    def __len__(self) -> int:
        return len(self._processes)

    @property
    def are_alive(self) -> bool:
        return all(process.is_alive for process in self._processes)

    @property
    def are_busy(self) -> bool:
        return all(len(process.jobs) >= _JOBS_WHEN_BUSY for process in self._processes)

    def new_memory(self, size: int, is_reserved: bool = True) -> Array:
        """Bytes that the processes can write to. Unless `is_reserved`, pages come on first use."""
        (file, memory), number = new_shared_memory(size, is_reserved), next(self._numbers)
        try:
            self._send_to_all(AddMemory(number, size), file)
        finally:
            os.close(file)
        self._memories[memory.ctypes.data] = number
        weakref.finalize(memory, self._memories.pop, memory.ctypes.data).atexit = False
        weakref.finalize(memory, self._forgotten.append, number).atexit = False
        return memory

    def can_write_to(self, out: Array) -> bool:
        return isinstance(out.base, np.ndarray) and out.base.ctypes.data in self._memories

    def submit(self, values: StoredValues, reads: Sequence[Read]) -> DecodeJob:
        """Send reads to the process that has the fewest jobs left."""
        if values not in self._readers:
            self._send_to_all(AddReader(number := next(self._numbers), pickle.dumps(values)))
            self._readers[values] = number
            weakref.finalize(values, self._forgotten.append, number).atexit = False
        message = Decode(
            self._readers[values], [(s, self._shared_array(out), at) for s, out, at in reads]
        )
        process = min(self._processes, key=lambda each: len(each.jobs))
        while len(process.jobs) >= _MAX_JOBS_PER_PROCESS:
            process.take_answer()
        job = DecodeJob(process, reads)
        process.send(message, job=job)
        return job

    def catch_up(self) -> None:
        """Have the processes free what is no longer used, and take the answers that are ready."""
        while self._forgotten:
            self._send_to_all(Forget(self._forgotten.popleft()))
        for process in self._processes:
            process.take_ready_answers()

    def _shared_array(self, out: Array) -> SharedArray:
        assert out.base is not None
        start = out.base.ctypes.data
        place = self._memories[start], out.ctypes.data - start
        return SharedArray(*place, out.shape, out.strides, out.dtype)

    def _send_to_all(self, message: object, file: int | None = None) -> None:
        for process in self._processes:
            process.send(message, file)


class _Process:
    def __init__(self) -> None:
        self.jobs = deque[DecodeJob]()
        """The jobs that are not answered yet, oldest first."""
        self._owner, self._lock = os.getpid(), threading.Lock()
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._socket.setblocking(True)
            theirs.setblocking(True)
            # Its own process group keeps Ctrl-C from it, so a notebook's loader outlives that.
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-c", _START, str(theirs.fileno()), str(self._owner)],
                env=os.environ | _environment(),
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                process_group=0,
            )
        self._connection = Connection(os.dup(self._socket.fileno()))

    @property
    def is_alive(self) -> bool:
        return self._owner == os.getpid() and self._child.poll() is None

    def send(self, message: object, file: int | None = None, job: DecodeJob | None = None) -> None:
        with self._ending_on_error():
            self.jobs.extend([job] if job else [])
            self._connection.send(message)
            if file is not None:
                socket.send_fds(self._socket, [b"."], [file])

    def take_answer(self, awaited: DecodeJob | None = None) -> None:
        """Wait for the next answer, unless another thread has meanwhile taken that of `awaited`."""
        with self._lock:
            if self.jobs and not (awaited and awaited.is_done):
                self._read_answer()

    def take_ready_answers(self) -> None:
        if self._lock.acquire(blocking=False):  # or else another thread is taking them
            try:
                while self.jobs and self._connection.poll():
                    self._read_answer()
            finally:
                self._lock.release()

    def end(self) -> None:
        if self._owner == os.getpid():
            self._child.kill()
            self._child.wait()

    def close(self) -> None:
        self.end()
        self._connection.close()
        self._socket.close()

    def _read_answer(self) -> None:
        with self._ending_on_error():
            answer = self._connection.recv()
            self.jobs.popleft().set_answer(answer)

    @contextmanager
    def _ending_on_error(self) -> Iterator[None]:
        """End the process on any error: after half a message, as on Ctrl-C, it is out of step."""
        try:
            yield
        except BaseException as error:
            self.end()
            if not isinstance(error, EOFError | OSError):
                raise
            status = self._child.returncode
            raise EpistoreError(
                f"a process that decodes for this Loader has ended (status {status}). "
                "If the machine ran out of memory, use fewer workers or a smaller shuffle_buffer. "
                "The next loop starts new processes, and workers=0 needs none."
            ) from error


def _environment() -> dict[str, str]:
    return {
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        # No pools of threads for NumPy to start.
        "OPENBLAS_NUM_THREADS": "1",
        "OMP_NUM_THREADS": "1",
        # glibc would give each frame's memory back to the kernel, and fault it in for the next.
        "MALLOC_MMAP_THRESHOLD_": str(2**25),
        "MALLOC_TRIM_THRESHOLD_": str(2**28),
    }


def _end_all(processes: list[_Process]) -> None:
    for process in processes:
        process.close()
