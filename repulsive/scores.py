"""Scores of Gaussian predictions, and uncertainty of class probabilities: one value for each row.

The arguments of the Gaussian scores broadcast. For other metrics, such as log loss, the Brier
score, AUROC and calibration curves, use ``sklearn.metrics`` and ``sklearn.calibration``.
"""

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy.special import entr
from scipy.stats import norm

_SUM_TOLERANCE = 0.02  # Above the rounding error of a softmax in bfloat16.


def covered(y: ArrayLike, mean: ArrayLike, std: ArrayLike, coverage: float = 0.95) -> np.ndarray:
    """Whether ``y`` lies in the central interval. Any wide enough band passes.

    Args:
        y: The true values.
        mean: The predictions.
        std: Their standard deviations.
        coverage: The fraction of values that the interval should hold.
    """
    return np.abs(_compute_errors(y, mean)) <= norm.ppf((1 + coverage) / 2) * np.asarray(std)


def log_likelihood(y: ArrayLike, mean: ArrayLike, std: ArrayLike) -> np.ndarray:
    """The log density at ``y``. Higher is better.

    Args:
        y: The true values.
        mean: The predictions.
        std: Their standard deviations.
    """
    return norm.logpdf(_compute_errors(y, mean), scale=std)


def crps(y: ArrayLike, mean: ArrayLike, std: ArrayLike) -> np.ndarray:
    """The continuous ranked probability score, in y's units. Lower is better.

    Args:
        y: The true values.
        mean: The predictions.
        std: Their standard deviations.
    """
    errors, std = _compute_errors(y, mean), np.maximum(np.asarray(std, float), 1e-100)
    z = errors / std
    return errors * (2 * norm.cdf(z) - 1) + std * (2 * norm.pdf(z) - np.pi**-0.5)


def interval_score(
    y: ArrayLike, mean: ArrayLike, std: ArrayLike, coverage: float = 0.95
) -> np.ndarray:
    """The interval's width, plus a penalty for how far ``y`` falls outside. Lower is better.

    Args:
        y: The true values.
        mean: The predictions.
        std: Their standard deviations.
        coverage: The fraction of values that the interval should hold.
    """
    half = norm.ppf((1 + coverage) / 2) * np.asarray(std)
    return 2 * half + 2 / (1 - coverage) * np.maximum(np.abs(_compute_errors(y, mean)) - half, 0)


def predictive_entropy(probabilities: ArrayLike) -> np.ndarray:
    """The entropy of the members' mean prediction, in nats: the total uncertainty.

    Args:
        probabilities: ``(members, rows, classes)``, as from ``ensemble(x).softmax(-1)``.
    """
    return entr(_convert_probabilities(probabilities).mean(0)).sum(-1)


def mutual_information(probabilities: ArrayLike) -> np.ndarray:
    """The predictive entropy minus the members' mean entropy, in nats: the epistemic uncertainty.

    It is 0 where all members agree.

    Args:
        probabilities: ``(members, rows, classes)``, as from ``ensemble(x).softmax(-1)``.
    """
    values = _convert_probabilities(probabilities)
    return np.maximum((entr(values.mean(0)) - entr(values).mean(0)).sum(-1), 0)


def _convert_probabilities(probabilities: ArrayLike) -> np.ndarray:
    """A float64 array, normalised again to remove the rounding error of a lower precision."""
    if isinstance(probabilities, torch.Tensor):
        probabilities = probabilities.detach().cpu().double().numpy()
    values = np.asarray(probabilities, float)
    if values.ndim != 3 or not len(values) or values.shape[-1] < 2:
        raise ValueError(
            "probabilities must have shape (members, rows, classes), with at least 1 member and "
            f"2 classes; got {values.shape}. For a binary p, stack 1 - p and p on the last axis"
        )
    if not np.isfinite(values).all():
        raise ValueError("probabilities must be finite; got NaN or infinity")
    sums = values.sum(-1, keepdims=True)
    if (values < 0).any() or (np.abs(sums - 1) > _SUM_TOLERANCE).any():
        raise ValueError(
            "probabilities must be non-negative and sum to 1 over the last axis; got a minimum of "
            f"{values.min():.3g} and sums from {sums.min():.3g} to {sums.max():.3g}. "
            "If these are logits, pass logits.softmax(-1)"
        )
    return values / sums


def _compute_errors(y: ArrayLike, mean: ArrayLike) -> np.ndarray:
    errors = np.asarray(y, float) - np.asarray(mean, float)
    if errors.size > max(np.asarray(y).size, np.asarray(mean).size):
        raise ValueError(f"y and mean do not line up: shapes {np.shape(y)} and {np.shape(mean)}")
    return errors
