"""The finite sets of states that an agent plans over."""

from itertools import product
from typing import Any

import numpy as np
import torch

from repulsive.validation import convert_finite

GRID_POINTS = {1: 128, 2: 48, 3: 18, 4: 10}


class ListedStates:
    """States given as a list of observations. Any other observation counts as the nearest one.

    Args:
        observations: ``(states, ...)``: numbers, vectors or frames.
        standardise: Centre and scale what networks are given: each column or pixel by itself.

    Attributes:
        points: The states as networks are given them, ``(states, ...)``.
    """

    def __init__(self, observations: Any, *, standardise: bool = True) -> None:
        listed = convert_finite("the list of states", observations, torch.float64).numpy()
        if not listed.ndim or not listed.size:
            raise ValueError("the list of states is empty")
        listed = listed[:, None] if listed.ndim == 1 else listed
        self.observations, self.standardise = listed, standardise
        self.shape, spread = listed.shape[1:], listed.std(0)
        self.centre = listed.mean(0) if standardise else 0
        self.scale = np.where(np.ptp(listed, axis=0) > 0, spread, 1) if standardise else 1
        self.points = self.encode(listed)
        self.numbers = {point.tobytes(): number for number, point in enumerate(self.points)}

    def __len__(self) -> int:
        return len(self.points)

    def around(self, observations: np.ndarray) -> "ListedStates":
        return self

    def encode(self, observations: Any) -> np.ndarray:
        """Observations as networks are given them."""
        rows = np.asarray(observations, float)
        if (rows.shape[1:] or (1,)) != self.shape:
            raise ValueError(
                f"observations have shape {rows.shape[1:]}, but the listed states {self.shape}"
            )
        return (rows.reshape(-1, *self.shape) - self.centre) / self.scale

    def locate(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The states that stand for each encoded point, and their shares: ``(points, k)``."""
        flat = self.points.reshape(len(self), -1)
        distances = (flat**2).sum(1) - 2 * points.reshape(len(points), flat.shape[1]) @ flat.T
        return distances.argmin(1)[:, None], np.ones((len(points), 1))

    def number(self, observation: Any) -> int:
        """The position in the list of the state nearest to one observation."""
        point = self.encode([observation])
        known = self.numbers.get(point.tobytes())
        return int(self.locate(point)[0][0, 0]) if known is None else known


class NumberedStates:
    """The states of a Discrete space.

    Args:
        count: How many there are.
        start: The number of the first.
    """

    def __init__(self, count: int, start: int = 0) -> None:
        self.count, self.start = count, start

    def __len__(self) -> int:
        return self.count

    @property
    def points(self) -> np.ndarray:
        return np.eye(self.count, dtype=np.float32)

    def number(self, observation: Any) -> int:
        if not 0 <= observation - self.start < self.count:
            raise ValueError(f"the observation {observation} is outside the observation space")
        return int(observation) - self.start


class GridStates:
    """A regular grid over a box. A point between grid points is shared among its neighbours.

    Args:
        low: The least value of each of the one to four observed numbers.
        high: The greatest value of each. Where a bound is infinite, the grid follows the data.
    """

    def __init__(self, low: Any, high: Any) -> None:
        self.low, self.high = (np.asarray(corner, float).ravel() for corner in (low, high))
        self.side = GRID_POINTS[len(self.low)]
        self.corners = np.array(list(product((0, 1), repeat=len(self.low))))
        self.strides = self.side ** np.arange(len(self.low))[::-1]

    def __len__(self) -> int:
        return self.side ** len(self.low)

    @property
    def points(self) -> np.ndarray:
        indices = np.indices([self.side] * len(self.low)).reshape(len(self.low), -1).T
        return indices / (self.side - 1) * 4 - 2

    def around(self, observations: np.ndarray) -> "GridStates":
        """The grid to plan on: where the bounds are infinite or very loose, it follows the data."""
        seen = observations.reshape(len(observations), -1).astype(float)
        least, most = seen.min(0), seen.max(0)
        low, high = np.minimum(self.low, least), np.maximum(self.high, most)  # Bounds can be wrong.
        unbounded = self.high - self.low > 1e30
        span = np.where((most == least) & unbounded, np.abs(most) + 1, most - least)
        loose = unbounded | ((self.high - self.low > 30 * span) & (span > 0))
        return GridStates(
            np.where(loose, np.maximum(least - span / 4, low), low),
            np.where(loose, np.minimum(most + span / 4, high), high),
        )

    def encode(self, observations: Any) -> np.ndarray:
        width = np.where(self.high > self.low, self.high - self.low, 1)
        return (
            np.reshape(observations, (len(observations), len(width))) - self.low
        ) / width * 4 - 2

    def locate(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        position = ((points + 2) / 4).clip(0, 1)[:, None] * (self.side - 1)
        neighbours = np.minimum(position.astype(int), self.side - 2) + self.corners
        return neighbours @ self.strides, (1 - abs(position - neighbours)).prod(2)


def hashable(observation: Any) -> tuple[float, ...]:
    return tuple(np.ravel(observation).tolist())
