"""The results, as they are printed and as a page of the docs. Only the first shows targets."""

import os
import platform
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from textwrap import fill

import epistore
from epistore.core.machine import usable_cores


@dataclass
class Target:
    what: str
    measured: float
    at_least: float | None = None
    at_most: float | None = None

    def row(self):
        measured = f"{self.measured:,.0f}" if self.measured >= 100 else f"{self.measured:.3g}"
        if self.at_least is None and self.at_most is None:
            return self.what, measured, "", ""
        is_met = (
            self.measured <= self.at_most
            if self.at_least is None
            else self.measured >= self.at_least
        )
        wanted = f"≤ {self.at_most:g}" if self.at_least is None else f"≥ {self.at_least:g}"
        return self.what, measured, wanted, "met" if is_met else "**missed**"


@dataclass
class Table:
    head: tuple[str, ...]
    rows: list
    text_columns: int = 1
    """The others hold numbers, and are aligned to the right."""

    def markdown(self):
        rule = ["---" if at < self.text_columns else "--:" for at in range(len(self.head))]
        lines = [self.head, rule, *self.rows] if self.rows else []
        return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def table_of(results):
    """All that was measured of some readers."""
    head = "reader", "workers", "windows/s", "CPU µs/window", "PSS MB", "first batch ms", "disk MB"
    rows = [
        (
            r.name,
            "auto" if r.workers is None else r.workers,
            f"{r.rate:,.0f}",
            f"{r.cpu * 1e6:,.{int(r.cpu < 1e-4)}f}",
            f"{r.pss / 1e6:,.0f}",
            f"{r.first_batch * 1e3:,.0f}",
            f"{r.disk / 1e6:,.0f}",
        )
        for r in results
    ]
    return Table(head, rows)


@dataclass
class Section:
    title: str
    about: str
    targets: list[Target] = field(default_factory=list)
    table: Table | None = None
    draw: Callable[[Path], None] | None = None
    """Saves the section's chart."""

    def markdown(self, with_targets=True):
        rows = [target.row() for target in self.targets if with_targets]
        targets = Table(("figure", "measured", "target", ""), rows)
        tables = [table.markdown() for table in (self.table, targets) if table]
        return "\n\n".join(filter(None, [f"## {self.title}", fill(self.about, 110), *tables]))


def write_page(docs: Path, sections, options):
    packages = ", ".join(
        f"{name} {version(name)}" for name in ("numpy", "torch", "av", "torchrl", "h5py", "zarr")
    )
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    machine = (
        f"One run of epistore {epistore.__version__} on {usable_cores()} cores of {_processor()} "
        f"with {memory:.0f} GiB, {platform.system()}, Python {platform.python_version()}, "
        f"{packages}. A speed is the median of {options.rounds} rounds or more. "
        "epistore's rows use its `Loader` unless they say otherwise. "
        "[Performance](performance.md#method) gives the method, and "
        "this command writes the page anew:"
    )
    footage = f"{options.footage.name} " if options.footage else ""
    command = f"```console\n$ tools/bench {footage}--lossy-peers --pusht {options.pusht.name}\n```"
    texts = [section.markdown(with_targets=False) for section in sections]
    page = "\n\n".join(["# Measured figures", fill(machine, 110), command, *texts])
    (docs / "figures.md").write_text(f"{page}\n")
    for section in sections:
        if section.draw:
            section.draw(docs / "speed.png")


def _processor():
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(": ")[2] for line in lines if line.startswith("model name")]
    return names[0] if names else platform.machine()
