"""The results as a page of the docs, and its chart."""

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
        if self.at_least is None and self.at_most is None:
            return self.what, f"{self.measured:,.3g}", "", ""
        is_met = (
            self.measured <= self.at_most
            if self.at_least is None
            else self.measured >= self.at_least
        )
        wanted = f"≤ {self.at_most:g}" if self.at_least is None else f"≥ {self.at_least:g}"
        return self.what, f"{self.measured:,.3g}", wanted, "met" if is_met else "**missed**"


@dataclass
class Section:
    title: str
    about: str
    targets: list[Target]
    results: list = field(default_factory=list)

    def markdown(self):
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
                f"{r.cpu * 1e6:,.{int(r.cpu < 1e-4)}f}",
                f"{r.pss / 1e6:,.0f}",
                f"{r.first_batch * 1e3:,.0f}",
                f"{r.disk / 1e6:,.0f}",
            )
            for r in self.results
        ]
        targets = _table(("figure", "measured", "target", ""), [t.row() for t in self.targets])
        return "\n\n".join(
            filter(None, [f"## {self.title}", self.about, _table(head, rows), targets])
        )


def write_page(folder: Path, sections, footage):
    packages = ", ".join(
        f"{name} {version(name)}" for name in ("numpy", "torch", "torchrl", "h5py", "zarr")
    )
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    head = (
        "# Measured figures\n\n"
        "`tools/bench` writes this page; [Performance](performance.md) gives the method.\n\n"
        f"{usable_cores()} cores of {_processor()}, {memory:.0f} GiB, {platform.system()}, "
        f"Python {platform.python_version()}, {packages}. "
        f"Frames: {f'`{footage.name}`' if footage else 'made up'}."
    )
    (folder / "figures.md").write_text(
        "\n\n".join([head, *(s.markdown() for s in sections)]) + "\n"
    )
    _draw(folder / "speed.png", sections[:2])


def _table(head, rows):
    lines = [head, ["---", *["--:"] * (len(head) - 1)], *rows] if rows else []
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def _processor():
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(": ")[2] for line in lines if line.startswith("model name")]
    return names[0] if names else platform.machine()


def _draw(path, sections):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 3.8), layout="constrained")
    for axes, section in zip(figure.subplots(1, len(sections)), sections, strict=True):
        best = {
            r.name: r.rate
            for r in sorted(section.results, key=lambda r: r.rate)
            if "(" not in r.name
        }
        colours = [
            "#1f6feb" if "epistore" in n else "#444" if "limit" in n else "#b0b7c0" for n in best
        ]
        axes.bar_label(
            axes.barh(list(best), list(best.values()), color=colours), fmt="{:,.0f}", padding=3
        )
        axes.set(title=section.title, xlabel="shuffled windows per second", xticks=[])
        axes.set_xlim(0, max(best.values()) * 1.22)
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
    figure.savefig(path, dpi=110)
