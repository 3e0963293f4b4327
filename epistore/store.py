"""The Store: reading episodes as `View` does, and making datasets of them for training."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Literal

from numpy.typing import ArrayLike

from epistore.core.resize import Resize
from epistore.inspection.description import as_html, as_text
from epistore.loading.datasets import Sequences, Transitions, Windows
from epistore.reading.view import View
from epistore.sampling.goals import Goals, GoalSampler
from epistore.sampling.sequences import SequenceSampler
from epistore.sampling.transitions import TransitionSampler
from epistore.sampling.window_spec import Offsets, Pad

if TYPE_CHECKING:
    from torch import Tensor


class Store(View):
    """A read-only snapshot of a store, or a view of some of its episodes.

    `epistore.open` and `epistore.ingest` return one, and `select`, `split` and `shard` return
    views, which copy nothing. `len(store)` is the number of episodes, and `store[i]` is
    `get_frames` of a whole episode. Wherever fields are named, a group such as `"frames"` or a glob
    works too.

    A store pickles as its address, never as data, so it is cheap to send to other processes.

    Examples:
        >>> store = epistore.open("demos.zarr")
        >>> len(store), sorted(store.fields)
        (60, ['actions', 'frames/image', 'observations', 'rewards'])
    """

    def windows(
        self,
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
    ) -> Windows:
        """A dataset with one window of steps around each anchor step t.

        A window never leaves its episode: what lies outside is padding. It holds each field,
        `"masks/<field>"` (true where the step is inside the episode and valid), `"episode"`
        (counted within this view) and `"step"`. Frames stay uint8 and channels last. The fields
        `"next/<field>"`, `"timesteps"`, `"returns_to_go"` and `"agents_present"` are computed when
        they are named.

        Args:
            offsets: A length n for the steps t .. t+n-1, a list of offsets from t (nested or not),
                or a dict of these by field.
            fields: Which fields, unless `offsets` is a dict. By default all arrays, and also
                actions and observations that are text or ragged.
            pad: `"zeros"`, `"edge"`, a number, or a dict of these by field. None keeps only the
                windows that lie wholly inside their episode.
            anchors: The steps that get a window: a slice of each episode's steps, `"masks"`, the
                name of a bool field, or one bool for each step of the view.
            align: `"right"` moves the steps that are inside the episode to the window's end.
            attrs: Attrs to add to each window, such as the `"task"` at the anchor.
            resize: The `(height, width)` at which frames are served.
            fit: How a frame gets that size: `"stretch"`, `"pad"` with black bars, or `"crop"` to
                its centre.
            rate: Makes offsets count ticks of so many Hz, by each episode's `attrs["fps"]`.
            goals: `Goals` by name. Each adds the observations and frames of another step, as
                `"<name>/<field>"`.
            latest: For the field of a sensor that is faster than the steps, how many of its latest
                samples each step gets.

        Returns:
            A dataset for a `Loader` or for torch's `DataLoader`, ordered by episode and step.

        Examples:
            >>> windows = store.windows({"frames/image": [-1, 0], "actions": 16}, pad="edge")
            >>> len(windows), windows[0]["actions"].shape
            (2400, (16, 2))
            >>> windows[0]["masks/frames/image"].tolist()  # no step comes before the first
            [False, True]
        """
        return Windows(
            self,
            offsets,
            fields,
            pad,
            anchors,
            align,
            attrs,
            resize=resize,
            fit=fit,
            rate=rate,
            goals=goals,
            latest=latest,
        )

    def sequences(
        self,
        length: int,
        fields: str | Iterable[str] | None = None,
        *,
        resize: str | tuple[int, int] | None = None,
        fit: str = "stretch",
    ) -> Sequences:
        """A dataset with one sequence from each step on, which runs on into the next episode.

        Recurrent world models such as Dreamer train on these. The last episode runs on into the
        first, so nothing is padded. `"is_first"` and `"is_last"` mark the steps that begin and end
        an episode, and `"episode"` and `"step"` say where the sequence starts.

        Args:
            length: The number of steps in a sequence.
            fields: Which fields, as for `windows`.
            resize: The `(height, width)` at which frames are served.
            fit: `"stretch"`, `"pad"` or `"crop"`, as for `windows`.

        Returns:
            A dataset with the methods of `Windows`.

        Examples:
            >>> sequence = store.sequences(4, ["observations", "actions"])[38]
            >>> sequence["is_first"].tolist()
            [False, False, True, False]
        """
        return Sequences(
            SequenceSampler(self._stored.resized(Resize.parse(resize, fit)), length, fields)
        )

    def transitions(
        self,
        n_step: int = 1,
        gamma: float = 0.99,
        fields: str | Iterable[str] | None = None,
        *,
        resize: str | tuple[int, int] | None = None,
        fit: str = "stretch",
        goals: Mapping[str, Goals] | None = None,
        next_actions: bool = False,
    ) -> Transitions:
        """A dataset with one transition per step, for temporal-difference learning.

        A transition has no time axis. It holds the observations and their `"next/<field>"`, the
        actions, `"rewards"`, `"discount"` and the masks of all. The discount is 0 on termination,
        and otherwise `gamma` to the power of the steps taken. With rewards or end flags per agent,
        each agent has its own.

        Past an episode's end, the next observation is the final one. If there is none, it is zeros
        and `"masks/next/<field>"` is false.

        Args:
            n_step: The most steps whose rewards are discounted and summed. A transition stops early
                at its episode's end, and at a `terminated` or `truncated` flag.
            gamma: The discount per step.
            fields: The fields that count as observations. By default all frames and observations.
            resize: The `(height, width)` at which frames are served.
            fit: `"stretch"`, `"pad"` or `"crop"`, as for `windows`.
            goals: `Goals` by name, as for `windows`.
            next_actions: Also serve `"next/actions"`, as SARSA needs.

        Returns:
            A dataset with the methods of `Windows`.

        Examples:
            >>> transitions = store.transitions(n_step=2, gamma=0.5, fields="observations")
            >>> batch = transitions[[0, 39]]  # an episode's first and last step
            >>> batch["discount"].tolist(), batch["masks/next/observations"].tolist()
            ([0.25, 0.5], [True, False])
        """
        episodes = self._stored.resized(Resize.parse(resize, fit))
        sampler = TransitionSampler(episodes, n_step, gamma, fields, next_actions)
        return Transitions(GoalSampler(sampler, goals) if goals else sampler)

    def get_frames(
        self,
        idx: int,
        frames: Iterable[int] | None,
        fields: str | Iterable[str] | None = None,
        *,
        resize: str | tuple[int, int] | None = None,
        fit: str = "stretch",
    ) -> "tuple[Tensor, Tensor, Tensor]":
        """Some steps of an episode as tensors, as DynaMo's `TrajectoryDataset` gives them.

        Args:
            idx: The episode's number in this view.
            frames: The step numbers, or None for all. A step outside the episode is zeros with a
                false mask.
            fields: What goes into `obs`. By default the frames, or the observations if there are no
                frames. Actions never do.
            resize: The `(height, width)` at which frames are served.
            fit: `"stretch"`, `"pad"` or `"crop"`, as for `windows`.

        Returns:
            The tuple `(obs, act, mask)`. Frames are float32 `(T, cameras, C, H, W)`, and uint8 ones
            are divided by 255. Several observations or actions are joined along their last axis.

        Examples:
            >>> obs, act, mask = store.get_frames(0, [38, 39, 40])
            >>> tuple(obs.shape), tuple(act.shape), mask.tolist()
            ((3, 1, 3, 64, 64), (3, 2), [True, True, False])
        """
        from epistore.loading.trajectory import get_frames  # imports torch

        return get_frames(self, idx, frames, fields, Resize.parse(resize, fit))

    def __getitem__(self, idx: int) -> "tuple[Tensor, Tensor, Tensor]":
        return self.get_frames(idx, None)

    def get_seq_length(self, idx: int) -> int:
        """The number of steps of an episode, as DynaMo's `TrajectoryDataset` gives it.

        Args:
            idx: The episode's number in this view.

        Examples:
            >>> store.get_seq_length(0)
            40
        """
        return int(self._lengths[self._position(idx)])

    def get_all_actions(self) -> "Tensor":
        """The actions of this view's episodes, end to end in one tensor.

        Examples:
            >>> tuple(store.get_all_actions().shape)
            (2400, 2)
        """
        from epistore.loading.trajectory import get_all_actions  # imports torch

        return get_all_actions(self)

    def __repr__(self) -> str:
        return as_text(self)

    def _repr_html_(self) -> str:
        return as_html(self)
