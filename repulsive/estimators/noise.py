"""The noise in a row: a shape, stretched on each side as the inputs suggest."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Self

import numpy as np
from torch import Tensor

from repulsive.ensemble import Ensemble
from repulsive.estimators.shape import Shape
from repulsive.estimators.training import Training, out_of_fold
from repulsive.models import mlp

_EVIDENCE = 4  # The gain in log-likelihood that lopsided scales must show.
_DECAYS, _FOLDS = (4.0, 0.5), range(4)
FITS = len(_DECAYS)
_BLENDS = [blend for blend in product(np.arange(5) / 4, repeat=len(_DECAYS)) if sum(blend) <= 1]


@dataclass
class Noise:
    """A stiff and a supple ensemble each guess how large the error's two sides are on average.

    Their difference is the mean error, so they also correct a centre that is nearer the median.

    Attributes:
        blends: The ensembles' weights in the noise's size, and in its lopsidedness. What is
            missing from 1 goes to a constant.
        box: The least and the most of each input. The scales are never extrapolated.
        shapes: For each output, that of the error over its side's scale.
    """

    networks: list[Ensemble]
    blends: np.ndarray
    box: np.ndarray
    shapes: list[Shape]

    @classmethod
    def learn(
        cls, x: np.ndarray, centres: np.ndarray, y: np.ndarray, doubt: np.ndarray,
        training: Training,
    ) -> Self:  # fmt: skip
        """From predictions of held-out rows. ``doubt`` is the variance in those predictions."""
        x, errors = np.c_[x, centres], y - centres
        training = replace(training, folds=training.folds % len(_FOLDS))
        weights, sizes = training.weights, np.c_[-errors, errors].clip(0) + 1e-9
        sizes = np.minimum(sizes / np.average(sizes, 0, weights) + 0.02, 40)
        make = partial(mlp, x.shape[1], sizes.shape[1], (32,))
        share = min(0.3, 1000 / training.steps)
        networks = [
            training.fit(make, x, sizes, _FOLDS, share, weight_decay=decay, error=_laplace_error)
            for decay in _DECAYS
        ]
        guesses = [out_of_fold(each(x).numpy(), _FOLDS, training.folds) for each in networks]
        blends = _best_blends(guesses, _sides(sizes), weights)
        scales = np.exp(_blended(guesses, blends))
        relative, doubt = errors / np.where(errors < 0, *scales), doubt / scales.mean(0) ** 2
        shapes = [
            Shape.learn(*each, weights) for each in zip(relative.T, centres.T, doubt.T, strict=True)
        ]
        return cls(networks, blends, np.stack([x.min(0), x.max(0)]), shapes)

    def quantiles(self, x: np.ndarray, centres: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        """From Gaussian scores to the noise's quantiles there, ``(scores, rows, outputs)``."""
        scales = self._scales(np.c_[x, centres])

        def at(scores: np.ndarray) -> np.ndarray:
            pairs = zip(self.shapes, centres.T, strict=True)
            relative = np.stack([shape.at(centre, scores) for shape, centre in pairs], -1)
            return relative * np.where(relative < 0, *scales)

        return at

    def _scales(self, x: np.ndarray) -> np.ndarray:
        """``(2, rows, outputs)``: the stretch of the shape below 0, and above."""
        x, unused = x.clip(*self.box), np.zeros((len(x), 2 * len(self.shapes)))
        guesses = [
            networks(x).numpy().mean(0) if weights.any() else unused
            for networks, weights in zip(self.networks, self.blends.T, strict=True)
        ]
        return np.exp(_blended(guesses, self.blends))


def _sides(values: np.ndarray) -> np.ndarray:
    return np.stack(np.split(values, 2, -1))


def _blended(guesses: list[np.ndarray], blends: np.ndarray) -> np.ndarray:
    """The logarithms of the scales, from each ensemble's guess of them."""
    sides = np.stack([_sides(guess) for guess in guesses])
    sizes = np.logaddexp(sides[:, :1], sides[:, 1:]) - np.log(2)
    logs = np.tensordot(blends[0], sizes, 1) + np.tensordot(blends[1], sides - sizes, 1)
    return logs.clip(-5, 3)


def _best_blends(guesses: list[np.ndarray], sizes: np.ndarray, weights: np.ndarray) -> np.ndarray:
    def cost(size: tuple[float, ...], lopsidedness: tuple[float, ...]) -> float:
        logs = _blended(guesses, np.array([size, lopsidedness]))
        best_factor = np.average(sizes * np.exp(-logs), 1, weights)
        mean = np.sum(np.log(best_factor) + np.average(logs, 1, weights)) / 2
        return mean * len(weights) + _EVIDENCE * any(lopsidedness)

    size = min(_BLENDS, key=lambda size: cost(size, _BLENDS[0]))
    lopsidedness = min(_BLENDS, key=partial(cost, size))
    return np.array([min(_BLENDS, key=lambda size: cost(size, lopsidedness)), lopsidedness])


def _laplace_error(log_scales: Tensor, sizes: Tensor) -> Tensor:
    return (sizes * (-log_scales).exp() + log_scales).mean(-1)
