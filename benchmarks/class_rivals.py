"""The rivals of the class study. They get the classifier's own inputs, networks and training."""

import warnings
from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.spatial.distance import cdist
from scipy.special import entr
from sklearn.covariance import LedoitWolf
from sklearn.neighbors import NearestNeighbors
from sklearn.neural_network import MLPClassifier
from sklearn.preprocessing import normalize

from benchmarks import class_splits
from repulsive import Ensemble, cosine, fit, mlp
from repulsive.estimators import frames
from repulsive.estimators.columns import Columns
from repulsive.estimators.committee import cross_entropy
from repulsive.estimators.spaces import Projection, Scaling


class Prepared(NamedTuple):
    """What does not depend on the pool. ``plain`` sees all inputs, and every labelled row."""

    scaled: Callable[[np.ndarray], np.ndarray]
    projected: Callable[[np.ndarray], np.ndarray]
    plain: Ensemble


def train(x: Any, y: Any, hidden: tuple[int, ...], steps: int, **options: Any) -> Ensemble:
    make = partial(mlp, x.shape[-1], y.shape[-1], hidden)
    options = {"members": 5, "weight_decay": 0.1, "batch_size": 256, "progress": False} | options
    return fit(make, x, y, steps=steps, lr=cosine(0.01, steps), error=cross_entropy, **options)


def one_hot(y: np.ndarray) -> np.ndarray:
    return np.eye(y.max() + 1)[y]


def probabilities(ensemble: Ensemble, x: np.ndarray) -> np.ndarray:
    return ensemble(x).double().softmax(-1).numpy()


@lru_cache(1)
def prepared(folder: Path | None, name: str, split: int) -> Prepared:
    task = class_splits.task(folder, name, split, 0)
    columns = Columns.learn(frames.read(task.x), np.arange(len(task.x)))
    scaling = Scaling.learn(columns.encode(frames.read(task.x)).x)

    def scaled(rows: np.ndarray) -> np.ndarray:
        return scaling(columns.encode(frames.read(rows)).x)

    projection = Projection.learn(x := scaled(task.x), np.random.default_rng(split))
    plain = train(x, one_hot(task.y), (128, 64), 1000, batch_size=128, seed=split)
    return Prepared(scaled, lambda rows: projection(scaled(rows)), plain)


def plain_ensemble(task: class_splits.Task, ready: Prepared, score: str) -> np.ndarray:
    members = probabilities(ready.plain, ready.scaled(task.tested))
    entropy = entr(members.mean(0)).sum(1)
    return entropy if score == "entropy" else entropy - entr(members).sum(2).mean(0)


def features(ready: Prepared, rows: np.ndarray, space: str) -> np.ndarray:
    if space == "components":
        return ready.projected(rows)
    x = ready.scaled(rows)
    if space == "hidden layer":
        x = ready.plain.member(0)[:2](torch.from_numpy(x)).detach().numpy()
    return normalize(x)


def neighbours(task: class_splits.Task, ready: Prepared, space: str) -> np.ndarray:
    search = NearestNeighbors(n_neighbors=3).fit(features(ready, task.x, space))
    return search.kneighbors(features(ready, task.tested, space))[0].mean(1)


def mahalanobis(task: class_splits.Task, ready: Prepared, space: str) -> np.ndarray:
    x, tested = (features(ready, rows, space).astype(float) for rows in (task.x, task.tested))
    means = np.stack([x[task.y == label].mean(0) for label in range(task.y.max() + 1)])
    whiten = np.linalg.cholesky(LedoitWolf().fit(x - means[task.y]).precision_)
    return cdist(tested @ whiten, means @ whiten).min(1)


def with_pool(
    task: class_splits.Task, ready: Prepared, y: np.ndarray, weight: float, **options: Any
) -> np.ndarray:
    """The members' probabilities on the tested rows. ``y`` is for labelled rows, then the pool."""
    x, sizes = ready.projected(np.r_[task.x, task.pool]), [len(task.x), len(task.pool)]
    x = np.stack([x] * len(y)) if y.ndim == 3 else x
    weights = np.repeat(np.divide([1, weight], sizes), sizes)
    ensemble = train(x, y, (256,), 600, weights=weights, per_member=y.ndim == 3, **options)
    return probabilities(ensemble, ready.projected(task.tested))


def outlier_exposure(task: class_splits.Task, ready: Prepared, weight: float) -> np.ndarray:
    y = one_hot(task.y)
    uniform = np.full((len(task.pool), y.shape[1]), 1 / y.shape[1])
    return entr(with_pool(task, ready, np.r_[y, uniform], weight).mean(0)).sum(1)


def discriminator(task: class_splits.Task, ready: Prepared, decay: float) -> np.ndarray:
    y = one_hot(np.repeat([0, 1], [len(task.x), len(task.pool)]))
    return with_pool(task, ready, y, 1, weight_decay=decay).mean(0)[:, 1]


def false_labels(task: class_splits.Task, ready: Prepared, weight: float) -> np.ndarray:
    y = np.stack([one_hot(np.r_[task.y, [label] * len(task.pool)]) for label in range(5)])
    return with_pool(task, ready, y, weight).var(0).sum(1)


def scikit_learn_accuracy(task: class_splits.Task) -> float:
    """Its default MLP, with all columns scaled alike."""
    x, tested = (rows.astype(np.float32) / np.abs(task.x).max() for rows in (task.x, task.tested))
    known = task.truth >= 0
    with warnings.catch_warnings(action="ignore"):
        return MLPClassifier(random_state=0).fit(x, task.y).score(tested[known], task.truth[known])


_SPACES = ("inputs", "components", "hidden layer")
# Each rival, and the values of its one tuned setting.
WITHOUT_POOL = {
    "plain ensemble": (plain_ensemble, ("entropy", "mutual information")),
    "nearest neighbours": (neighbours, _SPACES),
    "Mahalanobis": (mahalanobis, _SPACES),
}
WITH_POOL = {
    "outlier exposure": (outlier_exposure, (0.03, 0.1, 0.4)),
    "discriminator": (discriminator, (0.1, 0.5, 2)),
    "false labels": (false_labels, (0.01, 0.05, 0.25)),
}
