"""`epistore bench`."""

import os
import time
import warnings
from collections.abc import Iterable, Iterator
from typing import Annotated, Any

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


def bench(
    path: Annotated[str, Argument(metavar="STORE", help="A store's path or URL.")],
    window: Annotated[int, Option(min=1, help="Steps per window.")] = 8,
    batch_size: Annotated[int, Option(min=1, help="Windows per batch.")] = 32,
    field: Annotated[
        list[str] | None, Option(metavar="GLOB", help="Read only these fields.")
    ] = None,
    device: Annotated[str | None, Option(help="Also deliver to this device, as in cuda.")] = None,
    seconds: Annotated[float, Option(min=0, help="How long to time each setting.")] = 1.5,
    shuffle_buffer: Annotated[
        list[str] | None, Option(metavar="SIZE", help="The sizes to try. Default: up to 8GB.")
    ] = None,
) -> None:
    """Find the fastest loader for a store on this machine.

    Example: epistore bench pusht.zarr --window 16 --batch-size 64
    """
    store = opening.open(path)
    windows = store.windows(window, fields=field or None)
    if not len(windows):
        raise UsageError(f"{store.path}: the store has no episodes to time.")
    size = sum(values.nbytes for values in windows[[0]].values())
    say(
        f"{len(windows):,} windows of {byte_size(size)}, batch {batch_size}, {usable_cores()} cores"
    )
    _rate(Loader(windows, batch_size), seconds)  # so that the first setting finds no colder cache
    rates = {
        name: _rate(loader, seconds) for name, loader in _settings(windows, batch_size, device)
    }
    for text in shuffle_buffer or _affordable_buffers(windows, batch_size):
        loader = Loader(windows, batch_size, device=device, shuffle_buffer=text)
        held = min(parse_size(text, "--shuffle-buffer") * window // size, len(windows))
        rates[f"Loader(shuffle_buffer={text!r})"] = _rate(loader, seconds, held)
    say_table(
        (name, f"{r:9,.0f} windows/s", f"{byte_size(r * size)}/s") for name, r in rates.items()
    )
    say(f"Best here: {max(rates, key=rates.__getitem__)}")


def _settings(windows: Windows, size: int, device: str | None) -> Iterator[tuple[str, Any]]:
    from torch.utils.data import DataLoader  # no other command should wait for torch

    cores = usable_cores()
    counts = [0, *(count for count in (2, 4, 8, 16, 32) if count <= max(2, cores))]
    for count in counts:
        yield f"Loader(workers={count})", Loader(windows, size, workers=count)
    if device is not None:
        yield f"Loader(device={device!r})", Loader(windows, size, device=device)
    dataset: Any = windows
    warnings.filterwarnings("ignore", "This DataLoader will create")
    for count in counts:
        loader = DataLoader(dataset, size, True, num_workers=count, persistent_workers=count > 0)
        yield f"DataLoader(num_workers={count})", loader


def _affordable_buffers(windows: Windows, batch_size: int) -> Iterator[str]:
    """Those that mix well, up to the first that holds everything."""
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    for text in _BUFFER_SIZES:
        choice = LaneChoice(sampler_of(windows), size := parse_size(text, text), batch_size)
        if choice.total_bytes and 2 * size <= memory and not choice.warnings(1):
            yield text
        if choice.holds_everything:
            return


def _rate(loader: Iterable[Any], seconds: float, held: int = 0) -> float:
    """Each round outlasts the windows `held` in a buffer, or it would time only their copying."""

    def sizes() -> Iterator[int]:
        while True:
            yield from (len(batch["step"]) for batch in loader)

    batches, rate = sizes(), 0.0
    next(batches)
    for duration in (seconds / 3, seconds):  # the first round warms up buffers and page tables
        start, count = time.perf_counter(), 0
        while count <= held or time.perf_counter() - start < duration:
            count += next(batches)
        rate = count / (time.perf_counter() - start)
    return rate
