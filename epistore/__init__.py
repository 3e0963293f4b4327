"""Ingest episodic datasets once; read shuffled, padded windows at the speed of a memory copy.

The names below are the public interface. Every submodule is private.

Each name is imported when it is first used. So a worker process starts quickly, and a robot that
only loads a `Preprocessing` needs no package but NumPy and Pillow.
"""

import importlib
from typing import TYPE_CHECKING

_MODULES = {
    "Augment": "epistore.loading.augment",
    "Episode": "epistore.core.episode",
    "EpistoreError": "epistore.core.errors",
    "Goals": "epistore.sampling.goals",
    "Loader": "epistore.loading.loader",
    "Normalizer": "epistore.sampling.normalizer",
    "Preprocessing": "epistore.robot.preprocessing",
    "Relative": "epistore.sampling.relative",
    "Store": "epistore.store",
    "Windows": "epistore.loading.datasets",
    "Writer": "epistore.writing.writer",
    "__version__": "epistore.core.version",
    "add_field": "epistore.api.upkeep",
    "clean": "epistore.api.upkeep",
    "compact": "epistore.api.upkeep",
    "edit": "epistore.api.upkeep",
    "export": "epistore.api.lerobot",
    "float_frames": "epistore.loading.pixels",
    "info": "epistore.api.inspecting",
    "ingest": "epistore.api.ingesting",
    "lerobot_dataset": "epistore.api.lerobot",
    "merge": "epistore.api.upkeep",
    "mix": "epistore.loading.datasets",
    "open": "epistore.api.opening",
    "ray_dataset": "epistore.integrations.ray.dataset",
    "repair": "epistore.api.upkeep",
    "stage": "epistore.api.opening",
    "tf_dataset": "epistore.loading.tf_data",
    "verify": "epistore.api.upkeep",
}
__all__ = [name for name in _MODULES if name != "__version__"]

if TYPE_CHECKING:  # the same names, for type checkers and editors
    from epistore.api.ingesting import ingest as ingest
    from epistore.api.inspecting import info as info
    from epistore.api.lerobot import export as export
    from epistore.api.lerobot import lerobot_dataset as lerobot_dataset
    from epistore.api.opening import open as open
    from epistore.api.opening import stage as stage
    from epistore.api.upkeep import add_field as add_field
    from epistore.api.upkeep import clean as clean
    from epistore.api.upkeep import compact as compact
    from epistore.api.upkeep import edit as edit
    from epistore.api.upkeep import merge as merge
    from epistore.api.upkeep import repair as repair
    from epistore.api.upkeep import verify as verify
    from epistore.core.episode import Episode as Episode
    from epistore.core.errors import EpistoreError as EpistoreError
    from epistore.core.version import __version__ as __version__
    from epistore.integrations.ray.dataset import ray_dataset as ray_dataset
    from epistore.loading.augment import Augment as Augment
    from epistore.loading.datasets import Windows as Windows
    from epistore.loading.datasets import mix as mix
    from epistore.loading.loader import Loader as Loader
    from epistore.loading.pixels import float_frames as float_frames
    from epistore.loading.tf_data import tf_dataset as tf_dataset
    from epistore.robot.preprocessing import Preprocessing as Preprocessing
    from epistore.sampling.goals import Goals as Goals
    from epistore.sampling.normalizer import Normalizer as Normalizer
    from epistore.sampling.relative import Relative as Relative
    from epistore.store import Store as Store
    from epistore.writing.writer import Writer as Writer
else:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(_MODULES[name]), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *_MODULES})
