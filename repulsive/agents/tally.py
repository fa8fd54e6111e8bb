"""What each pair of state and action has led to. Its size does not grow with the steps."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import numpy as np


class Outcomes(NamedTuple):
    """A column for each distinct outcome. ``squares`` sums its rewards' squared deviations."""

    pairs: np.ndarray
    arrivals: np.ndarray
    terminated: np.ndarray
    counts: np.ndarray
    rewards: np.ndarray
    squares: np.ndarray

    def are_random(self) -> bool:
        return len(np.unique(self.pairs)) < len(self.pairs) or bool(self.squares.any())

    def best_guess(self) -> tuple[np.ndarray, np.ndarray]:
        """Each outcome's weight and mean reward."""
        return self.counts, self.rewards

    def sampled(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """A posterior sample of the same: Dirichlet weights, and Gaussian means."""
        weights, rewards, noisy = rng.gamma(self.counts), self.rewards.copy(), self.squares > 0
        rewards[noisy] += rng.normal(0, self.squares[noisy] ** 0.5 / self.counts[noisy])
        return weights, rewards

    def mean_rewards(self, by_arrival: bool) -> tuple[np.ndarray, np.ndarray]:
        """The distinct arrivals or pairs, and the mean reward of each."""
        known, where = np.unique(self.arrivals if by_arrival else self.pairs, return_inverse=True)
        paid = np.bincount(where, self.counts * self.rewards)
        return known, paid / np.bincount(where, self.counts)


@dataclass
class Tally:
    """One run's counts."""

    def __post_init__(self) -> None:
        self.moments: dict[tuple[int, int, bool], tuple[int, float, float]] = {}
        self.least, self.most = math.inf, -math.inf

    def add(self, pair: int, arrival: int, terminated: bool, reward: float) -> None:
        count, mean, squares = self.moments.get((pair, arrival, terminated), (0, 0.0, 0.0))
        moved = mean + (reward - mean) / (count + 1)  # Welford's update.
        squares += (reward - mean) * (reward - moved)
        self.moments[pair, arrival, terminated] = count + 1, moved, squares
        self.least, self.most = min(self.least, reward), max(self.most, reward)

    def outcomes(self) -> Outcomes:
        pairs, arrivals, terminated = _columns(self.moments, int)
        counts, rewards, squares = _columns(self.moments.values(), float)
        return Outcomes(pairs, arrivals, terminated > 0, counts.astype(int), rewards, squares)

    def beyond_all(self, better: bool) -> float:
        """A reward that is clearly better, or worse, than any seen and than ending."""
        margin = self.most - self.least or abs(self.most) or 1
        return max(self.most, 0) + margin if better else min(self.least, 0) - margin


def _columns(triples: Iterable[Any], kind: type) -> np.ndarray:
    return np.fromiter(chain.from_iterable(triples), kind).reshape(-1, 3).T.copy()
