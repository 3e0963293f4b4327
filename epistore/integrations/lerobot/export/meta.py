"""Writing the `meta` folder of an export, a run of episodes at a time."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import av
import numpy as np
import pyarrow as pa

from epistore.core.errors import some_of
from epistore.core.lerobot_keys import DEPTH_UNITS, SCORES, SOURCE_KEYS, TOOLS
from epistore.core.rows import Array
from epistore.format import disk
from epistore.integrations.lerobot import meta_folder
from epistore.integrations.lerobot.export.episodes import DATA_PATHS, VIDEO_PATHS, WrittenRun
from epistore.integrations.lerobot.meta_folder import CHUNK_FILES, as_json, file_address
from epistore.integrations.lerobot.metadata import ServedMetadata
from epistore.integrations.lerobot.statistics import Stats, feature_stats, pixel_stats
from epistore.integrations.lerobot.steps import ServedSteps
from epistore.reading.timeline import list_keys

DATA_FILE_MB, VIDEO_FILE_MB = 100, 200

# These have a place of their own. "source" stays behind, as it is a path on the owner's machine.
_PLACED_ATTRS = {"fps", "robot_type", "episode_index", "source"}
_PLACED_ATTRS |= {SOURCE_KEYS, DEPTH_UNITS, SCORES, TOOLS}


class MetaWriter:
    def __init__(
        self, root: Path, steps: ServedSteps, version: str, note: Callable[[str], None]
    ) -> None:
        self._root, self._steps, self._version = root, steps, version
        self._meta = ServedMetadata(steps)
        attrs = list(steps.episodes.all_attrs())
        self._splits = _ranges([each.get("splits") for each in attrs], note)
        placed = {key for name in steps.tables for key in (name, f"{name}s", *list_keys(name))}
        placed |= {*_PLACED_ATTRS, *(["splits"] if self._splits else [])}
        self._tools = {"tools": attrs[0][TOOLS]} if TOOLS in attrs[0] else {}
        self._attrs = _columns(attrs, placed, self._meta.episodes[0], note)
        self._pixels: dict[str, list[Array]] = defaultdict(list)
        self._extremes: dict[str, list[Array]] = {}
        disk.make_folder(root / "meta")

    def add(self, number: int, episodes: range, written: WrittenRun) -> None:
        """Write the metadata of a run of episodes. The runs must come in order."""
        rows = [self._meta.episodes[episode] for episode in episodes]
        attrs = {key: each[episodes.start : episodes.stop] for key, each in self._attrs.items()}
        if self._version == "3.0":
            self._add_table(number, rows, attrs, written)
        else:
            self._add_lines(rows, attrs, written)
        for key, pixels in written.pixels.items():
            self._pixels[key] += pixels
            ends = [stats[key][end] for stats in written.stats for end in ("min", "max")]
            ends += self._extremes.get(key, [])
            self._extremes[key] = [np.fmin.reduce(ends), np.fmax.reduce(ends)]

    def finish(self) -> None:
        """`info.json` comes last: without it, nothing takes the folder for a dataset."""
        meta = self._meta
        keys = [key for key, feature in self._steps.features.items() if feature.has_statistics]
        meta_folder.write_json(self._root / "meta/stats.json", {k: self._stats(k) for k in keys})
        for name, table in self._steps.tables.items():
            if f"{name}_index" in meta.features:
                self._write_texts(name, table.texts)
        if self._version == "3.0":
            sizes = {"data_files_size_in_mb": DATA_FILE_MB, "video_files_size_in_mb": VIDEO_FILE_MB}
        else:
            sizes = {
                "total_videos": meta.total_episodes * len(meta.video_keys),
                "total_chunks": -(-meta.total_episodes // CHUNK_FILES),
            }
        for key in meta.video_keys:
            meta.features[key]["info"] = self._video_info(key)
        layout = {
            "codebase_version": f"v{self._version}",
            "chunks_size": CHUNK_FILES,
            "splits": self._splits,
            "data_path": DATA_PATHS[self._version],
            "video_path": VIDEO_PATHS[self._version] if meta.video_keys else None,
        }
        meta_folder.write_json(
            self._root / "meta/info.json", meta.info | sizes | layout | self._tools
        )

    def _write_texts(self, name: str, texts: dict[int, str]) -> None:
        if self._version == "3.0":
            meta_folder.write_texts(self._root, name, texts)
        else:
            self._append(f"{name}s", ({f"{name}_index": n, name: t} for n, t in texts.items()))

    def _add_table(
        self, number: int, rows: list[dict[str, Any]], attrs: dict[str, Any], written: WrittenRun
    ) -> None:
        address = file_address(number)
        for row, place, stats in zip(rows, written.places, written.stats, strict=True):
            row |= place | {f"meta/episodes/{key}": value for key, value in address.items()}
            for key, each in stats.items():
                row |= {f"stats/{key}/{name}": values.tolist() for name, values in each.items()}
        table = pa.Table.from_pylist(rows)
        for key, column in attrs.items():
            table = table.append_column(key, column)
        meta_folder.write_table(self._root / meta_folder.EPISODES_PATH.format(**address), table)

    def _add_lines(
        self, rows: list[dict[str, Any]], attrs: dict[str, Any], written: WrittenRun
    ) -> None:
        lines = (
            {key: row[key] for key in ("episode_index", "tasks", "length")}
            | {key: column[at].as_py() for key, column in attrs.items()}
            for at, row in enumerate(rows)
        )
        self._append("episodes", lines)
        pairs = zip(rows, written.stats, strict=True)
        lines = ({"episode_index": row["episode_index"], "stats": _for_v2(s)} for row, s in pairs)
        self._append("episodes_stats", lines)

    def _append(self, table: str, lines: Iterable[dict[str, Any]]) -> None:
        with (self._root / f"meta/{table}.jsonl").open("ab") as file:
            file.writelines(map(as_json, lines))

    def _stats(self, key: str) -> Stats:
        steps = self._steps
        if key not in self._pixels:
            return feature_stats(steps, key, range(len(steps)))
        stats = pixel_stats(steps.features[key], np.concatenate(self._pixels[key]), len(steps))
        return stats | dict(zip(("min", "max"), self._extremes[key], strict=True))

    def _video_info(self, key: str) -> dict[str, Any]:
        """A camera's entry in `info.json`. As in LeRobot, it describes the first file."""
        zeros = {"episode_chunk": 0, "episode_index": 0, **file_address(0)}
        path = self._root / VIDEO_PATHS[self._version].format(video_key=key, **zeros)
        with av.open(str(path)) as container:
            context = container.streams.video[0].codec_context
            return {
                "video.height": context.height,
                "video.width": context.width,
                "video.codec": context.codec.canonical_name,
                "video.pix_fmt": context.pix_fmt,
                "video.is_depth_map": False,
                "video.fps": self._meta.fps,
                "video.channels": 3,
                "has_audio": False,
            }


def _for_v2(stats: dict[str, Stats]) -> dict[str, Stats]:
    """The statistics that LeRobot 0.3 accepts.

    It opens no dataset in which a key with "image" in it has other than RGB's shape.
    """
    return {k: v for k, v in stats.items() if "image" not in k or v["mean"].shape == (3, 1, 1)}


def _ranges(splits: list[Any], note: Callable[[str], None]) -> dict[str, str]:
    """LeRobot's splits are ranges of episodes. Empty if these are not."""
    members = defaultdict(list)
    for episode, names in enumerate(splits):
        for name in names if isinstance(names, list) else filter(None, [names]):
            members[str(name)].append(episode)
    if any(episodes[-1] - episodes[0] >= len(episodes) for episodes in members.values()):
        note("the splits are not ranges of episodes, so they are a column of the episode table")
        return {}
    ranges = {name: f"{episodes[0]}:{episodes[-1] + 1}" for name, episodes in members.items()}
    return ranges or {"train": f"0:{len(splits)}"}


def _columns(
    attrs: list[dict[str, Any]], placed: set[str], taken: Iterable[str], note: Callable[[str], None]
) -> dict[str, Any]:
    """The other attrs, as columns of the episode table."""
    columns, left_out = {}, []
    for key in dict.fromkeys(key for each in attrs for key in each if key not in placed):
        column = _column([each.get(key) for each in attrs])
        if (
            column is None
            or key in taken
            or key.split("/")[0] in ("data", "videos", "meta", "stats")
        ):
            left_out.append(key)
        else:
            columns[key] = column
    if left_out:
        note(f"the episode table has no place for these attrs: {some_of(left_out, 20)}")
    return columns


def _column(values: list[Any]) -> Any:
    """The values as an Arrow column.

    None unless they are numbers, texts or lists of these, all of one type.
    """
    try:
        column = pa.array(values)
    except (pa.ArrowException, OverflowError, UnicodeError):
        return None
    kind = column.type
    while pa.types.is_list(kind):
        kind = kind.value_type
    return None if pa.types.is_struct(kind) else column
