"""Ingest episodic datasets once; read shuffled, padded windows at the speed of a memory copy.

The names below are the public interface. Every submodule is private.
"""

from epistore.api import add_field, clean, compact, ingest, merge, open, stage, verify
from epistore.episode import Episode
from epistore.errors import EpistoreError
from epistore.store import Store
from epistore.training.loader import Loader
from epistore.training.mix import mix
from epistore.training.normalizer import Normalizer
from epistore.training.pixels import float_frames
from epistore.training.ray_data.dataset import ray_dataset
from epistore.training.tf_data import tf_dataset
from epistore.training.windows import Windows
from epistore.writing.writer import Writer

__all__ = [
    "Episode",
    "EpistoreError",
    "Loader",
    "Normalizer",
    "Store",
    "Windows",
    "Writer",
    "add_field",
    "clean",
    "compact",
    "float_frames",
    "ingest",
    "merge",
    "mix",
    "open",
    "ray_dataset",
    "stage",
    "tf_dataset",
    "verify",
]
