"""What a Minari dataset says about itself."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from epistore.core.errors import SourceError
from epistore.core.fields import Field
from epistore.sources.containers.json_lines import parse_json
from epistore.sources.conventions.observations import classify
from epistore.sources.conventions.series import stated_fps

_SPACES = {"observation_space": "observations", "action_space": "actions"}
# The files decide the dtypes. The declared one only tells pictures from other values.
_UINT8, _OTHER = np.dtype(np.uint8), np.dtype(np.float64)
FLAGS = {"terminations": "terminated", "truncations": "truncated"}
PER_ACTION = ("rewards", *FLAGS, "actions")


@dataclass(frozen=True)
class MinariMetadata:
    episodes: int | None
    spaces: dict[str, Field]
    """What a step holds by path, such as `observations/pair/0`, in order. May be empty."""
    attrs: dict[str, Any]

    @classmethod
    def parse(cls, values: Any, place: object) -> "MinariMetadata":
        try:
            spaces: dict[str, Field] = {}
            for key, path in _SPACES.items():
                if (space := _embedded(values, key, place)) is not None:
                    spaces.update(_fields(space, path))
            environment = _embedded(values, "env_spec", place) or {}
            attrs = {"dataset_id": values.get("dataset_id"), "env_id": environment.get("id")}
            attrs |= stated_fps(environment.get("kwargs")) | stated_fps(values)
            count = values.get("total_episodes")
            return cls(
                None if count is None else int(count),
                spaces,
                {name: value for name, value in attrs.items() if value is not None},
            )
        except SourceError:
            raise
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise SourceError(
                f"{place}: not Minari's metadata ({type(error).__name__}: {error}). Fetch it again."
            ) from error

    def expected_name(self, path: str) -> str:
        """The field that the array at a path is declared to be, known without reading it."""
        group, _, name = path.partition("/")
        if group != "observations":
            return FLAGS.get(path, path)
        return classify(name, self.spaces.get(path, Field(_OTHER)), lambda line: None).name


def _embedded(values: Mapping[str, Any], key: str, place: object) -> Any:
    """The value of a key, parsed if it is JSON text within the JSON, as spaces and the environment
    are."""
    value = values.get(key)
    return parse_json(value.encode(), f"{place}, {key}") if isinstance(value, str) else value


def _fields(space: Mapping[str, Any], path: str) -> Iterator[tuple[str, Field]]:
    match space["type"]:
        case "Dict":
            for key, subspace in space["subspaces"].items():
                yield from _fields(subspace, f"{path}/{key}")
        case "Tuple":
            for index, subspace in enumerate(space["subspaces"]):
                yield from _fields(subspace, f"{path}/{index}")
        case "Box":
            yield (
                path,
                Field(_UINT8 if space.get("dtype") == "uint8" else _OTHER, tuple(space["shape"])),
            )
        case "MultiDiscrete":
            yield path, Field(_OTHER, np.shape(space["nvec"]))
        case "MultiBinary":
            yield path, Field(_OTHER, tuple(np.ravel(space["n"]).tolist()))
        case "Discrete" | "Text":
            yield path, Field(_OTHER)
