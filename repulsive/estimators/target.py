"""The scale on which a target is learnt: its own, or a logarithm if it is positive and skewed."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.stats import skew
from sklearn.ensemble import RandomForestRegressor

from repulsive.estimators.columns import Columns
from repulsive.estimators.frames import Column
from repulsive.estimators.robust import centre_and_scale, is_wild, rounded
from repulsive.estimators.shape import MASSES

_MOST_NEGATIVE = 0.02  # A few refunds among prices.
_SAMPLE = 20_000


@dataclass(frozen=True)
class Warp:
    """``y`` to ``(y - centre) / scale``, or with ``log(y + shift)`` in place of ``y``.

    Above ``top``, the largest value in training, the logarithm goes on as a straight line, so that
    an odd row cannot explode. No value that comes back is below ``floor``. The exponential
    magnifies any fault in the noise's shape, so ``gain`` brings the mean level with the data's.
    """

    centre: float
    scale: float
    shift: float | None = None
    top: float = np.inf
    floor: float = -np.inf
    gain: float = 1.0

    @classmethod
    def learn(cls, y: np.ndarray) -> Self:
        centre, scale = centre_and_scale(y)
        sample = y[:: len(y) // _SAMPLE + 1]
        skewed = scale and skew((sample - centre) / scale) > max(0.3, 4 / len(y) ** 0.5)
        if not skewed or np.mean(y < 0) > _MOST_NEGATIVE:
            return cls(centre, scale or abs(centre) or 1.0)
        # The most symmetric logarithm. Zeros must not end up far below the other values.
        least = 0.0 if y.min() > 0 else np.quantile(y[y > 0], 0.1) - 2 * y.min()
        shifts = least + scale * np.r_[0, 2.0 ** np.arange(-8, 4)]
        shift = float(min(shifts, key=lambda shift: abs(skew(np.log(sample + shift)))))
        floor = y.min() / 10 if y.min() > 0 else y.min() * 2
        warp = cls(0.0, 1.0, shift, float(y.max()), float(floor))
        centre, scale = centre_and_scale(warp.apply(y))
        return replace(warp, centre=centre, scale=scale)

    def apply(self, y: np.ndarray) -> np.ndarray:
        if self.shift is not None:
            y = np.log((y.clip(self.floor, self.top) + self.shift) / (self.top + self.shift))
        return rounded((y - self.centre) / self.scale)

    def levelled(self, outcomes: np.ndarray, y: np.ndarray, weights: np.ndarray) -> Self:
        """With the gain at which ``(slices, rows)`` of warped outcomes average to these targets."""
        if self.shift is None:
            return self
        modelled = MASSES @ self.undo(outcomes)
        return replace(self, gain=(y - self.floor) @ weights / ((modelled - self.floor) @ weights))

    def outcomes(self, z: np.ndarray) -> np.ndarray:
        """The values whose mean and deviation are the prediction's."""
        y = self.undo(z)
        return y if self.shift is None else self.floor + self.gain * (y - self.floor)

    def move(self, members: np.ndarray, mean: np.ndarray) -> np.ndarray:
        """The members, moved to average ``mean``. Under a logarithm, positive ones stay so."""
        if self.shift is None:
            return members - members.mean(0) + mean
        shifted = members + self.shift
        return shifted / shifted.mean(0) * (mean + self.shift) - self.shift

    def undo(self, z: np.ndarray) -> np.ndarray:
        y = z * self.scale + self.centre
        if self.shift is None:
            return y
        share = np.exp(np.minimum(y, 0)) + np.maximum(y, 0)
        return np.maximum(share * (self.top + self.shift) - self.shift, self.floor)


def unexplained(table: list[Column], y: np.ndarray) -> np.ndarray:
    """The rows with a wild target, unless the columns foretell others of about its size."""
    wild = np.any([is_wild(target) for target in y.T], 0)
    if wild.sum() > 1:
        rows = wild | (np.arange(len(y)) % (len(y) // _SAMPLE + 1) == 0)
        x = Columns.learn(table, np.arange(len(y))).encode(table).x[rows]
        forest = RandomForestRegressor(30, max_depth=4, oob_score=True, random_state=0)
        foreseen = wild[rows] & (forest.fit(x, wild[rows]).oob_prediction_ > 0.3)
        distances = np.abs(y - np.median(y, 0))
        wild &= (distances > 2 * distances[rows][foreseen].max(0, initial=0)).any(1)
    return wild
