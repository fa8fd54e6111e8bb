"""The tasks of the class study: some classes are labelled, and a pool holds a share of others."""

from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from sklearn.datasets import load_digits

SHARES = (0, 0.02, 0.1, 0.5)
# The rows that are labelled, in the pool, and tested of each kind. Half of the classes are known.
SIZES = {"fashion": (10_000, 5000, 2000), "mnist": (1200, 800, 450), "clinc": (2000, 2500, 1000)}
LIVE_SIZES = {"digits": (400, 300, 150)}


class Task(NamedTuple):
    """``tested`` holds fresh rows. ``truth`` is their class, or -1 if it has no label in ``y``."""

    x: np.ndarray
    y: np.ndarray
    pool: np.ndarray
    tested: np.ndarray
    truth: np.ndarray


@cache
def data(folder: Path | None, name: str) -> tuple[np.ndarray, np.ndarray]:
    if name == "digits":
        return load_digits(return_X_y=True)
    with np.load(Path(folder, f"{name}.npz")) as arrays:
        return arrays["x"], np.unique(arrays["y"], return_inverse=True)[1]


def task(folder: Path | None, name: str, split: int, share: float) -> Task:
    """The split decides the known classes and the rows. The share changes only the pool."""
    (x, y), rng = data(folder, name), np.random.default_rng(split)
    labelled, pooled, tested = (SIZES | LIVE_SIZES)[name]
    classes = rng.permutation(y.max() + 1)
    y = np.where(classes < len(classes) // 2, classes, -1)[y]
    known, new = (rng.permutation(np.flatnonzero(rows)) for rows in (y >= 0, y < 0))
    strangers = round(share * pooled)
    train = known[tested:][:labelled]
    pool = np.r_[known[tested + labelled :][: pooled - strangers], new[tested:][:strangers]]
    test = np.r_[known[:tested], new[:tested]]
    return Task(x[train], y[train], x[rng.permutation(pool)], x[test], y[test])
