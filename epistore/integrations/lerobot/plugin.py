"""LeRobot's storage plug-in: `DATASET_READER` and `localize_root` are the names that it looks for.

LeRobot reads a dataset's `meta` folder by itself. That is written to a temporary folder, so a store
is never written to. The folder does not say where the store is, and serves this process only.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pyarrow as pa

from epistore.core.errors import StoreError, UsageError
from epistore.integrations.lerobot import meta_folder
from epistore.integrations.lerobot.dataset import LeRobotDataset
from epistore.integrations.lerobot.metadata import ServedMetadata
from epistore.integrations.lerobot.steps import ServedSteps
from epistore.reading.cached.snapshot import open_cached
from epistore.reading.episodes import StoredEpisodes
from epistore.reading.origin import origin_of
from epistore.reading.snapshot import Snapshot

STORAGE_FORMAT = "epistore"

# A temporary folder is deleted when its object goes, so each is held until the process ends.
_served: dict[Path, tuple[ServedSteps, TemporaryDirectory[str]]] = {}


def serve(steps: ServedSteps) -> Path:
    """A folder that LeRobot takes as the `root` of these steps."""
    folder = TemporaryDirectory(prefix="epistore-lerobot-")
    root, meta = Path(folder.name), ServedMetadata(steps)
    meta_folder.write_json(root / "meta/info.json", meta.info | {"storage_format": STORAGE_FORMAT})
    meta_folder.write_json(root / "meta/stats.json", meta.stats)
    meta_folder.write_texts(root, "task", meta.tasks)
    episodes = root / meta_folder.EPISODES_PATH.format(**meta_folder.file_address(0))
    meta_folder.write_table(episodes, pa.Table.from_pylist(list(meta.episodes)))
    _served[root] = steps, folder
    return root


def localize_root(repo_id: str | None, root: str | Path, *_: Any, **__: Any) -> Path:
    """LeRobot offers a `root` that is a URL to each plug-in, until one does not refuse it."""
    try:
        return _serve_url(str(root))
    except StoreError as error:
        raise FileNotFoundError(str(error)) from error


@cache
def _serve_url(url: str) -> Path:
    origin = origin_of(url)
    if isinstance(origin, Path):
        return serve(ServedSteps(StoredEpisodes(Snapshot.open(origin))))
    return serve(ServedSteps(StoredEpisodes(open_cached(origin, None, None, partial=False))))


class DatasetReader(LeRobotDataset):
    """What LeRobot's `BaseDatasetReader` offers. It goes to the workers without the folder."""

    def __init__(
        self,
        meta: Any,
        episodes: Sequence[int] | None,
        delta_timestamps: Mapping[str, Sequence[float]] | None,
        image_transforms: Callable[[Any], Any] | None,
        tolerance_s: float,
        return_uint8: bool,
        depth_output_unit: str = "mm",
        **_: Any,
    ) -> None:
        if (root := Path(meta.root)) not in _served:
            raise UsageError(
                f"{root}: this folder holds no data, and belonged to another process. Give the "
                "store itself, as in `epistore lerobot-train STORE`."
            )
        steps = _served[root][0]
        super().__init__(
            steps,
            episodes,
            image_transforms,
            delta_timestamps,
            return_uint8,
            depth_output_unit,
            tolerance_s,
        )

    def get_item(self, idx: int) -> Any:
        return self[idx]

    def get_items(self, indices: list[int]) -> list[dict[str, Any]]:
        return self.__getitems__(indices)

    def set_image_transforms(self, image_transforms: Callable[[Any], Any] | None) -> None:
        self.image_transforms = image_transforms

    def clear_image_transforms(self) -> None:
        self.image_transforms = None


DATASET_READER = DatasetReader
