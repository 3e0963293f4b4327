"""A loader's saved state. Its keys are a stored format: a later release reads every earlier one."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

import msgspec
from msgspec import Meta, Struct

from epistore.core.errors import UsageError

Number = Annotated[int, Meta(ge=0)]
Positive = Annotated[int, Meta(ge=1, le=2**26)]


class State(Struct, frozen=True, omit_defaults=True):
    epoch: Number
    consumed: Number
    seed: int
    shuffle: bool
    data: str
    """A digest of the samples, from `sampling.identity`."""
    episodes: list[Number] | None = None
    """How many each store had, so that the state is still recognised after an append."""
    lanes: tuple[Positive, Positive, Number] | None = None
    """The shape of this epoch's order, if it is that of a shuffle buffer."""
    weighted: bool = False

    @classmethod
    def parse(cls, state: Mapping[str, Any]) -> Self:
        if not isinstance(state, Mapping) or not {"epoch", "consumed", "data"} <= state.keys():
            raise UsageError("this is not a Loader's state. Pass what state_dict() returned.")
        try:
            return msgspec.convert(dict(state), cls)
        except msgspec.ValidationError as error:
            raise UsageError(f"this state is damaged: {error}.") from error

    def as_json_values(self) -> dict[str, Any]:
        values: dict[str, Any] = msgspec.to_builtins(self)
        return values | ({} if self.lanes is None else {"lanes": list(self.lanes)})
