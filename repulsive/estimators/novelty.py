"""Three measures of how new a row is. Each is 0 for nine in ten ordinary rows."""

from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
from sklearn.metrics.pairwise import euclidean_distances

from repulsive.ensemble import Ensemble
from repulsive.estimators.training import Training, out_of_fold
from repulsive.methods import Repulsive
from repulsive.models import mlp
from repulsive.sampling import NearData

ORDINARY = 0.9
_GRID = 64  # Values are remembered to this fraction of a standard deviation.
_AS_DISTANCE = 0.15  # Far out, repelled networks rise about seven times as fast as distance does.
_OUTPUTS, _FOLDS = 4, range(2)


@dataclass
class Distance:
    """How far each cell is from the nearest value in its column, by how much the column matters."""

    values: list[np.ndarray]
    importance: np.ndarray
    usual: float = 0.0

    @classmethod
    def learn(cls, x: np.ndarray, importance: np.ndarray, training: Training) -> Self:
        def remembered(rows: np.ndarray) -> list[np.ndarray]:
            return [np.unique(np.rint(column[rows] * _GRID)) / _GRID for column in x.T]

        others = (training.folds > 1) | (training.folds.max() <= 1)
        held_out = cls(remembered(others), importance)(x[training.scored(2)])
        return cls(remembered(training.folds >= 0), importance, np.quantile(held_out, ORDINARY))

    def __call__(self, x: np.ndarray) -> np.ndarray:
        total = np.zeros(len(x))
        for column, values, weight in zip(x.T, self.values, self.importance, strict=True):
            nearest = values[np.searchsorted((values[1:] + values[:-1]) / 2, column)]
            total += weight * np.log1p(2 * np.abs(column - nearest)) ** 2
        return np.maximum(np.sqrt(total) - self.usual, 0)


@dataclass
class Neighbour:
    """The distance to the nearest example, which notices a new combination of familiar values."""

    examples: np.ndarray
    stretch: np.ndarray
    usual: float

    @classmethod
    def learn(cls, examples: np.ndarray, importance: np.ndarray) -> Self:
        stretch = _stretch(importance)
        points = np.unique(examples * stretch, axis=0).astype(float)
        second_nearest = np.sort(euclidean_distances(points))[:, min(1, len(points) - 1)]
        return cls(points, stretch, np.quantile(second_nearest, ORDINARY))

    def __call__(self, x: np.ndarray) -> np.ndarray:
        squares = euclidean_distances(x * self.stretch, self.examples, squared=True)
        return np.maximum(squares.min(1) ** 0.5 - self.usual, 0)


@dataclass
class Repelled:
    """Networks that are 0 on the data and repelled from 0 around it, by Equation 1."""

    networks: Ensemble
    stretch: np.ndarray
    usual: float

    @classmethod
    def learn(cls, x: np.ndarray, importance: np.ndarray, training: Training) -> Self:
        stretch = _stretch(importance)
        method = Repulsive(
            lambda points: points.new_zeros(len(points), _OUTPUTS), NearData(stretch),
            n_points=32, weight=0.1, bandwidth=1.0, redraw=True,
        )  # fmt: skip
        make, zeros = partial(mlp, x.shape[1], _OUTPUTS), np.zeros((len(x), _OUTPUTS), np.float32)
        networks = training.fit(make, x * stretch, zeros, _FOLDS, 0.4, method=method, peak=0.01)
        rows = training.scored(len(_FOLDS))
        squares = out_of_fold(
            networks(x[rows] * stretch).numpy() ** 2, _FOLDS, training.folds[rows]
        )
        return cls(networks, stretch, np.quantile(squares.mean(1) ** 0.5, ORDINARY))

    def __call__(self, x: np.ndarray) -> np.ndarray:
        squares = self.networks(x * self.stretch).numpy() ** 2
        return _AS_DISTANCE * np.maximum(squares.mean((0, 2)) ** 0.5 - self.usual, 0)


def _stretch(importance: np.ndarray) -> np.ndarray:
    return np.sqrt(importance / (np.linalg.norm(importance) + 1e-12)).astype(np.float32)
