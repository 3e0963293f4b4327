"""RLDS datasets as TFDS writes them: TFRecord files that hold one whole episode per record."""

from epistore.sources.formats.rlds.format import Rlds

__all__ = ["Rlds"]
