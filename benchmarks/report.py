"""The results, as they are printed and as a page of the docs. Only the first shows targets."""

import os
import platform
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path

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
class Section:
    title: str
    about: str
    targets: list[Target]
    results: list = field(default_factory=list)

    def markdown(self, with_targets=True):
        head = (
            "reader",
            "workers",
            "windows/s",
            "CPU µs/window",
            "PSS MB",
            "first batch ms",
            "disk MB",
        )
        rows = [
            (
                r.name,
                "auto" if r.workers is None else r.workers,
                f"{r.rate:,.0f}",
                "" if r.cpu is None else f"{r.cpu * 1e6:,.{int(r.cpu < 1e-4)}f}",
                "" if r.pss is None else f"{r.pss / 1e6:,.0f}",
                "" if r.first_batch is None else f"{r.first_batch * 1e3:,.0f}",
                f"{r.disk / 1e6:,.0f}",
            )
            for r in self.results
        ]
        shown = slice(None if with_targets else 2)
        figures = [target.row()[shown] for target in self.targets]
        targets = _table(("figure", "measured", "target", "")[shown], figures)
        return "\n\n".join(
            filter(None, [f"## {self.title}", self.about, _table(head, rows), targets])
        )


def write_page(page: Path, sections, footage):
    """Sections that were not measured stay as they are, and new ones go last."""
    packages = ", ".join(
        f"{name} {version(name)}" for name in ("numpy", "torch", "av", "torchrl", "h5py", "zarr")
    )
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    head = (
        "# Measured figures\n\n"
        "`tools/bench` writes this page; [Performance](performance.md) gives the method.\n\n"
        f"{usable_cores()} cores of {_processor()}, {memory:.0f} GiB, {platform.system()}, "
        f"Python {platform.python_version()}, {packages}. "
        f"Frames: {f'`{footage.name}`' if footage else 'made up'}."
    )
    texts = [f"## {text.strip()}" for text in page.read_text().split("\n## ")[1:]]
    texts += [section.markdown(with_targets=False) for section in sections]
    by_title = {text.partition("\n")[0]: text for text in texts}
    page.write_text("\n\n".join([head, *by_title.values()]) + "\n")


def _table(head, rows):
    lines = [head, ["---", *["--:"] * (len(head) - 1)], *rows] if rows else []
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def _processor():
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(": ")[2] for line in lines if line.startswith("model name")]
    return names[0] if names else platform.machine()
