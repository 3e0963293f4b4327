"""Windows, transitions and mixes as a user holds them: map-style datasets that need no torch."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from types import FrameType, MappingProxyType
from typing import Any, Literal, Self, cast

import numpy as np
from numpy.typing import ArrayLike

from epistore.core.errors import UsageError
from epistore.core.fields import Field
from epistore.core.indices import as_positions
from epistore.core.progress import log_note
from epistore.core.resize import Resize
from epistore.core.rows import Array
from epistore.loading.augment import Augment, crop_sizes
from epistore.loading.buffers import BufferPool
from epistore.loading.epochs import Epochs
from epistore.loading.items import Item, WholeBatch, to_items
from epistore.reading.view import View, episodes_of
from epistore.robot.description import preprocessing_of
from epistore.robot.preprocessing import Preprocessing
from epistore.sampling.computed import computed_fields
from epistore.sampling.goals import Goals, GoalSampler
from epistore.sampling.latest_samples import with_latest
from epistore.sampling.mapped import BatchFunction, MappedSampler
from epistore.sampling.mix import MixSampler
from epistore.sampling.plan import Allocate, Batch
from epistore.sampling.renamed import RenamedSampler
from epistore.sampling.sampler import Draw, Sampler
from epistore.sampling.statistics import sample_statistics
from epistore.sampling.window_spec import Offsets, Pad, resolve
from epistore.sampling.windows import WindowSampler

# While a Loader indexes a user's subclass: the epoch and the seed of the sample that it asks for.
_DRAWN: ContextVar[tuple[int, int] | None] = ContextVar("drawn", default=None)


class Dataset:
    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler
        self._buffers = BufferPool(spares=2)
        self._epochs = Epochs() if sampler.varies_by_epoch() else None

    @property
    def fields(self) -> Mapping[str, Field]:
        """Each key of a sample, with its `dtype` and `shape`. A batch has one more axis, in front.

        Where they are known, `names` are those of the last axis and `offsets` those of the steps.
        """
        return MappingProxyType(self._sampler.layout)

    def __len__(self) -> int:
        return len(self._sampler)

    def __getitem__(self, index: Any) -> dict[str, Any]:
        """One sample, or for an array of indices a batch, as NumPy arrays."""
        if isinstance(index, slice):
            index = range(len(self))[index]
        indices = as_positions(index, len(self), "window")
        if indices.ndim == 0:
            _enable_collate()
            batch = self._sampler.gather(self._draw(indices[None]))
            return Item({key: values[0] for key, values in batch.items()})
        batch = self._sampler.gather(self._draw(indices.reshape(-1)), self._buffers.allocate)
        return {key: v.reshape(indices.shape + v.shape[1:]) for key, v in batch.items()}

    def map(self, function: BatchFunction, fields: str | Iterable[str] | None = None) -> Self:
        """The same samples, as `function(batch)` changes them. It runs where they are gathered.

        It is given NumPy batches of `fields` and their masks, by default of all but frames, and
        what it returns takes their place. It must treat each sample by itself, and is tried on a
        few right away. Other fields go straight into the batch.
        """
        return self._of(MappedSampler(self._plain_sampler("map"), function, fields))

    def rename(self, names: Mapping[str, str]) -> Self:
        """The same samples with some fields or groups renamed, their masks and goals included."""
        return self._of(RenamedSampler(self._plain_sampler("rename"), names))

    def stats(self, field: str, per_offset: bool = False) -> dict[str, Array]:
        """As `Store.stats`, but of the values that are served with a true mask.

        The steps of a window are pooled, unless `per_offset` keeps them apart.
        """
        return sample_statistics(self._plain_sampler("stats"), field, per_offset)

    def preprocessing(
        self, source: str | None = None, *, augment: Augment | None = None, fps: float | None = None
    ) -> Preprocessing:
        """What prepares a robot's steps as these samples are prepared, and turns its actions back.

        A mix needs the name of the `source`. With the `augment` that training used, the robot gets
        the centre of each frame. With a `rate`, `fps` says how often the robot takes a step, if
        that is not the store's frame rate.
        """
        sampler = self._plain_sampler("preprocessing")
        crops = {} if augment is None else crop_sizes(augment, sampler.layout)
        return preprocessing_of(sampler, source, crops, fps)

    def set_epoch(self, epoch: int) -> None:
        """Make indexing and DataLoaders draw this epoch's goals, until it is called again.

        Without any call, each pass of a DataLoader is the next epoch. A Loader has its own.
        """
        if not isinstance(epoch, int | np.integer) or epoch < 0:
            raise UsageError(f"an epoch is a whole number from 0, not {epoch!r}.")
        if self._epochs is not None:
            self._epochs.choose(int(epoch))

    @property
    def __getitems__(self) -> Callable[[Sequence[int]], list[Any]]:
        """How a DataLoader asks for a batch."""
        caller = sys._getframe(1)  # noqa: SLF001
        if _is_forwarded(self, caller):
            raise AttributeError("__getitems__ is not forwarded through wrappers")
        return self._whole_batch if _goes_to_default_collate(caller) else self._items

    def __repr__(self) -> str:
        layout = self._sampler.layout
        keys = (f"{key}: {field}" for key, field in layout.items() if not key.startswith("masks/"))
        return f"<{type(self).__name__}: {len(self):,} of {{{', '.join(keys)}}}>"

    def _plain_sampler(self, method: str) -> Sampler:
        if has_own_getitem(self):
            raise UsageError(
                f"{method} would skip the `__getitem__` of {type(self).__name__}. "
                "Make its changes with `map` on plain windows instead."
            )
        return self._sampler

    def _of(self, sampler: Sampler) -> Self:
        """Of our own class, since a subclass may hold attributes that only it can set."""
        kind = next(kind for kind in type(self).__mro__ if kind.__module__ == __name__)
        dataset: Dataset = object.__new__(kind)
        Dataset.__init__(dataset, sampler)
        return cast("Self", dataset)

    def _draw(self, indices: Array) -> Draw:
        return Draw(indices, *(_DRAWN.get() or (self._epochs.current() if self._epochs else 0, 0)))

    def _items(self, indices: Sequence[int]) -> list[Any]:
        batch = self._batch_for_collate(indices)
        return [self[index] for index in indices] if batch is None else to_items(batch)

    def _whole_batch(self, indices: Sequence[int]) -> list[Any]:
        """For small samples, a Python object for each costs several times their copying."""
        batch = self._batch_for_collate(indices)
        return [self[index] for index in indices] if batch is None else [WholeBatch(batch)]

    def _batch_for_collate(self, indices: Sequence[int]) -> Batch | None:
        if (
            has_own_getitem(self)
            or (positions := as_positions(indices, len(self), "window")).ndim != 1
        ):
            return None
        return self._sampler.gather(
            self._draw(positions), _enable_collate() or self._buffers.allocate
        )


class Windows(Dataset):
    """One window per anchor step, ordered by episode and then by step. See `Store.windows`."""

    def __init__(
        self,
        store: View,
        offsets: Offsets | Mapping[str, Offsets],
        fields: str | Iterable[str] | None = None,
        pad: Pad | Mapping[str, Pad] | None = "zeros",
        anchors: slice | str | ArrayLike = slice(None),
        align: Literal["left", "right"] = "left",
        attrs: str | Iterable[str] = (),
        *,
        resize: str | tuple[int, int] | None = None,
        fit: str = "stretch",
        rate: float | None = None,
        goals: Mapping[str, Goals] | None = None,
        latest: Mapping[str, int] | None = None,
    ) -> None:
        episodes = episodes_of(store).resized(Resize.parse(resize, fit))
        computed = computed_fields(episodes.fields)
        windows = with_latest(
            episodes, latest or {}, lambda stored: resolve(stored, computed, offsets, fields, pad)
        )
        keys = [attrs] if isinstance(attrs, str) else attrs
        sampler = WindowSampler(episodes, windows, anchors, pad is not None, align, keys, rate)
        super().__init__(GoalSampler(sampler, goals) if goals else sampler)


class Sequences(Dataset):
    """One sequence per step, which runs on across episodes. See `Store.sequences`."""


class Transitions(Dataset):
    """One transition per step. See `Store.transitions`."""


class Mix(Dataset):
    """The windows or transitions of several stores. See `mix`."""


def mix(
    sources: Mapping[str, Dataset],
    weights: Mapping[str, float] | None = None,
    *,
    pad_to: Mapping[str, int] | None = None,
    exact: bool = False,
) -> Mix:
    """Windows or transitions of several stores, in the proportions of `weights`.

    An epoch is the shortest one that holds every window of every source, so smaller sources
    repeat. Without weights each window comes once. `"source"` is the index of a window's source.
    Absent cameras and the rest of shorter windows are zeros with a false mask. Narrower vectors
    are padded with zeros, to the widest or to `pad_to`, and `"masks/dims/<field>"` then tells which
    dimensions are real. Dimensions of one name line up, in the order of the widest source. With
    `exact`, every batch of a Loader has the proportions of the weights.
    """
    if not isinstance(sources, Mapping) or not sources:
        raise UsageError('mix takes a dict of windows, such as {"a": store.windows(16)}.')
    for name, source in sources.items():
        if not isinstance(source, Windows | Sequences | Transitions) or has_own_getitem(source):
            raise UsageError(f"the source {name!r} is not plain windows, sequences or transitions.")
    samplers = {name: sampler_of(source) for name, source in sources.items()}
    sampler = MixSampler(samplers, weights, pad_to, bool(exact))
    for name, placed in sampler.placed.items():
        if placed.moved:
            log_note(
                f"the mix moves dimensions of {', '.join(placed.moved)} in the source {name!r}, to "
                f"line them up by name. On that robot, preprocessing({name!r}).act moves them back"
            )
    return Mix(sampler)


def sampler_of(dataset: Dataset) -> Sampler:
    """What the package itself reads a dataset by. As an attribute it would be public for ever."""
    return dataset._sampler  # noqa: SLF001


def has_own_getitem(dataset: Dataset) -> bool:
    """Whether it is of a user's subclass that changes its samples, which no shortcut may skip."""
    return type(dataset).__getitem__ is not Dataset.__getitem__


def own_samples(dataset: Dataset, draw: Draw) -> list[dict[str, Any]]:
    """One by one, through the `__getitem__` of a user's subclass."""
    samples = []
    for index, epoch in np.broadcast(draw.indices, draw.epochs):
        token = _DRAWN.set((int(epoch), draw.seed))
        try:
            samples.append(dataset[int(index)])
        finally:
            _DRAWN.reset(token)
    return samples


def _goes_to_default_collate(caller: FrameType) -> bool:
    """Whether torch itself is asking, and no code of the user's will see the single samples."""
    if not caller.f_globals.get("__name__", "").startswith("torch.utils.data"):
        return False
    from epistore.loading.collate import takes_whole_batches

    return takes_whole_batches(getattr(caller.f_locals.get("self"), "collate_fn", None))


def _is_forwarded(dataset: Dataset, caller: FrameType | None) -> bool:
    """Whether a wrapper that forwards unknown attributes is asking for one of ours.

    It would hand out `__getitems__` in its own name, and the DataLoader would then skip the
    wrapper's `__getitem__` without a word. Only the call stack tells the two apart.
    """
    is_direct = True
    while caller is not None:
        if caller.f_code.co_name in ("__getattr__", "__getattribute__"):
            return True
        if caller.f_globals.get("__name__", "").startswith("torch.utils.data"):
            # A wrapper that is written in C leaves no frame, but torch knows whom it asked.
            asked = getattr(caller.f_locals.get("self"), "dataset", dataset)
            return is_direct and asked is not dataset
        caller, is_direct = caller.f_back, False
    return False


def _enable_collate() -> Allocate | None:
    """If torch is in use, teach it to collate items. In a worker, returns its shared buffers."""
    if "torch" not in sys.modules:
        return None
    from epistore.loading.collate import worker_buffers

    return worker_buffers()
