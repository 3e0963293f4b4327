"""RLDS datasets as TFDS writes them: TFRecord shards that hold one whole episode per record."""

from epistore.sources.formats.rlds.shards import Rlds

__all__ = ["Rlds"]
