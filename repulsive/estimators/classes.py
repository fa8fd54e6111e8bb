"""The classifier's recipe: plain networks, a temperature, and a detector of new classes."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax, softmax

from repulsive.estimators import committee, detector, gaps
from repulsive.estimators.columns import Columns, prepare
from repulsive.estimators.committee import Committee, Ramps
from repulsive.estimators.detector import Detector
from repulsive.estimators.frames import Column
from repulsive.estimators.spaces import Scaling
from repulsive.estimators.training import Training, default_steps, out_of_fold
from repulsive.progress import create_progress_bar

_FOLDS, _STEPS, _CODE_LENGTH = 5, 1000, 8


@dataclass
class Classes:
    """All that a fit learns. ``examples`` are some training rows, encoded."""

    labels: list[Any]
    label_type: str
    columns: Columns
    scaling: Scaling
    committee: Committee
    temperature: float
    examples: np.ndarray
    detector: Detector

    @classmethod
    def learn(
        cls, table: list[Column], labels: np.ndarray, codes: np.ndarray, weights: np.ndarray,
        groups: np.ndarray | None, pool: list[Column] | None,
        *, members: int, hidden: list[int], steps: int | None, rng: np.random.Generator,
    ) -> Self:  # fmt: skip
        y = (codes[:, None] == np.arange(len(labels))).astype(np.float32)
        # A few numbers stand for each class where the columns are prepared, however many there are.
        stand_ins = (
            np.linalg.qr(rng.normal(size=(len(labels), _CODE_LENGTH)))[0] * len(labels) ** 0.5
        )
        columns, inputs, folds = prepare(table, stand_ins[codes], groups, _FOLDS, rng)
        unlabelled = None if pool is None else columns.encode(pool)
        scaling = Scaling.learn(inputs.x[folds != detector.HELD_OUT] if folds.any() else inputs.x)
        x, left_out = scaling(inputs.x), np.arange(members) % _FOLDS
        ramps, examples = (
            Ramps.learn(x, columns.quantities(inputs)),
            gaps.examples_of(inputs.x, rng),
        )
        fits = committee.count_fits(ramps) + detector.count_fits(unlabelled)
        with create_progress_bar("RepulsiveClassifier", fits, "fit", True) as bar:
            training = Training(weights, folds, steps or default_steps(len(x), _STEPS), rng, bar)
            team = Committee.learn(x, y, ramps, left_out, hidden, training, committee.cross_entropy)
            rows = training.scored(members)
            logits = out_of_fold(team(x[rows]), left_out, folds[rows])
            temperature = _best_temperature(logits, y[rows], weights[rows])
            watch = Detector.learn(inputs, y, unlabelled, scaling, training)
        plain = labels.astype(str) if labels.dtype.kind == "M" else labels
        learnt = columns, scaling, team, temperature, examples, watch
        return cls(plain.tolist(), labels.dtype.str, *learnt)

    def probabilities(self, table: list[Column]) -> np.ndarray:
        pieces = []
        for inputs in self.columns.encode(table).pieces():
            logits = self.committee(self.scaling(inputs.x.astype(float))).mean(0)
            pieces.append(softmax(logits / self.temperature, -1))
            gappy, versions = gaps.filled(inputs, self.examples)
            if gappy.any():
                guesses = self.committee.in_turn(self.scaling(versions))
                pieces[-1][gappy] = softmax(guesses / self.temperature, -1).mean(0)
        return np.concatenate(pieces)

    def novelty(self, table: list[Column]) -> np.ndarray:
        return np.concatenate([self.detector(each) for each in self.columns.encode(table).pieces()])


def _best_temperature(logits: np.ndarray, y: np.ndarray, weights: np.ndarray) -> float:
    """One imagined mistake among the rows keeps a flawless record from giving certainty."""
    targets = (y * len(y) + 1 / y.shape[1]) / (len(y) + 1)

    def cost(log: float) -> float:
        return -(targets * log_softmax(logits / np.exp(log), -1)).sum(1) @ weights

    return float(np.exp(minimize_scalar(cost, bounds=(-2, 4)).x))
