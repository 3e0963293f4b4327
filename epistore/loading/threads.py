"""The threads of a loader. They last for one loop only, so a fork between loops finds none."""

import sys
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

T = TypeVar("T")


@contextmanager
def threads_for_one_loop(count: int) -> Iterator[Executor]:
    """With a count of 0, work is done by the caller as it is submitted."""
    pool = ThreadPoolExecutor(count, thread_name_prefix="epistore") if count else _AtOnce()
    is_finalizing = sys.is_finalizing
    try:
        yield pool
    finally:
        # An abandoned loop may end only as Python exits, when the pool's module is half gone. It
        # may also be collected on one of its own threads, which is why this does not wait.
        if not is_finalizing():
            pool.shutdown(wait=False, cancel_futures=True)


class _AtOnce(Executor):
    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        future: Future[T] = Future()
        try:
            future.set_result(fn(*args, **kwargs))
        except Exception as error:
            future.set_exception(error)
        return future


def succeeds(future: Future[Any]) -> bool:
    """Waits for it to end."""
    try:
        return future.exception() is None
    except CancelledError:
        return False
