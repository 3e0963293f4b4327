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
from epistore.core.indices import as_epoch, as_positions
from epistore.core.progress import log_note
from epistore.core.resize import Resize
from epistore.core.rows import Array
from epistore.loading.augment import Augment, crop_sizes
from epistore.loading.buffers import BufferPool
from epistore.loading.epochs import EpochCounter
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
_EPOCH_AND_SEED: ContextVar[tuple[int, int] | None] = ContextVar("drawn", default=None)


class Dataset:
    """What windows, sequences, transitions and mixes share: a sampler, indexed like a list."""

    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler
        self._buffers = BufferPool(spares=2)
        self._epochs = EpochCounter() if sampler.varies_by_epoch() else None

    @property
    def fields(self) -> Mapping[str, Field]:
        """By each key of a sample, its `dtype` and `shape`. A batch has one more axis, in front.

        Where they are known, `names` are those of the last axis and `offsets` those of the steps.

        Examples:
            >>> field = store.windows({"actions": [-1, 0, 1]}).fields["actions"]
            >>> field.shape, field.offsets
            ((3, 2), (-1, 0, 1))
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
        """The same samples, as a function of a batch changes them.

        The function runs where batches are gathered, so its batches are not the loader's, and
        several threads may call it. It must treat each sample by itself. It is tried on three
        samples right away, and must give the same keys, dtypes and shapes from then on.

        Args:
            function: Takes a dict of NumPy arrays, and returns the dict that takes their place. So
                it must return the masks too.
            fields: What the function is given, each with its masks, `next/` values and goals. By
                default all but frames. Other fields go straight into the batch.

        Examples:
            >>> def with_speed(batch):
            ...     moves = np.diff(batch["actions"], axis=1)
            ...     return batch | {"speed": np.linalg.norm(moves, axis=-1)}
            >>> store.windows({"actions": 8}).map(with_speed)[0]["speed"].shape
            (7,)
        """
        return self._with_sampler(MappedSampler(self._plain_sampler("map"), function, fields))

    def rename(self, names: Mapping[str, str]) -> Self:
        """The same samples under other keys. Nothing is copied.

        Args:
            names: The new name of each field, group or attr. Its masks, `next/` values and goals
                are renamed with it. Only what is named `frames/...` counts as a camera.

        Examples:
            >>> sorted(store.windows({"observations": 2}).rename({"observations": "state"}).fields)
            ['episode', 'masks/state', 'state', 'step']
        """
        return self._with_sampler(RenamedSampler(self._plain_sampler("rename"), names))

    def stats(self, field: str, per_offset: bool = False) -> dict[str, Array]:
        """Statistics of the values as they are served, where their mask is true.

        Unlike `Store.stats`, these come after `map`, and at the weights of a mix.

        Args:
            field: One key of real numbers.
            per_offset: Keep the steps of a window apart. By default they are pooled.

        Returns:
            Arrays under the same keys as from `Store.stats`.

        Examples:
            >>> windows = store.windows({"actions": 16})
            >>> windows.stats("actions", per_offset=True)["std"].shape
            (16, 2)
        """
        return sample_statistics(self._plain_sampler("stats"), field, per_offset)

    def preprocessing(
        self, source: str | None = None, *, augment: Augment | None = None, fps: float | None = None
    ) -> Preprocessing:
        """A `Preprocessing`, which prepares a robot's steps just as these samples are prepared.

        Sequences, and windows with `latest`, have none.

        Args:
            source: For a mix, the name of the source whose robot it is for.
            augment: The `Augment` that training used. The robot then gets the centre of each frame,
                at the size of the crop.
            fps: For windows with a `rate`, how often the robot takes a step, if that is not the
                store's frame rate.

        Examples:
            >>> windows = store.windows({"frames/image": [-1, 0], "actions": 16})
            >>> robot = windows.preprocessing(augment=epistore.Augment(crop=(56, 56)))
            >>> picture = np.zeros((64, 64, 3), np.uint8)
            >>> robot.observe({"frames/image": picture})["frames/image"].shape
            (2, 56, 56, 3)
        """
        sampler = self._plain_sampler("preprocessing")
        crops = {} if augment is None else crop_sizes(augment, sampler.layout)
        return preprocessing_of(sampler, source, crops, fps)

    def set_epoch(self, epoch: int) -> None:
        """Hold indexing and torch's DataLoaders at one epoch, until this is called again.

        The epoch decides the goals, and which windows a mix repeats. Without any call, each pass of
        a DataLoader is the next epoch, and plain indexing is epoch 0. A `Loader` counts its own
        epochs.

        Args:
            epoch: The epoch's number, from 0.

        Examples:
            >>> windows = store.windows(1, "observations", goals={"goal": epistore.Goals(random=1)})
            >>> before = windows[:8]["goal/step"].tolist()
            >>> windows.set_epoch(1)
            >>> windows[:8]["goal/step"].tolist() == before
            False
        """
        epoch = as_epoch(epoch)
        if self._epochs is not None:
            self._epochs.choose(epoch)

    @property
    def __getitems__(self) -> Callable[[Sequence[int]], list[Any]]:
        """How a DataLoader asks for a batch. It is a property so that it can see who is asking."""
        caller = sys._getframe(1)  # noqa: SLF001
        if _is_forwarded(self, caller):
            raise AttributeError("__getitems__ is not forwarded through wrappers")
        return self._whole_batch if _goes_to_default_collate(caller) else self._items

    def __repr__(self) -> str:
        layout = self._sampler.layout
        keys = (f"{key}: {field}" for key, field in layout.items() if not key.startswith("masks/"))
        return f"<{type(self).__name__}: {len(self):,} of {{{', '.join(keys)}}}>"

    def _plain_sampler(self, method: str) -> Sampler:
        """The sampler, unless a subclass has its own `__getitem__`, which `method` would skip."""
        if has_own_getitem(self):
            raise UsageError(
                f"{method} would skip the `__getitem__` of {type(self).__name__}. "
                "Make its changes with `map` on plain windows instead."
            )
        return self._sampler

    def _with_sampler(self, sampler: Sampler) -> Self:
        """A dataset of this kind. Never of a user's subclass, whose attributes only it can set."""
        kind = next(kind for kind in type(self).__mro__ if kind.__module__ == __name__)
        dataset: Dataset = object.__new__(kind)
        Dataset.__init__(dataset, sampler)
        return cast("Self", dataset)

    def _draw(self, indices: Array) -> Draw:
        """These indices with the epoch and seed of whoever is asking: a Loader or a DataLoader."""
        return Draw(
            indices, *(_EPOCH_AND_SEED.get() or (self._epochs.current() if self._epochs else 0, 0))
        )

    def _items(self, indices: Sequence[int]) -> list[Any]:
        batch = self._batch_for_collate(indices)
        return [self[index] for index in indices] if batch is None else to_items(batch)

    def _whole_batch(self, indices: Sequence[int]) -> list[Any]:
        """The batch as one item, since an object per small sample costs more than its copying."""
        batch = self._batch_for_collate(indices)
        return [self[index] for index in indices] if batch is None else [WholeBatch(batch)]

    def _batch_for_collate(self, indices: Sequence[int]) -> Batch | None:
        """The samples as one batch, or None if they must be taken one by one."""
        if (
            has_own_getitem(self)
            or (positions := as_positions(indices, len(self), "window")).ndim != 1
        ):
            return None
        return self._sampler.gather(
            self._draw(positions), _enable_collate() or self._buffers.allocate
        )


class Windows(Dataset):
    """A dataset with one window of steps per anchor step, ordered by episode and then by step.

    `Store.windows` makes one. `windows[i]` is one window, and `windows[indices]` or a slice is a
    batch, as a dict of NumPy arrays. Give it to a `Loader`, or to torch's `DataLoader`. Sequences,
    transitions and mixes have the same methods.

    A subclass, which takes a store and the arguments of `Store.windows`, may change samples in its
    own `__getitem__`. `map` is faster, and unlike a subclass it works with every option.

    Examples:
        >>> windows = store.windows({"observations": [-1, 0], "actions": 16})
        >>> windows[5]["actions"].shape, windows[[0, 5, 9]]["actions"].shape
        ((16, 2), (3, 16, 2))
    """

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
    """The windows, sequences or transitions of several stores as one dataset.

    `"source"` is the index of a sample's source. Absent cameras, and the rest of shorter windows,
    are zeros with a false mask. Narrower vectors are padded with zeros, and `"masks/dims/<field>"`
    then marks the real dimensions. Dimensions of one name line up, in the order of the widest
    source. Any other difference is refused.

    Args:
        sources: The datasets, by names of your choice.
        weights: Each source's share of an epoch, by its name. An epoch is the shortest that holds
            every sample of every source, so smaller sources repeat. Without weights each sample
            comes once.
        pad_to: By field, a width to pad its vectors to. By default that of the widest source.
        exact: Give every batch of a `Loader` the proportions of the weights. Otherwise only the
            epoch has them.

    Returns:
        A dataset with the methods of `Windows`.

    Examples:
        >>> few, many = store.select(slice(10)), store.select(slice(10, None))
        >>> sources = {"few": few.windows({"actions": 8}), "many": many.windows({"actions": 8})}
        >>> mixed = epistore.mix(sources, {"few": 1, "many": 1}, pad_to={"actions": 4})
        >>> len(mixed), mixed[0]["masks/dims/actions"].tolist()
        (4000, [True, True, False, False])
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
    """The sampler behind a dataset, for use within the package. An attribute would be public."""
    return dataset._sampler  # noqa: SLF001


def has_own_getitem(dataset: Dataset) -> bool:
    """Whether a user's subclass overrides `__getitem__`, which no shortcut may then skip."""
    return type(dataset).__getitem__ is not Dataset.__getitem__


def subclass_samples(dataset: Dataset, draw: Draw) -> list[dict[str, Any]]:
    """The samples of a draw, taken one by one through the `__getitem__` of a user's subclass."""
    samples = []
    for index, epoch in np.broadcast(draw.indices, draw.epochs):
        token = _EPOCH_AND_SEED.set((int(epoch), draw.seed))
        try:
            samples.append(dataset[int(index)])
        finally:
            _EPOCH_AND_SEED.reset(token)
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
