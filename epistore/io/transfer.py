"""What may go wrong on the way from a server: which failures to retry, and how to word the rest.

A driver's own message may quote a signed URL, so it is neither repeated nor chained.
"""

import os
import random
import re
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from epistore.core.errors import EpistoreError

ATTEMPTS = 6
FIRST_PAUSE_SECONDS = 0.5

_BUSY = (408, 425, 429)
_NO_LOGIN = re.compile(r"Credential|RefreshError|TokenRetrieval|SSOToken|Unauthorized")
_UNFIT = re.compile(r"Certificate|ParamValidation|TooManyRedirects|ProfileNotFound|OfflineMode")

T = TypeVar("T")


class TransferError(EpistoreError):
    """Data that could not be fetched. It may well be sound, so `skip_bad` does not pass over it."""


class RefusedError(TransferError):
    """The server does not have it, or does not give it to us."""


class MissingError(RefusedError):
    """The server does not have it."""


def changed(place: object) -> TransferError:
    return TransferError(
        f"{place}: it changed while it was being read. Run it again once nothing writes to it."
    )


def retried(place: object, request: Callable[[], T], progress: Callable[[], int] = int) -> T:
    """What `request` returns, in a few attempts. One that adds to `progress` does not count."""
    failures, reached = 0, progress()
    while True:
        try:
            return request()
        except EpistoreError:
            raise
        except Exception as error:  # each driver has its own kinds
            verdict = _judge(place, error)
        if isinstance(verdict, TransferError):
            raise verdict
        failures, reached = (failures + 1 if progress() == reached else 1), progress()
        if failures == ATTEMPTS:
            raise TransferError(
                f"{place}: it could not be fetched in {ATTEMPTS} attempts ({verdict}). Check the "
                "address and the network, and run it again; it resumes where it stopped."
            )
        time.sleep(FIRST_PAUSE_SECONDS * 2 ** (failures - 1) * random.uniform(0.5, 1.5))


def _judge(place: object, error: BaseException) -> TransferError | str:
    """The error for a failure that will last, or the cause of one that may pass."""
    causes = list(_causes(error))
    if any(type(cause).__module__ == "aiohttp.http_exceptions" for cause in causes):
        return "the answer broke off"  # to which aiohttp gives a status 400 of its own
    status = next(filter(None, map(_status, causes)), None)
    kinds = " ".join(type(cause).__name__ for cause in causes)
    if status in (404, 410) or (status is None and isinstance(error, FileNotFoundError)):
        return MissingError(f"{place}: no such file or folder (HTTP 404). Check the URL.")
    if status is not None and (status in _BUSY or status >= 500):
        return f"HTTP {status}"
    if status is not None or _NO_LOGIN.search(kinds):
        return RefusedError(
            f"{place}: access is refused ({f'HTTP {status}' if status else 'no valid credentials'})"
            ". Check the URL and the credentials, and sign it again if it has expired."
        )
    if isinstance(error, ValueError) or _UNFIT.search(kinds):
        return TransferError(
            f"{place}: it cannot be requested ({type(error).__name__}). Check the URL, and the "
            "endpoint and certificates that the environment names."
        )
    numbers = (cause.errno for cause in causes if isinstance(cause, ConnectionError))
    return next((os.strerror(number) for number in numbers if number), type(error).__name__)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _status(error: BaseException) -> int | None:
    """The HTTP status, wherever aiohttp, botocore, huggingface_hub or gcsfs keeps it."""
    response = getattr(error, "response", None)
    if isinstance(response, dict):
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    elif isinstance(error, OSError) and str(error).startswith("Forbidden"):
        status = 403
    else:
        status = getattr(response, "status_code", None) or getattr(error, "status", None)
        status = status or getattr(error, "code", None)
    return status if isinstance(status, int) and status >= 300 else None
