"""The known formats, and how one is chosen for a source."""

import dataclasses
import importlib
import re
from collections.abc import Mapping
from typing import NamedTuple, get_origin, get_type_hints

import msgspec

from epistore.core.errors import EpistoreError, SourceError, UsageError, some_of, suggest
from epistore.io.archives import is_archive
from epistore.io.file import File
from epistore.io.listing import Listing
from epistore.io.transfer import TransferError
from epistore.sources.source import Format, Note, Request

# Module and class, in the order of detection: a file goes to the first format that claims it,
# so those recognised by a whole folder come before those recognised by one file.
_FORMATS = (
    "lerobot:LeRobot",
    "minari.format:Minari",
    "replay_buffer.format:ReplayBuffer",
    "pusht.folder:PushT",
    "rlds.format:Rlds",
    "mcap.format:Mcap",
    "robomimic:Robomimic",
    "aloha:Aloha",
    "stable_worldmodel:StableWorldModel",
    "d3rlpy:D3rlpy",
    "d4rl:D4rl",
    "maniskill:ManiSkill",
    "robotwin:RoboTwin",
    "robomind:RoboMind",
    "driving:DonkeyCar",
    "driving:Udacity",
    "unitree:Unitree",
    "rllib:Rllib",
    "maze:Maze",
    "trajectories:Trajectories",
    "flat_npz:FlatNpz",
    "episode_npz:EpisodeNpz",
    "table:AnyTable",
)
_LAST_RESORT = "table"
_IN_STORE = re.compile(r"(.*)/parts/(?:zarr\.json$|[^/]+/episode/checksums/)")


class Detected(NamedTuple):
    format: type[Format]
    files: list[File]
    listing: Listing


def formats() -> dict[str, type[Format]]:
    """Every format by name."""
    pairs = (entry.split(":") for entry in _FORMATS)
    classes = [
        getattr(importlib.import_module(f"epistore.sources.formats.{m}"), c) for m, c in pairs
    ]
    return {format.name: format for format in classes}


def detect(listing: Listing, name: str | None, note: Note) -> Detected:
    """The one format of the listed files. Archives are opened if nothing else is recognised."""
    known = formats()
    if name is not None and name not in known:
        raise UsageError(f"there is no format {name!r}. {suggest(name, known)}")
    candidates = list(known.values()) if name is None else [known[name]]
    # The format `table` reads any container, so it would claim stray files beside every other
    # dataset. It is asked only if no other format finds anything.
    particular = [format for format in candidates if format.name != _LAST_RESORT]
    found = _claims(listing, particular)
    for _ in range(2):  # an archive of archives, but no deeper
        if not found and any(map(is_archive, listing)):
            listing = listing.with_archives_opened()
            found = _claims(listing, particular)
    if not found and name in (None, _LAST_RESORT) and not any(map(_store_of, listing)):
        found = _claims(listing, [known[_LAST_RESORT]])
    if not found and name is not None and (files := known[name].assume(listing)):
        found = [Detected(known[name], files, listing)]
    if not found:
        raise _unrecognised(listing, candidates)
    if len(found) > 1:
        examples = "; ".join(f"{each.format.name} in {each.files[0]}" for each in found)
        raise SourceError(
            f"the source holds several formats: {examples}. "
            "Point at one dataset, or choose with --format."
        )
    if unread := set(filter(is_archive, listing)).difference(found[0].files):
        names = some_of(sorted(map(str, unread)))
        note(f"archives beside the data were not opened: {names}. Name them to take them too")
    return found[0]


def configure(format: type[Format], options: Mapping[str, object]) -> Format:
    """The format with its options set. Text is converted, and "a,b" stands for a tuple."""
    hints = get_type_hints(format)
    types = {option.name: hints[option.name] for option in dataclasses.fields(format)}
    values = {}
    for key, value in options.items():
        if key not in types:
            is_general = hasattr(formats()[_LAST_RESORT], key)
            hint = f"--format {_LAST_RESORT} has it." if is_general else suggest(key, types)
            raise UsageError(f"{format.name} has no option {key!r}. {hint}")
        if isinstance(value, str) and get_origin(types[key]) is tuple:
            value = value.split(",")
        try:
            values[key] = msgspec.convert(value, types[key], strict=False)
        except msgspec.ValidationError as error:
            raise UsageError(
                f"{format.name}'s option {key} cannot be {value!r}: {error}."
            ) from None
    return format(**values)


def _claims(listing: Listing, candidates: list[type[Format]]) -> list[Detected]:
    """Each format that recognises some files, with those files. No file goes to two formats."""
    found = []
    unclaimed = listing
    for format in candidates:
        if files := format.detect(unclaimed):
            found.append(Detected(format, files, listing))
            claimed = set(files)
            unclaimed = listing.of_files(f for f in unclaimed if f not in claimed)
    return found


def _store_of(file: File) -> re.Match[str] | None:
    """If the file is part of an epistore store, a match whose group 1 is that store's path."""
    return _IN_STORE.match(file.address)


def _unrecognised(listing: Listing, candidates: list[type[Format]]) -> SourceError:
    for file in listing:
        if store := _store_of(file):
            return SourceError(
                f"{store[1]}: it is a store. Name it by its own path or URL, not by a glob or "
                "inside an archive."
            )
        file.refuse_lfs_pointer()
    names = ", ".join(format.name for format in candidates)
    wanted = names if len(candidates) == 1 else f"any known format ({names})"
    return SourceError(
        f"{some_of(listing, 3)}: not in {wanted}. Point "
        "at a dataset's file or folder, name its format with --format, or pass your own episodes "
        f"to epistore.ingest.{_first_fault(listing, candidates)}"
    )


def _first_fault(listing: Listing, candidates: list[type[Format]]) -> str:
    """A sentence on why a lone file cannot be read, or "". Damage may be what kept every format
    from recognising it."""
    for format in candidates if len(listing.files) == 1 else ():
        try:
            if files := format.assume(listing):
                for unit in format().plan(files, listing, Request())[:1]:
                    if isinstance(first := next(unit.read(Request()), None), SourceError):
                        raise first
        except (TransferError, MemoryError):
            raise
        except EpistoreError as error:
            return f" Read as {format.name}, it gives: {error}"
        except Exception:  # a wrong guess may fail in any way, and has nothing to tell
            continue
    return ""
