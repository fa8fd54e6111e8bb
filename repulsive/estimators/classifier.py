"""``RepulsiveClassifier``: a scikit-learn classifier that notices classes it was never taught."""

import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import assert_all_finite, column_or_1d

from repulsive.estimators import frames
from repulsive.estimators.base import TableEstimator, weights_and_groups
from repulsive.estimators.classes import Classes


class RepulsiveClassifier(ClassifierMixin, TableEstimator):
    """Classification that also tells which rows belong to none of its classes.

    Plain networks give the probabilities, so unlabelled rows never change them. A row's novelty
    comes from their doubt and from its distance to the labelled rows. Given unlabelled rows, other
    networks are repelled from the plain probabilities there. They can part only where the labelled
    rows do not hold them, and count for as much as held-out rows show that they should.

    Args:
        n_members: The number of networks that give the probabilities.
        hidden: The widths of their hidden layers.
        steps: The most optimiser steps for a network. By default 1,000, or two passes over the
            rows if that is more.
        random_state: An integer makes the fit reproducible. None draws from NumPy's global state.
    """

    _kind, _version = "RepulsiveClassifier", 2

    def __init__(
        self,
        n_members: int = 5,
        *,
        hidden: Sequence[int] = (128, 64),
        steps: int | None = None,
        random_state: Any = None,
    ) -> None:
        self.n_members = n_members
        self.hidden = hidden
        self.steps = steps
        self.random_state = random_state

    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None, unlabelled: Any = None
    ) -> Self:
        """Learn from a table. If that fails, the model stays as it was.

        Args:
            X: A table as :class:`RepulsiveRegressor` takes it, or rows of pixels or embeddings.
            y: Each row's class: numbers or text.
            sample_weight: How much each row counts in training. A row of weight 0 is left out.
            groups: The subject, site or batch of each row, if new rows will come from new groups.
            unlabelled: Rows like those that you will ask about, with the columns of ``X``. They
                may hold any share of new classes, or none.
        """
        (new, table), (labels, codes) = self._start(X), _read_classes(y)
        weights, subjects = weights_and_groups(table, codes, sample_weight, groups)
        pool, rows = None if unlabelled is None else new._read(unlabelled), weights > 0
        new.predictor_ = Classes.learn(
            frames.subset(table, rows), labels, codes[rows], weights[rows],
            None if subjects is None else subjects[rows], pool, **self._settings(),
        )  # fmt: skip
        return self._become(new)

    def predict(self, X: Any) -> np.ndarray:
        """The likeliest known class of each row.

        Args:
            X: A table with the columns that ``fit`` saw, in that order.
        """
        likeliest = self.predict_proba(X).argmax(1)
        return self.classes_[likeliest]

    def predict_proba(self, X: Any) -> np.ndarray:
        """``(rows, classes)``, in the order of ``classes_``, for a row of a known class.

        Args:
            X: A table with the columns that ``fit`` saw.
        """
        table = self._read(X)
        return self.predictor_.probabilities(table)

    def novelty(self, X: Any) -> np.ndarray:
        """``(rows,)``: higher is less like any known class. Ordinary rows average about 1.

        Args:
            X: A table with the columns that ``fit`` saw. It may hold the unlabelled rows.
        """
        table = self._read(X)
        return self.predictor_.novelty(table)

    def is_novel(self, X: Any, false_alarms: float = 0.05) -> np.ndarray:
        """Whether each row's novelty exceeds that of nearly all held-out labelled rows.

        Args:
            X: A table with the columns that ``fit`` saw. It may hold the unlabelled rows.
            false_alarms: The share of rows of known classes that may be flagged, on average, if
                they are drawn as the labelled rows were.
        """
        if not 0 < false_alarms < 1:
            raise ValueError(f"false_alarms must lie between 0 and 1; got {false_alarms!r}")
        novelty, held_out = self.novelty(X), self.predictor_.detector.held_out
        allowed = math.floor(false_alarms * (len(held_out) + 1) + 1e-9)
        if not allowed:
            raise ValueError(
                f"only {len(held_out)} labelled rows were held out, too few to keep false_alarms "
                f"at {false_alarms}. Pass over {1 / (len(held_out) + 1):.3g}, or label more rows."
            )
        return novelty > held_out[-allowed]

    @property
    def classes_(self) -> np.ndarray:
        """The known classes, in order."""
        return np.array(self.predictor_.labels, self.predictor_.label_type)

    @property
    def repulsion_(self) -> float:
        """The share of the novelty that comes from repelled networks, as the data chose it."""
        return self.predictor_.detector.repulsion


def _read_classes(y: Any) -> tuple[np.ndarray, np.ndarray]:
    """The distinct labels, and each row's place among them."""
    if y is None:
        raise ValueError("fit requires y to be passed, but the target y is None")
    cells = column_or_1d(np.asarray(y), warn=True)
    texts, codes = frames.Column("y", cells).labels()
    missing = np.isin(texts, ["", "<NA>", "NaT"])[codes]
    frames.Column("y", cells).refuse(missing, "which is no label. Pass such rows as unlabelled.")
    if cells.dtype == object and not any(isinstance(cell, str) for cell in cells):
        cells = np.array(cells.tolist())
    if cells.dtype.kind == "f":  # The next check casts to int, which warns on infinity.
        assert_all_finite(cells, input_name="y")
    check_classification_targets(cells)
    return np.unique(cells, return_inverse=True)
