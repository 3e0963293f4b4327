"""The Store: a view of episodes, joined to what training builds on one."""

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

    It pickles as its address, never as data. `epistore.open` and `epistore.ingest` return one.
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
        """One window per anchor step t, as a dataset for a DataLoader or a Loader.

        `offsets` is a length n for the steps t .. t+n-1, a list of offsets from t, or a dict of
        these by field. `pad` is "zeros", "edge", a number, a dict of these by field, or None to
        keep only the windows that lie wholly inside. `anchors` is a slice of each episode's steps,
        the name of a bool field, or one bool per step. `align="right"` moves the real steps to the
        end. `attrs` adds values such as "task". `resize` is the (height, width) at which frames
        are served, and `fit` is "stretch", "pad" or "crop". With `rate`, offsets count ticks of so
        many Hz. Each entry of `goals` adds the observations of another step, as "<name>/<field>".
        `latest` serves each step of a fast sensor's field as so many of its latest samples.

        A window holds each field, "masks/<field>" (true where the step is real), "episode" and
        "step". The fields "next/<field>", "timesteps", "returns_to_go" and "agents_present" are
        worked out when named.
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
        """`length` steps from every step on, running on into the next episode, as Dreamer needs.

        The last episode runs on into the first, so nothing is padded. "is_first" and "is_last"
        mark each slot that begins or ends an episode. The rest is as for `windows`.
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
        """One transition per step: observations, actions, "rewards", "discount", "next/<field>".

        The rewards of up to `n_step` steps are discounted and summed. The discount is 0 on
        termination, and else gamma to the power of the steps taken. Past an episode's end the
        next observation is the final one, or zeros with "masks/next/<field>" false. `fields`
        names the observations, by default all frames and observations. `next_actions` adds
        "next/actions". With rewards or end flags per agent, each has its own discount.
        `resize`, `fit` and `goals` are as for `windows`.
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
        """`(obs, act, mask)` of some steps, as DynaMo's `TrajectoryDataset` gives them.

        `obs` is float32 (T, V, C, H, W), pixel / 255 with one V per camera, or the observations
        if there are no frames. `fields` chooses what goes into it, which the actions never do.
        `resize` and `fit` are as for `windows`.
        """
        from epistore.loading.trajectory import get_frames  # imports torch

        return get_frames(self, idx, frames, fields, Resize.parse(resize, fit))

    def __getitem__(self, idx: int) -> "tuple[Tensor, Tensor, Tensor]":
        return self.get_frames(idx, None)

    def get_seq_length(self, idx: int) -> int:
        return int(self._lengths[self._position(idx)])

    def get_all_actions(self) -> "Tensor":
        """The actions of this view's episodes, end to end."""
        from epistore.loading.trajectory import get_all_actions  # imports torch

        return get_all_actions(self)

    def __repr__(self) -> str:
        return as_text(self)

    def _repr_html_(self) -> str:
        return as_html(self)
