"""One saved object that prepares a robot's steps as training did, and turns its actions back."""

import os
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from epistore.core.errors import UnknownFieldError, UsageError, some_of, suggest
from epistore.core.fields import MASKS, Field
from epistore.core.resize import centred
from epistore.core.rows import Array, to_numpy
from epistore.robot.history import History, LatestWindow
from epistore.robot.inputs import RobotInput
from epistore.robot.stages import Stage, stage_of
from epistore.sampling.keys import camera_keys, without_mask
from epistore.sampling.mapped import BatchFunction
from epistore.sampling.plan import Batch, PendingBatch, Plan
from epistore.sampling.sampler import Draw, Sampler
from epistore.sampling.saving import reading_json, write_json

FORMAT = 1
"""The version of the saved document. Every later release reads every earlier one."""
_ONE_SAMPLE = Draw(np.zeros(1, np.int64))


class Preprocessing:
    """Prepares a robot's steps just as training did, and turns the policy's actions back.

    `Windows.preprocessing` and `Preprocessing.load` make one. It covers the history, padding,
    resizing, `rename`, `map`, a mix's wider vectors and the crop, and needs only NumPy and Pillow.
    It holds one episode's history, so take a `copy.copy` for each further robot. Printing it lists
    the fields that `observe` needs.

    Examples:
        >>> windows = store.windows({"observations": [-1, 0], "actions": 16}, pad="edge")
        >>> windows = windows.map(epistore.Relative({"actions": "observations"}, dims=[0, 1]))
        >>> robot = windows.preprocessing()
        >>> inputs = robot.observe({"observations": [10, 20, 50, 50]})
        >>> chunk = np.ones((16, 2))  # what a policy makes of the inputs
        >>> robot.act({"actions": chunk})["actions"][0].tolist()
        [11.0, 21.0]
    """

    def __init__(self, document: Mapping[str, Any], functions: Mapping[str, BatchFunction]) -> None:
        self._document, self._functions = document, functions
        self._inputs = {name: RobotInput(name, entry) for name, entry in document["fields"].items()}
        self._counter: str | None = document["counter"]
        """The field that `observe` fills with the step's number, if the windows have one."""
        self._ignored = {MASKS, *document["ignored"]}
        self._history = History(self._inputs)
        self._sampler: Sampler = LatestWindow(self._history, self._inputs, document["align"])
        self._stages: list[Stage] = []
        for entry in document["stages"]:
            self._stages.append(stage_of(entry, self._sampler, functions))
            self._sampler = self._stages[-1].sampler
        layout = self._sampler.layout
        self._crops = {
            key: (..., *centred(size, (layout[key].shape[-3], layout[key].shape[-2])), slice(None))
            for key, size in document["crops"].items()
        }
        cameras = camera_keys(layout)
        self._outputs = [key for key in layout if key == without_mask(key) and key not in cameras]
        self._given: set[str] = set()
        """The fields of this episode's steps."""
        self._served: list[str] = []
        """The keys of a window that follow from those fields."""
        self._plan = Plan(1, {}, [], [])

    @classmethod
    def load(
        cls, path: str | os.PathLike[str], functions: Mapping[str, BatchFunction] | None = None
    ) -> Self:
        """Read what `save` wrote. This needs no store.

        Args:
            path: The JSON file.
            functions: By name, each function of your own that the windows were mapped with, since
                the file holds no code.

        Examples:
            >>> def halved(batch):
            ...     return batch | {"observations": batch["observations"] / 2}
            >>> store.windows({"observations": [0]}).map(halved).preprocessing().save("policy.json")
            >>> robot = epistore.Preprocessing.load("policy.json", functions={"halved": halved})
            >>> robot.observe({"observations": [2, 4, 6, 8]})["observations"].tolist()
            [[1.0, 2.0, 3.0, 4.0]]
        """
        functions = functions or {}
        with reading_json(path, cls.__name__) as document:
            is_newer = document["format"] > FORMAT
            stages = () if is_newer else document["stages"]
            names = [stage["map"] for stage in stages if "map" in stage and "settings" not in stage]
            lacking = [name for name in names if not callable(functions.get(name))]
            if not (is_newer or lacking):
                return cls(document, functions)
        if is_newer:
            raise UsageError(f"{path}: a newer epistore wrote it. Upgrade epistore to read it.")
        raise UsageError(
            f"{path}: training mapped its windows with {some_of(map(repr, lacking))}, and a file "
            f"holds no code. Give that again, as in load(path, functions={{{lacking[0]!r}: ...}})."
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it to a JSON file, to be kept beside the policy's weights.

        Args:
            path: The file to write.

        Examples:
            >>> store.windows({"observations": [-1, 0]}).preprocessing().save("policy.json")
            >>> epistore.Preprocessing.load("policy.json")
            <Preprocessing of steps with {observations: float32[4]}>
        """
        write_json(path, self._document)

    def reset(self) -> None:
        """Forget the steps so far. Call it at the start of each episode.

        Examples:
            >>> robot = store.windows({"observations": [-1, 0]}).preprocessing()
            >>> inputs = robot.observe({"observations": [1, 1, 9, 9]})
            >>> robot.reset()
            >>> robot.observe({"observations": [2, 2, 9, 9]})["masks/observations"].tolist()
            [False, True]
        """
        self._history.clear()

    def observe(
        self, step: Mapping[str, Any], previous: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        """Take the episode's next step, and return the window that is anchored there.

        Call it at every step, also while a chunk is being carried out, since it keeps the history.
        Offsets after the anchor are padding.

        Args:
            step: One value for each field, under the store's names and in its units. Every step of
                an episode must have the same fields.
            previous: New values for the step before, such as its action and reward, which were not
                known then.

        Returns:
            One window in NumPy, as `windows[i]` is, with the keys that follow from those fields.

        Examples:
            >>> robot = store.windows({"observations": [-1, 0]}, pad="edge").preprocessing()
            >>> for x in (1, 2, 3):
            ...     inputs = robot.observe({"observations": [x, 0, 9, 9]})
            >>> inputs["observations"][:, 0].tolist()
            [2.0, 3.0]
        """
        values, corrected = self._prepared(step), self._prepared(previous or {})
        history = self._history
        if self._counter is not None and self._counter not in values:
            values[self._counter] = history.count
        if not history.count:
            self._start(set(values))
        if uneven := (self._given ^ values.keys()) | (corrected.keys() - self._given):
            raise UsageError(
                f"{min(uneven)!r} is in some steps of this episode and not in others. Give every "
                f"step the fields of the first ({some_of(sorted(self._given), 20)}), or call reset."
            )
        if history.count:
            history.correct_latest(corrected)
        history.add(values, bool(step.get(MASKS, True)))
        if history.needs_new_plan():
            self._plan = self._sampler.plan(_ONE_SAMPLE).only(self._served)
        batch = PendingBatch(self._plan).finish()
        return {key: values[0, *self._crops.get(key, ())] for key, values in batch.items()}

    def act(self, outputs: Mapping[str, Any]) -> dict[str, Array]:
        """Turn a policy's outputs into the robot's commands, by undoing what training did to them.

        Relative actions count from the step that was observed last. A function of your own is
        undone by its attribute `invert`.

        Args:
            outputs: By the key that training served, a whole chunk or a batch of them, as arrays or
                as tensors on any device.

        Returns:
            NumPy arrays with the store's names, units, dtypes, width and order of dimensions.

        Examples:
            >>> windows = store.windows({"observations": [0], "actions": 16})
            >>> normalize = epistore.Normalizer.fit(store, {"actions": "zscore"})
            >>> robot = windows.map(normalize).preprocessing()
            >>> inputs = robot.observe({"observations": [10, 20, 50, 50]})
            >>> commands = robot.act({"actions": np.zeros((16, 2))})["actions"]
            >>> np.allclose(commands, store.stats("actions")["mean"])
            True
        """
        if not self._history.count:
            raise UsageError("act needs the step that the policy saw. Call observe first.")
        if not isinstance(outputs, Mapping) or not outputs:
            raise UsageError('act takes a dict, such as {"actions": chunk}.')
        commands: Batch = {}
        batch_shapes = set()
        for key, given in outputs.items():
            field, values = self._output_field(key), to_numpy(given)
            leading = values.shape[: max(0, values.ndim - len(field.shape))]
            is_of_its_kind = field.dtype.hasobject or values.dtype.kind in "biufV"
            if leading + field.shape != values.shape or not is_of_its_kind:
                raise UsageError(
                    f"{key!r} is {Field(values.dtype, values.shape)}, and training had {field}. "
                    "Give a whole chunk of that shape, or a batch of them."
                )
            commands[key] = values.reshape(-1, *field.shape).copy()
            batch_shapes.add(leading)
        if len(batch_shapes) > 1:
            raise UsageError(f"these are batches of different sizes: {sorted(batch_shapes)}.")
        for stage in reversed(self._stages):
            commands = stage.undo(commands)
        return {
            name: self._as_stored(name, values).reshape(leading + values.shape[1:])
            for name, values in commands.items()
        }

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is for another robot, and so has no history."""
        return type(self), (self._document, self._functions)

    def __repr__(self) -> str:
        return f"<Preprocessing of steps with {{{self._needed_fields()}}}>"

    def _needed_fields(self) -> str:
        required = {name: each for name, each in self._inputs.items() if each.is_required}
        return ", ".join(f"{name}: {each}" for name, each in (required or self._inputs).items())

    def _prepared(self, step: Mapping[str, Any]) -> dict[str, Any]:
        if not isinstance(step, Mapping):
            raise UsageError(f"observe takes a dict of one step, with {self._needed_fields()}.")
        for name in step.keys() - self._inputs.keys() - self._ignored:
            raise UnknownFieldError(
                f"the store had no field {name!r}. {suggest(str(name), self._inputs)} "
                "observe takes the names from before any `rename`."
            )
        return {
            name: each.prepare(step[name]) for name, each in self._inputs.items() if name in step
        }

    def _start(self, given: set[str]) -> None:
        """Begin an episode whose steps have these fields, and work out which keys it serves."""
        lacking = [
            name for name, each in self._inputs.items() if each.is_required and name not in given
        ]
        if lacking or not given:
            what = some_of(map(repr, lacking)) or "every field"
            raise UnknownFieldError(f"the step lacks {what}. It needs {self._needed_fields()}.")
        known = {"step", *given, *(f"{MASKS}/{name}" for name in given)}
        for stage in self._stages:
            known = stage.start(known)
        self._given, self._served = given, [key for key in self._sampler.layout if key in known]

    def _output_field(self, key: str) -> Field:
        if key not in self._outputs:
            raise UnknownFieldError(
                f"act cannot take {key!r}. {suggest(str(key), self._outputs)} "
                "It takes the names that training served."
            )
        return self._sampler.layout[key]

    def _as_stored(self, name: str, values: Array) -> Array:
        """The values in the store's dtype. Integers are rounded, as scaling left them inexact."""
        dtype = self._inputs[name].stored.array_dtype if name in self._inputs else values.dtype
        if dtype.kind in "biu" and values.dtype != dtype:
            whole = np.rint(values) if values.dtype.kind == "f" else values
            low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
            if np.isnan(whole).any():
                raise UsageError(f"{name!r} holds NaN, which is no {dtype}. Check the policy.")
            values = whole.clip(low, high)
        return values.astype(dtype, copy=False)
