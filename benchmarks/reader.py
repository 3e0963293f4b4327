"""What a contender in a serving benchmark offers."""

import warnings
from dataclasses import dataclass
from pathlib import Path

from benchmarks.data import Data

# Repeating a small dataset makes an epoch as long as a real one, in which starting the
# workers does not count. Short epochs are measured apart.
LONG_EPOCH = 1_000_000


@dataclass
class Reader:
    data: Data
    window: int
    batch: int
    workers: int | None

    stores_in = "flat"
    modules = ()
    """Imported before the clock starts."""

    @property
    def path(self) -> Path:
        return self.data.folder / self.stores_in

    def write(self):
        """Convert the data to this reader's form, at `path`."""

    def batches(self):
        """Open the data and yield shuffled batches for ever."""
        raise NotImplementedError

    def from_dataloader(self, dataset, **options):
        from torch.utils.data import DataLoader

        warnings.filterwarnings("ignore", "This DataLoader will create")
        loader = DataLoader(
            dataset, self.batch, shuffle=True, num_workers=self.workers, drop_last=True, **options
        )
        while True:
            yield from loader
