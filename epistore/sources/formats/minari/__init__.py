"""Minari datasets, stored as HDF5, Arrow or Parquet."""

from epistore.sources.formats.minari.format import Minari

__all__ = ["Minari"]
