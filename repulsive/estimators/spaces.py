"""Spaces in which distances mean something, for tables, pixels and embeddings alike."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from sklearn.utils.extmath import randomized_svd

_TOTAL_VARIANCE = 16  # So that one learning rate suits any number of inputs.
_COMPONENTS, _SAMPLE = 64, 4000


@dataclass
class Scaling:
    """Each input by its range. By its deviation, a pixel that is seldom lit would shout."""

    factors: np.ndarray
    gain: float

    @classmethod
    def learn(cls, x: np.ndarray) -> Self:
        factors = 2 / np.maximum(np.ptp(x, 0), 3)
        variance = cls(factors, 1.0)(x[:: len(x) // _SAMPLE + 1]).var(0).sum()
        return cls(factors, (min(x.shape[1], _TOTAL_VARIANCE) / max(float(variance), 0.1)) ** 0.5)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return self.gain * np.arcsinh(x * self.factors)


@dataclass
class Projection:
    """The leading principal components, and the length of what they leave out."""

    centre: np.ndarray
    directions: np.ndarray

    @classmethod
    def learn(cls, x: np.ndarray, rng: np.random.Generator) -> Self:
        sample = x[rng.permutation(len(x))[:_SAMPLE]].astype(float)
        centre = sample.mean(0)
        if x.shape[1] <= _COMPONENTS:
            return cls(centre, np.eye(x.shape[1]))
        seed = rng.integers(2**31)
        return cls(centre, randomized_svd(sample - centre, _COMPONENTS, random_state=seed)[2].T)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        centred = x - self.centre
        components = centred @ self.directions
        rest = np.linalg.norm(centred - components @ self.directions.T, axis=1)
        return np.c_[components, rest]
