"""Blocks as Ray Data's read tasks. Importing this imports Ray."""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from ray.data import Datasource, ReadTask, read_datasource
from ray.data.block import BlockAccessor, BlockMetadata

from epistore.core.fields import is_bfloat16
from epistore.core.rows import Array
from epistore.integrations.ray.blocks import Blocks, Gather


def read_blocks(blocks: Blocks) -> Any:
    return read_datasource(EpistoreDatasource(blocks))


class EpistoreDatasource(Datasource):  # type: ignore[misc]
    def __init__(self, blocks: Blocks) -> None:
        super().__init__()
        self._blocks = blocks

    def estimate_inmemory_data_size(self) -> int:
        return int(self._blocks.sizes[-1])

    def get_read_tasks(self, parallelism: int, *_: Any, **__: Any) -> list[Any]:
        """Ray applies a `limit` itself, so the arguments that hint at one may be ignored."""
        blocks = self._blocks
        count = len(blocks.items) - 1
        edges = np.linspace(0, count, max(1, min(parallelism, count)) + 1).round().astype(int)
        return [
            ReadTask(
                partial(_read, blocks.gather, blocks.items[first : last + 1]),
                BlockMetadata(
                    num_rows=int(blocks.rows[last] - blocks.rows[first]),
                    size_bytes=int(blocks.sizes[last] - blocks.sizes[first]),
                    exec_stats=None,
                    input_files=None,
                ),
            )
            for first, last in pairwise(edges)
        ]


def _read(gather: Gather, edges: Array) -> Iterator[Any]:
    for start, stop in pairwise(edges.tolist()):
        columns = {name: _column(rows) for name, rows in gather(start, stop).items()}
        yield BlockAccessor.batch_to_block(columns)


def _column(rows: Any) -> Any:
    """Values in a form that Arrow has a type for."""
    if isinstance(rows, dict):
        return {key: _column(value) for key, value in rows.items()}
    if not isinstance(rows, np.ndarray | np.generic):
        return rows
    if rows.dtype.hasobject:
        return [_column(row) for row in np.asarray(rows)]
    return rows.astype(np.float32) if is_bfloat16(rows.dtype) else rows
