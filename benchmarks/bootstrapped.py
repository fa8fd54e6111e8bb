"""Bootstrapped heads with randomized priors (Osband and others, 2018), in the library's agent."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from torch import nn

from repulsive import QLearning, mlp
from repulsive.agents import values
from repulsive.agents.memory import Columns
from repulsive.models import WithPrior

HEADS = 5
HALVES = np.random.default_rng(0).random((QLearning.capacity, HEADS)) < 0.5


@dataclass(kw_only=True)
class BootstrappedHeads(QLearning):
    """Each episode follows one of five heads, and the final policy follows their mean."""

    prior_scale: float = 1.0
    curious: bool = False
    heads: ClassVar[int] = HEADS

    def maker(self, name: str) -> Callable[[], nn.Module]:
        make, scale = super().maker(name), self.prior_scale
        sizes = self.flattened.size, self.heads * int(self.task.actions.n)
        return make if name == "novelty" else lambda: WithPrior(make(), mlp(*sizes, (64,)), scale)

    def _mood(self, run: int) -> np.ndarray:
        return np.eye(self.heads)[self.task.rngs[run].integers(self.heads)]

    def _best_guess(self, heads: np.ndarray) -> np.ndarray:
        return heads.mean(0)

    def _signals(self, steps: Columns) -> values.Signals:
        """Every head learns the reward, each from its own half of the steps."""
        reward = super()._signals(steps)
        used = steps["real"] & HALVES[steps["place"][..., 0]]
        rewards, discounts = reward.rewards[..., :1], reward.discounts[..., :1]
        # A ceiling would cut off the priors' optimism.
        return values.Signals(rewards, discounts, used, np.ones(1), np.full(1, np.inf))
