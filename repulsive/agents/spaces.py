"""Observations of any space: as copies, as rows of numbers, and as text for a file."""

import copy
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

_MOST_NUMBERS = 2**17


def kept(observation: Any) -> Any:
    """A copy, since some environments change one array in place."""
    return observation.copy() if type(observation) is np.ndarray else copy.deepcopy(observation)


def is_finite(observation: Any) -> bool:
    """Whether it holds no NaN or infinity."""
    if isinstance(observation, np.ndarray):
        return observation.dtype.kind != "f" or bool(np.isfinite(observation).all())
    if isinstance(observation, Mapping):
        return all(map(is_finite, observation.values()))
    if isinstance(observation, tuple | list):
        return all(map(is_finite, observation))
    return not isinstance(observation, float | np.floating) or math.isfinite(observation)


def stacked(observations: list[Any]) -> np.ndarray:
    """One array of numbers if they make one, or else an array of the observations themselves."""
    try:
        return np.array(observations)
    except ValueError:  # A Tuple whose parts have different shapes.
        return np.fromiter(observations, object)


@dataclass
class Flattener:
    """Turns observations into rows of numbers, as Gymnasium does.

    Entries of a Dict that are not numbers, like MiniGrid's mission, are left out, and so must
    never change.
    """

    space: Space[Any]

    def __post_init__(self) -> None:
        self.numeric, self.left_out, self.text = self.space, [], ""
        if isinstance(self.space, Dict):
            self.left_out = [name for name, part in self.space.items() if not _is_numeric(part)]
            self.numeric = Dict([item for item in self.space.items() if _is_numeric(item[1])])
        if not _is_numeric(self.numeric):
            raise ValueError(f"{self.space} has no numbers of a fixed shape to learn from")
        if (size := spaces.flatdim(self.numeric)) > _MOST_NUMBERS:
            raise ValueError(
                f"{self.space} flattens to {size} numbers, which are too many: the most is "
                f"{_MOST_NUMBERS}. Shrink the observations with one of Gymnasium's wrappers"
            )
        flat: Any = spaces.flatten_space(self.numeric)
        self.size, self.dtype = size, float if flat.dtype == float else np.float32

    def __call__(self, observation: Any) -> np.ndarray:
        try:
            row: Any = spaces.flatten(self.numeric, observation)
        except (IndexError, KeyError, TypeError, ValueError) as error:
            raise ValueError(f"the observation {observation} is not in {self.space}") from error
        if len(row) != self.size:
            raise ValueError(f"the observation has {len(row)} numbers, but its space {self.size}")
        if self.left_out:
            text = str({name: str(observation[name]) for name in self.left_out})
            self.text = self.text or text
            if text != self.text:
                raise ValueError(
                    f"the agent reads only numbers, but {self.text} has changed to {text}. Encode "
                    "it as numbers, or drop it with Gymnasium's FilterObservation"
                )
        return row.astype(self.dtype, copy=False)


def _is_numeric(space: Space[Any]) -> bool:
    if isinstance(space, Dict | Tuple):
        parts = space.values() if isinstance(space, Dict) else space
        return bool(parts) and all(map(_is_numeric, parts))
    return isinstance(space, Box | Discrete | MultiBinary | MultiDiscrete)


def described(space: Any) -> list[Any]:
    """The space's kind and its arguments, as JSON can hold them."""
    if isinstance(space, Box):
        return ["Box", space.low.tolist(), space.high.tolist(), str(space.dtype)]
    if isinstance(space, Discrete):
        return ["Discrete", int(space.n), int(space.start)]
    if isinstance(space, MultiDiscrete):
        return ["MultiDiscrete", space.nvec.tolist(), space.start.tolist()]
    if isinstance(space, MultiBinary):
        return ["MultiBinary", list(space.shape)]
    if isinstance(space, Tuple):
        return ["Tuple", *map(described, space)]
    if isinstance(space, Dict):
        return ["Dict", *([name, described(part)] for name, part in space.items())]
    return ["other"]


def rebuilt(description: list[Any]) -> Space[Any]:
    """The space that was :func:`described`."""
    match description:
        case ["Box", low, high, dtype]:
            return Box(np.array(low, dtype), np.array(high, dtype), dtype=dtype)
        case ["Discrete", count, start]:
            return Discrete(count, start=start)
        case ["MultiDiscrete", counts, starts]:
            return MultiDiscrete(counts, start=starts)
        case ["MultiBinary", shape]:
            return MultiBinary(shape)
        case ["Tuple", *parts]:
            return Tuple(map(rebuilt, parts))
        case ["Dict", *parts]:
            return Dict([(name, rebuilt(part)) for name, part in parts])
    return Space()
