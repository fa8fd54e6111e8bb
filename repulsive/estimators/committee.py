"""The networks that give the mean. Each leaves one fold out, so they are their own validation."""

from dataclasses import dataclass
from functools import partial
from itertools import pairwise, product
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from repulsive.engine.member import ErrorFunction
from repulsive.ensemble import Ensemble
from repulsive.estimators.training import Training, out_of_fold
from repulsive.models import mlp

# The two kinds extrapolate differently, so they disagree more than copies of one kind.
ACTIVATIONS = (nn.ReLU, nn.SiLU)
# The share of the steps and the weight decay: for noisy, middling and nearly exact targets.
_SCHEDULES = ((1 / 3, 6.0), (2 / 3, 1.2), (1.0, 0.07))
_RAMPS, _RAMPS_IN_A_COLUMN, _ROWS_IN_A_RAMP, _RAMP_CELLS = 80, 16, 20, 2**25


@dataclass
class Ramps:
    """Extra inputs that each rise from 0 to 1 between two quantiles of a column.

    Networks learn steps and kinks in a column far sooner from these. Each ramp's straight trend
    is taken out, so that the column itself carries the trend, and takes it beyond the data.
    """

    places: np.ndarray
    table: np.ndarray  # For each ramp: its start and end, its column's range, and its trend.

    @classmethod
    def learn(cls, x: np.ndarray, places: np.ndarray) -> Self:
        most = min(_RAMPS, _RAMP_CELLS // len(x)) // max(len(places), 1)
        levels = np.linspace(0, 1, min(most, _RAMPS_IN_A_COLUMN, len(x) // _ROWS_IN_A_RAMP) + 1)
        owners, table = [], []
        for place in places:
            knots = np.unique(np.quantile(x[:, place], levels, method="nearest"))
            for start, end in pairwise(knots) if len(knots) > 2 else ():
                trend = np.polyfit(x[:, place], np.interp(x[:, place], [start, end], [0, 1]), 1)
                owners.append(place)
                table.append([start, end, knots[0], knots[-1], *trend])
        return cls(np.array(owners, int), np.reshape(table, (-1, 6)).astype(np.float32))

    def extend(self, x: np.ndarray) -> np.ndarray:
        start, end, low, high, slope, offset = self.table.T
        values = x[..., self.places].clip(low, high)
        ramps = ((values - start) / (end - start)).clip(0, 1) - (slope * values + offset)
        return np.concatenate([x, ramps], -1) if len(self.places) else x


@dataclass
class Committee:
    """Networks with the inputs, training time and weight decay that did best on held-out rows."""

    ramps: Ramps
    networks: Ensemble

    @classmethod
    def learn(
        cls, x: np.ndarray, y: np.ndarray, ramps: Ramps, left_out: np.ndarray,
        hidden: list[int], training: Training, error: ErrorFunction,
    ) -> Self:  # fmt: skip
        """Member ``i`` leaves out the fold ``left_out[i]``."""

        def trained(ramps: Ramps, schedule: tuple[float, float], kind: int, folds: Any) -> Ensemble:
            share, decay = schedule
            decay *= min(1, 5000 / len(x))  # As with any prior, its weight falls as data grows.
            make = partial(mlp, x.shape[1] + len(ramps.places), y.shape[1], hidden)
            return training.fit(
                partial(make, activation=ACTIVATIONS[kind]), ramps.extend(x), y, folds, share,
                weight_decay=decay, error=error,
            )  # fmt: skip

        def held_out_error(recipe: tuple[Ramps, tuple[float, float]]) -> float:
            folds = range(2 if len(x) > 1500 else 4)
            rows = training.scored(len(folds))
            outputs = cls(recipe[0], trained(*recipe, 0, folds))(x[rows])
            guesses = out_of_fold(outputs, folds, training.folds[rows])
            errors = error(torch.from_numpy(guesses), torch.from_numpy(y[rows]))
            return float(errors.numpy() @ training.weights[rows])

        choices = [Ramps.learn(x, np.arange(0)), ramps][: 1 + bool(len(ramps.places))]
        best = min(product(choices, _SCHEDULES), key=held_out_error)
        halves = [trained(*best, *half) for half in enumerate(np.array_split(left_out, 2))]
        return cls(best[0], Ensemble(network for half in halves for network in half.members))

    def __call__(self, x: np.ndarray) -> np.ndarray:
        """``(members, rows, outputs)``."""
        return self.networks(self.ramps.extend(x)).numpy()

    def in_turn(self, versions: np.ndarray) -> np.ndarray:
        """One member's outputs for each of ``(versions, rows, inputs)``."""
        members = Ensemble(
            self.networks.member(i % len(self.networks)) for i in range(len(versions))
        )
        return members(self.ramps.extend(versions), per_member=True).numpy()


def count_fits(ramps: Ramps) -> int:
    return (1 + bool(len(ramps.places))) * len(_SCHEDULES) + len(ACTIVATIONS)


def robust_error(outputs: Tensor, targets: Tensor) -> Tensor:
    """Square for small errors and linear for large ones, so that no one row can bend the fit."""
    gap = outputs - targets
    return ((gap * gap + 0.04) ** 0.5 - 0.2).mean(-1)


def cross_entropy(logits: Tensor, one_hot: Tensor) -> Tensor:
    return -(one_hot * logits.log_softmax(-1)).sum(-1)
