"""A family of deceptive tasks: a low peak near the start, and the highest one far away."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete

STEPS = 20
SIDE = {1: 25, 2: 8}
MOVES = {1: [[-3], [-2], [-1], [0], [1], [2], [3]], 2: [[0, 0], [1, 0], [-1, 0], [0, 1], [0, -1]]}


class Landscape(gymnasium.Env):
    """A walk on a lattice from one corner. Each step pays the height where it ends."""

    def __init__(self, dimensions: int, seed: int) -> None:
        rng = np.random.default_rng([seed, dimensions])
        self.side, self.moves = SIDE[dimensions], np.array(MOVES[dimensions])
        self.observation_space = Box(0, 1, (dimensions,), np.float64)
        self.action_space = Discrete(len(self.moves))
        self.cells = np.moveaxis(np.indices([self.side] * dimensions), 0, -1)
        self.heights = np.zeros(self.cells.shape[:-1])
        for (low, high), height in [((0.05, 0.25), 0.45), ((0.3, 0.9), 0.3), ((0.5, 0.95), 1.0)]:
            centre = np.round(rng.uniform(low, high, dimensions) * (self.side - 1))
            width = rng.uniform(0.05, 0.1) * dimensions * (self.side - 1)
            peak = height * np.exp(-((self.cells - centre) ** 2).sum(-1) / (2 * width**2))
            self.heights = np.maximum(self.heights, peak)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.cell = 0 * self.moves[0]
        return self.cell / (self.side - 1), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.cell = (self.cell + self.moves[action]).clip(0, self.side - 1)
        return self.cell / (self.side - 1), self.heights[tuple(self.cell)], False, False, {}

    def best_return(self) -> float:
        """The highest undiscounted return, by dynamic programming."""
        ends = (self.cells[..., None, :] + self.moves).clip(0, self.side - 1)
        values = np.zeros_like(self.heights)
        for _ in range(STEPS):
            values = (self.heights + values)[tuple(np.moveaxis(ends, -1, 0))].max(-1)
        return float(values.flat[0])
