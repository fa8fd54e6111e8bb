"""Posterior sampling with conjugate priors and no network (Osband, Russo and Van Roy)."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from repulsive import CountedWorld
from repulsive.agents.planning import Table

NOISE_STD = 0.05
PRIOR_COUNT = 0.1


@dataclass(kw_only=True)
class PosteriorWorld(CountedWorld):
    """Gaussian rewards and sparse Dirichlet moves for each pair, sampled after each episode.

    Like the other agents, it plans again before it repeats a pair that it had never tried.
    """

    prior_std: float = 1.0

    def learn(self, seed: int, exploring: bool) -> None:
        self.exploring = exploring

    def table(self, run: int) -> Table:
        pairs, arrivals, terminated, counts, rewards, _ = self.tallies[run].outcomes()
        rng, every = self.task.rngs[run], np.arange(self.pairs)
        self.planned_as_imagined[run] = self.imagining[run]
        precision = self.prior_std**-2 + np.bincount(pairs, counts, self.pairs) / NOISE_STD**2
        mean = np.bincount(pairs, counts * rewards, self.pairs) / NOISE_STD**2 / precision
        # With so small a prior count, the prior's share falls on about one random state.
        weights: Any = rng.gamma(np.append(counts, np.full(self.pairs, PRIOR_COUNT))) + 1e-300
        pairs = np.append(pairs, every)
        return Table(
            rng.normal(mean, self.exploring * precision**-0.5).reshape(-1, len(self.states)),
            pairs,
            np.append(arrivals, rng.integers(len(self.states), size=self.pairs)),
            weights / np.bincount(pairs, weights)[pairs] * np.append(~terminated, every >= 0),
        )
