"""The novelty of a row: a mix of signals, none of which has seen the held-out fold."""

import copy
import zlib
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.spatial.distance import cdist
from scipy.special import entr, softmax
from sklearn.cluster import KMeans
from torch import nn

from repulsive.ensemble import Ensemble
from repulsive.estimators.columns import Inputs
from repulsive.estimators.committee import cross_entropy
from repulsive.estimators.pooled import Rarity, Scores, best_mix, chance_of_being_new
from repulsive.estimators.spaces import Projection, Scaling
from repulsive.estimators.training import Training
from repulsive.methods import Repulsive, WithoutIdleWarning
from repulsive.models import mlp
from repulsive.sampling import FromPool

HELD_OUT = 0
_STRENGTHS = (1.0, 2.5)
_BUCKETS, _PROTOTYPES, _ROWS_FOR_PROTOTYPES = 4, 128, 10_000


class Rows(NamedTuple):
    """Rows as the signals read them.

    Networks memorise the rows that they are repelled at. So each row has a bucket, from a hash of
    its cells, and is judged by the members that were never repelled at that bucket.
    """

    x: np.ndarray
    buckets: np.ndarray

    @classmethod
    def of(cls, inputs: Inputs, scaling: Scaling, projection: Projection) -> Self:
        x = np.concatenate([projection(scaling(each.x.astype(float))) for each in inputs.pieces()])
        # Among many inputs, some cell or other is often odd.
        x[:, -1] += inputs.surprise * min(1, 16 / inputs.x.shape[1])
        cells = np.rint(16 * inputs.x).astype(np.int32)
        return cls(x, np.array([zlib.crc32(row.tobytes()) % _BUCKETS for row in cells]))


@dataclass
class Doubt:
    """The entropy of the plain networks' probabilities."""

    plain: Ensemble

    def __call__(self, rows: Rows) -> np.ndarray:
        return np.log(entr(_probabilities(self.plain, rows.x).mean(0)).sum(1) + 1e-12)


@dataclass
class Remoteness:
    """The distance to the nearest of some typical rows."""

    prototypes: np.ndarray

    @classmethod
    def learn(cls, x: np.ndarray, rng: np.random.Generator) -> Self:
        sample = rng.permutation(np.unique(x, axis=0))[:_ROWS_FOR_PROTOTYPES]
        count = min(_PROTOTYPES, len(sample) // 4 + 1)
        means = KMeans(count, n_init=1, max_iter=10, random_state=rng.integers(2**31))
        prototypes = means.fit(sample).cluster_centers_
        prototypes[:, -1] = 0  # What the projection leaves out has no direction to share.
        return cls(prototypes)

    def __call__(self, rows: Rows) -> np.ndarray:
        return cdist(rows.x, self.prototypes).min(1)


@dataclass
class Parting:
    """How far repelled networks are from the plain ones' probabilities, in Hellinger's distance."""

    plain: Ensemble
    repelled: Ensemble

    @classmethod
    def learn(
        cls, train: Any, plain: Ensemble, pool: Rows, weights: Any, strength: float, members: int
    ) -> Self:
        references = copy.deepcopy(plain).float()
        method = Repulsive(
            Ensemble(references.member(i % len(plain)) for i in range(members)),
            FromPool(pool.x.astype(np.float32), ~_judges(members, pool) * weights + 1e-9),
            n_points=128, weight=strength, bandwidth=1.0, redraw=True, transform=nn.Softmax(-1),
        )  # fmt: skip
        return cls(plain, train([HELD_OUT] * members, method=WithoutIdleWarning(method)))

    def __call__(self, rows: Rows) -> np.ndarray:
        reference = _probabilities(self.plain, rows.x).mean(0)
        gaps = _probabilities(self.repelled, rows.x) ** 0.5 - reference**0.5
        return np.average((gaps**2).sum(-1), 0, _judges(len(self.repelled), rows)) ** 0.5


@dataclass
class Detector:
    """Signals, each as a rarity, with their shares. ``held_out`` has known rows' sorted scores."""

    scaling: Scaling
    projection: Projection
    signals: list[Doubt | Remoteness | Parting]
    rarities: list[Rarity]
    shares: list[float]
    held_out: np.ndarray

    @classmethod
    def learn(
        cls, inputs: Inputs, y: np.ndarray, unlabelled: Inputs | None, scaling: Scaling,
        training: Training,
    ) -> Self:  # fmt: skip
        seen = (training.folds != HELD_OUT) | (not training.folds.any())
        projection = Projection.learn(scaling(inputs.x[seen]), training.rng)
        rows, held = Rows.of(inputs, scaling, projection), training.scored(HELD_OUT + 1)
        known = Rows(rows.x[held], rows.buckets[held])
        y = np.pad(y, [(0, 0), (0, 1)])  # A class with no rows gives the repelled somewhere to go.
        make = partial(mlp, rows.x.shape[1], y.shape[1], (256,))
        train = partial(
            training.fit, make, rows.x, y, share=0.6, peak=0.01, weight_decay=0.1,
            error=cross_entropy,
        )  # fmt: skip
        plain = train([HELD_OUT] * _BUCKETS)
        detector = cls(scaling, projection, [], [], [], np.zeros(0))
        detector._add(Doubt(plain), 1, known)
        detector._add(Remoteness.learn(rows.x[seen], training.rng), 0.5, known)
        if unlabelled is not None:
            pool = Rows.of(unlabelled, scaling, projection)
            detector._repel(partial(Parting.learn, train, plain, pool), known, pool)
        detector.held_out = np.sort(detector._score(known))
        return detector

    def __call__(self, inputs: Inputs) -> np.ndarray:
        return self._score(Rows.of(inputs, self.scaling, self.projection))

    @property
    def repulsion(self) -> float:
        pairs = zip(self.signals, self.shares, strict=True)
        return float(sum(share for signal, share in pairs if isinstance(signal, Parting)))

    def _repel(self, repelled: Any, known: Rows, pool: Rows) -> None:
        """First at the whole pool, at each strength. Then at the rows that now look new."""

        def present() -> Scores:
            return Scores(self._score(known), self._score(pool))

        def merit(signal: Parting) -> tuple[float, float]:
            rarity = Rarity.learn(own := signal(known))
            return best_mix(present(), Scores(rarity(own), rarity(signal(pool))))

        trials = {strength: repelled(1, strength, _BUCKETS) for strength in _STRENGTHS}
        merits = {strength: merit(signal) for strength, signal in trials.items()}
        strength = max(merits, key=lambda strength: merits[strength][0])
        self._add(trials[strength], merits[strength][1], known)
        aimed = repelled(chance_of_being_new(present()), strength, 2 * _BUCKETS)
        self._add(aimed, merit(aimed)[1], known)

    def _add(self, signal: Doubt | Remoteness | Parting, share: float, known: Rows) -> None:
        if share:
            self.signals.append(signal)
            self.rarities.append(Rarity.learn(signal(known)))
            self.shares = [(1 - share) * own for own in self.shares] + [share]

    def _score(self, rows: Rows) -> np.ndarray:
        parts = zip(self.signals, self.rarities, self.shares, strict=True)
        return np.sum([rarity(signal(rows), share) for signal, rarity, share in parts], 0)


def count_fits(unlabelled: Inputs | None) -> int:
    return 1 if unlabelled is None else 2 + len(_STRENGTHS)


def _probabilities(networks: Ensemble, x: np.ndarray) -> np.ndarray:
    return softmax(networks(x).numpy(), -1)


def _judges(members: int, rows: Rows) -> np.ndarray:
    """``(members, rows)``: whether the member is blind to the row's bucket."""
    return np.arange(members)[:, None] % _BUCKETS == rows.buckets
