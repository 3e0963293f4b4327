"""What a Minari dataset says about itself."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from epistore.core.errors import SourceError
from epistore.sources.containers.json_lines import parse_json

_SPACES = {"observation_space": "observations", "action_space": "actions"}


@dataclass(frozen=True)
class Metadata:
    episodes: int | None
    shapes: dict[str, tuple[int, ...]]
    """One step's shape by path, such as `observations/pair/0`, in the spaces' order. Optional."""
    attrs: dict[str, Any]

    @classmethod
    def parse(cls, values: Any, place: object) -> "Metadata":
        try:
            shapes: dict[str, tuple[int, ...]] = {}
            for key, path in _SPACES.items():
                if (space := _embedded(values, key, place)) is not None:
                    shapes.update(_shapes(space, path))
            environment = _embedded(values, "env_spec", place) or {}
            attrs = {"dataset_id": values.get("dataset_id"), "env_id": environment.get("id")}
            count = values.get("total_episodes")
            return cls(
                None if count is None else int(count),
                shapes,
                {name: value for name, value in attrs.items() if value is not None},
            )
        except SourceError:
            raise
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise SourceError(
                f"{place}: not Minari's metadata ({type(error).__name__}: {error}). Fetch it again."
            ) from error


def _embedded(values: Mapping[str, Any], key: str, place: object) -> Any:
    """Spaces and the environment are JSON text inside the JSON."""
    value = values.get(key)
    return parse_json(value.encode(), f"{place}, {key}") if isinstance(value, str) else value


def _shapes(space: Mapping[str, Any], path: str) -> Iterator[tuple[str, tuple[int, ...]]]:
    match space["type"]:
        case "Dict":
            for key, subspace in space["subspaces"].items():
                yield from _shapes(subspace, f"{path}/{key}")
        case "Tuple":
            for index, subspace in enumerate(space["subspaces"]):
                yield from _shapes(subspace, f"{path}/{index}")
        case "Box":
            yield path, tuple(space["shape"])
        case "MultiDiscrete":
            yield path, np.shape(space["nvec"])
        case "MultiBinary":
            yield path, tuple(np.ravel(space["n"]).tolist())
        case "Discrete" | "Text":
            yield path, ()
