"""The regressor's recipe: the steps of a fit, and how their results make up a prediction."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy.special import ndtri

from repulsive.estimators import committee, gaps, noise
from repulsive.estimators.columns import Columns, Inputs, prepare
from repulsive.estimators.committee import Committee, Ramps
from repulsive.estimators.frames import Column
from repulsive.estimators.noise import Noise
from repulsive.estimators.novelty import Distance, Neighbour, Repelled
from repulsive.estimators.shape import MASSES, SCORES
from repulsive.estimators.target import Warp
from repulsive.estimators.training import Training, default_steps, out_of_fold
from repulsive.progress import create_progress_bar

_SHUFFLED_ROWS = 128
_CLEARLY_NEW = 0.01  # At this novelty, the widening is complete.
_DRIFT = 0.2  # The spread that a unit of distance between cells adds.
_PUSH = 18  # The same for the nearest row, over the number of rows: few can hide a lot.


@dataclass
class Predictor:
    """All that a fit learns. ``examples`` are some training rows, encoded."""

    columns: Columns
    warps: list[Warp]
    committee: Committee
    noise: Noise
    distance: Distance
    neighbour: Neighbour | None
    repelled: Repelled | None
    examples: np.ndarray
    repulsion: float
    push: float
    widening: float

    @classmethod
    def learn(
        cls, table: list[Column], y: np.ndarray, weights: np.ndarray, groups: np.ndarray | None,
        *, members: int, hidden: list[int], steps: int | None, repulsion: float, widening: float,
        rng: np.random.Generator,
    ) -> Self:  # fmt: skip
        warps = [Warp.learn(target) for target in y.T]
        z = _by_output(Warp.apply, warps, y)
        fold_count = int(np.clip(members // 2, 4, 8))
        columns, inputs, folds = prepare(table, z, groups, fold_count, rng)
        x, places, left_out = inputs.x, columns.quantities(inputs), np.arange(members) % fold_count
        ramps, repels = Ramps.learn(x, places), repulsion > 0 and len(places) > 0
        fits = committee.count_fits(ramps) + noise.FITS + repels
        with create_progress_bar("RepulsiveRegressor", fits, "fit", True) as bar:
            training = Training(weights, folds, steps or default_steps(len(x)), rng, bar)
            team = Committee.learn(x, z, ramps, left_out, hidden, training, committee.robust_error)
            errors, warps = _learn_noise(team, inputs, y, warps, left_out, training)
            examples = gaps.examples_of(x, rng)
            importance = _importance(team, examples, inputs.owners, places)
            importance += 1 / len(x)  # Few rows cannot show that a column does not matter.
            distance = Distance.learn(x[:, places], importance, training)
            neighbour = Neighbour.learn(examples[:, places], importance) if len(places) else None
            repelled = Repelled.learn(x[:, places], importance, training) if repels else None
        learnt = columns, warps, team, errors, distance, neighbour, repelled, examples
        return cls(*learnt, repulsion, min(_PUSH / len(x), 1), widening)

    def forecasts(self, table: list[Column], mean_only: bool) -> Iterator["Forecast"]:
        """Some rows at a time, to bound the memory. A forecast computes only what it is asked."""
        return (Forecast(self, piece) for piece in self.columns.encode(table).pieces())

    @property
    def typical_noise(self) -> np.ndarray:
        """The root mean square of the noise, over the examples."""
        x = self.examples
        unknown = np.zeros((len(x), 1), bool)
        inputs = Inputs(x, np.zeros(x.shape[1], int), unknown, np.zeros(len(x)))
        return _root_mean_square(Forecast(self, inputs).noise)


class Forecast:
    """The predictive distribution of some rows. Private parts are on the warped scale.

    Every part is ``(rows, outputs)``, and ``members`` has a member axis before those.
    """

    def __init__(self, model: Predictor, inputs: Inputs) -> None:
        self.model, self.inputs, self.x = model, inputs, inputs.x.astype(float)
        gappy, versions = gaps.filled(inputs, model.examples)
        self.x[gappy] = versions[0]
        outputs = model.committee(self.x)
        self._centre = outputs.mean(0)
        # Members that agree exactly must still be able to spread.
        deviations = outputs - self._centre + np.linspace(-1e-9, 1e-9, len(outputs))[:, None, None]
        self._disagreement = deviations.std(0)
        self._pattern = deviations / self._disagreement
        self._gap_variance = np.zeros_like(self._centre)
        if gappy.any():
            guesses = model.committee.in_turn(versions)
            self._centre[gappy] = guesses.mean(0)
            self._gap_variance[gappy] = guesses.var(0, ddof=1) * (1 + 1 / len(guesses))
        self._noise_at = model.noise.quantiles(self.x, self._centre)

    @cached_property
    def _spread(self) -> np.ndarray:
        model = self.model
        x = self.x[:, model.columns.quantities(self.inputs)]
        distance = model.distance(x)[:, None]
        combination = np.maximum(
            model.neighbour(x)[:, None] if model.neighbour else 0,
            model.repulsion * model.repelled(x)[:, None] if model.repelled else 0,
        )
        newness = np.minimum(np.maximum(distance, combination) / _CLEARLY_NEW, 1)
        widened = self._disagreement * (1 + (model.widening - 1) * newness)
        drift = _DRIFT * max(model.widening - 1, 0) * distance
        added = drift**2 + (model.push * combination) ** 2 + self.inputs.surprise[:, None] ** 2
        return np.sqrt(widened**2 + added + self._gap_variance)

    @cached_property
    def _outcomes(self) -> np.ndarray:
        return _by_output(Warp.outcomes, self.model.warps, self._centre + self._noise_at(SCORES))

    @cached_property
    def mean(self) -> np.ndarray:
        return np.average(self._outcomes, 0, MASSES)

    @property
    def noise(self) -> np.ndarray:
        return _root_mean_square(self._outcomes - self.mean, MASSES)

    @property
    def members(self) -> np.ndarray:
        members = self._unwarped(self._centre + self._spread * self._pattern)
        for output, warp in enumerate(self.model.warps):
            members[..., output] = warp.move(members[..., output], self.mean[:, output])
        return members

    @property
    def spread(self) -> np.ndarray:
        return _root_mean_square(self.members - self.mean)

    def interval(self, coverage: float) -> tuple[np.ndarray, np.ndarray]:
        """On each side of the median, the noise's reach and the spread's add in squares."""
        score = ndtri((1 + coverage) / 2)
        low, median, high = self._centre + self._noise_at(np.array([-score, 0, score]))
        below, above = (np.hypot(end - median, score * self._spread) for end in (low, high))
        return self._unwarped(median - below), self._unwarped(median + above)

    def _unwarped(self, z: np.ndarray) -> np.ndarray:
        return _by_output(Warp.undo, self.model.warps, z)


def _by_output(change: Callable[..., Any], warps: list[Warp], values: np.ndarray) -> np.ndarray:
    return np.stack([change(warp, values[..., i]) for i, warp in enumerate(warps)], -1)


def _learn_noise(
    team: Committee, inputs: Inputs, y: np.ndarray, warps: list[Warp], left_out: np.ndarray,
    training: Training,
) -> tuple[Noise, list[Warp]]:  # fmt: skip
    """The noise, from errors on held-out rows, and the warps that make its mean right."""
    rows = training.scored(len(left_out))
    whole = ~inputs.unknown[rows][:, inputs.owners].any(1)
    rows = rows[whole] if whole.mean() > 0.5 else rows  # An unknown cell is paid for separately.
    training = replace(training, weights=training.weights[rows], folds=training.folds[rows])
    x, y, outputs = inputs.x[rows], y[rows], team(inputs.x[rows])
    guesses = out_of_fold(outputs, left_out, training.folds)
    # A guess comes from few members, with fewer rows. That part of its error is no noise.
    doubt = 2 * outputs.var(0) + out_of_fold((outputs - guesses) ** 2, left_out, training.folds)
    errors = Noise.learn(x, guesses, _by_output(Warp.apply, warps, y), doubt, training)
    outcomes = guesses + errors.quantiles(x, guesses)(SCORES)
    return errors, [
        warp.levelled(outcomes[..., i], y[:, i], training.weights) for i, warp in enumerate(warps)
    ]


def _importance(
    team: Committee, examples: np.ndarray, owners: np.ndarray, places: np.ndarray
) -> np.ndarray:
    """How far the prediction moves when each quantity is taken from another row."""
    rows = examples[:_SHUFFLED_ROWS]
    before, others = team(rows).mean(0), np.roll(rows, 1, 0)
    shuffled = (np.where(owners == owners[place], others, rows) for place in places)
    return np.array([np.mean((team(x).mean(0) - before) ** 2 / 2) ** 0.5 for x in shuffled])


def _root_mean_square(values: np.ndarray, weights: Any = None) -> np.ndarray:
    """Over the first axis. It divides first, since a target's squares may overflow."""
    unit = np.abs(values).max(0) + 1e-300
    return unit * np.sqrt(np.average((values / unit) ** 2, 0, weights))
