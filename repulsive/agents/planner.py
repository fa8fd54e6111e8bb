"""A model-based agent: learn a model after each episode, plan on it, act greedily."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from itertools import product
from math import prod
from typing import Any, ClassVar

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Discrete, MultiDiscrete, Tuple

from repulsive.agents.counted import CountedWorld
from repulsive.agents.learnt import LearntWorld
from repulsive.agents.planning import value_iteration
from repulsive.agents.protocol import Step, Task, best_action, check_epsilon, check_policy
from repulsive.agents.saving import Saves
from repulsive.agents.states import GRID_POINTS, GridStates, ListedStates, NumberedStates

MOST_LISTED = 2000
MOST_PAIRS = 200_000
MOST_STATES = 10_000
SUPPORTED = (
    f"The planner takes at most {MOST_STATES} states or {max(GRID_POINTS)} real numbers, and "
    f"{MOST_PAIRS} pairs of state and action. QLearning has no such limits."
)


@dataclass
class Agent(Saves):
    """Independent runs of one model-based agent. The first episode is uniformly random.

    Args:
        world: Its model of the environment: :class:`LearntWorld` or :class:`CountedWorld`.
        epsilon: The chance of a random action, or a function from the episode's number to it.
        discount: What the planner multiplies a reward by for each step that it lies ahead. By
            default it follows the episodes' length, so that in the final plan the farthest
            reward loses about 5%.
        horizon: How many steps it looks ahead. By default, the length at which episodes
            are cut. It never looks past the step at which the discount falls to 0.001.

    Attributes:
        values: The planned action values, ``(runs, actions, states)``.
    """

    world: LearntWorld | CountedWorld
    _: KW_ONLY
    epsilon: float | Callable[[int], float] = 0.0
    discount: float | None = None
    horizon: float | None = None
    episodic: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if self.discount is not None and not 0 < self.discount < 1:
            raise ValueError(f"discount must lie between 0 and 1; got {self.discount}")
        check_epsilon(self.epsilon)

    @classmethod
    def for_space(cls, observations: Space[Any]) -> "Agent":
        """The planning agent that suits an environment.

        Args:
            observations: Its observation space: Discrete, a Tuple of those, MultiDiscrete, or a Box
                of up to four numbers.
        """
        if isinstance(observations, Discrete):
            return cls(CountedWorld(NumberedStates(int(observations.n), int(observations.start))))
        values = _values_of(observations)
        if values and prod(map(len, values)) <= MOST_STATES:
            return cls(CountedWorld(ListedStates(list(product(*values)))))
        if isinstance(observations, Box) and observations.low.size in GRID_POINTS:
            grid = GridStates(observations.low, observations.high)
            sides = grid.high - grid.low + 1
            integers = np.issubdtype(observations.dtype, np.integer)
            if integers and sides.max() > grid.side and sides.prod() <= MOST_LISTED:
                # The grid would blur neighbouring values, and they are few enough to list.
                listed = np.argwhere(np.ones(sides.astype(int))) + grid.low
                return cls(CountedWorld(ListedStates(listed.reshape(-1, *observations.shape))))
            return cls(LearntWorld(grid))
        raise ValueError(f"cannot plan over {observations}. {SUPPORTED}")

    @property
    def episode(self) -> int:
        """The number of episodes that every run has finished."""
        return min(self.finished)

    def check_size(self, task: Task) -> None:
        states, actions = len(self.world.states), int(task.actions.n)
        if states > MOST_STATES or states * actions > MOST_PAIRS:
            raise ValueError(f"{states} states with {actions} actions are too many. {SUPPORTED}")

    def start(self, task: Task) -> None:
        self.check_size(task)
        if not hasattr(self, "task"):
            self.finished, self.longest, self.truncations = ([0] * len(task.rngs) for _ in range(3))
            self.world.begin(task)
        self.task, past = task, [self.episode] if self.episode else []
        self.fit_seeds = np.random.default_rng([task.seed, 0, 4, *past])
        self.world.start(task)
        if hasattr(self, "values"):
            self.learn(exploring=True)

    def act(self, observations: dict[int, Any]) -> dict[int, int]:
        first = int(self.task.actions.start)
        return {run: first + self._choose(run, seen) for run, seen in observations.items()}

    def observe(self, steps: dict[int, Step]) -> None:
        first = int(self.task.actions.start)
        for run, step in steps.items():
            self.world.observe(run, step._replace(action=step.action - first))
            self.finished[run] += step.terminated or step.truncated
            self.longest[run] = max(self.longest[run], step.number)
            self.truncations[run] = max(self.truncations[run], step.truncated * step.number)

    def learn(self, exploring: bool = True) -> None:
        self.world.learn(int(self.fit_seeds.integers(2**32)), exploring)
        runs = range(len(self.task.rngs))
        tables = [self.world.table(run) for run in runs]
        sights = [self._sight(run, exploring) for run in runs]
        values = np.empty((len(tables), *tables[0].rewards.shape))
        for sight in set(sights):
            alike = [run for run in runs if sights[run] == sight]
            values[alike] = value_iteration([tables[run] for run in alike], *sight)
        self.values = values

    def policy(self, observation: Any, run: int = 0) -> int:
        """The best action under a run's latest plan.

        Args:
            observation: One observation, as the environment gives it.
            run: Which of the independent runs acts, counting from 0.
        """
        check_policy(self, observation, run, hasattr(self, "values"))
        values = self.world.action_values(run, self.values[run], observation)
        return int(self.task.actions.start + values.argmax())

    def _choose(self, run: int, observation: Any) -> int:
        rng = self.task.rngs[run]
        epsilon = self.epsilon(self.episode) if callable(self.epsilon) else self.epsilon
        if not hasattr(self, "values") or rng.random() < max(epsilon, self.world.dither(run)):
            return int(rng.integers(self.task.actions.n))
        while True:
            action = best_action(self.world.action_values(run, self.values[run], observation), rng)
            if not self.world.is_outdated(run, observation, action):
                return action
            self.values[run] = value_iteration([self.world.table(run)], *self._sight(run, True))[0]

    def _sight(self, run: int, exploring: bool) -> tuple[float, float]:
        """The discount and the horizon. A short sight explores what is near before what is far."""
        farthest = min(self.longest[run], len(self.world.states))
        discount = max(0.99, 1 - 1 / (farthest if exploring else 20 * farthest))
        cut = self.truncations[run] or self.task.max_steps or max(self.longest[run], 1000)
        return self.discount or discount, self.horizon or cut


def _values_of(space: Space[Any]) -> list[range]:
    """The values that each part of an observation can take, if it is a row of whole numbers."""
    if isinstance(space, MultiDiscrete) and space.nvec.ndim == 1:
        return [range(first, first + n) for first, n in zip(space.start, space.nvec, strict=True)]
    parts: Any = space.spaces if isinstance(space, Tuple) else ()
    if all(isinstance(part, Discrete) for part in parts):
        return [range(part.start, part.start + part.n) for part in parts]
    return []
