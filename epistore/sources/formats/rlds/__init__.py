"""RLDS datasets as TFDS writes them: TFRecord files that hold one whole episode per record."""
