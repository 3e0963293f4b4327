"""What may go wrong on the way from a server: which failures to retry, and how to word the rest.

The libraries' own retries neither go on from the last byte nor wait as long as a server asks.
Their messages may quote a signed URL, so those are neither repeated nor chained.
"""

import email.utils
import errno
import logging
import os
import random
import re
import socket
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any, TypeVar

from epistore.core.errors import EpistoreError
from epistore.io.url import Url

ATTEMPTS = 6
ATTEMPTS_TO_CONNECT = 2
"""The attempts for a server that has never answered, whose address is most likely wrong."""
FIRST_PAUSE_SECONDS = 0.5
MAX_PAUSE_SECONDS = 600
TIMEOUT_SECONDS = 60

_BUSY = (408, 425, 429)
_NO_LOGIN = re.compile(r"Credential|RefreshError|TokenRetrieval|SSOToken|Unauthorized|NonRetryable")
_UNFIT = re.compile(r"Certificate|ParamValidation|TooManyRedirects|ProfileNotFound")
_NO_CONNECTION = (errno.ECONNREFUSED, errno.EHOSTUNREACH, errno.ENETUNREACH)

T = TypeVar("T")
_sites_that_answered: set[str] = set()


class TransferError(EpistoreError):
    """Data that could not be fetched. It may well be sound, so `skip_bad` does not pass over it."""


class RefusedError(TransferError):
    """The server does not have it, or does not give it to us."""


class MissingError(RefusedError):
    """The server does not have it."""


class PageError(RefusedError):
    """The server gives a web page in its place."""


class UnreachableError(TransferError):
    """No connection to the server can be made, and this process has never had one."""


class ChangedError(TransferError):
    """The server holds another version of the file than before."""


class ShortReadError(ConnectionError):
    """An answer that lacks some of the bytes that were asked for."""


class WrongAnswerError(Exception):
    """An answer that is not the file. Its text is the cause and the remedy, without the place."""


class WrongPageError(Exception):
    """An answer that is a web page and not the file."""


def compressed(encoding: str) -> WrongAnswerError:
    return WrongAnswerError(
        f"it is served compressed (Content-Encoding: {encoding}), so its parts cannot be read. "
        "Download it first, or upload it without that encoding."
    )


def sent_a_page(place: object) -> PageError:
    return PageError(
        f"{place}: the server sent a web page in its place, such as one to sign in or a preview. "
        "Check the credentials, and name the files by their direct links or by a glob."
    )


def missing(place: object) -> MissingError:
    return MissingError(f"{place}: no such file or folder (HTTP 404). Check the URL.")


def changed(place: object) -> ChangedError:
    return ChangedError(
        f"{place}: it changed while it was being read. Run it again once nothing writes to it."
    )


def note_answer_from(url: Url) -> None:
    """Remember that a site has answered.

    A refused connection to it is then taken for a restart, and waited out.
    """
    _sites_that_answered.add(url.site)


def retried(place: object, request: Callable[[], T]) -> T:
    """What `request` returns, in a few attempts."""
    return next(resumed(place, lambda: [request()]))


def resumed(place: object, request: Callable[[], Iterable[T]]) -> Iterator[T]:
    """All that `request` yields, calling it again after each failure until some gain nothing."""
    failures = 0
    while True:
        try:
            for item in request():
                failures = 0
                yield item
            return
        except EpistoreError:
            raise
        except Exception as error:  # each library has its own kinds
            verdict, asked = _judge(place, error), _pause_asked(error)
            obstacle = _obstacle_to_connecting(error)
        if isinstance(verdict, TransferError):
            raise verdict
        failures += 1
        is_new = Url.parse(str(place)).site not in _sites_that_answered
        if obstacle and is_new and failures >= ATTEMPTS_TO_CONNECT:
            raise UnreachableError(
                f"{place}: the server cannot be reached ({obstacle}). Check the address, the "
                "network, and any endpoint or proxy that the environment names."
            )
        if asked:
            verdict += f", with a request to wait {asked:.0f} s"
        if failures == ATTEMPTS or asked > MAX_PAUSE_SECONDS:
            raise TransferError(
                f"{place}: it could not be fetched in {failures} attempts ({verdict}). Check the "
                "address and the network, and run it again; it resumes where it stopped."
            )
        if asked > 10:
            logging.getLogger("epistore").warning(f"{place}: {verdict}. Waiting.")
        time.sleep(asked + FIRST_PAUSE_SECONDS * 2 ** (failures - 1) * random.uniform(0.5, 1.5))


def _judge(place: object, error: BaseException) -> TransferError | str:
    """The error for a failure that will last, or the cause of one that may pass."""
    if isinstance(error, WrongPageError):
        return sent_a_page(place)
    if isinstance(error, WrongAnswerError):
        return TransferError(f"{place}: {error}")
    causes = list(_causes(error))
    if any(type(cause).__module__ == "aiohttp.http_exceptions" for cause in causes):
        return "the answer broke off"  # to which aiohttp gives a status 400 of its own
    status = status_of(error)
    kinds = " ".join(type(cause).__name__ for cause in causes)
    if status in (404, 410) or (status is None and isinstance(error, FileNotFoundError)):
        return missing(place)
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


def _obstacle_to_connecting(error: BaseException) -> str:
    """Why no connection was made, or "" if the failure came later."""
    for cause in _causes(error):
        if isinstance(cause, socket.gaierror):
            return "its name is not known"
        if isinstance(cause, OSError) and cause.errno in _NO_CONNECTION:
            return os.strerror(cause.errno)
    return ""


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or getattr(error, "kwargs", {}).get("error")  # botocore's place


def status_of(error: BaseException) -> int | None:
    """The HTTP status, wherever aiohttp, botocore or gcsfs keeps it."""
    for cause in _causes(error):
        status = _boto_answer(cause).get("HTTPStatusCode") or getattr(cause, "status", None)
        if isinstance(status := status or getattr(cause, "code", None), int) and status >= 300:
            return status
    return None


def _pause_asked(error: BaseException) -> float:
    """The seconds that the server asks for, by Retry-After or by the Hub's RateLimit header."""
    for cause in _causes(error):
        headers = getattr(cause, "headers", None) or _boto_answer(cause).get("HTTPHeaders", {})
        if (after := headers.get("retry-after", "")).isdecimal():
            return float(after)
        with suppress(ValueError):
            return max(0, email.utils.parsedate_to_datetime(after).timestamp() - time.time())
        if spent := re.search(r"\br=0\s*;\s*t=([0-9]+)", headers.get("ratelimit", "")):
            return float(spent[1])
    return 0


def _boto_answer(error: BaseException) -> dict[str, Any]:
    response = getattr(error, "response", None)
    return dict(response.get("ResponseMetadata", {})) if isinstance(response, dict) else {}
