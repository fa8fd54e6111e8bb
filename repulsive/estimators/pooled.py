"""Judging a novelty score with no labels of new classes.

Rows of known classes score alike, whether they are held out or in the pool. So whatever lifts the
pool's scores above the held-out ones has found something new.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy.special import ndtri
from sklearn.isotonic import IsotonicRegression

_MIXES = (0, 0.25, 0.5, 0.75)


class Scores(NamedTuple):
    """A score of the held-out labelled rows, and of the unlabelled pool."""

    known: np.ndarray
    pool: np.ndarray

    def mixed(self, other: "Scores", share: float) -> "Scores":
        return Scores(*((1 - share) * a + share * b for a, b in zip(self, other, strict=True)))

    def ranked(self) -> "Scores":
        """As Gaussian scores of the rank among known rows."""
        ordered = np.sort(self.known)
        ranks = (ordered.searchsorted(s) + ordered.searchsorted(s, "right") + 1 for s in self)
        return Scores(*(ndtri(rank / (2 * len(ordered) + 2)) for rank in ranks))


@dataclass
class Rarity:
    """From a score to minus the logarithm of the share of known rows that exceed it."""

    scores: np.ndarray
    rarities: np.ndarray

    @classmethod
    def learn(cls, known: np.ndarray) -> Self:
        rarities = np.linspace(0, 1, 12) ** 2 * np.log(len(known) / 4 + 1)
        return cls(np.quantile(known, 1 - np.exp(-rarities)), rarities)

    def __call__(self, scores: np.ndarray, share: float = 1.0) -> np.ndarray:
        """What exceeds nearly all known rows counts in full, however small the score's share."""
        slope = self.rarities[-1] / (np.ptp(self.scores) + 1e-3)
        beyond = slope * np.maximum(scores - self.scores[-1], 0)
        return share * np.interp(scores, self.scores, self.rarities) + beyond


def best_mix(present: Scores, offered: Scores) -> tuple[float, float]:
    """The sure gain from mixing a score into the present one, and the share that gives it."""
    before, chance = present.ranked(), (1 / len(present.known) + 1 / len(present.pool)) ** 0.5
    # In standard errors. Unless the pool has already shown something new, it may hold nothing.
    caution = 1.0 if before.pool.mean() - before.known.mean() > 3 * chance else 2.5

    def sure_gain(share: float) -> float:
        after = present.mixed(offered, share).ranked()
        known, pool = after.known - before.known, after.pool - before.pool
        error = chance * (known.var() + 1e-3) ** 0.5
        return float(pool.mean() - known.mean() - caution * error) if share else 0.0

    return max((sure_gain(share), float(share)) for share in _MIXES)


def chance_of_being_new(scores: Scores) -> np.ndarray:
    """For each row of the pool: how far the pool outnumbers known rows at its score."""
    in_pool = np.repeat([0, 1], [len(scores.known), len(scores.pool)])
    balance = 1 / np.bincount(in_pool)[in_pool]
    fitted = IsotonicRegression(y_min=1e-3).fit(np.concatenate(scores), in_pool, balance)
    odds = 1 / fitted.predict(scores.pool) - 1
    known_share = min(2 * np.mean(scores.pool <= np.median(scores.known)), 1)
    return (1 - known_share * odds).clip(0, 1)
