"""Filling the cells that training did not prepare the networks for, from similar rows."""

import numpy as np

from repulsive.estimators.columns import Inputs

_EXAMPLES, _DONORS = 512, 16


def examples_of(x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return x[rng.permutation(len(x))[:_EXAMPLES]]


def filled(inputs: Inputs, examples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Which rows have unknown inputs, and those rows as each of the nearest examples fills them.

    The second is ``(donors, rows, inputs)``.
    """
    unknown = inputs.unknown[:, inputs.owners]
    gappy = np.asarray(unknown.any(1))
    x, known, examples = inputs.x[gappy].astype(float), ~unknown[gappy], examples.astype(float)
    distances = known @ examples.T**2 - 2 * (known * x) @ examples.T
    nearest = distances.argsort(1, kind="stable")[:, np.arange(_DONORS) % len(examples)]
    return gappy, np.where(known, x, examples[nearest.T])
