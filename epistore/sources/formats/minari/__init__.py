"""Minari datasets, stored as HDF5, Arrow or Parquet."""
