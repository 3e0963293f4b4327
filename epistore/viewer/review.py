"""One store under review. Each public method answers one kind of request from the page."""

import math
import os
import threading
from collections import Counter
from pathlib import Path
from typing import Any

from msgspec import Struct

from epistore.api import opening
from epistore.core.errors import EpistoreError
from epistore.reading.selection import REJECTED
from epistore.reading.view import episodes_of
from epistore.store import Store
from epistore.viewer import frames, tracks
from epistore.viewer.catalog import Catalog, mark_of
from epistore.viewer.changes import Change, saved
from epistore.viewer.checking import Checking
from epistore.viewer.listing import Filter, listed


class EmptyRequest(Struct):
    pass


class EpisodeRequest(Struct):
    id: str


class EpisodesRequest(Struct):
    ids: list[str]


class CurvesRequest(EpisodeRequest):
    field: str
    steps: tuple[int, int]
    dimensions: tuple[int, int]


class FramesRequest(EpisodeRequest, rename="camel"):
    camera: str
    step: int
    takes_video: bool


class Review:
    def __init__(self, store: Store) -> None:
        snapshot = episodes_of(store).snapshot
        self._root = snapshot.origin if isinstance(snapshot.origin, Path) else None
        self.read_only = _why_read_only(self._root, snapshot.record.complete)
        self._catalog = Catalog.read(store)
        # Checking all of a store at a URL would download all of it.
        self._checking = Checking(everything=self._root is not None)
        self._changing = threading.Lock()

    def close(self) -> None:
        self._checking.stop()

    def overview(self, _: EmptyRequest) -> dict[str, Any]:
        """The page asks every second, which is when other programs' commits are noticed."""
        with self._changing:
            catalog = self._current_catalog()
            self._checking.keep_up_with(catalog)
        path, count = str(catalog.store.path), len(catalog.ids)
        checks = self._checking.so_far._asdict()
        kinds = Counter(
            k for found in checks.pop("findings").values() for k in {f.kind for f in found}
        )
        return {
            "version": catalog.version,
            "path": path,
            "readOnly": self.read_only,
            "episodes": count,
            "reviewed": count - catalog.verdicts["unreviewed"],
            "rejected": catalog.verdicts["rejected"],
            "columns": catalog.columns,
            "python": f"epistore.open({path!r}).select(rejected=False)",
            "checks": checks | {"kinds": dict(kinds.most_common())},
        }

    def listing(self, filter: Filter) -> dict[str, Any]:
        catalog = self._catalog
        numbers = listed(catalog, self._checking.so_far.findings, filter)
        return {
            "version": catalog.version,
            "ids": [catalog.ids[number] for number in numbers],
            "rejected": [mark_of(catalog.attrs[number], REJECTED) for number in numbers],
        }

    def rows(self, request: EpisodesRequest) -> list[dict[str, Any]]:
        catalog = self._catalog
        return self._rows(catalog, [catalog.number_of(id) for id in request.ids if id in catalog])

    def episode(self, request: EpisodeRequest) -> dict[str, Any]:
        catalog = self._catalog
        store, number = catalog.store, catalog.number_of(request.id)
        fields, fps = store.fields, catalog.attrs[number].get("fps")
        return self._rows(catalog, [number])[0] | {
            "fps": fps if isinstance(fps, int | float) and 0 < fps < math.inf else None,
            "cameras": [
                {"name": name, "height": fields[name].shape[0], "width": fields[name].shape[1]}
                for name in tracks.camera_names(fields)
            ],
            "curves": [
                {"name": name, "dimensions": math.prod(fields[name].shape)}
                for name in tracks.curve_names(fields)
            ],
            "bands": list(tracks.bands(store, number).items()),
        }

    def curves(self, request: CurvesRequest) -> dict[str, Any]:
        steps, dimensions = slice(*request.steps), slice(*request.dimensions)
        return tracks.curves(*self._locate(request), request.field, steps, dimensions)

    def frames(self, request: FramesRequest) -> bytes:
        where = *self._locate(request), request.camera, request.step
        return frames.stretch(*where, request.takes_video)

    def thumbnail(self, request: EpisodeRequest) -> bytes:
        return frames.thumbnail(*self._locate(request))

    def save(self, change: Change) -> dict[str, Any]:
        if self.read_only:
            raise EpistoreError(f"The store is read-only: {self.read_only}")
        with self._changing:
            self._catalog = saved(self._current_catalog(), change)
            return {"version": self._catalog.version}

    def _locate(self, request: EpisodeRequest) -> tuple[Store, int]:
        catalog = self._catalog
        return catalog.store, catalog.number_of(request.id)

    def _rows(self, catalog: Catalog, numbers: list[int]) -> list[dict[str, Any]]:
        has_camera = bool(tracks.camera_names(catalog.store.fields))
        findings, rows = self._checking.so_far.findings, catalog.rows(numbers)
        for row in rows:
            row["findings"] = [each.as_json() for each in findings.get(row["id"], ())]
            row["hasCamera"] = has_camera
        return rows

    def _current_catalog(self) -> Catalog:
        """A store at a URL stays as it was opened, since asking its server takes long."""
        snapshot = episodes_of(self._catalog.store).snapshot
        if self._root and snapshot.current_record() != snapshot.record:
            store = opening.open(self._root, partial=True)
            self._catalog = Catalog.read(store, self._catalog.version + 1)
        return self._catalog


def _why_read_only(root: Path | None, is_complete: bool) -> str | None:
    if not is_complete:
        return "its ingest is unfinished. To judge it, start `epistore view` again afterwards."
    if root is None:
        return "it is at a URL. To judge it, make a local copy with `epistore stage`."
    if not os.access(root, os.W_OK):
        return "you cannot write to its folder. To judge it, make a copy with `epistore stage`."
    return None
