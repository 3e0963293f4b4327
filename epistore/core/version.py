"""The release. The package's metadata is built from this line, and each part of a store has it."""

__version__ = "0.3.0"
