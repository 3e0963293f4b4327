"""Ingest episodic datasets once; read shuffled, padded windows at the speed of a memory copy.

The names below are the public interface. Every submodule is private.
"""

from epistore.api.ingesting import ingest
from epistore.api.lerobot import export, lerobot_dataset
from epistore.api.opening import open, stage
from epistore.api.upkeep import add_field, clean, compact, edit, merge, repair, verify
from epistore.core.episode import Episode
from epistore.core.errors import EpistoreError
from epistore.loading.datasets import Windows, mix
from epistore.loading.loader import Loader
from epistore.loading.pixels import float_frames
from epistore.loading.ray_data.dataset import ray_dataset
from epistore.loading.tf_data import tf_dataset
from epistore.sampling.goals import Goals
from epistore.sampling.normalizer import Normalizer
from epistore.sampling.relative import Relative
from epistore.store import Store
from epistore.writing.writer import Writer

__all__ = [
    "Episode",
    "EpistoreError",
    "Goals",
    "Loader",
    "Normalizer",
    "Relative",
    "Store",
    "Windows",
    "Writer",
    "add_field",
    "clean",
    "compact",
    "edit",
    "export",
    "float_frames",
    "ingest",
    "lerobot_dataset",
    "merge",
    "mix",
    "open",
    "ray_dataset",
    "repair",
    "stage",
    "tf_dataset",
    "verify",
]
