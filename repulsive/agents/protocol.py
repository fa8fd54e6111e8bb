"""What ``explore`` and an agent say to each other."""

from typing import Any, ClassVar, NamedTuple, Protocol, runtime_checkable

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Discrete

from repulsive.agents.spaces import is_finite


class Task(NamedTuple):
    """One call of :func:`explore`.

    Attributes:
        observations: The environment's observation space.
        actions: Its action space.
        rngs: A generator for each run. An agent that draws a run's choices from it is seeded,
            and its runs are independent.
        seed: For whatever else is random, such as fits.
        episodes: How many episodes each run is asked to play, or None.
        steps: The most steps, or None.
        max_steps: The length at which episodes are cut, if it is known.
    """

    observations: Space[Any]
    actions: Discrete
    rngs: list[np.random.Generator]
    seed: int
    episodes: int | None
    steps: int | None
    max_steps: int | None


class Step(NamedTuple):
    """One call of an environment's ``step``.

    Attributes:
        observation: What the agent saw.
        action: What it did.
        reward: What that paid.
        arrival: What it saw next.
        terminated: Whether the environment reached an end.
        truncated: Whether the episode was cut short here.
        number: The step's place in its episode, counting from 1.
    """

    observation: Any
    action: int
    reward: float
    arrival: Any
    terminated: bool
    truncated: bool
    number: int


@runtime_checkable
class AgentProtocol(Protocol):
    """What :func:`explore` needs of an agent. One agent plays all the runs.

    Attributes:
        episodic: If true, runs wait for one another at the end of each episode, so that ``learn``
            comes between their episodes. If false, each starts its next one at once.
    """

    episodic: ClassVar[bool]

    def start(self, task: Task) -> None:
        """Get ready, and keep what earlier calls taught.

        Args:
            task: What lies ahead. If the agent keeps it as ``self.task``, a later call of
                :func:`explore` has the same runs, checks the spaces, and draws new numbers.
        """

    def act(self, observations: dict[int, Any]) -> dict[int, int]:
        """Choose an action for each run that is playing.

        Args:
            observations: What each of them sees, by the run's number.
        """

    def observe(self, steps: dict[int, Step]) -> None:
        """Take note of what the actions led to.

        Args:
            steps: By the run's number.
        """

    def learn(self, exploring: bool) -> None:
        """Called whenever every run has finished one more episode, and at the end.

        Args:
            exploring: False at the end, when the agent should settle on its best policy.
        """


def best_action(values: np.ndarray, rng: np.random.Generator) -> int:
    """The place of the highest value. Ties are broken at random."""
    best = np.flatnonzero(values == values.max())
    return int(best[rng.integers(len(best))])


def check_epsilon(epsilon: Any) -> None:
    if not callable(epsilon) and not 0 <= epsilon <= 1:
        raise ValueError(f"epsilon must lie in [0, 1]; got {epsilon}")


def check_policy(agent: Any, observation: Any, run: int, has_learnt: bool) -> None:
    """Refuse a question that the agent cannot answer."""
    if not has_learnt:
        raise ValueError("the agent has no policy yet: pass it to explore")
    if not -len(agent.task.rngs) <= run < len(agent.task.rngs):
        raise IndexError(f"there is no run {run}: the agent has {len(agent.task.rngs)}, from 0")
    if not is_finite(observation):
        raise ValueError(f"the observation holds NaN or infinity: {observation}")
