"""``RepulsiveRegressor``: the method as a scikit-learn estimator."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
from sklearn.base import MultiOutputMixin, RegressorMixin

from repulsive.estimators import frames, target
from repulsive.estimators.base import TableEstimator, weights_and_groups
from repulsive.estimators.predictor import Predictor
from repulsive.validation import check_positive

DEFAULT_WIDENING = 2.5


class RepulsiveRegressor(MultiOutputMixin, RegressorMixin, TableEstimator):
    """Regression with an interval that fits each row. It needs no encoding, scaling or tuning.

    Plain networks give the mean, and their errors on held-out rows teach small networks the noise.
    That decides the interval of an ordinary row. A new row's interval is wider, by its distance
    from the training rows. Repulsion does none of this by default: as a measure of how new a row
    is, it did no better than that distance.

    Results are in y's units: ``(rows,)`` for one target, and ``(rows, outputs)`` for several.

    Args:
        n_members: The number of networks, and so of sampled functions.
        repulsion: Above 0, networks that are 0 on the data and repelled around it also tell which
            rows are new. This is their weight; 1 is moderate.
        widening: How many times wider the members spread on new rows. By default 2.5. With 1,
            new rows get little more than the networks' own disagreement.
        hidden: The widths of the networks' hidden layers.
        steps: The most optimiser steps for a network. By default 1,500, or two passes over the
            rows if that is more. Noisy targets get fewer.
        random_state: An integer makes the fit reproducible. None draws from NumPy's global state.
    """

    _kind, _version = "RepulsiveRegressor", 3

    def __init__(
        self,
        n_members: int = 16,
        *,
        repulsion: float = 0.0,
        widening: float | None = None,
        hidden: Sequence[int] = (64, 64),
        steps: int | None = None,
        random_state: Any = None,
    ) -> None:
        self.n_members = n_members
        self.repulsion = repulsion
        self.widening = widening
        self.hidden = hidden
        self.steps = steps
        self.random_state = random_state

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Learn from a table. If that fails, the model stays as it was.

        Args:
            X: A pandas or polars frame, an array or a list of rows. Columns may hold numbers,
                booleans, text, categories and dates, and cells may be missing.
            y: The number to predict for each row, or several. A few that are far from all others,
                for no reason that ``X`` shows, are left out with a warning.
            sample_weight: How much each row counts. A row of weight 0 is left out.
            groups: The subject, site or batch of each row. Pass it if new rows will come from
                new groups, and the intervals will allow for that.
        """
        widening = DEFAULT_WIDENING if self.widening is None else self.widening
        check_positive("repulsion", self.repulsion, or_zero=True)
        check_positive("widening", widening)
        (new, table), targets = self._start(X), frames.read_targets(y)
        weights, subjects = weights_and_groups(table, targets, sample_weight, groups)
        rows = _without_wild_targets(table, targets, weights > 0)
        new.predictor_ = Predictor.learn(
            frames.subset(table, rows), targets[rows], weights[rows],
            None if subjects is None else subjects[rows],
            repulsion=self.repulsion, widening=widening, **self._settings(),
        )  # fmt: skip
        return self._become(new)

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The mean of the target for each row.

        Args:
            X: A table with the columns that ``fit`` saw, in that order.
            return_std: Also return the standard deviation of a new observation, noise included.
        """
        if return_std:
            return self._gather(X, lambda rows: (rows.mean, np.hypot(rows.spread, rows.noise)))
        return self._gather(X, lambda rows: (rows.mean,), mean_only=True)[0]

    def predict_std_parts(self, X: Any) -> tuple[np.ndarray, ...]:
        """The members' spread and the noise of each row. Their squares add up to the variance.

        Args:
            X: A table with the columns that ``fit`` saw.
        """
        return self._gather(X, lambda rows: (rows.spread, rows.noise))

    def predict_interval(self, X: Any, coverage: float = 0.95) -> tuple[np.ndarray, ...]:
        """The lower and upper ends of the interval for a new observation. It may be lopsided.

        Args:
            X: A table with the columns that ``fit`` saw.
            coverage: The share of observations to hold, with equal shares missed on each side.
        """
        if not 0 < coverage < 1:
            raise ValueError(f"coverage must lie between 0 and 1, like 0.95; got {coverage!r}")
        return self._gather(X, lambda rows: rows.interval(coverage))

    def predict_members(self, X: Any) -> np.ndarray:
        """The sampled functions, without noise, on a leading axis. They average to the mean.

        Args:
            X: A table with the columns that ``fit`` saw.
        """
        return self._gather(X, lambda rows: (rows.members,))[0]

    @property
    def noise_std_(self) -> Any:
        """The noise's root mean square over training rows: a number, or one for each output."""
        return _without_lone_output(self.predictor_.typical_noise)[()]

    def _gather(
        self, X: Any, parts: Callable[[Any], tuple[np.ndarray, ...]], mean_only: bool = False
    ) -> tuple[np.ndarray, ...]:
        table = self._read(X)
        pieces = zip(*map(parts, self.predictor_.forecasts(table, mean_only)), strict=True)
        return tuple(_without_lone_output(np.concatenate(piece, -2)) for piece in pieces)


def _without_wild_targets(
    table: list[frames.Column], targets: np.ndarray, rows: np.ndarray
) -> np.ndarray:
    wild = np.flatnonzero(rows)[target.unexplained(frames.subset(table, rows), targets[rows])]
    if len(wild):
        warnings.warn(
            f"{len(wild)} of the rows were left out, since their targets are far from all others. "
            f"The first is row {wild[0]}, with {targets[wild[0]].squeeze()}.",
            stacklevel=3,
        )
    return rows & ~np.isin(np.arange(len(rows)), wild)


def _without_lone_output(values: np.ndarray) -> np.ndarray:
    return values[..., 0] if values.shape[-1] == 1 else values
