"""The paper's two environments, and Deep Sea, for Gymnasium."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete

from repulsive.validation import check_count

Cell = tuple[int, int]
_WALL, _FLOOR, _AGENT = (40, 40, 40), (225, 225, 225), (213, 94, 0)


def bimodal_reward(position: Any) -> np.ndarray:
    """The paper's reward on [0, 1]: a low peak near 0.2 and a higher one near 0.8.

    Args:
        position: A number or an array. The result has the same shape.
    """
    from scipy.stats import skewnorm  # Slow to import, and needed only here.

    x = np.asarray(position, dtype=float)
    return skewnorm.pdf(3 * x, 4, 0.3, 0.7) / 1.6 + skewnorm.pdf(3 * (1 - x), 4, 0.3, 0.6) / 1.4


_paper_reward = cache(bimodal_reward)


class _Drawn(gymnasium.Env):
    """An environment that renders as a grid of coloured cells."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 4}  # noqa: RUF012

    def __init__(self, render_mode: str | None) -> None:
        if render_mode not in (None, "rgb_array"):
            raise ValueError(f"render_mode must be None or 'rgb_array'; got {render_mode!r}")
        self.render_mode = render_mode

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.cell = self.start
        return self._get_observation(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if not self.action_space.contains(action):
            raise ValueError(f"the action must be in {self.action_space}; got {action!r}")
        reward, terminated = self._move(int(action))
        return self._get_observation(), float(reward), terminated, False, {}

    def render(self) -> Any:
        return self.frame(self.cell).repeat(16, 0).repeat(16, 1) if self.render_mode else None

    def frame(self, cell: Cell) -> np.ndarray:
        """The ``(height, width, 3)`` picture with the agent in ``cell``."""
        picture = np.where(self.walls[..., None], _WALL, _FLOOR).astype(np.uint8)
        picture[cell] = _AGENT
        return picture

    start: Cell = (0, 0)
    walls: np.ndarray
    _get_observation: Callable[..., Any]
    _move: Callable[..., tuple[Any, bool]]


class Line(_Drawn):
    """``repulsive/Line-v0``: ten positions on [0, 1], starting at 0, for ten steps.

    Actions 0 to 6 move by -3/9 to 3/9, and stop at the ends.

    Args:
        reward: The reward for arriving at a position. By default :func:`bimodal_reward`.
        render_mode: None or ``"rgb_array"``.
    """

    def __init__(
        self, reward: Callable[[float], Any] | None = None, render_mode: str | None = None
    ) -> None:
        super().__init__(render_mode)
        self.reward, self.walls = reward or _paper_reward, np.zeros((1, 10), bool)
        self.observation_space, self.action_space = Box(0, 1, (1,), np.float32), Discrete(7)

    def _get_observation(self) -> np.ndarray:
        return np.array([self.cell[1] / 9], np.float32)

    def _move(self, action: int) -> tuple[Any, bool]:
        self.cell = 0, min(max(self.cell[1] + action - 3, 0), 9)
        return self.reward(self.cell[1] / 9), False


class FourRooms(_Drawn):
    """``repulsive/FourRooms-v0``: four rooms seen as ``(13, 13, 3)`` frames, for 100 steps.

    The agent starts in the top left corner. Actions 0 to 3 move up, right, down and left.

    Args:
        rewards: The reward for each step that ends in a ``(row, column)`` cell. Frames do not
            show it. By default 0.5 at ``(4, 4)``.
        render_mode: None or ``"rgb_array"``.

    Attributes:
        cells: The 104 free cells.
    """

    start = (1, 1)

    def __init__(
        self, rewards: Mapping[Cell, float] | None = None, render_mode: str | None = None
    ) -> None:
        super().__init__(render_mode)
        self.walls = np.ones((13, 13), bool)
        self.walls[1:-1, 1:-1] = False
        self.walls[:, 6] = self.walls[6, :6] = self.walls[7, 6:] = True
        for door in (3, 6), (10, 6), (6, 2), (7, 9):
            self.walls[door] = False
        self.cells = [(row, column) for row, column in np.argwhere(~self.walls).tolist()]
        self.rewards = {(4, 4): 0.5} if rewards is None else dict(rewards)
        if blocked := set(self.rewards) - set(self.cells):
            raise ValueError(f"rewards must lie on free cells, unlike {sorted(blocked)}")
        self.observation_space, self.action_space = Box(0, 255, (13, 13, 3), np.uint8), Discrete(4)

    def _get_observation(self) -> np.ndarray:
        return self.frame(self.cell)

    def _move(self, action: int) -> tuple[Any, bool]:
        down, right = ((-1, 0), (0, 1), (1, 0), (0, -1))[action]
        target = self.cell[0] + down, self.cell[1] + right
        self.cell = self.cell if self.walls[target] else target
        return self.rewards.get(self.cell, 0), False


class DeepSea(_Drawn):
    """``repulsive/DeepSea-v0``: bsuite's Deep Sea, with the cell's number as the observation.

    The diver sinks one row a step. Going right costs ``0.01 / size``, and going right at every
    one of the ``size`` steps finds a treasure of 1. Which action is right varies by cell.

    Args:
        size: The number of rows and of columns.
        mapping_seed: Decides which action is right in each cell.
        render_mode: None or ``"rgb_array"``.
    """

    def __init__(
        self, size: int = 10, mapping_seed: int = 0, render_mode: str | None = None
    ) -> None:
        super().__init__(render_mode)
        check_count("size", size)
        self.size, self.walls = size, np.zeros((size + 1, size), bool)
        self.walls[-1] = True
        self.right = np.random.default_rng(mapping_seed).integers(2, size=(size, size))
        self.observation_space, self.action_space = Discrete(size * size + 1), Discrete(2)

    def _get_observation(self) -> int:
        return min(self.cell[0] * self.size + self.cell[1], self.size**2)

    def _move(self, action: int) -> tuple[Any, bool]:
        (row, column), last = self.cell, self.size - 1
        right = action == self.right[self.cell]
        self.cell = row + 1, min(column + 1, last) if right else max(column - 1, 0)
        return right * ((column == last) - 0.01 / self.size), row == last


gymnasium.register("repulsive/Line-v0", f"{__name__}:Line", max_episode_steps=10)
gymnasium.register("repulsive/FourRooms-v0", f"{__name__}:FourRooms", max_episode_steps=100)
gymnasium.register("repulsive/DeepSea-v0", f"{__name__}:DeepSea")
