"""The tensors of DynaMo's `TrajectoryDataset` interface."""

from collections.abc import Iterable, Mapping

import numpy as np
import torch

from epistore.core.errors import UsageError
from epistore.core.fields import MASKS, Field, in_group, is_frames, without_next
from epistore.core.indices import select_fields
from epistore.core.resize import Resize
from epistore.core.rows import Array
from epistore.loading.tensors import to_tensor
from epistore.reading.view import View, episodes_of


def get_frames(
    view: View,
    idx: int,
    frames: Iterable[int] | None,
    fields: str | Iterable[str] | None,
    resize: Resize | None,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    episodes = episodes_of(view).resized(resize)
    view = view if resize is None else View(episodes)
    observed, actions = _observed(episodes.fields, fields), _numeric(view.fields, "actions")
    arrays = view.read(idx, frames, [*observed, *actions])
    steps = len(arrays[MASKS])
    if observed and is_frames(observed[0]):
        obs = _cameras([arrays[name] for name in observed])
    else:
        obs = _joined([arrays[name] for name in observed], steps)
    return obs, _joined([arrays[name] for name in actions], steps), to_tensor(arrays[MASKS])


def get_all_actions(view: View) -> torch.Tensor:
    arrays = []
    for name in _numeric(view.fields, "actions"):
        none = np.empty((0, *view.fields[name].shape), view.fields[name].dtype)
        arrays.append(
            np.concatenate([none, *(values for _, values, _ in episodes_of(view).scan(name))])
        )
    return _joined(arrays, int(view.seq_lengths.sum()))


def _observed(stored: Mapping[str, Field], fields: str | Iterable[str] | None) -> list[str]:
    """The fields that make up `obs`. Actions are the labels, so they never do, even if named."""
    if fields is None:
        names = _numeric(stored, "frames") or _numeric(stored, "observations")
    else:
        chosen = select_fields(fields, stored)
        names = [name for name in chosen if not in_group(without_next(name), "actions")]
    shapes = {stored[name].shape if is_frames(name) else None for name in names}
    if len(shapes) > 1 or any(stored[name].kind != "array" for name in names):
        found = ", ".join(f"{name} is {stored[name]}" for name in names)
        raise UsageError(
            f"these do not stack into one obs tensor: {found}. Give the cameras one size with "
            f"resize=, choose some, as in get_frames(idx, frames, fields=[{names[0]!r}]), "
            "or use read."
        )
    return names


def _numeric(stored: Mapping[str, Field], group: str) -> list[str]:
    """A group's array fields, without its text. A group that has only text is refused."""
    members = {name: field for name, field in stored.items() if in_group(name, group)}
    names = [name for name, field in members.items() if field.kind == "array"]
    if members and not names:
        found = ", ".join(f"{name} is {field}" for name, field in members.items())
        raise UsageError(f"a tensor cannot hold the {group}: {found}. Use read or windows.")
    return names


def _cameras(cameras: list[Array]) -> torch.Tensor:
    """The cameras as float32 (T, V, C, H, W), laid out channels last in memory as DynaMo's are."""
    steps, *shape = cameras[0].shape
    obs = np.empty((steps, len(cameras), *shape), np.float32)
    for view, pixels in enumerate(cameras):
        if pixels.dtype == np.uint8:
            np.divide(pixels, np.float32(255), out=obs[:, view])
        else:
            obs[:, view] = pixels  # depth has units of its own
    return torch.from_numpy(obs).permute(0, 1, 4, 2, 3)


def _joined(arrays: list[Array], steps: int) -> torch.Tensor:
    """Arrays joined along their last axis. Scalars and unlike matrices are first made vectors."""
    tensors = [to_tensor(array) for array in arrays]
    if len(tensors) < 2:
        return tensors[0] if tensors else torch.empty(steps, 0)
    if tensors[0].ndim == 1 or len({tensor.shape[:-1] for tensor in tensors}) > 1:
        tensors = [tensor[..., None].flatten(1) for tensor in tensors]
    return torch.cat(tensors, dim=-1)
