"""`epistore info`."""

import json
from collections.abc import Iterator
from typing import Annotated, Any

from typer import Argument, Option

from epistore.api import inspecting, opening
from epistore.cli.arguments import Cache, CacheSize, key_values
from epistore.cli.output import byte_size, counted, reporting, say, say_table
from epistore.core.errors import UsageError, some_of
from epistore.ingesting.store_source import stores_in
from epistore.inspection.description import describe
from epistore.inspection.wording import printable
from epistore.io.url import shown
from epistore.store import Store

Report = dict[str, Any]

_MAX_TASKS = 5
_MAX_WARNINGS_OF_A_KIND = 10


def info(
    paths: Annotated[
        list[str], Argument(metavar="PATH...", help="A store, or a source as `ingest` takes it.")
    ],
    everything: Annotated[
        bool, Option("--all", help="Check every step and frame, however long it takes.")
    ] = False,
    episodes: Annotated[
        bool, Option("--episodes", help="List the episodes and their findings, the worst first.")
    ] = False,
    as_json: Annotated[bool, Option("--json", help="Print JSON, for scripts.")] = False,
    format: Annotated[str | None, Option(help="A source's format, if it is not detected.")] = None,
    option: Annotated[
        list[str] | None,
        Option("--option", "-o", metavar="KEY=VALUE", help="An option of the format."),
    ] = None,
    split: Annotated[
        str | None, Option(metavar="NAME", help="Only this split of a source.")
    ] = None,
    cache: Cache = None,
    cache_size: CacheSize = None,
) -> None:
    """Describe a store or a source, and warn of faults in its data.

    Example: epistore info pusht.zarr
    """
    items: list[Any] = list(paths)
    if cache or cache_size:
        if not stores_in(paths[:1]):
            raise UsageError(f"{shown(paths[0])}: it is no store, and only a store is cached.")
        items[0] = opening.open(paths[0], partial=True, cache=cache, cache_size=cache_size)
    options = key_values("-o", option)
    with reporting("Checking"):
        report = inspecting.info(
            items, everything, episodes=episodes, format=format, options=options, split=split
        )
    if as_json:
        say(json.dumps(report, allow_nan=False))
    else:
        _say_description(report)
        _say_episodes(report)
        if episodes:
            _say_episode_list(report["episode_list"], report["findings"])
        say()
        _say_warnings(report["warnings"])
        if report["findings"] and not episodes:
            say("--episodes gives the steps of each finding, the worst first.")
        is_all = everything or report["checked"]["everything"]
        say(f"{_extent(report)}{'' if is_all else ' --all checks everything.'}")
    if report["unfinished"]:
        say(
            f"{report['path']}: an ingest into this store is unfinished: it is still running, or "
            "was stopped. Run the same ingest again to resume it.",
            err=True,
        )


def say_contents(store: Store) -> None:
    """What is known without reading the data."""
    _say_description(describe(store))


def _say_description(report: Report) -> None:
    counts = [
        counted(report[f"{noun}s"], noun)
        for noun in ("episode", "step")
        if report[f"{noun}s"] is not None
    ]
    held = (
        f"in {counted(report['parts'], 'part')}"
        if report["parts"] is not None
        else f"of {report['format']}"
    )
    size = f"{byte_size(report['bytes'])} {held}{', unfinished' if report['unfinished'] else ''}"
    say(f"{report['path']}: {', '.join([*counts, size])}")
    rows = [(name, *_cells(field)) for name, field in report["fields"].items()]
    say_table(zip(*filter(any, zip(*rows, strict=True)), strict=True))  # without empty columns
    if named := {name: f["names"] for name, f in report["fields"].items() if f["names"]}:
        say("dimensions:")
        say_table((name, printable(", ".join(names), 400)) for name, names in named.items())


def _cells(field: Report) -> Iterator[str]:
    is_numbers = field["kind"] in ("array", "ragged")
    yield f"{field['dtype']}{field['shape']}" if is_numbers else field["kind"]
    yield "+".join(field["codecs"] or ())
    yield "" if field["bytes"] is None else byte_size(field["bytes"])
    yield " to ".join(map(_number, field.get("range") or ()))
    yield "with final" if field["final"] else ""


def _say_episodes(report: Report) -> None:
    seen = report["checked"]["episodes"]
    for what in ("lengths", "returns"):
        if (spread := report[what]) is not None:
            sample = f" (of {spread['episodes']:,} episodes)" if spread["episodes"] < seen else ""
            say(f"{what}: {_spread(spread)}{sample}")
    if report["masked_steps"]:
        say(f"masked: {counted(report['masked_steps'], 'step')}")
    if report["splits"]:
        splits = (f"{printable(name, 40)} ({n:,})" for name, n in report["splits"].items())
        say(f"splits: {some_of(splits, 12)}")
    if tasks := list(report["tasks"].items()):
        say(f"tasks: {len(tasks):,}{', most often' if len(tasks) > _MAX_TASKS else ''}")
        say_table(
            (counted(count, "episode"), printable(task, 100) or "(empty)")
            for task, count in tasks[:_MAX_TASKS]
        )
    for note in report["notes"]:
        say(f"note: {note}")


def _say_episode_list(entries: list[Report], findings: list[Report]) -> None:
    """A line for each finding. As those come worst first, so do their episodes."""
    by_episode: dict[int, list[Report]] = {}
    for found in findings:
        by_episode.setdefault(found["episode"], []).append(found)
    rows: list[tuple[str, ...]] = [
        ("episode", "length", "return", "task", "severity", "kind", "steps", "finding")
    ]
    for episode in dict.fromkeys([*by_episode, *range(len(entries))]):
        entry = entries[episode]
        total = "" if entry["return"] is None else _number(entry["return"])
        head = str(episode), f"{entry['length']:,}", total, printable(entry["task"] or "", 40)
        for cells in map(_finding_cells, by_episode[episode]) if episode in by_episode else [()]:
            rows.append((*head, *(cells or ("",) * 4)))
            head = "", "", "", ""
    say()
    say_table(rows)


def _finding_cells(found: Report) -> tuple[str, ...]:
    steps = f"{found['start']}:{found['stop']}"
    return f"{found['severity']:.2f}", found["kind"], steps, found["message"]


def _say_warnings(warnings: list[Report]) -> None:
    """A few of each kind, so that many of one do not bury the others."""
    for kind in dict.fromkeys(warning["kind"] for warning in warnings):
        messages = [warning["message"] for warning in warnings if warning["kind"] == kind]
        for message in messages[:_MAX_WARNINGS_OF_A_KIND]:
            say(f"warning: {message}")
        if (rest := len(messages) - _MAX_WARNINGS_OF_A_KIND) > 0:
            say(f"warning: {rest:,} more of this kind, which --json lists.")
    if not warnings:
        say("No warnings.")


def _spread(spread: Report) -> str:
    if spread["min"] == spread["max"]:
        return f"all {_number(spread['min'])}"
    names = {"min": "min", "q10": "10%", "median": "median", "q90": "90%", "max": "max"}
    return ", ".join(f"{names.get(key, key)} {_number(spread[key])}" for key in (*names, "mean"))


def _extent(report: Report) -> str:
    """How much was checked."""
    checked = report["checked"]
    episodes, steps = checked["episodes"], checked["steps"]
    extent = f"{'the first ' if report['steps'] is None else ''}{counted(episodes, 'episode')}"
    if checked["everything"]:
        return f"Checked every step of {extent}."
    by_count: dict[int, list[str]] = {}
    for name, count in checked["fields"].items():
        if count < steps:
            by_count.setdefault(count, []).append(name)
    limits = [
        f"{count:,} of {steps:,} steps of {some_of(names, 3)}" for count, names in by_count.items()
    ]
    rest = checked["unconfirmed"]
    suspects = f" {counted(rest, 'more episode')} may be duplicates." if rest else ""
    but = f", but only {'; '.join(limits)}" if limits else ""
    return f"Checked {extent}{but}.{suspects}"


def _number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value + 0:.4g}"
