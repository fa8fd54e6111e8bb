"""The shape of the noise, as quantiles. It may change with the prediction, as counts' does."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import ndtri
from scipy.stats import rankdata

from repulsive.estimators.robust import is_wild

# A shape is kept as its mean in 41 slices of probability, cut evenly in Gaussian scores.
_FINE_SCORES = np.linspace(-4.1, 4.1, 41 * 25).reshape(41, 25)
_FINE_MASSES = np.exp(-(_FINE_SCORES**2) / 2)
SCORES, MASSES = _FINE_SCORES.mean(1), _FINE_MASSES.sum(1) / _FINE_MASSES.sum()
_MOST_KNOTS, _ROWS_AT_A_KNOT = 8, 60


@dataclass
class Shape:
    """``quantiles`` are ``(slices, knots)``: the shape at each of a few predictions."""

    knots: np.ndarray
    quantiles: np.ndarray

    @classmethod
    def learn(
        cls, errors: np.ndarray, predictions: np.ndarray, doubt: np.ndarray, weights: np.ndarray
    ) -> Self:
        """``doubt`` is the part of each error's variance that is no noise."""
        tame = ~is_wild(errors)
        errors, predictions, doubt, weights = (
            values[tame] for values in (errors, predictions, doubt, weights)
        )
        count = np.clip(len(errors) // _ROWS_AT_A_KNOT, 1, _MOST_KNOTS)
        knots = np.unique(np.quantile(predictions, (np.arange(count) + 0.5) / count))
        nearness = _nearness(predictions, knots) * weights
        common = _quantiles(errors, weights)[:, None]
        local = np.stack([_quantiles(errors[own > 0], own[own > 0]) for own in nearness], 1)
        quantiles = common + _share_beyond_chance(errors, nearness) * (local - common)
        share = np.average(np.minimum(doubt / _deviation(common) ** 2, 1.5), weights=weights)
        centre = MASSES @ quantiles
        return cls(knots, centre + max(1 - share, 0.25) ** 0.5 * (quantiles - centre))

    def at(self, predictions: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """``(scores, rows)``: the quantiles at the levels where a Gaussian has these scores."""
        beyond = (scores - scores.clip(SCORES[0], SCORES[-1]))[:, None] * _deviation(self.quantiles)
        at_knots = _nearness(scores, SCORES).T @ self.quantiles + beyond
        return at_knots @ _nearness(predictions, self.knots)


def _nearness(values: np.ndarray, knots: np.ndarray) -> np.ndarray:
    """``(knots, values)``: the weights of linear interpolation."""
    return np.stack([np.interp(values, knots, own) for own in np.eye(len(knots))])


def _deviation(quantiles: np.ndarray) -> np.ndarray:
    return np.sqrt(MASSES @ (quantiles - MASSES @ quantiles) ** 2) + 1e-12


def _share_beyond_chance(errors: np.ndarray, nearness: np.ndarray) -> float:
    """How much of the difference between the knots' errors a shuffle would not have shown."""
    ranks = (rankdata(errors) - 0.5) / len(errors)
    waves = 2**0.5 * np.cos(np.pi * np.outer(ranks, np.arange(1, 5)))
    scores = nearness @ waves / np.linalg.norm(nearness, axis=1)[:, None]
    return max(1 - 1.2 / (np.mean(scores**2) + 1e-12), 0)


def _quantiles(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The values' own quantiles, leaning on a Gaussian where they are few, as in the far tails."""
    order = values.argsort()
    values, weights = values[order], weights[order] / weights[order].mean()
    mean = np.average(values, weights=weights)
    deviation = np.average((values - mean) ** 2, weights=weights) ** 0.5
    scores = ndtri((weights.cumsum() - weights / 2 + 0.5) / (len(values) + 1))
    departure = np.interp(_FINE_SCORES, scores, values - mean - deviation * scores)
    fine = mean + deviation * _FINE_SCORES + departure * len(values) / (len(values) + 30)
    return np.average(fine, 1, _FINE_MASSES)
