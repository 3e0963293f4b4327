"""`epistore bench`."""

import os
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Annotated, Any, NamedTuple

from typer import Argument, Option

from epistore.api import opening
from epistore.cli.output import byte_size, say, say_table
from epistore.core.errors import UsageError
from epistore.core.machine import usable_cores
from epistore.core.sizes import parse_size
from epistore.loading.datasets import Windows, sampler_of
from epistore.loading.loader import Loader
from epistore.sampling.lane_choice import LaneChoice

# Each is tried if the machine has twice that memory.
_BUFFER_SIZES = ("500MB", "2GB", "8GB")
_WORKERS = (0, 1, 2, 4, 8, 16, 32)
_MAX_WAITING_WHEN_FED = 0.02
# More than a loader prepares ahead, or a slow one would seem to keep up.
_MIN_STEPS = 80


class _Setting(NamedTuple):
    name: str
    make: Callable[[], Iterable[Any]]
    held: int = 0
    """The windows in its shuffle buffer. Timing fewer would time only their copying."""


def bench(
    path: Annotated[str, Argument(metavar="STORE", help="A store's path or URL.")],
    window: Annotated[int, Option(min=1, help="Steps per window.")] = 8,
    batch_size: Annotated[int, Option(min=1, help="Windows per batch.")] = 32,
    field: Annotated[
        list[str] | None, Option(metavar="GLOB", help="Read only these fields.")
    ] = None,
    resize: Annotated[
        str | None, Option(metavar="HxW", help="Serve frames at this size, such as 224x224.")
    ] = None,
    device: Annotated[str | None, Option(help="Also deliver to this device, as in cuda.")] = None,
    seconds: Annotated[float, Option(min=0, help="How long to time each setting.")] = 1.5,
    shuffle_buffer: Annotated[
        list[str] | None, Option(metavar="SIZE", help="The sizes to try. Default: up to 8GB.")
    ] = None,
    step_ms: Annotated[
        float | None,
        Option(min=0, help="Your training step's time. Finds the cheapest loader that keeps up."),
    ] = None,
) -> None:
    """Find the fastest loader for a store on this machine, or the cheapest that is fast enough.

    Example: epistore bench pusht.zarr --window 16 --batch-size 64 --step-ms 40
    """
    store = opening.open(path)
    windows = store.windows(window, fields=field or None, resize=resize)
    if not len(windows):
        raise UsageError(f"{store.path}: the store has no episodes to time.")
    size = sum(values.nbytes for values in windows[[0]].values())
    cores = usable_cores()
    say(f"{len(windows):,} windows of {byte_size(size)}, batch {batch_size}, {cores} cores")

    def loader(**options: Any) -> _Setting:
        arguments = ", ".join(f"{key}={v!r}" for key, v in options.items() if v is not None)
        buffer = options.get("shuffle_buffer")
        held = (
            min(parse_size(buffer, "--shuffle-buffer") * window // size, len(windows))
            if buffer
            else 0
        )
        return _Setting(
            f"Loader({arguments})", partial(Loader, windows, batch_size, **options), held
        )

    counts = [count for count in _WORKERS if count <= max(2, cores)]
    buffers = shuffle_buffer or list(_affordable_buffers(windows, batch_size))
    _time(loader(), seconds)  # so that the first setting finds no colder cache
    if step_ms is not None:
        by_cost = [
            loader(workers=count, shuffle_buffer=buffer, device=device)
            for count in counts
            for buffer in (None, *buffers)
        ]
        _say_cheapest(by_cost, seconds, step_ms)
        return
    settings = [
        *(loader(workers=count) for count in counts),
        *([loader(device=device)] if device else []),
        *(_data_loader(windows, batch_size, count) for count in counts),
        *(loader(shuffle_buffer=buffer, device=device) for buffer in buffers),
    ]
    rates = {setting.name: _time(setting, seconds)[0] for setting in settings}
    say_table(
        (name, f"{r:9,.0f} windows/s", f"{byte_size(r * size)}/s") for name, r in rates.items()
    )
    say(f"Best here: {max(rates, key=rates.__getitem__)}")


def _say_cheapest(by_cost: list[_Setting], seconds: float, step_ms: float) -> None:
    """Cores count as dearer than memory."""
    waits = {}
    for setting in by_cost:
        waits[setting.name] = _time(setting, seconds, step_ms / 1000)[1]
        if waits[setting.name] <= _MAX_WAITING_WHEN_FED:
            break
    say_table((name, f"waits {share:4.0%} of the time") for name, share in waits.items())
    best = min(waits, key=waits.__getitem__)
    if waits[best] <= _MAX_WAITING_WHEN_FED:
        say(f"The cheapest that keeps a step of {step_ms:g} ms fed: {best}")
    else:
        say(f"Nothing here keeps a step of {step_ms:g} ms fed. The least waiting: {best}")
        say("It needs more cores, or a store that costs less to read: see --resize and --codec.")


def _data_loader(windows: Any, batch_size: int, workers: int) -> _Setting:
    from torch.utils.data import DataLoader  # no other command should wait for torch

    warnings.filterwarnings("ignore", "This DataLoader will create")
    options: dict[str, Any] = {"num_workers": workers, "persistent_workers": workers > 0}
    make = partial(DataLoader, windows, batch_size, shuffle=True, **options)
    return _Setting(f"DataLoader(num_workers={workers})", make)


def _affordable_buffers(windows: Windows, batch_size: int) -> Iterator[str]:
    """Those that mix well, up to the first that holds everything."""
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    for text in _BUFFER_SIZES:
        choice = LaneChoice(sampler_of(windows), size := parse_size(text, text), batch_size)
        if choice.total_bytes and 2 * size <= memory and not choice.warnings(1):
            yield text
        if choice.holds_everything:
            return


def _time(setting: _Setting, seconds: float, step_seconds: float = 0) -> tuple[float, float]:
    """Windows a second, and the share of the time that went to waiting for them."""
    loader = setting.make()

    def epochs() -> Iterator[Any]:
        while True:
            yield from loader

    batches = loader.forever() if isinstance(loader, Loader) else epochs()
    next(batches)
    for share in (1 / 3, 1):  # the first round warms up buffers and page tables
        start, count, busy = time.perf_counter(), 0, 0.0
        duration = share * max(seconds, _MIN_STEPS * step_seconds)
        while count <= setting.held or time.perf_counter() - start < duration:
            count += len(next(batches)["step"])
            busy += _keep_busy(step_seconds)
        passed = time.perf_counter() - start
    return count / passed, 1 - busy / passed


def _keep_busy(seconds: float) -> float:
    """As a trainer does, it takes a core and gives up the interpreter's lock in each torch call."""
    import torch

    start, tensor = time.perf_counter(), torch.zeros(1)
    while (passed := time.perf_counter() - start) < seconds:
        tensor.add_(1)
    return passed
