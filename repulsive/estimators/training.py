"""The rows that every network of one fit trains on, and the one progress bar that they share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import nn

from repulsive.ensemble import Ensemble
from repulsive.training import cosine, fit

_MOST_SCORED = 20_000


@dataclass
class Training:
    """Each row's weight and fold, the steps of the longest fit, a source of seeds, and the bar."""

    weights: np.ndarray
    folds: np.ndarray
    steps: int
    rng: np.random.Generator
    bar: Any

    def fit(
        self, make: Callable[[], nn.Module], x: Any, y: Any, folds: Any, share: float, **more: Any
    ) -> Ensemble:
        """One network for each of ``folds``, blind to that fold, on a share of the steps."""
        seen = self.folds != np.asarray(folds)[:, None]
        seen[~seen.any(1)] = True  # A table of one row has nothing to spare.
        steps = max(round(share * self.steps), 1)
        ensemble = fit(
            make, x, y, members=len(seen), weights=seen * self.weights, steps=steps,
            lr=cosine(more.pop("peak", 0.02), steps), batch_size=batch_size(len(x)),
            seed=int(self.rng.integers(2**31)), replay=True, progress=False, **more,
        )  # fmt: skip
        self.bar.update()
        return ensemble.double()  # In float32, a row's last digits would depend on its neighbours.

    def scored(self, folds: int) -> np.ndarray:
        """The rows of the first ``folds`` folds, or enough of them."""
        rows = np.flatnonzero(self.folds < folds)
        return rows[:: len(rows) // _MOST_SCORED + 1]


def batch_size(rows: int) -> int:
    return int(np.clip(rows // 64, 64, 256))


def default_steps(rows: int, least: int = 1500) -> int:
    return max(least, 2 * rows // batch_size(rows))


def out_of_fold(outputs: np.ndarray, left_out: Any, folds: np.ndarray) -> np.ndarray:
    """For each row, the mean output of the members that left its fold out."""
    blind = np.equal.outer(left_out, folds)[..., None]
    return (outputs * blind).sum(0) / blind.sum(0)
